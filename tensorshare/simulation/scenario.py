"""A trace, a truth and a predictor, checked once and then played any number of times."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from tensorshare.core.arguments import check_count, check_flag, check_limit, check_positive
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.power import power_of
from tensorshare.core.queue import PAIR, Task, check_size_limit, size_limit
from tensorshare.datasets.tables.measurements import Measurements, Pair, checked
from tensorshare.datasets.traces.reading import read_arrivals
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.policies import WITHOUT_PREDICTIONS
from tensorshare.scheduling.policies.custom import name_of, policy_of
from tensorshare.simulation import groups
from tensorshare.simulation.beliefs import Beliefs, Oracle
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
        self._beliefs = None if predictor is None else Beliefs(predictor, truth)
        if self._beliefs and self._beliefs.device.casefold() != truth.device.casefold():
            self._notes.append(
                f"The predictor is for {self._beliefs.device}, and the truth is from {truth.device}."
            )
            warn_caller(self._notes[-1])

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
        in_order = sorted(jobs, key=lambda job: job.task.submitted_at)
        services, caveats = {number for number, job in enumerate(in_order) if job.service}, []
        if unknown := self._loads.unknown:
            caveats.append(
                f'"{name}" takes {len(unknown):,} workloads with no gpu_util_pct in the table, such as '
                f"{unknown[0]!r}, to be fully busy. Give their series."
            )
        if name == GPUCOLO and jobs and not services:
            caveats.append(f'"{name}" shares only with services. Mark some in the trace\'s column service.')
        for text in caveats:
            warn_caller(text)
        needed = services if name == GPUCOLO else None
        return Packer(PACKERS[name], self._loads, needed, self._world.true_workload), caveats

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
        predictor = self._predictor(world, name, Random(f"profiles {seed}"))
        if devices < self.most_workers:
            raise InputError(
                f"The trace has a job of {self.most_workers:,} workers, so devices={devices} is too few."
            )
        suspendable = name not in ("tensorshare", ORACLE) if self._suspendable is None else self._suspendable
        policy = "tensorshare" if name == ORACLE else policy
        most = size_limit(policy, self._max_jobs)
        jobs = self._jobs(float(max_slowdown), most, bool(suspendable), Random(f"workloads {seed}"))
        refit, model = None, self._beliefs.model if self._beliefs else None
        if name not in (*WITHOUT_PREDICTIONS, *SIMULATED_ONLY) and (model or self._beliefs is None):
            refit = Refitter(predictor, world.device_kind, self._truth.families, model)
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

    def _jobs(self, max_slowdown: float, most: int, suspendable: bool, random: Random) -> list[SimulatedJob]:
        jobs, workloads = [], self._world.workloads
        for number, arrival in self._arrivals:
            workload = _key(arrival.job or random.choice(self._singles), arrival.workers)
            steps = arrival.steps if arrival.job else None
            steps = int(steps or max(1, round((arrival.duration_s or 0.0) / workloads[workload].step_s)))
            name, limit = arrival.name or f"{workload} #{number}", arrival.max_slowdown or max_slowdown
            options: dict[str, Any] = {
                "workers": arrival.workers,
                "owner": arrival.owner,
                "max_jobs_per_device": most,
            }
            task = Task(0, name, workload, limit, steps, (), "", arrival.arrival_s, **options)
            jobs.append(SimulatedJob(task, suspendable, bool(arrival.service)))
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

    def _predictor(self, world: World, name: str, random: Random) -> SlowdownPredictor:
        """Return the predictor that the scheduler starts with under the named policy.

        If the user gave none, there are no profiles either: each workload's first job is profiled in place.
        """
        if name == ORACLE:
            return Oracle(world, random)
        if self._beliefs:
            return self._beliefs.predictor(world, random)
        return SlowdownPredictor(stand_ins=world.ranks)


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
