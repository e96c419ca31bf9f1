"""Keeps the time for which a job is stopped by signal out of its timeouts. Standard library only.

A loader's workers are stopped along with the script that waits for them, but the clock runs on. So the
standard library's waits for queues, events, pipes and child processes get a clock that stands still too.
"""

from __future__ import annotations

import os
import struct
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_remarks as remarks
else:
    import _tensorshare_remarks as remarks
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

FROZEN_FILE = "frozen"
# That file holds the seconds for which the job has been stopped, and when the present stop began, or else 0.
FROZEN = struct.Struct("<dd")
_READ_EVERY_S = 0.1

_monotonic = time.monotonic


class JobClock:
    """Stands in for the module `time`, with a monotonic clock that leaves out the job's stops."""

    def __init__(self, folder: str) -> None:
        self._path, self._read_at, self._frozen_s = os.path.join(folder, FROZEN_FILE), float("-inf"), 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)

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
        try:
            with open(self._path, "rb", buffering=0) as file:
                return float(FROZEN.unpack(file.read(FROZEN.size))[0])
        except (OSError, struct.error) as error:
            if remarks.from_signal_handler(error):
                raise
            return self._frozen_s


def changes(folder: str) -> dict[str, Callable[[Any], None]]:
    """Return the patches by module name, having applied those whose module is loaded already."""
    clock = JobClock(folder)

    def set_clock(name: str, value: Any) -> Callable[[Any], None]:
        return lambda module: setattr(module, name, value)

    def patch_threading(module: Any) -> None:
        module._time, wait = clock.monotonic, module.Event.wait

        def wait_while_running(self: Any, timeout: float | None = None) -> Any:
            if timeout is None:
                return wait(self)
            until = clock.monotonic() + timeout
            while not wait(self, timeout):
                timeout = until - clock.monotonic()
                if timeout < _READ_EVERY_S:
                    return False
            return True

        module.Event.wait = wait_while_running

    patches = {
        "queue": set_clock("time", clock.monotonic),
        "subprocess": set_clock("_time", clock.monotonic),
        "multiprocessing.connection": set_clock("time", clock),
        "multiprocessing.queues": set_clock("time", clock),
        "threading": patch_threading,
    }
    for name in patches.keys() & sys.modules.keys():
        patches.pop(name)(sys.modules[name])
    return patches
