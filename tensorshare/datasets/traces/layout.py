"""The layout that every reader gives: a row for each job."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from tensorshare.core.errors import InputError

MOST_JOBS = 1_000_000
MOST_STEPS = 10**11
MOST_S = 1e10  # of any time: later than any Unix time so far, and early enough to count ticks in a float


class Arrival(NamedTuple):
    """A job's length is its `steps`, if `job` names its workload, or else its `duration_s` alone."""

    arrival_s: float
    job: str | None = None
    steps: int | None = None
    duration_s: float | None = None
    workers: int = 1
    name: str | None = None
    max_slowdown: float | None = None
    owner: str | None = None
    service: bool | None = None


def as_frame(arrivals: Iterable[Arrival], origin: str) -> pd.DataFrame:
    """Columns that no job has are left out. `origin` says where the jobs came from, for results to repeat."""
    frame = pd.DataFrame(list(arrivals), columns=Arrival._fields)
    if len(frame) > MOST_JOBS:
        raise InputError(f"{origin} has {len(frame):,} jobs; the limit is {MOST_JOBS:,}.")
    order = ["name", "job", "steps", "duration_s", "arrival_s", "workers", "max_slowdown", "owner", "service"]
    frame = frame[order].dropna(axis=1, how="all") if len(frame) else frame[order]
    frame.attrs["origin"] = origin
    return frame
