"""Tells how many cores and how much memory the machine has for our jobs, and what their processes take."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import psutil

from tensorshare.runtime.hardware import cgroups

MIB = 2**20

# This maps the address of each device in use to the lab's processes on it.
Ours = Mapping[str, Sequence[psutil.Process]]


class Taken(NamedTuple):
    """What some processes have taken of the machine."""

    pids: frozenset[int]  # Only those that are alive are here.
    cpu_s: float
    resident_mib: float  # Pages that they share count once for each of them.


def taken_by(processes: Iterable[psutil.Process]) -> Taken:
    """Add up the CPU time and the resident memory of some processes, and skip those that have ended."""
    cpu_s, residents_mib = 0.0, {}
    for process in processes:
        with contextlib.suppress(psutil.Error), process.oneshot():
            # Its children's time is included, so that loader workers still count after they have ended.
            cpu_s += sum(process.cpu_times()[:4])
            residents_mib[process.pid] = process.memory_info().rss / MIB
    return Taken(frozenset(residents_mib), cpu_s, sum(residents_mib.values()))


def host_cores() -> list[int]:
    """List the CPU cores that this process may use."""
    return (
        sorted(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else list(range(os.cpu_count() or 1))
    )


def usable_cores() -> float:
    """Return how many cores this process can keep busy. Under a CPU quota it sees more than that."""
    return min(len(host_cores()), cgroups.cpu_quota())


def host_free_mib() -> float:
    """Return the host's available memory, within the limits of this process's control groups."""
    return _memory().free_mib


def host_memory(ours: Ours) -> tuple[float, float, float]:
    """Return the MiB in use, those of them that the lab's jobs hold on any device, and the total."""
    total_mib, free_mib = _memory()
    our_mib = taken_by(set(chain(*ours.values()))).resident_mib
    return total_mib - free_mib, min(our_mib, total_mib - free_mib), total_mib


def _memory() -> cgroups.Memory:
    machine = psutil.virtual_memory()
    return cgroups.within_limits(cgroups.Memory(machine.total / MIB, machine.available / MIB))
