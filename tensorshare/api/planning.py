"""The planning of a batch before it runs: its jobs' lengths, their estimates, the pairs and a forecast."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from tensorshare.api.results.estimate import TimeEstimate, alone_s
from tensorshare.api.results.pairs import LIMITS, Pairs
from tensorshare.core.batch_checks import ancestors
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job, with_learned_steps
from tensorshare.core.lengths import AGREE_WITHIN
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.pairing import NO_RULES, Pairing
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.prediction.assembly import LearnedEstimates
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.predictor import PairKey, SlowdownPredictor
from tensorshare.runtime.cluster import survey
from tensorshare.runtime.hardware import occupancy
from tensorshare.runtime.store import Store
from tensorshare.scheduling.policies import custom
from tensorshare.scheduling.selection import Candidate, Verdict, best_pairs, judge_pairs

if TYPE_CHECKING:  # These modules need numpy and scipy, which profiling and running do not.
    from tensorshare.api.learning import LabTables
    from tensorshare.simulation.comparison import Comparison

MOST_JOBS_COMPARED = 1000  # There is a limit since `predict` and `select_pairs` have a row for every pair.
MOST_WORKLOADS_MODELLED = 100  # A run's further workloads are paired on the prior, without the model.

# This has the run, the workloads, and whether each had a profile, when a store's estimates were last made.
_estimated = WeakKeyDictionary[Store, set[tuple[int, str, bool]]]()


def by_kind(devices: Sequence[DeviceInfo]) -> dict[str, list[DeviceInfo]]:
    """Group devices by their kind, since figures carry over only within one."""
    return {first.kind: [device for device in devices if device.kind == first.kind] for first in devices}


def check_comparable(batch: Sequence[Job]) -> None:
    """Raise `InputError` if there are too many jobs for a table of all their pairs."""
    if len(batch) > MOST_JOBS_COMPARED:
        raise InputError(
            f"{len(batch):,} jobs are too many to compare pair by pair; the limit is {MOST_JOBS_COMPARED:,}. "
            "lab.run has no such limit."
        )


def refuse_services(batch: Sequence[Job], call: str) -> None:
    """Raise `InputError` if a job is a service. `call` names the method of `Lab` that takes none."""
    for job in (job for job in batch if job.objective):
        raise InputError(f"{job.name!r} is a service, and lab.{call} is for jobs with steps. Leave it out.")


def tables(store: Store, device: DeviceInfo, predictor: SlowdownPredictor | None = None) -> "LabTables":
    """Return the lab's measurements on a kind of device. This raises ImportError without numpy and scipy."""
    from tensorshare.api.learning import LabTables

    return LabTables(store, predictor or store.measurements.predictor(), device)


def learned_for(store: Store, device: DeviceInfo, workloads: Sequence[str]) -> LearnedEstimates:
    """Return the lab's estimates for every pair of these workloads on a kind of device."""
    predictor = store.measurements.predictor()
    return LearnedEstimates(
        predictor, device.kind, workloads, lambda keys: tables(store, device, predictor).model_of(keys)
    )


def estimates_for_queue(
    store: Store, devices: Sequence[DeviceInfo], batch: Sequence[Job], run: int | None = None
) -> dict[PairKey, Estimate]:
    """Return the estimates that a supervisor needs for a batch, which may also meet the jobs in the queue.

    Args:
        run: The run to which the batch is added, if any. That may happen job by job, and fitting a model
            takes half a second. So it gets new estimates only for a new workload or a new profile.
    """
    if len(batch) + store.open_count() < 2:
        return {}
    workloads = _modelled([*(job.profile_key for job in batch), *store.open_workloads()])
    if run is not None:
        profiled = {key for kind in by_kind(devices) for key in store.measurements.paces(kind)}
        asked = {(run, key, key in profiled) for key in workloads}
        if asked <= _estimated.get(store, set()):
            return {}
        _estimated[store] = asked
    estimates: dict[PairKey, Estimate] = {}
    for device, *_ in by_kind(devices).values():
        estimates |= learned_for(store, device, workloads).learned
    return estimates


def _modelled(workloads: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(workloads))[:MOST_WORKLOADS_MODELLED]


def free_memory(store: Store, device: DeviceInfo) -> Memory:
    """Return the memory of a device that other programs leave to the lab's jobs."""
    if device.cluster:
        return Memory(survey.available_mib(device, store.folder, store.running()))
    return occupancy.free_memory(device, store.folder, store.running())


def check_pins(store: Store, device: DeviceInfo, batch: Sequence[Job], pairing: Pairing) -> None:
    """Raise `InputError` if a pinned pair may not share."""
    if pinned := [job for job in batch if job.name in pairing.pinned]:
        Planner(store, device, batch, modelled=pinned).checked_pins(pairing)


def forecast(
    store: Store,
    devices: Sequence[DeviceInfo],
    batch: Sequence[Job],
    policies: Sequence[Any],
    pairing: Pairing,
    max_jobs_per_device: int | None,
) -> "Comparison":
    """Simulate a batch under each policy on devices of one kind, taking the lab's estimates as true."""
    from tensorshare.simulation.forecast import forecast as simulate

    refuse_services(batch, "forecast")
    for policy in policies:
        custom.name_of(policy)
    device, batch = devices[0], with_totals(store, batch)
    check_pins(store, device, batch, pairing)
    predictor = learned_for(store, device, _modelled(job.profile_key for job in batch)).predictor
    paces, free = store.measurements.paces(device.kind), free_memory(store, device)
    return simulate(batch, policies, predictor, paces, devices, free, pairing, max_jobs_per_device)


def estimate(
    store: Store, devices: Sequence[DeviceInfo], batch: Sequence[Job], max_jobs_per_device: int | None
) -> TimeEstimate:
    """Say how long the profiled jobs of a batch will take on devices of one kind, shared and in turn."""
    batch, paces = with_totals(store, batch), store.measurements.paces(kind := devices[0].kind)
    if not (known := [job for job in batch if alone_s(job, paces) and not job.objective]):
        return TimeEstimate(batch, paces, (), kind, ())
    played = forecast(store, devices, known, ["tensorshare", "dedicated"], NO_RULES, max_jobs_per_device)
    times = [result.summary()["makespan_s"] for result in played.results]
    return TimeEstimate(batch, paces, times, kind, played.notes[1:])


def with_totals(store: Store, batch: Sequence[Job]) -> list[Job]:
    """Return `with_lengths`, with the totals that dry runs have shown for the other jobs.

    A job may stop before its total, so that is good for a forecast, but not for holding a limit.
    """
    batch = with_lengths(store, batch)
    totals = {key: store.past.shown_steps(key) for key in {job.profile_key for job in batch if not job.steps}}
    return [job if job.steps else replace(job, steps=totals[job.profile_key]) for job in batch]


def with_lengths(store: Store, batch: Sequence[Job]) -> list[Job]:
    """Return the batch, with `steps` filled in from earlier runs for the jobs that have none.

    Such a job gets the fewest steps of its workload's last three runs, if those agree. A single run counts
    only if it had the same command, folder and `env`, since the next job of a sweep may well be shorter.
    """
    earlier = {
        key: store.past.lengths(key, 3) for key in {job.profile_key for job in batch if job.steps is None}
    }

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
    """The judge of a batch's pairs on one kind of device.

    Args:
        modelled: The jobs whose pairs will be asked about. The default is the whole batch.
    """

    def __init__(
        self, store: Store, device: DeviceInfo, batch: Sequence[Job], modelled: Sequence[Job] = ()
    ) -> None:
        self._device, self._free = device, free_memory(store, device)
        self._learned = learned_for(store, device, [job.profile_key for job in modelled or batch])
        self._predictor = self._learned.predictor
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
        if verdicts and any(job.alone or job.after or job.stage or job.objective for job in self._batch):
            before = ancestors(self._batch)
            for pair in verdicts:
                for a, b in permutations(self._batch[at] for at in pair):
                    if a.alone or b.name in before[a.name] or (b.stage and b.stage.precedes(a.stage)):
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
