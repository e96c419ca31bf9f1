"""Which Slurm allocation this process is in, and which one has a lab.

A lab that is made in an allocation is on a disk that other nodes share, so it has one *tenant* at a time.
Only that allocation's processes on one node run its jobs, or change its store. No lock decides this, since
locks may not reach across nodes: each tenant links the next numbered file into the lab's `TENANTS` folder.

Keepers import this module, so it must stay small.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TENANTS = "allocations"
_seen_steps: dict[str, str] = {}  # By Slurm's job id, this has the process that was last seen to serve it.


class Allocation(NamedTuple):
    """One node of a Slurm job. A job that is requeued keeps its id, and counts one more restart."""

    cluster: str
    job: str
    restart: str
    node: str

    @classmethod
    def of(cls, env: Mapping[str, str]) -> "Allocation | None":
        """Return the allocation of a process, or None. The shell of `salloc` is on none of its nodes."""
        if not (env.get("SLURM_JOB_ID", "").isdecimal() and env.get("SLURMD_NODENAME")):
            return None
        cluster, restart = env.get("SLURM_CLUSTER_NAME", ""), env.get("SLURM_RESTART_COUNT", "0")
        return cls(cluster, env["SLURM_JOB_ID"], restart, env["SLURMD_NODENAME"])

    def __str__(self) -> str:
        return f"Slurm job {self.job} on {self.node}"


class Tenant(NamedTuple):
    """An allocation's hold on a lab.

    Attributes:
        number: Its place among the lab's tenants, from 1.
        local: Its folder on the node's own disk, which has the store that is in use.
        script: A digest of its batch script, or "".
        view: The `view` in which its slurmstepd could be seen, or "" if it could not.
    """

    number: int
    allocation: Allocation
    local: str
    script: str
    view: str

    @classmethod
    def of(cls, lab: Path, before: float = float("inf")) -> "Tenant | None":
        """Return a lab's latest tenant before this number, or None if it was not made in an allocation."""
        try:
            names = os.listdir(lab / TENANTS)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not (number := max((int(n) for n in names if n.isdecimal() and int(n) < before), default=0)):
            return None
        allocation, *rest = json.loads((lab / TENANTS / str(number)).read_text())
        return cls(number, Allocation(*allocation), *rest)

    def file(self, lab: Path) -> Path:
        """Return the tenant's record. Its processes touch that every few seconds."""
        return lab / TENANTS / str(self.number)

    @property
    def is_us(self) -> bool:
        """Whether this process is in the allocation, and has not outlived it.

        Unless Slurm tracks processes by control group, it does not end those that have left their parents.
        """
        if self.allocation != Allocation.of(os.environ):
            return False
        return self.view != view() or has_step(self.allocation.job)


def may_run(lab: Path) -> bool:
    """Tell whether this process may start a lab's supervisor, and trust the lab's locks and process ids."""
    return (tenant := Tenant.of(lab)) is None or tenant.is_us


def view() -> str:
    """Return text that is the same for all processes that see the same processes."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


def has_step(job: str) -> bool:
    """Tell whether a step of this Slurm job can be seen on this machine, by the title of its slurmstepd."""
    title = f"slurmstepd: [{job}."
    if job in _seen_steps and _words_of(_seen_steps[job])[0].startswith(title):
        return True
    for pid, words in processes():
        if words[0].startswith(title):
            _seen_steps[job] = pid
            return True
    return False


def processes() -> Iterator[tuple[str, list[str]]]:
    """Yield the id and the command line of each process."""
    return ((pid, _words_of(pid)) for pid in os.listdir("/proc") if pid.isdecimal())  # noqa: PTH208


def _words_of(pid: str) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(Path("/proc", pid, "cmdline").read_bytes()).removesuffix("\0").split("\0")
    return [""]
