"""The layout of the DataFrame that every trace reader returns, which has a row for each job."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from tensorshare.core.errors import InputError

MOST_JOBS = 1_000_000


class Arrival(NamedTuple):
    """One job of a trace.

    Its length is its `steps` if `job` names its workload, and otherwise `duration_s`, its time alone.
    """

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
    """Return the jobs as a trace, without the columns that no job has a value for.

    `origin` says where the jobs came from. It is kept in the frame's `attrs`, so that results can quote it.
    """
    frame = pd.DataFrame(list(arrivals), columns=Arrival._fields)
    if len(frame) > MOST_JOBS:
        raise InputError(f"{origin} has {len(frame):,} jobs; the limit is {MOST_JOBS:,}.")
    order = ["name", "job", "steps", "duration_s", "arrival_s", "workers", "max_slowdown", "owner", "service"]
    frame = frame[order].dropna(axis=1, how="all") if len(frame) else frame[order]
    frame.attrs["origin"] = origin
    return frame
