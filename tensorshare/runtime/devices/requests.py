"""Reads what a service's hook writes, and writes what its trainer's hook reads."""

import contextlib
import os
from pathlib import Path

import psutil

from tensorshare.core.latencies import Latencies, Throttle, Traffic
from tensorshare.hook._tensorshare_serving import IN_FLIGHT, LATENCY, REQUESTS, RING, TALLY
from tensorshare.hook._tensorshare_yielding import BESIDE, THROTTLE, THROTTLE_FILE


def make_service(folder: Path) -> None:
    """Before the job starts."""
    (folder / REQUESTS).mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkfifo(folder / IN_FLIGHT, 0o600)


def set_beside(folder: Path, service: Path) -> None:
    """Before the start of a job that is to give way to a service."""
    write_throttle(folder, Throttle(), 0.0)
    (folder / BESIDE).symlink_to(service / IN_FLIGHT)


def write_throttle(folder: Path, throttle: Throttle, until: float) -> None:
    # In place and never truncated: the hook keeps the file open.
    descriptor = os.open(folder / THROTTLE_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(descriptor, THROTTLE.pack(until, *throttle), 0)
    finally:
        os.close(descriptor)


class RequestReports:
    """The requests that a service's processes end after `since`."""

    def __init__(self, folder: Path, since: float) -> None:
        self._folder, self._since = folder / REQUESTS, since
        self._seen: dict[str, tuple[int, float]] = {}  # each file's requests, and its seconds in flight
        self._marks = False

    def read(self, now: float) -> Traffic:
        seconds: list[float] = []
        in_flight_s = 0.0
        for path in self._folder.glob("[0-9]*-*"):
            alive = psutil.pid_exists(int(path.name.partition("-")[0]))
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                in_flight_s += self._read(path.name, file.fileno(), now, seconds)
                if not alive:  # some servers replace their workers all day
                    path.unlink()
                    self._seen.pop(path.name, None)
        # Processes may be in flight at the same moment, so the sum is an upper bound.
        in_flight_s, self._since = min(in_flight_s, now - self._since), now
        return Traffic(Latencies.of(seconds), in_flight_s if self._marks else None)

    def _read(self, name: str, file: int, now: float, seconds: list[float]) -> float:
        data = os.pread(file, TALLY.size, 0)
        # A read can overlap a write. Two that agree did not; a busy service may never let two agree.
        for _ in range(5):
            if data == (data := os.pread(file, TALLY.size, 0)):
                break
        if len(data) < TALLY.size:
            return 0.0
        count, busy_s, busy_since = TALLY.unpack(data)
        self._marks = self._marks or bool(busy_s or busy_since)
        busy_s += max(0.0, now - busy_since) if busy_since else 0.0
        known = name in self._seen
        at, before_s = self._seen.get(name, (0, 0.0))
        self._seen[name] = (count, busy_s)
        at = max(at, count - RING)
        while at < count:
            some = min(count - at, RING - at % RING)
            records = os.pread(file, LATENCY.size * some, TALLY.size + LATENCY.size * (at % RING))
            whole = records[: len(records) - len(records) % LATENCY.size]
            seconds += [took for ended, took in LATENCY.iter_unpack(whole) if known or ended >= self._since]
            at += some
        return max(0.0, busy_s - before_s)
