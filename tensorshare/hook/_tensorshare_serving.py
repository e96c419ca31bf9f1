"""A service's side of the hook: it reports latencies, and says when requests are in flight.

Standard library only. It talks through the job's folder, with times from the monotonic clock:

- `in_flight`, a named pipe that carries no data. It is open for writing exactly while a request is in
  flight. So the kernel counts for all of a service's processes, and forgets one that dies.
- `requests/<pid>-<n>`, one for each process: a `TALLY`, then a ring of the latest `LATENCY` records.
"""

from __future__ import annotations

import os
import struct
import threading
import time
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

IN_FLIGHT, REQUESTS = "in_flight", "requests"
TALLY = struct.Struct("<qdd")  # requests, seconds in flight until the last lull, in flight since (0: a lull)
LATENCY = struct.Struct("<dd")  # ended at, seconds
RING = 2**16


class _Reporter:
    def __init__(self) -> None:
        folder = os.environ.get("TENSORSHARE_JOB_DIR", "")
        self.folder = folder if folder and os.path.exists(os.path.join(folder, IN_FLIGHT)) else ""
        self.lock = threading.RLock()
        self.file = self.pipe = -1
        self.count = self.in_flight = 0
        self.busy_s = self.busy_since = 0.0

    def begin(self) -> None:
        with self.lock:
            self.in_flight += 1
            if self.in_flight == 1:
                self.busy_since = time.monotonic()
                try:
                    self.pipe = os.open(os.path.join(self.folder, IN_FLIGHT), os.O_RDWR)
                except OSError:
                    pass  # a deleted lab must not end the service
                self.write(None)

    def end(self, seconds: float) -> None:
        with self.lock:
            self.in_flight -= 1
            if not self.in_flight:
                self.busy_s, self.busy_since = self.busy_s + time.monotonic() - self.busy_since, 0.0
            self.write(seconds)
            if not self.in_flight:
                self.close_pipe()  # last, since it wakes the trainer

    def close_pipe(self) -> None:
        pipe, self.pipe = self.pipe, -1
        if pipe >= 0:
            os.close(pipe)

    def write(self, seconds: float | None) -> None:
        try:
            if self.file < 0:
                path = os.path.join(self.folder, REQUESTS, f"{os.getpid()}-{time.monotonic_ns()}")
                self.file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            if seconds is not None:
                offset = TALLY.size + LATENCY.size * (self.count % RING)
                os.pwrite(self.file, LATENCY.pack(time.monotonic(), seconds), offset)
                self.count += 1
            os.pwrite(self.file, TALLY.pack(self.count, self.busy_s, self.busy_since), 0)
        except OSError:
            pass  # nor must a full disk


_reporter = _Reporter()


def _forget() -> None:
    global _reporter
    _reporter.close_pipe()  # or a worker forked during a request would keep it in flight for ever
    _reporter = _Reporter()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def _seconds(argument: str, value: float) -> float:
    try:
        if -float("inf") < value < float("inf"):
            return max(0.0, float(value))  # a wall clock can step back
    except TypeError:
        pass
    raise ValueError(f"{argument} must be a finite number of seconds, not {value!r}.")


@contextmanager
def request(waited_s: float = 0.0) -> Iterator[None]:
    """In a service, `with ts.request():` marks a request as in flight, and reports its latency.

    Training beside the service stands still meanwhile. Outside a tensorshare service this does nothing.

    Args:
        waited_s: How long the request has already been queueing.
    """
    reporter, arrived_at = _reporter, time.monotonic() - _seconds("waited_s", waited_s)
    if reporter.folder:
        reporter.begin()
    try:
        yield
    finally:
        if reporter.folder and reporter is _reporter:
            reporter.end(time.monotonic() - arrived_at)


def report_latency(seconds: float) -> None:
    """In a service, report one request's latency. Outside a tensorshare service this does nothing."""
    seconds = _seconds("A latency", seconds)
    if _reporter.folder:
        with _reporter.lock:
            _reporter.write(seconds)
