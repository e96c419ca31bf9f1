"""Finish-time fairness, as Themis defines it, from what really happened."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np


class Life(NamedTuple):
    owner: str | None  # None: the job is its own
    arrival_s: float
    end_s: float
    alone_s: float
    workers: int


def rhos(jobs: Sequence[Life], devices: int) -> list[float]:
    """For each job, its owner's time from first arrival to last end, over that on an Nth of the devices.

    N is the mean number of owners during that time. The jobs are in order of arrival.
    """
    owned: dict[Hashable, list[int]] = defaultdict(list)
    for at, job in enumerate(jobs):
        owned[job.owner or at].append(at)
    if not owned:
        return []
    spans = np.array([(jobs[own[0]].arrival_s, max(jobs[at].end_s for at in own)) for own in owned.values()])
    order = spans.argsort(axis=None, kind="stable")
    times, present = spans.ravel()[order], np.where(order % 2, -1, 1).cumsum()
    crowd = np.interp(spans, times, np.append(0, (present[:-1] * np.diff(times)).cumsum()))
    found = [0.0] * len(jobs)
    for own, (began, ended), (before, after) in zip(
        owned.values(), spans.tolist(), crowd.tolist(), strict=True
    ):
        share, work_s, ideal_s = devices * (ended - began) / (after - before), 0.0, 0.0
        for job in (jobs[at] for at in reversed(own)):  # no sooner than the work from any arrival on allows
            work_s += job.alone_s * job.workers
            ideal_s = max(ideal_s, job.arrival_s - began + max(job.alone_s, work_s / share))
        for at in own:
            found[at] = (ended - began) / ideal_s
    return found
