"""A Ray cluster on this machine that can reach nothing else, for tests and benchmarks.

Left to itself Ray asks cloud metadata addresses, so it only ever runs in a network namespace of its own.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Put before a command. With process ids of its own too, nothing that it starts can outlive it.
ISOLATED = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
_SIOCSIFFLAGS, _UP = 0x8914, 1


def possible() -> bool:
    return bool(shutil.which("unshare")) and not subprocess.run([*ISOLATED, "true"], check=False).returncode


def bring_up_loopback() -> None:
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError(f"Run this under: {' '.join(ISOLATED)}")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))


@contextmanager
def cluster(core: int = 0, gpus: int = 0, cpus: int = 1, devices: str = "") -> Iterator[Any]:
    """With a head that offers tensorshare one core or else `devices`, and Ray some pretend GPUs."""
    bring_up_loopback()
    with tempfile.TemporaryDirectory(
        dir="/tmp", ignore_cleanup_errors=True
    ) as home:  # short, for its sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= dict.fromkeys(("HOME", "RAY_TMPDIR", "XDG_DATA_HOME", "TENSORSHARE_BOOKINGS"), home)
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        add_node(nodes, core, devices, num_gpus=gpus, num_cpus=cpus, include_dashboard=False)
        try:
            yield nodes
        finally:
            nodes.shutdown()


def add_node(nodes: Any, core: int, devices: str = "", **options: Any) -> Any:
    os.environ["TENSORSHARE_ALLOWED_DEVICES"] = devices or f"cpu:{core}"
    try:
        return nodes.add_node(**{"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 * 2**20} | options)
    finally:
        del os.environ["TENSORSHARE_ALLOWED_DEVICES"]


def start_anew(nodes: Any, address: str, core: int) -> None:
    """Stop what is left of a cluster, and start a head at its address that offers this core."""
    port = int(address.rpartition(":")[2])
    nodes.shutdown()
    add_node(nodes, core, include_dashboard=False, gcs_server_port=port)
