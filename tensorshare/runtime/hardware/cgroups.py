"""Reads the CPU and memory limits that a container or a batch system has put on this process.

They show in neither the affinity mask nor /proc/meminfo. Both versions of control groups are read, and the
limit of a group holds for all of the groups below it.
"""

import functools
import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PROCESS = Path("/proc/self")
VMSTAT = Path("/proc/vmstat")
_MIB = 2**20


class Memory(NamedTuple):
    """The MiB that may be used, and how many of those are free or hold only cached files."""

    total_mib: float
    free_mib: float


def cpu_quota() -> float:
    """Return how many cores' worth of CPU time this process's groups allow, or infinity."""
    quotas = [math.inf]
    for group in _groups(PROCESS, "cpu"):
        allowed, period = _words(group / "cpu.max") or (
            *(_words(group / "cpu.cfs_quota_us") or ["max"]),
            *(_words(group / "cpu.cfs_period_us") or ["1"]),
        )
        if allowed.isdecimal():  # No limit reads "max" in version 2, and "-1" in version 1.
            quotas.append(int(allowed) / int(period))
    return min(quotas)


def within_limits(machine: Memory) -> Memory:
    """Return the part of the machine's memory that this process's groups leave to it."""
    total_mib, free_mib = machine
    for group in _groups(PROCESS, "memory"):
        # A job that passes `memory.high` is slowed to a crawl, so that counts as a limit too.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits_mib = [int(word) / _MIB for name in names for word in _words(group / name) if word.isdecimal()]
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if used and (limit_mib := min(limits_mib, default=math.inf)) < machine.total_mib:
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file"))
            total_mib = min(total_mib, limit_mib)
            free_mib = min(free_mib, max(0.0, limit_mib - max(0, int(used[0]) - cached) / _MIB))
    return Memory(total_mib, free_mib)


def oom_kills() -> int:
    """Return how many processes the kernel has killed for want of memory, in our group or else anywhere."""
    names = ("memory.events", "memory.oom_control")
    for path in (*(group / name for group in _groups(PROCESS, "memory") for name in names), VMSTAT):
        if "oom_kill" in (words := _words(path)):
            return int(words[words.index("oom_kill") + 1])
    return 0


@functools.cache
def _groups(process: Path, controller: str) -> list[Path]:
    """Return the folders of the process's group for one controller, and of the groups above it."""
    paths = {}  # The key is the type of the file system.
    for line in _text(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    for line in _text(process / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only its own group mounted, under a path that it cannot see.
            inside = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            found += [mount / folder for folder in (inside, *inside.parents) if ".." not in folder.parts]
    return found


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    with suppress(OSError):  # A group has only the files of the controllers that are turned on for it.
        return path.read_text(errors="surrogateescape")
    return ""
