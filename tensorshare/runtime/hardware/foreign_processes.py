"""Decides which processes from outside the lab keep our jobs off a GPU."""

import math
import os
import time
from collections.abc import Container, Mapping
from typing import Literal

import psutil

from tensorshare.runtime.hardware.host import taken_by

QUIET_S = 5.0
CLAIM_MIB = 1024.0  # A process with less than this has little more than a CUDA context.
STARTING_S = 600.0  # A process that is younger than this may have yet to load its model.
_WORKING_CORES = 0.1


class ForeignProcesses:
    """Follows the processes from outside the lab that are on one GPU, and tells which are in the way.

    Any process counts while it works. Another user's counts while it is idle too, if it may be a job or a
    notebook with a model. The programs of a desktop are neither: they draw, or hold next to no memory.

    In a container NVML gives the host's process ids, so the owner is unknown. Such a process may be the
    user's notebook, and counts until it has been idle for `QUIET_S`.
    """

    def __init__(self) -> None:
        # This holds when each process was last seen to work, or else when it was first seen.
        self._worked_at: dict[int, float] = {}
        # This holds when each process was last read, and its CPU seconds at that time.
        self._cpu: dict[int, tuple[float, float]] = {}

    def in_the_way(
        self,
        held_mib: Mapping[int, float | None],
        drawing: Container[int],
        working: Container[int] | None,
        now: float,
    ) -> list[int]:
        """Return the ids of the processes that count.

        Args:
            held_mib: By its id, the memory of each process that has a compute context, if that is known.
            drawing: The processes that have a graphics context. nvidia-smi shows one with both as "C+G".
            working: The processes that are working on the card, or None if the card cannot tell.
        """
        self._worked_at = {pid: self._worked_at.get(pid, now) for pid in held_mib}
        self._cpu = {pid: reading for pid, reading in self._cpu.items() if pid in held_mib}
        found = []
        for pid, mib in held_mib.items():
            owner = _owner(pid)
            works = owner != "unknown" and self._uses_cpu(pid, now) if working is None else pid in working
            if works:
                self._worked_at[pid] = now
            claims = owner == "other" and ((mib or math.inf) >= CLAIM_MIB or _is_starting(pid))
            lately = owner != "user" and now < self._worked_at[pid] + QUIET_S
            if works or (pid not in drawing and (claims or lately)):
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


def _is_starting(pid: int) -> bool:
    try:
        return time.time() < psutil.Process(pid).create_time() + STARTING_S
    except psutil.Error:
        return False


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
