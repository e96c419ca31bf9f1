"""Where a lab keeps its files on a cluster's machines, and how each machine addresses its own devices."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import platformdirs

from tensorshare.core.records import DeviceInfo


def lab_key(lab: Path) -> str:
    """Return the key that names a lab on a cluster, and create it on first use.

    The key is random, since a lab that is made anew in the same folder gives out the same job ids.
    """
    with suppress(FileExistsError), (lab / "cluster.key").open("x") as file:
        file.write(secrets.token_hex(6))
    return (lab / "cluster.key").read_text()


def node_folder(key: str, machine: str) -> Path:
    """Return the lab's folder on a machine, and create it if need be. Call this on that machine."""
    folder = platformdirs.user_data_path("tensorshare") / "nodes" / f"{key}-{machine[:8]}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def as_local(info: DeviceInfo) -> DeviceInfo:
    """Return a cluster's device as its own machine sees it, with a local address and no cluster."""
    return replace(info, address=info.local_address, cluster="")
