"""A service's side of the hook: it reports latencies, and says when requests are in flight.

The named pipe `in_flight` carries no data. It is open for writing exactly while a request is in flight. So
the kernel counts for all of a service's processes, and forgets one that dies.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import contextmanager, suppress

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from ._tensorshare_files import LATENCY, RING, TALLY, this_job
else:  # A service that lacks tensorshare imports this file as `_tensorshare_serving`.
    from _tensorshare_files import LATENCY, RING, TALLY, this_job
if TYPE_CHECKING:
    from collections.abc import Iterator


class _Reporter:
    """Writes this process's requests to the job's folder, and keeps the pipe open while one is in flight."""

    def __init__(self) -> None:
        self.job = this_job()
        self.in_service = bool(self.job.path) and os.path.exists(self.job.in_flight)
        self.lock = threading.RLock()
        self.file = self.pipe = -1
        self.count = self.in_flight = 0
        self.busy_s = self.busy_since = 0.0

    def begin(self) -> None:
        with self.lock:
            self.in_flight += 1
            if self.in_flight == 1:
                self.busy_since = time.monotonic()
                with suppress(OSError):  # A deleted lab must not end the service.
                    self.pipe = os.open(self.job.in_flight, os.O_RDWR)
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
        with suppress(OSError):  # A full disk or a deleted lab must not end the service.
            if self.file < 0:
                path = os.path.join(self.job.requests, f"{os.getpid()}-{time.monotonic_ns()}")
                self.file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            if seconds is not None:
                offset = TALLY.size + LATENCY.size * (self.count % RING)
                os.pwrite(self.file, LATENCY.pack(time.monotonic(), seconds), offset)
                self.count += 1
            os.pwrite(self.file, TALLY.pack(self.count, self.busy_s, self.busy_since), 0)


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
    if reporter.in_service:
        reporter.begin()
    try:
        yield
    finally:
        if reporter.in_service and reporter is _reporter:
            reporter.end(time.monotonic() - arrived_at)


def report_latency(seconds: float) -> None:
    """In a service, report one request's latency. Outside a tensorshare service this does nothing.

    Raises:
        ValueError: `seconds` is not a finite number.

    Example:
        >>> ts.report_latency(0.012)
    """
    seconds = _seconds("A latency", seconds)
    if _reporter.in_service:
        with _reporter.lock:
            _reporter.write(seconds)
