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
    """The timings of one answered request.

    Attributes:
        arrival_s: When the request was due, in seconds since the load began.
        latency_s: The time from when it was due until its answer. So queueing counts, and a late generator
            hides nothing.
        service_s: The time that answering it took, without queueing.
        cpu_s: The processor time that the answering thread spent on it.
    """

    arrival_s: float
    latency_s: float
    service_s: float
    cpu_s: float


def steady(per_s: float, seconds: float, seed: int) -> Iterator[float]:
    """Return the times of Poisson arrivals, at a mean rate of `per_s` for so many seconds."""
    draw = random.Random(seed)
    return takewhile(lambda at: at < seconds, accumulate(draw.expovariate(per_s) for _ in count()))


def read_arrivals(path: Path) -> list[float]:
    """Return the sorted times in a CSV file's `arrival_s` column, or in a file of one number a line.

    Raises:
        InputError: The file cannot be read, has no arrivals, or has a line that is not a time in seconds.
    """
    name, text = read_text(path, "arrivals")
    try:
        rows = [(n, row) for n, row in enumerate(csv.reader(text.splitlines()), 1) if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{name} is not a CSV file: {error}.") from error
    header = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    header, rows = (header, rows[1:]) if "arrival_s" in header else (["arrival_s"], rows)
    arrivals_s = []
    for number, row in rows:
        try:  # A row with a cell too many is refused, since that may be a decimal comma.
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
    """Answer the requests one at a time, in order, and yield the timings of each.

    A request is in flight from its arrival. Arrivals count from `began`, a reading of `time.monotonic`.
    """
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
