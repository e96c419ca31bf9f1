"""Keeps the time for which a job is stopped by signal out of its timeouts.

A loader's workers are stopped along with the script that waits for them, but the clock runs on. So the
standard library's waits for queues, events, pipes and child processes get a clock that stands still too.
"""

from __future__ import annotations

import struct
import time

from . import _tensorshare_remarks as remarks
from ._tensorshare_files import FROZEN, this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_READ_EVERY_S = 0.1

_monotonic = time.monotonic


class JobClock:
    """A monotonic clock that stands still while the job is stopped."""

    def __init__(self) -> None:
        self._path, self._read_at, self._frozen_s = this_job().frozen, float("-inf"), 0.0

    def monotonic(self) -> float:
        """Return the monotonic time, less that for which the job has been stopped."""
        now = _monotonic()
        if now > self._read_at + _READ_EVERY_S:  # No stop that matters fits between two closer calls.
            before_s, self._frozen_s = self._frozen_s, self._read()
            while before_s != self._frozen_s:  # The job may have been stopped after the time was read.
                now, before_s, self._frozen_s = _monotonic(), self._frozen_s, self._read()
            self._read_at = now
        return now - self._frozen_s

    def _read(self) -> float:
        with remarks.ignoring(OSError, struct.error), open(self._path, "rb", buffering=0) as file:
            return float(FROZEN.unpack(file.read(FROZEN.size))[0])
        return self._frozen_s


clock = JobClock()


def job_clock(monotonic: Callable[[], float]) -> Callable[[], float]:
    """Return a stand-in for a module's own reference to `time.monotonic`."""
    return lambda: clock.monotonic()


def with_job_clock(module: Any) -> Any:
    """Return a stand-in for a module's own reference to the module `time`."""
    stand_in = type(module)(module.__name__)
    vars(stand_in).update(vars(module), monotonic=clock.monotonic)
    return stand_in


def waiting_out_stops(wait: Callable[..., bool]) -> Callable[..., bool]:
    """Wrap `Event.wait`, whose timeout is kept by a lock and not by any clock in Python."""

    def wait_while_running(self: Any, timeout: float | None = None) -> bool:
        if timeout is None:
            return wait(self)
        until = clock.monotonic() + timeout
        while not wait(self, timeout):
            timeout = until - clock.monotonic()
            if timeout < _READ_EVERY_S:
                return False
        return True

    return wait_while_running
