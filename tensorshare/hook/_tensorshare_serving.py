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
# A tally holds: the number of requests, the seconds with a request in flight until the service was last idle,
# and since when one has been in flight (0 while the service is idle).
TALLY = struct.Struct("<qdd")
LATENCY = struct.Struct("<dd")  # A record holds when a request ended, and its latency in seconds.
RING = 2**16


class _Reporter:
    """Writes this process's requests to the job's folder, and keeps the pipe open while one is in flight."""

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
                    pass  # A deleted lab must not end the service.
                self.write(None)

    def end(self, seconds: float) -> None:
        with self.lock:
            self.in_flight -= 1
            if not self.in_flight:
                self.busy_s, self.busy_since = self.busy_s + time.monotonic() - self.busy_since, 0.0
            self.write(seconds)
            if not self.in_flight:
                self.close_pipe()  # This comes last, since it wakes the trainer.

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
            pass  # A full disk or a deleted lab must not end the service.


_reporter = _Reporter()


def _reset_after_fork() -> None:
    global _reporter
    _reporter.close_pipe()  # Otherwise a worker forked during a request would keep it in flight for ever.
    _reporter = _Reporter()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def _seconds(argument: str, value: float) -> float:
    try:
        if -float("inf") < value < float("inf"):
            return max(0.0, float(value))  # A wall clock can step back, which gives a negative time.
    except TypeError:
        pass
    raise ValueError(f"{argument} must be a finite number of seconds, not {value!r}.")


@contextmanager
def request(waited_s: float = 0.0) -> Iterator[None]:
    """Mark a service's request as in flight during a `with` block, and report its latency at the end.

    Training beside the service stands still meanwhile. Outside a tensorshare service this does nothing.

    Args:
        waited_s: How long the request has already been queueing.

    Raises:
        ValueError: `waited_s` is not a finite number.

    Example:
        >>> def handle(batch):
        ...     with ts.request():
        ...         return model(batch)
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
    """In a service, report one request's latency. Outside a tensorshare service this does nothing.

    Raises:
        ValueError: `seconds` is not a finite number.

    Example:
        >>> ts.report_latency(0.012)
    """
    seconds = _seconds("A latency", seconds)
    if _reporter.folder:
        with _reporter.lock:
            _reporter.write(seconds)
