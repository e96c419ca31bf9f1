"""Measures the host memory and the shared memory of all of a job's processes.

A loader's workers are forks, which share most of their pages with the script until they touch them. So the
resident sizes add up to far too much, and the largest is far too little. The kernel's proportional sizes
count each page once. They take a walk through the page tables, which is done in the background, and seldom.
"""

import math
import os
import shutil
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorshare.runtime.hardware.host import MIB, Taken

SHM = "/dev/shm"
_GROWN = 1.1  # A job is measured again at once when its resident sizes reach this many times the most so far.


class Footprint(NamedTuple):
    """The MiB of host memory that a job holds, and the part of it that is in /dev/shm."""

    host_mib: float
    shm_mib: float


class FootprintMeter:
    """Keeps the footprint of one job up to date.

    Attributes:
        latest: The latest measurement, or None until the first has been made.
    """

    def __init__(self) -> None:
        self.latest: Footprint | None = None
        self._thread: threading.Thread | None = None
        self._at, self._cost_s, self._resident_mib = -math.inf, 0.0, 0.0

    def refresh(self, taken: Taken, cpu_share: float, now: float) -> None:
        """Begin a measurement if the job has grown, or if measuring has taken under this share of a core."""
        due = now >= self._at + self._cost_s / cpu_share or taken.resident_mib > _GROWN * self._resident_mib
        if due and not (self._thread and self._thread.is_alive()):
            self._at, self._resident_mib = now, max(self._resident_mib, taken.resident_mib)
            self._thread = threading.Thread(target=self._measure, args=[taken.pids], daemon=True)
            self._thread.start()

    def _measure(self, pids: Collection[int]) -> None:
        self.latest = footprint_of(pids)
        self._cost_s = time.thread_time()


def footprint_of(pids: Collection[int]) -> Footprint:
    """Measure some processes, and skip those that have ended."""
    host_mib, opened, mapped = 0.0, dict[int, float](), dict[int, float]()
    for pid in pids:
        with suppress(OSError):
            host_mib += _proportional_mib(pid)
            mapped |= _mapped_segments(pid)
            opened |= _open_segments(pid)
    host_mib += sum(mib for inode, mib in opened.items() if inode not in mapped)  # These wait in a queue.
    return Footprint(host_mib, round(sum((mapped | opened).values())))


def shm_free_mib() -> float | None:
    """Return the room that is left in /dev/shm, or None if there is no such folder or it has no limit."""
    try:
        total, _, free = shutil.disk_usage(SHM)
    except OSError:
        return None
    return free / MIB if total else None


def _proportional_mib(pid: int) -> float:
    """Return a process's share of its pages, less those of files, which the kernel can drop at any time."""
    rollup = Path(f"/proc/{pid}/smaps_rollup")  # Linux has had this since 4.14, and its Pss_File since 5.3.
    lines = (rollup if rollup.exists() else rollup.with_name("smaps")).read_bytes().splitlines()
    total, of_files = (
        sum(int(line.split()[1]) for line in lines if line.startswith(key)) for key in (b"Pss:", b"Pss_File:")
    )
    return (total - of_files) / 1024


def _mapped_segments(pid: int) -> dict[int, float]:
    """Return by inode the MiB of each segment of shared memory that a process has mapped."""
    found = {}
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n"):
        if SHM in line:
            span, _, _, _, inode, path = line.split(maxsplit=5)
            if _is_segment(path):
                start, end = (int(address, 16) for address in span.split("-"))
                found[int(inode)] = (end - start) / MIB
    return found


def _open_segments(pid: int) -> dict[int, float]:
    """Return by inode the MiB of each segment that a process has open, as a worker has a queued batch."""
    found = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if _is_segment(str(descriptor.readlink())):
                stat = descriptor.stat()
                found[stat.st_ino] = stat.st_blocks * 512 / MIB
    return found


def _is_segment(path: str) -> bool:
    """Tell whether a file goes with its job. A data set that the user has copied to /dev/shm does not.

    torch unlinks a segment as soon as it has made it, except under the strategy "file_system". Python's
    `SharedMemory` keeps its name too.
    """
    named = path.startswith((f"{SHM}/torch_", f"{SHM}/psm_"))
    return named or (path.startswith(f"{SHM}/") and path.endswith(" (deleted)"))
