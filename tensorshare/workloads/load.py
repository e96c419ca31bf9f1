"""An open-loop load generator: requests arrive when the trace says, however the service is coping."""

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
from tensorshare.sheets.cells import SECONDS
from tensorshare.sheets.grid import split
from tensorshare.sheets.sheet import Layout, Sheet

_LAYOUT = Layout(
    ["arrival_s"],
    {"arrival_s": SECONDS},
    keys=["arrival_s"],
    number_advice="Give the seconds since the start, alone or in a column named arrival_s.",
)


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
    """Return the sorted times in a table's `arrival_s` column, or in a file of one number a line.

    Raises:
        InputError: The file cannot be read, has no arrivals, or has a line that is not a time in seconds.
    """
    name, text = read_text(path, "arrivals")
    grid = text.strip() and split(name, text, _LAYOUT.rate, ["arrival_s"], row_word="line")
    if not grid or not (sheet := Sheet(grid, _LAYOUT, None)):
        raise InputError(f"{name} has no arrivals.")
    return sorted(row.number("arrival_s") for row in sheet)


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
