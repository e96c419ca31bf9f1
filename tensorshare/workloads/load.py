"""An open-loop load generator: requests arrive when the trace says, however the service is coping."""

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
    """One number on each line, under an optional heading."""
    name, text = read_text(path, "arrivals")
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    arrivals_s = []
    for number, line in lines[bool(lines) and lines[0][1].strip('"') == "arrival_s" :]:
        try:
            arrivals_s.append(float(line))
        except ValueError:
            arrivals_s.append(math.nan)
        if not 0 <= arrivals_s[-1] < math.inf:
            raise InputError(f"{name}, line {number}: expected seconds since the start, not {line[:40]!r}.")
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
