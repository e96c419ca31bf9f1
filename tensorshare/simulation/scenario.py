"""A trace, a truth and a predictor, checked once and then played any number of times."""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from tensorshare.core.arguments import check_count, check_flag, check_limit, check_positive
from tensorshare.core.errors import InputError
from tensorshare.core.power import power_of
from tensorshare.core.queue import MOST_JOBS_PER_DEVICE, PAIR, check_size_limit, size_limit
from tensorshare.core.records import Estimate, OomPair, Profile, Timing
from tensorshare.datasets.tables.measurements import Measurements, Pair, checked
from tensorshare.datasets.traces.reading import read_arrivals
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.groups import DEVIATIONS
from tensorshare.prediction.learning.model import Model
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.policies import WITHOUT_PREDICTIONS
from tensorshare.scheduling.policies.custom import name_of, policy_of
from tensorshare.simulation import groups
from tensorshare.simulation.loads import Given, Loads
from tensorshare.simulation.loop import play
from tensorshare.simulation.packers import GPUCOLO, PACKERS, Packer
from tensorshare.simulation.refitting import Refitter
from tensorshare.simulation.result import Setting, Simulation
from tensorshare.simulation.world import SimulatedJob, Workload, World, imperfections_of

ORACLE = "oracle"
SIMULATED_ONLY = (ORACLE, *PACKERS)
MOST_DEVICES = 10_000
# A trace with services runs only under these policies, which never pause or suspend a job.
_WITH_SERVICES = ("dedicated", "blind", *PACKERS)


def check_setting(policy: object, devices: object, max_slowdown: object, seed: object) -> None:
    """Raise `InputError` unless these are a valid policy, number of devices, limit and seed."""
    name_of(policy, SIMULATED_ONLY)
    check_count(most=MOST_DEVICES, devices=devices)
    check_limit(max_slowdown)
    check_count(least=0, seed=seed)


class Scenario:
    """A checked trace, truth table and predictor, ready to be simulated under any setting.

    The arguments are those of `ts.simulate`. The length of a scenario is its number of jobs.

    Attributes:
        most_workers: The workers of the largest job, and so the fewest devices that can run the trace.
    """

    def __init__(
        self,
        trace: Any,
        truth: Measurements,
        predictor: object,
        hide_lengths: bool,
        imperfect: object,
        poll_s: float,
        suspendable: bool | None,
        per_machine: int,
        given: Given,
        power_w: object,
        max_jobs_per_device: int | None,
    ) -> None:
        check_size_limit(max_jobs_per_device)
        self._max_jobs = max_jobs_per_device
        check_count(most=MOST_DEVICES, per_machine=per_machine)
        if suspendable is not None:
            check_flag(suspendable=suspendable)
        self._suspendable = suspendable
        if poll_s != math.inf:
            check_positive(poll_s=poll_s)
        self._hide_lengths, self._poll_s = bool(hide_lengths), poll_s
        self._world = replace(_world(checked(truth), imperfect, int(per_machine)), power=power_of(power_w))
        arrivals, origin = read_arrivals(trace)
        self._notes = [
            f"Jobs from {origin}. Speeds replayed from measurements on {truth.device}. {truth.credit}".strip()
        ]
        self._arrivals = []
        for number, arrival in enumerate(arrivals, 1):
            where = f"{origin}, job {number}: "
            job = arrival.job and truth.jobs[truth.names.row(arrival.job, where)]
            if job and job not in self._world.workloads:
                raise InputError(f"{where}{job!r} has no steps_per_s in the truth table.")
            if arrival.service and arrival.workers > 1:
                raise InputError(f"{where}a service has one worker, not {arrival.workers}.")
            self._arrivals.append((number, arrival._replace(job=job)))
        self._singles = list(self._world.workloads)
        self._truth, self._given = truth, given
        if any(argument is not None for argument in given):
            self._world = replace(self._world, overflow=self._loads.overflow)
        self.most_workers = max((arrival.workers for arrival in arrivals), default=1)
        if self.most_workers > 1:
            self._add_multi_worker_jobs(truth)
        if any(arrival.job is None for _, arrival in self._arrivals):
            self._notes.append("Jobs that name no workload were each given one of the table's at random.")
        if unknown := len(truth.jobs) ** 2 - len(truth.slowdowns) - Counter(truth.fits.values())[False]:
            self._notes.append(f"{unknown:,} ordered pairs are not measured in the table, and never share.")
        self._model, self._families = predictor if isinstance(predictor, Model) else None, truth.families
        self._estimates: dict[Pair, Estimate] | None = None
        self._known_unfit: list[Pair] = []
        if predictor is not None:
            self._estimates, self._known_unfit = self._read_predictor(predictor, truth)

    def __len__(self) -> int:
        return len(self._arrivals)

    @functools.cached_property
    def _loads(self) -> Loads:
        named = dict.fromkeys(arrival.job for _, arrival in self._arrivals)
        return Loads(
            self._truth, [job for job in self._singles if job in named or None in named], self._given
        )

    def _packer(self, name: str, jobs: Sequence[SimulatedJob]) -> tuple[Packer, list[str]]:
        """Return the named packing policy, and the warnings that it gave about what its input lacks."""
        in_order = sorted(jobs, key=lambda job: job.arrival_s)
        services, caveats = {number for number, job in enumerate(in_order) if job.service}, []
        if unknown := self._loads.unknown:
            caveats.append(
                f'"{name}" takes {len(unknown):,} workloads with no gpu_util_pct in the table, such as '
                f"{unknown[0]!r}, to be fully busy. Give their series."
            )
        if name == GPUCOLO and jobs and not services:
            caveats.append(f'"{name}" shares only with services. Mark some in the trace\'s column service.')
        for text in caveats:
            warnings.warn(text, stacklevel=4)
        return Packer(PACKERS[name], self._loads, services if name == GPUCOLO else None), caveats

    def _add_multi_worker_jobs(self, truth: Measurements) -> None:
        """Add a workload to the world for each size of multi-worker job, with its speed and slowdowns."""
        parallel = [arrival for _, arrival in self._arrivals if arrival.workers > 1]
        workloads, ranks = dict(self._world.workloads), {}
        for job, workers in {
            (j, a.workers): None for a in parallel for j in ([a.job] if a.job else self._singles)
        }:
            speeds = {1: 1 / workloads[job].step_s} | {n: s for (j, n), s in truth.scaled.items() if j == job}
            nearest = max(count for count in speeds if count <= workers)
            step_s = nearest / (workers * speeds[nearest])
            workloads[_key(job, workers)] = workloads[job]._replace(step_s=step_s)
            ranks[_key(job, workers)] = job
        sizes = [
            pair
            for count in {a.workers for a in parallel}
            for pair in ((count, count), (count, 1), (1, count))
        ]

        def with_multi_worker(pair: Pair) -> list[Pair]:
            keys = [(_key(pair[0], m), _key(pair[1], n)) for m, n in sizes]
            return [pair, *(each for each in keys if workloads.keys() >= set(each))]

        slowdowns = {each: s for pair, s in self._world.slowdowns.items() for each in with_multi_worker(pair)}
        unfit = frozenset(each for pair in self._world.unfit for each in with_multi_worker(pair))
        self._world = replace(self._world, workloads=workloads, slowdowns=slowdowns, unfit=unfit, ranks=ranks)
        self._notes.append(
            f"{len(parallel):,} jobs have several workers, on machines of {self._world.per_machine} devices. "
            "No pair with such a job is measured: each rank is assumed to be slowed as the job is on one "
            "device, and the slowest sets the pace."
        )
        if assumed := sum(
            bool(a.job and a.steps) and (a.job, a.workers) not in truth.scaled for a in parallel
        ):
            self._notes.append(
                f"{assumed:,} of them have no measured speed on that many, and are taken to scale evenly "
                "from the most that have one."
            )

    def _warn(self, text: str) -> None:
        self._notes.append(text)
        warnings.warn(text, stacklevel=4)

    def _read_predictor(
        self, predictor: object, truth: Measurements
    ) -> tuple[dict[Pair, Estimate], list[Pair]]:
        """Return the predictor's estimates, and the pairs that it knows not to fit."""
        if isinstance(predictor, Model):
            predictor = predictor.predict(job for job in truth.jobs if job in predictor.table.families)
        if not isinstance(predictor, Estimates):
            raise InputError(
                f"predictor must be a model, what predict returns, or None, not {type(predictor).__name__}."
            )
        if predictor.device.casefold() != truth.device.casefold():
            self._warn(f"The predictor is for {predictor.device}, and the truth is from {truth.device}.")
        estimates = {pair: e for pair, e in predictor.by_pair().items() if truth.families.keys() >= set(pair)}
        if not estimates:
            raise InputError("The predictor knows none of the truth table's jobs by name.")
        return estimates, predictor.unfit_pairs()

    def play(
        self, policy: Any, devices: int, max_slowdown: float, seed: int, on_end: Callable[[], object]
    ) -> Simulation:
        """Simulate the trace under one setting, and call `on_end` as each job ends.

        Raises:
            InputError: The devices are too few for the largest job, or the policy cannot run services.
            PolicyError: The policy fails, or leaves jobs waiting or paused for ever.
        """
        name, seed = name_of(policy, SIMULATED_ONLY), int(seed)
        world = replace(self._world if name in PACKERS else self._with_memory(), controlled=name == GPUCOLO)
        world = _misread(world, Random(f"utilisation {seed}"))
        predictor = self._predictor(world, name == ORACLE, Random(f"profiles {seed}"))
        if devices < self.most_workers:
            raise InputError(
                f"The trace has a job of {self.most_workers:,} workers, so devices={devices} is too few."
            )
        suspendable = name not in ("tensorshare", ORACLE) if self._suspendable is None else self._suspendable
        policy = "tensorshare" if name == ORACLE else policy
        options = {
            "suspendable": bool(suspendable),
            "max_jobs_per_device": size_limit(policy, self._max_jobs),
        }
        jobs = self._jobs(float(max_slowdown), options, Random(f"workloads {seed}"))
        refit = None
        if name not in (*WITHOUT_PREDICTIONS, *SIMULATED_ONLY) and (self._model or self._estimates is None):
            refit = Refitter(predictor, world.device_kind, self._families, self._model)
        if name not in _WITH_SERVICES and any(job.service for job in jobs):
            raise InputError(
                f"A trace with services cannot be simulated under {name!r}. "
                f"Choose from: {', '.join(_WITH_SERVICES)}."
            )
        decider, caveats = self._packer(name, jobs) if name in PACKERS else (policy_of(policy), [])
        played = play(
            world,
            jobs,
            decider,
            predictor,
            int(devices),
            seed,
            self._hide_lengths,
            self._poll_s,
            refit.on_arrival if refit else lambda: None,
            on_end,
        )
        setting = Setting(name, int(devices), float(max_slowdown), seed)
        caveats += [groups.NOTE] * (played[1].largest_group > PAIR)
        return Simulation(setting, self._world.device_kind, *played, [*self._notes, *caveats])

    def _jobs(self, max_slowdown: float, options: Mapping[str, Any], random: Random) -> list[SimulatedJob]:
        jobs, workloads = [], self._world.workloads
        for number, arrival in self._arrivals:
            workload = _key(arrival.job or random.choice(self._singles), arrival.workers)
            steps = arrival.steps if arrival.job else None
            steps = int(steps or max(1, round((arrival.duration_s or 0.0) / workloads[workload].step_s)))
            name, limit = arrival.name or f"{workload} #{number}", arrival.max_slowdown or max_slowdown
            job = SimulatedJob(name, workload, steps, arrival.arrival_s, limit, service=bool(arrival.service))
            jobs.append(job._replace(workers=arrival.workers, owner=arrival.owner, **options))
        return jobs

    def _with_memory(self) -> World:
        """Return the world, with each workload's peak memory added if a device's memory was given.

        Profiles then find those peaks.
        """
        world = self._world
        if self._given.device_memory_mib is None:
            return world
        peaks_mib = {name: float(load.memory.max()) for name, load in self._loads.by_workload.items()}
        workloads = {
            name: workload._replace(memory_mib=peaks_mib.get(world.ranks.get(name, name), 0.0))
            for name, workload in world.workloads.items()
        }
        return replace(world, workloads=workloads, memory_mib=self._loads.memory_mib)

    def _predictor(self, world: World, oracle: bool, random: Random) -> SlowdownPredictor:
        """Return the predictor that the scheduler starts with.

        If the user gave none, there are no profiles either: each workload's first job is profiled in place.
        """
        kind = world.device_kind
        if self._estimates is None and not oracle:
            return SlowdownPredictor(stand_ins=world.ranks)
        profiles = [
            Profile(
                name,
                kind,
                1,
                workload.step_s * random.lognormvariate(0, world.imperfections.profile_error),
                busy_share=workload.shown_share,
                host_share=world.imperfections.host_share or None,
                peak_memory_mib=workload.memory_mib,
                workers=1,
                startup_s=workload.startup_s,
            )
            for name, workload in world.workloads.items()
        ]
        if oracle:
            return _Oracle(profiles, world)
        estimates = self._estimates or {}
        measured = [
            Timing(kind, *p, e.slowdown, None)
            for p, e in estimates.items()
            if e.source == "measured" and e.slowdown
        ]
        predictor = SlowdownPredictor(profiles, timings=measured, stand_ins=world.ranks)
        predicted = {p: e for p, e in estimates.items() if e.source == "predicted" and not self._model}
        predictor.adopt({(kind, *pair): estimate for pair, estimate in predicted.items()})
        for pair in self._known_unfit:
            predictor.add(OomPair(kind, *pair))
        return predictor


class _Oracle(SlowdownPredictor):
    """A predictor that knows every slowdown in the truth table, and so needs no margin in pairs.

    Its jobs still meet the devices' noise.
    """

    def __init__(self, profiles: Sequence[Profile], world: World) -> None:
        super().__init__(profiles)
        self._world = world
        self.oom_pairs = {(world.device_kind, *pair) for pair in world.unfit}
        self._truth = {pair: Estimate(s, s, "measured", "the truth") for pair, s in world.slowdowns.items()}

    def predict(self, device_kind: str, pairs: Sequence[tuple[str, str]]) -> list[Estimate]:
        true, unfit = self._world.true_workload, Estimate(None, None, "unknown", "does not fit")
        return [self._truth.get((true(a), true(b)), unfit) for a, b in pairs]

    def predict_group(self, device_kind: str, workload: str, partners: tuple[str, ...]) -> Estimate:
        pairs = self.predict(device_kind, [(workload, partner) for partner in partners])
        if len(pairs) == 1 or not all(pair.slowdown for pair in pairs):
            return min(pairs, key=lambda pair: pair.slowdown or 0.0)
        true = self._world.true_workload
        workload, partners = true(workload), tuple(sorted(map(true, partners)))
        in_pairs = 1 + sum((pair.slowdown or 1.0) - 1 for pair in pairs)
        slowdown = groups.group_slowdown(self._world, workload, partners, in_pairs)
        # The noise of each meeting adds up in a group, where no job can wait the rest out.
        noise = self._world.imperfections.pair_noise * math.hypot(*(pair.slowdown or 1.0 for pair in pairs))
        upper = groups.group_slowdown(self._world, workload, partners, in_pairs + DEVIATIONS * noise)
        return Estimate(slowdown, upper, "measured", "the truth")

    def timed_size(self, device_kind: str, workload: str) -> int:
        return MOST_JOBS_PER_DEVICE


def _misread(world: World, random: Random) -> World:
    """Return the world with each workload's utilisation shown too high or too low."""
    error = world.imperfections.utilisation_error
    shown = {
        name: each._replace(shown_ratio=random.lognormvariate(0, error))
        for name, each in world.workloads.items()
    }
    return replace(world, workloads=shown)


def _key(workload: str, workers: int) -> str:
    return workload if workers == 1 else f"{workload} on {workers}"


def _world(truth: Measurements, imperfect: object, per_machine: int) -> World:
    imperfections = imperfections_of(imperfect)
    workloads = {
        row.job: Workload(1 / row.figures["steps_per_s"], busy and busy / 100, imperfections.startup_s)
        for row in truth.solo
        for busy in [row.figures.get("gpu_util_pct")]
        if "steps_per_s" in row.figures
    }
    if not workloads:
        raise InputError("No job in the truth table has a steps_per_s.")
    return World(
        truth.device,
        workloads,
        {pair: max(1.0, s) for pair, s in truth.slowdowns.items()},
        imperfections,
        per_machine,
        unfit=frozenset(each for pair, fits in truth.fits.items() if not fits for each in (pair, pair[::-1])),
    )
