"""Recognises the failures for want of memory whose errors do not say "out of memory"."""

import math
import re
import signal
from contextlib import suppress
from dataclasses import replace

from tensorshare.core.device import Exit
from tensorshare.core.files import read_log
from tensorshare.runtime.hardware import cgroups
from tensorshare.runtime.keeper.folder import QUOTED_LINES, JobFolder

DYING_S = 30.0  # A job ends within this long of the kernel's killing one of its processes.
# torch's loader gives the first two when a worker gets SIGBUS. The others are from its MapAllocator.cpp.
_NO_SHM = re.compile(
    r"out of shared memory\.|insufficient shared memory|unable to allocate shared memory"
    r"|unable to write to file </torch_"
)
_WORKER_KILLED = "is killed by signal: Killed"
# torch swallows the out-of-memory error of each of cuDNN's algorithms, and says this once all have failed.
_NO_WORKSPACE = re.compile(r"unable to find an engine to execute|Unable to find a valid cuDNN algorithm")


class Shortages:
    """Tells why the jobs of one device have failed, where memory is the cause."""

    def __init__(self) -> None:
        self._kills, self._killed_at = cgroups.oom_kills(), -math.inf

    def watch(self, now: float) -> None:
        """Take note if the kernel has killed a process for want of memory since the last call."""
        before, self._kills = self._kills, cgroups.oom_kills()
        if self._kills > before:
            self._killed_at = now

    def applied_to(self, end: Exit, folder: JobFolder, had_company: bool, now: float) -> Exit:
        """Return a job's exit, marked if the job has run out of memory."""
        if not end.code or end.error or end.suspended:
            return end
        self.watch(now)
        log = ""
        with suppress(OSError):
            log = read_log(folder.log, QUOTED_LINES)
        if _NO_SHM.search(log):
            return replace(end, out_of_memory=True, short_of="shared memory")
        killed = end.code in (-signal.SIGKILL, 128 + signal.SIGKILL) or _WORKER_KILLED in log
        if killed and now < self._killed_at + DYING_S:
            return replace(end, out_of_memory=True, short_of="host memory")
        # A faulty installation gives the same words, so a job that was alone keeps its own error.
        return replace(end, out_of_memory=True) if had_company and _NO_WORKSPACE.search(log) else end
