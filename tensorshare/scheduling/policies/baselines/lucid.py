"""The "lucid" policy, which applies the packing rule of the Lucid scheduler.

A job scores 0, 1 or 2 by its mean speed when shared, and a pair may total at most 2. Nothing else of Lucid is
used: jobs start in order of arrival, and limits play no part.
"""

import functools
import statistics

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Plan
from tensorshare.scheduling.policies.baselines.pairs import in_pairs
from tensorshare.scheduling.policies.placing import MOST_KINDS

SPEEDS = (0.95, 0.85)  # These are the least mean speeds for a score of 0 and for a score of 1.


class Lucid:
    """Pairs jobs whose scores total at most 2."""

    def __init__(self) -> None:
        self._seen: list[str] = []  # A job's mean speed is taken over these workloads as its partners.

    def decide(self, view: ClusterView) -> Plan:
        """Fill the idle devices, and then add the oldest partners that the scores allow."""
        if view.arrived:
            self._seen = list(dict.fromkeys([*self._seen, *(t.workload for t in view.arrived)]))[-MOST_KINDS:]

        @functools.cache
        def points(device_kind: str, workload: str) -> int:
            estimates = view.predictor.predict(device_kind, [(workload, other) for other in self._seen])
            speeds = [1 / estimate.slowdown for estimate in estimates if estimate.slowdown]
            return sum(not speeds or statistics.fmean(speeds) < least for least in SPEEDS)

        def score(device: DeviceView, host: Task, task: Task) -> float | None:
            total = sum(points(device.info.kind, job.workload) for job in (host, task))
            return 0.0 if total <= 2 else None

        return in_pairs(view, score)
