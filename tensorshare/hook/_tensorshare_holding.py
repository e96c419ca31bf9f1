"""Holds a possible MPS client that is paused far from the end of a step, as while it starts up.

SIGSTOP would also stop the driver's threads, and so could hang the server's other clients. Here only the
script's main thread sleeps, in a signal handler, and the work that it has queued runs to its end.

Each Python process of such a job has a file `held/<pid>` in the job's folder. That holds a `HELD`.
"""

from __future__ import annotations

import os
import signal
import struct
import time

from . import _tensorshare_files as files
from . import _tensorshare_remarks as remarks

FOLDER = "held"
HELD = struct.Struct("<q?")  # It has the process's start time, as in /proc/<pid>/stat, and whether it sleeps.
SIGNAL = "SIGURG"  # A process with no handler ignores this one.
_POLL_S = 0.02


class Holder:
    """Makes this process stand still on `SIGNAL`, for as long as the control file says to."""

    def __init__(self, job: files.JobFiles) -> None:
        self._job, self._holding = job, False
        self._path = os.path.join(job.path, FOLDER, str(os.getpid()))
        self._started = int(_read("/proc/self/stat").rpartition(b")")[2].split()[19])
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        signal.signal(getattr(signal, SIGNAL), remarks.harmless(self._hold))
        _overwrite(self._path, HELD.pack(self._started, False))

    def _hold(self, *_: object) -> None:
        if self._holding:
            return
        self._holding = True
        try:
            self._mark(True)
            with remarks.ignoring(OSError, struct.error):
                while files.CONTROL.unpack(_read(self._job.control))[1] > time.monotonic():
                    time.sleep(_POLL_S)
        finally:
            self._mark(False)
            self._holding = False

    def _mark(self, held: bool) -> None:
        """Tell the supervisor, and leave the time out of the job's timeouts, as a keeper does for SIGSTOP."""
        with remarks.ignoring(OSError):
            before = _read(self._job.frozen) if os.path.exists(self._job.frozen) else b""
            total_s, since = files.FROZEN.unpack(before.ljust(files.FROZEN.size, b"\0"))
            now = time.monotonic()
            _overwrite(self._job.frozen, files.FROZEN.pack(total_s + now - (since or now), now * held))
            _overwrite(self._path, HELD.pack(self._started, held))


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _overwrite(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
