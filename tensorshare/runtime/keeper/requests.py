"""Reads what a service's hook writes, and writes what its trainer's hook reads."""

import contextlib
import os

import psutil

from tensorshare.core.latencies import Latencies, Throttle, Traffic
from tensorshare.hook._tensorshare_files import LATENCY, RING, TALLY, THROTTLE
from tensorshare.runtime.keeper.folder import JobFolder, overwrite
from tensorshare.runtime.keeper.reports import read_settled


def make_service(folder: JobFolder) -> None:
    """Create the folder and the pipe through which a service reports its requests, before it starts."""
    folder.requests.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkfifo(folder.in_flight, 0o600)


def set_beside(folder: JobFolder, service: JobFolder) -> None:
    """Link a job that is about to start to the service to which it must give way."""
    write_throttle(folder, Throttle(), 0.0)
    folder.beside.symlink_to(service.in_flight)


def write_throttle(folder: JobFolder, throttle: Throttle, until: float) -> None:
    """Tell a trainer's hook how to give way, until a time on the monotonic clock."""
    overwrite(folder.throttle, THROTTLE.pack(until, *throttle))


class RequestReports:
    """Reads the reports of the requests that a service's processes end after the time `since`."""

    def __init__(self, folder: JobFolder, since: float) -> None:
        self._folder, self._since = folder.requests, since
        # This holds each file's count of requests, and its seconds in flight, at the last reading.
        self._seen: dict[str, tuple[int, float]] = {}
        self._marks_in_flight = False

    def read(self, now: float) -> Traffic:
        """Return the service's traffic since the last call, and delete the files of ended processes."""
        seconds: list[float] = []
        in_flight_s = 0.0
        for path in self._folder.glob("[0-9]*-*"):
            alive = psutil.pid_exists(int(path.name.partition("-")[0]))
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
                in_flight_s += self._read(path.name, file.fileno(), now, seconds)
                if not alive:  # Otherwise files would pile up, as some servers replace workers all day.
                    path.unlink()
                    self._seen.pop(path.name, None)
        # Processes may be in flight at the same moment, so the sum is an upper bound.
        in_flight_s, self._since = min(in_flight_s, now - self._since), now
        return Traffic(Latencies.of(seconds), in_flight_s if self._marks_in_flight else None)

    def _read(self, name: str, file: int, now: float, seconds: list[float]) -> float:
        """Add one file's new latencies to `seconds`, and return its new time with a request in flight."""
        data = read_settled(file, TALLY.size, 0)
        if len(data) < TALLY.size:
            return 0.0
        count, busy_s, busy_since = TALLY.unpack(data)
        self._marks_in_flight = self._marks_in_flight or bool(busy_s or busy_since)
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
