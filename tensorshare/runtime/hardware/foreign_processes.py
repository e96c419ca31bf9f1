"""Decides which processes from outside the lab keep our jobs off a GPU."""

import math
import os
from collections.abc import Collection, Container
from typing import Literal

import psutil

from tensorshare.runtime.hardware.host import taken_by

QUIET_S = 5.0
_WORKING_CORES = 0.1


class ForeignProcesses:
    """Follows the processes from outside the lab that are on one GPU, and tells which are in the way.

    Another user's process always counts. The user's own, such as a notebook, counts only while it works.

    In a container NVML gives the host's process ids, so the owner is unknown. Such a process may be the
    user's notebook, and counts until it has been idle for `QUIET_S`.
    """

    def __init__(self) -> None:
        # This holds when each process was last seen to work, or else when it was first seen.
        self._worked_at: dict[int, float] = {}
        # This holds when each process was last read, and its CPU seconds at that time.
        self._cpu: dict[int, tuple[float, float]] = {}

    def in_the_way(self, pids: Collection[int], working: Container[int] | None, now: float) -> list[int]:
        """Return those of `pids` that count. `working` is None where the card cannot tell which work."""
        self._worked_at = {pid: self._worked_at.get(pid, now) for pid in pids}
        self._cpu = {pid: reading for pid, reading in self._cpu.items() if pid in pids}
        found = []
        for pid in pids:
            owner = _owner(pid)
            works = owner == "user" and self._uses_cpu(pid, now) if working is None else pid in working
            if works:
                self._worked_at[pid] = now
            if works or owner == "other" or (owner == "unknown" and now < self._worked_at[pid] + QUIET_S):
                found.append(pid)
        return found

    def _uses_cpu(self, pid: int, now: float) -> bool:
        """Tell whether a process uses CPU time, as one that drives a GPU must. A first look says yes."""
        try:
            cpu_s = taken_by([psutil.Process(pid)]).cpu_s
        except psutil.Error:
            return False
        then, before_s = self._cpu.get(pid, (now, -math.inf))
        self._cpu[pid] = (now, cpu_s)
        return cpu_s - before_s > _WORKING_CORES * (now - then)


def _owner(pid: int) -> Literal["user", "other", "unknown"]:
    try:
        # This finds even a process that /proc hides. NVML gives 0 for one that it cannot name.
        os.getsid(pid or -1)
    except ProcessLookupError:
        return "unknown"
    except PermissionError:
        return "other"
    try:
        return "user" if psutil.Process(pid).uids().real == os.getuid() else "other"
    except psutil.Error:
        return "other"
