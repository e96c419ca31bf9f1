"""Finish-time fairness (rho), as Themis defines it, worked out from what really happened."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np


class Life(NamedTuple):
    """The facts about one finished job that its fairness depends on.

    Attributes:
        owner: Whose job it is. With None, the job counts as an owner by itself.
        alone_s: The time that the job would take alone, with its start-up.
    """

    owner: str | None
    arrival_s: float
    end_s: float
    alone_s: float
    workers: int


def rhos(jobs: Sequence[Life], devices: int) -> list[float]:
    """Return each job's rho, which is that of its owner. The jobs must be in order of arrival.

    Rho is the owner's time from first arrival to last end, divided by the time that it would take on an Nth
    of the devices. N is the mean number of owners present during that time.
    """
    owned: dict[Hashable, list[int]] = defaultdict(list)
    for at, job in enumerate(jobs):
        owned[job.owner or at].append(at)
    if not owned:
        return []
    spans = np.array([(jobs[own[0]].arrival_s, max(jobs[at].end_s for at in own)) for own in owned.values()])
    order = spans.argsort(axis=None, kind="stable")
    times, present = spans.ravel()[order], np.where(order % 2, -1, 1).cumsum()
    owner_seconds = np.interp(spans, times, np.append(0, (present[:-1] * np.diff(times)).cumsum()))
    found = [0.0] * len(jobs)
    for own, (began, ended), (before, after) in zip(
        owned.values(), spans.tolist(), owner_seconds.tolist(), strict=True
    ):
        share, work_s, ideal_s = devices * (ended - began) / (after - before), 0.0, 0.0
        # The ideal end must leave time, after each arrival, for all of the work that arrives from then on.
        for job in (jobs[at] for at in reversed(own)):
            work_s += job.alone_s * job.workers
            ideal_s = max(ideal_s, job.arrival_s - began + max(job.alone_s, work_s / share))
        for at in own:
            found[at] = (ended - began) / ideal_s
    return found
