"""A Slurm cluster of one node on this machine, which nothing else can reach, for tests.

It needs root and Debian's `slurm-wlm`. It has no authentication, so it only ever runs in a network namespace
of its own. To try a command in it, give that as the arguments:

    unshare --net --pid --fork --kill-child --mount-proc python scripts/loopback_slurm.py sinfo
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import loopback_ray

# Put before a command. Slurm sets a job's groups, which a user namespace would not let it do.
ISOLATED = ("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
_SIOCSIFADDR = 0x8916
# Under proctrack/linuxproc, Slurm loses sight of a process that leaves its parent, and so does not end it.
_SETTINGS = """
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=5
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{gpus}
PartitionName=all Nodes=node Default=YES
"""


def possible() -> bool:
    has_programs = all(map(shutil.which, ["unshare", "sbatch", "slurmctld", "slurmd"]))
    return has_programs and not subprocess.run([*ISOLATED, "true"], check=False).returncode


@contextmanager
def cluster(gpus: int = 2) -> Iterator[None]:
    """Within the block, Slurm's commands use a node that has some pretend GPUs."""
    loopback_ray.bring_up_loopback()
    with socket.socket() as handle:  # Slurm resolves no name at all while 127.0.0.1 is the only address.
        address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(handle, _SIOCSIFADDR, address)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home, host = Path(folder), socket.gethostname().partition(".")[0]
        for name in ("state", "spool"):
            (home / name).mkdir()
        for number in range(gpus):
            (home / f"gpu{number}").symlink_to(os.devnull)
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-{gpus - 1}]\n")
        (home / "slurm.conf").write_text(_SETTINGS.format(home=home, host=host, gpus=gpus))
        os.environ["SLURM_CONF"] = str(home / "slurm.conf")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons = [subprocess.Popen([name, "-D"], **quiet) for name in ("slurmctld", "slurmd")]
        try:
            _wait_for_node(home)
            yield
        finally:
            for daemon in daemons:
                daemon.kill()
                daemon.wait()


def _wait_for_node(home: Path) -> None:
    give_up_at = time.monotonic() + 30
    while subprocess.run(["sinfo", "-h", "-o%T"], capture_output=True, check=False).stdout != b"idle\n":
        if time.monotonic() > give_up_at:
            raise RuntimeError("\n".join(["Slurm did not start.", *map(Path.read_text, home.glob("*.log"))]))
        time.sleep(0.2)


if __name__ == "__main__":
    with cluster():
        sys.exit(subprocess.run(sys.argv[1:], check=False).returncode)
