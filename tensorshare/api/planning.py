"""The planning of a batch before it runs: its jobs' lengths, their slowdown estimates, and the pairs."""

import math
from collections.abc import Sequence
from itertools import combinations, permutations

from tensorshare.api.results.pairs import LIMITS, Pairs
from tensorshare.core.batch_checks import ancestors
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job, with_learned_steps
from tensorshare.core.lengths import AGREE_WITHIN
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.pairing import Pairing
from tensorshare.core.records import DeviceInfo
from tensorshare.prediction.assembly import LearnedEstimates
from tensorshare.prediction.estimates import Estimates
from tensorshare.runtime.store import Store
from tensorshare.scheduling.selection import Candidate, Verdict, best_pairs, judge_pairs


def with_lengths(store: Store, batch: Sequence[Job]) -> list[Job]:
    """Return the batch, with `steps` filled in from earlier runs for the jobs that have none.

    Such a job gets the fewest steps of its workload's last three runs, if those agree. A single run counts
    only if it had the same command, folder and `env`, since the next job of a sweep may well be shorter.
    """
    earlier = {key: store.lengths(key, 3) for key in {job.profile_key for job in batch if job.steps is None}}

    def learned(job: Job) -> Job:
        runs = [] if job.steps or job.stops_early else earlier[job.profile_key]
        steps = [count for _, count in runs]
        if not runs or not 0 < max(steps) <= AGREE_WITHIN * min(steps):
            return job
        # A run with no digest is an earlier release's. Its key was that digest, unless it had a `workload`.
        same = (runs[0][0] or job.profile_key) == job.digest
        return with_learned_steps(job, min(steps)) if same or len(runs) > 1 else job

    return [learned(job) for job in batch]


class Planner:
    """The judge of a batch's pairs on one kind of device. `free` is the memory available to our jobs."""

    def __init__(
        self, batch: Sequence[Job], learned: LearnedEstimates, device: DeviceInfo, free: Memory
    ) -> None:
        self._learned, self._device, self._free = learned, device, free
        self._predictor = learned.predictor
        self._batch = batch
        self._at = {job.name: at for at, job in enumerate(batch)}
        self._jobs = [
            Candidate.fresh(
                j.name,
                j.profile_key,
                self._predictor.profile(device.kind, j.profile_key),
                j.max_slowdown,
                j.steps,
                j.workers,
            )
            for j in batch
        ]

    def estimates(self) -> Estimates:
        """Return the estimated slowdown of each job beside each other one, and whether the two fit."""
        pairs, keys = list(permutations(self._jobs, 2)), {job.name: job.workload for job in self._jobs}
        found = self._predictor.predict(self._device.kind, [(a.workload, b.workload) for a, b in pairs])
        return Estimates.of(
            self._device.kind,
            list(keys),
            dict(zip(((a.name, b.name) for a, b in pairs), found, strict=True)),
            lambda a, b: self._learned.drivers(keys[a], keys[b]),
            [self._fits(a, b) for a, b in pairs],
        )

    def _fits(self, a: Candidate, b: Candidate) -> bool | None:
        """Tell whether two jobs fit on the device together, or return None if that is unknown."""
        if self._device.exclusive or (self._device.kind, a.workload, b.workload) in self._predictor.oom_pairs:
            return False
        return check_memory([a.memory, b.memory], self._free).fits

    def pairs(self, pairing: Pairing) -> Pairs:
        """Judge every pair, then choose the pinned pairs and the best pairs among the other jobs."""
        pinned, names = self.checked_pins(pairing), list(self._at)
        verdicts = self._judged(self._jobs, list(combinations(range(len(names)), 2)))
        forbidden = {(self._at[a], self._at[b]) for a, others in pairing.apart.items() for b in others}
        for pair in forbidden & verdicts.keys():
            verdicts[pair] = verdicts[pair]._replace(allowed=False, reason="forbidden", saved_s=None)
        for pair in pinned:
            verdicts[pair] = verdicts[pair]._replace(reason=f"pinned; {verdicts[pair].reason}")
        taken = {at for pair in pinned for at in pair}
        chosen = best_pairs({pair: verdict for pair, verdict in verdicts.items() if taken.isdisjoint(pair)})
        return Pairs(
            self._device.kind,
            names,
            verdicts,
            [*pinned, *chosen],
            pairing.pinned.keys(),
            lambda pairs: self._least_limits(pairs, forbidden),
            self.estimates,
        )

    def checked_pins(self, pairing: Pairing) -> list[tuple[int, int]]:
        """Return the pinned pairs, as positions in the batch.

        Raises:
            InputError: If one is refused. A pin only chooses among the pairs that keep the limits.
        """
        pinned = [(self._at[a], self._at[b]) for a, b in pairing.pinned.items() if self._at[a] < self._at[b]]
        for (i, j), verdict in self._judged(self._jobs, pinned).items():
            if not verdict.allowed:
                raise InputError(
                    f"Cannot pin {self._jobs[i].name!r} and {self._jobs[j].name!r}: {verdict.reason}."
                )
        return pinned

    def _judged(
        self, jobs: Sequence[Candidate], pairs: Sequence[tuple[int, int]]
    ) -> dict[tuple[int, int], Verdict]:
        """Return a verdict on each pair, also refusing those that the jobs' own options rule out."""
        verdicts = judge_pairs(jobs, pairs, self._predictor, self._device, self._free)
        if verdicts and any(job.alone or job.after or job.objective for job in self._batch):
            before = ancestors(self._batch)
            for pair in verdicts:
                for a, b in permutations(self._batch[at] for at in pair):
                    if a.alone or b.name in before[a.name]:
                        why = "runs alone" if a.alone else f"comes after {b.name}"
                        verdicts[pair] = Verdict(False, f"{a.name} {why}")
                    elif a.objective:
                        verdicts[pair] = Verdict(
                            False, f"{a.name} is a service: a job may join it once it runs"
                        )
        return verdicts

    def _least_limits(self, pairs: Sequence[tuple[int, int]], forbidden: set[tuple[int, int]]) -> list[float]:
        """Return the lowest of `LIMITS` that would allow each pair, or NaN where none would."""
        from tensorshare.scheduling.budget.least_limits import least_limits

        # A pair that is refused even with no limit is refused for another reason, and has no least limit.
        unlimited = [job._replace(budget=job.budget._replace(limit=math.inf)) for job in self._jobs]
        verdicts = self._judged(unlimited, pairs)
        possible = [pair for pair in pairs if verdicts[pair].allowed and pair not in forbidden]
        both_ways = [
            (unlimited[a].workload, unlimited[b].workload) for pair in possible for a, b in (pair, pair[::-1])
        ]
        uppers = [e.upper or math.inf for e in self._predictor.predict(self._device.kind, both_ways)]
        bounds = list(zip(uppers[::2], uppers[1::2], strict=True))
        found = least_limits([job.budget.remaining_s for job in unlimited], possible, bounds, LIMITS)
        by_pair = dict(zip(possible, found, strict=True))
        return [by_pair.get(pair, math.nan) for pair in pairs]
