"""An open-loop load generator: requests arrive when the trace says, however the service is coping."""

import csv
import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import accumulate, count, takewhile
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.hook._tensorshare_serving import request


class Served(NamedTuple):
    arrival_s: float
    latency_s: float  # from when it was due, so that queueing counts, and a late generator hides nothing
    service_s: float
    cpu_s: float


def steady(per_s: float, seconds: float, seed: int) -> Iterator[float]:
    """Poisson arrivals."""
    draw = random.Random(seed)
    return takewhile(lambda at: at < seconds, accumulate(draw.expovariate(per_s) for _ in count()))


def read_arrivals(path: Path) -> list[float]:
    """A CSV file's `arrival_s` column, or one number on each line."""
    name, text = read_text(path, "arrivals")
    try:
        rows = [(n, row) for n, row in enumerate(csv.reader(text.splitlines()), 1) if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{name} is not a CSV file: {error}.") from error
    header = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    header, rows = (header, rows[1:]) if "arrival_s" in header else (["arrival_s"], rows)
    arrivals_s = []
    for number, row in rows:
        try:  # a cell too many may be a decimal comma
            arrival_s = math.nan if any(row[len(header) :]) else float(row[header.index("arrival_s")])
        except (ValueError, IndexError):
            arrival_s = math.nan
        if not 0 <= arrival_s < math.inf:
            raise InputError(
                f"{name}, line {number}: expected seconds since the start, alone or in a column "
                f"named arrival_s, not {','.join(row)[:40]!r}."
            )
        arrivals_s.append(arrival_s)
    if not arrivals_s:
        raise InputError(f"{name} has no arrivals.")
    return sorted(arrivals_s)


def replay(arrivals_s: Iterable[float], answer: Callable[[], object], began: float) -> Iterator[Served]:
    """Answer the requests one at a time, in order. Each is in flight from its arrival."""
    queue: SimpleQueue[tuple[float, ExitStack] | None] = SimpleQueue()

    def arrive() -> None:
        try:
            for arrival_s in arrivals_s:
                time.sleep(max(0.0, began + arrival_s - time.monotonic()))
                in_flight = ExitStack()
                in_flight.enter_context(request(waited_s=time.monotonic() - began - arrival_s))
                queue.put((arrival_s, in_flight))
        finally:
            queue.put(None)

    threading.Thread(target=arrive, daemon=True).start()
    while waiting := queue.get():
        arrival_s, in_flight = waiting
        with in_flight:
            started, cpu_started = time.monotonic(), time.thread_time()
            answer()
            ended, cpu_s = time.monotonic(), time.thread_time() - cpu_started
            yield Served(arrival_s, ended - began - arrival_s, ended - started, cpu_s)
