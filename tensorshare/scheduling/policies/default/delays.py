"""Who delays whom in a group. A forecast needs this to play on once some of the jobs have paused or ended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from tensorshare.core.predictor import Predictor
from tensorshare.core.queue import PAIR
from tensorshare.core.records import Estimate
from tensorshare.scheduling.policies.default.member import Member

DEFAULT_DELAY = 0.3  # A job that cannot be predicted is taken to add this to a partner's slowdown.

Table = Sequence[Sequence[float]]  # This has a row for each job, and in it a figure for each job.


@dataclass
class Delays:
    """What the predictor knows of the parts of a group. A delay is a slowdown less 1."""

    predictor: Predictor
    kind: str
    members: Sequence[Member]
    one_device: bool

    @cached_property
    def _pairs(self) -> list[list[Estimate | None]]:
        """Each job's slowdown beside each job that shares a device with it."""
        workloads = {member.task.workload for member in self.members}
        pairs = [(a, b) for a in workloads for b in workloads]
        found = dict(zip(pairs, self.predictor.predict(self.kind, pairs), strict=True))
        return [
            [
                found[a.task.workload, b.task.workload]
                if a is not b and (self.one_device or set(a.addresses) & set(b.addresses))
                else None
                for b in self.members
            ]
            for a in self.members
        ]

    @cached_property
    def causes(self) -> Table:
        """For each job, the part of its slowdown that each job causes, as their delays in pairs suggest."""
        if len(self.members) == PAIR and self.one_device:
            return (0.0, 1.0), (1.0, 0.0)
        return [
            [0.0 if e is None else max(0.01, e.slowdown - 1) if e.slowdown else DEFAULT_DELAY for e in row]
            for row in self._pairs
        ]

    @cached_property
    def in_pairs(self) -> Table:
        """For each job, its delay in a pair with each job, or 0 where that has not been measured."""
        if len(self.members) <= PAIR:
            return (0.0, 0.0), (0.0, 0.0)
        return [[_measured(estimate) for estimate in row] for row in self._pairs]

    def worst_in_pairs(self, slowdowns: Sequence[float]) -> Table:
        """For each job, the most that each job might delay it in a pair, given its slowdown beside all."""
        if len(self.members) <= PAIR:
            return self.in_pairs
        return [
            [min(slowdown, e.upper or math.inf) - 1 if e else 0.0 for e in row]
            for row, slowdown in zip(self._pairs, slowdowns, strict=True)
        ]

    @cached_property
    def without_one(self) -> Table:
        """For each job, its delay once each other job has left, or 0 where that has not been measured."""
        workloads = [member.task.workload for member in self.members]
        if len(workloads) <= PAIR + 1 or not self.one_device:
            return [()] * len(workloads)
        found: dict[tuple[str, str], float] = {}
        for own, gone in set(permutations(workloads, 2)):
            rest = sorted(workloads)
            rest.remove(own)
            rest.remove(gone)
            found[own, gone] = _measured(self.predictor.predict_group(self.kind, own, tuple(rest)))
        return [[found.get((own, gone), 0.0) for gone in workloads] for own in workloads]


def _measured(estimate: Estimate | None) -> float:
    return (estimate.slowdown or 1.0) - 1 if estimate and estimate.source == "measured" else 0.0
