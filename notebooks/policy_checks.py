"""Checks for the exercises in 04-writing-a-policy.ipynb.

Each check simulates a policy on many seeded workloads, and judges every plan that the policy makes. If a
workload shows a fault, it is cut down for as long as a fault remains, and what is left is the hint.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple

import pandas as pd
import policy_solutions

import tensorshare as ts

WORKLOADS = 40  # Each check tries this many.

truth = ts.datasets.bundled(llms=True)
estimates = ts.fit(truth.hold_out(["gpt", "lora", "gan"]), model="completion").predict()
trace = ts.synthetic_trace(60, load=3, median_s=1800, seed=1)
bold = policy_solutions.bold
_STEPS_PER_S = truth.solo_frame().set_index("job").steps_per_s

Plan = dict[int, ts.Placement]
Policy = Callable[[Any], Plan]
Referee = Callable[[Any, Plan], Iterator[str]]  # It yields the faults of the plan that was made for a view.


class Arrival(NamedTuple):
    """One job of a case, as a row of a trace. `duration_s` is its time alone."""

    name: str
    job: str
    arrival_s: int
    duration_s: int
    max_slowdown: float


@dataclass(frozen=True)
class Case:
    """A small workload on which to try a policy.

    Attributes:
        profiled: Whether anything is known of the jobs.
        unbounded: The workloads whose own slowdowns have an estimate but no upper bound.
    """

    jobs: tuple[Arrival, ...]
    devices: int
    profiled: bool = True
    unbounded: frozenset[str] = frozenset()

    def smaller(self) -> Iterator["Case"]:
        """Yield each case that has one job fewer, and the one that has a device fewer."""
        if len(self.jobs) > 1:
            for jobs in itertools.combinations(self.jobs, len(self.jobs) - 1):
                yield replace(self, jobs=jobs)
        if self.devices > 1:
            yield replace(self, devices=self.devices - 1)

    def __str__(self) -> str:
        jobs = pd.DataFrame(self.jobs)
        jobs["steps"] = (jobs.duration_s * jobs.job.map(_STEPS_PER_S)).round().astype(int)
        setting = f"on {self.devices} device{'s' * (self.devices > 1)}"
        setting += "" if self.profiled else ", with no job profiled beforehand"
        return f"{setting}:\n{jobs.to_string(index=False)}"


class _Unbounded:
    """A predictor that answers as another does, but gives some workloads no upper bound."""

    def __init__(self, predictor: Any, workloads: frozenset[str]) -> None:
        self._predictor, self._workloads = predictor, workloads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor, name)

    def predict(self, kind: str, pairs: Sequence[tuple[str, str]]) -> list[Any]:
        return list(map(self._hidden, (pair[0] for pair in pairs), self._predictor.predict(kind, pairs)))

    def predict_group(self, kind: str, workload: str, partners: Sequence[str]) -> Any:
        return self._hidden(workload, self._predictor.predict_group(kind, workload, partners))

    def _hidden(self, workload: str, estimate: Any) -> Any:
        return replace(estimate, upper=None) if workload in self._workloads else estimate


def shortest_first(policy: Policy) -> None:
    """Check exercise 1: each idle device gets the shortest waiting job, and no two jobs share."""
    _check(policy, _order_faults, [_case(seed, limits=[1.3]) for seed in range(WORKLOADS)])


def within_bounds(policy: Policy) -> None:
    """Check exercise 2: two jobs share if, and only if, each one's upper bound is within its own limit."""
    cases = [_case(seed, limits=[1.05, 1.1, 1.2, 1.3, 1.5, 2, 3]) for seed in range(WORKLOADS)]
    unprofiled = [replace(case, jobs=case.jobs[:3], profiled=False) for case in cases[:2]]
    # Only every other job has a bound here, so that an unknown one is tried on each side of a pair.
    loose = [_case(seed, limits=[3]) for seed in range(2, 8)]
    mixed = [replace(case, unbounded=frozenset(job.job for job in case.jobs[::2])) for case in loose]
    _check(policy, _pairing_faults, cases[8:] + unprofiled + mixed)


def guard(pauses: Policy) -> None:
    """Check exercise 3: every limit holds, and no job is paused for a partner that has slack to spare.

    The check admits the pairs itself, and only those in which the right pauses can keep both limits.
    """
    admit = policy_solutions.sharing(policy_solutions.one_can_wait)

    def policy(view: Any) -> Plan:
        plan = pauses(view)
        return {**admit(view), **plan} if isinstance(plan, Mapping) else plan

    policy.__name__ = "guard"
    cases = [_case(seed, limits=[1.2, 1.3, 1.5]) for seed in range(WORKLOADS)]
    _check(policy, _pausing_faults, cases, limits_count=True)


def solution(exercise: int) -> Policy:
    """Return the policy that solves exercise 1, 2 or 3, under the name "solution 1" and so on."""
    solved = policy_solutions
    decide = {1: solved.shortest_first, 2: solved.sharing(solved.within_bounds), 3: solved.guarded}[exercise]

    def policy(view: Any) -> Plan:
        return decide(view)

    policy.__name__ = f"solution {exercise}"
    return policy


def _case(seed: int, limits: Sequence[float]) -> Case:
    """Draw 4 to 8 jobs for 1 to 3 devices. They take from 1 to 100 minutes, and some arrive late."""
    random = Random(seed)
    arrivals_s = sorted(random.choice([0, 0, random.randrange(0, 1000, 10)]) for _ in range(4 + seed % 5))
    jobs = [
        Arrival(
            name,
            random.choice(truth.jobs),
            arrival_s - arrivals_s[0],
            int(round(60 * 100 ** random.random(), -1)),
            random.choice(limits),
        )
        for name, arrival_s in zip("ABCDEFGH", arrivals_s, strict=False)
    ]
    return Case(tuple(jobs), devices=1 + seed % 3)


def _check(policy: Policy, referee: Referee, cases: Sequence[Case], limits_count: bool = False) -> None:
    """Print the verdict. The hint is the smallest case that any of the first few failures shrinks to."""

    def fault_in(case: Case) -> str | None:
        return _fault(policy, referee, case, limits_count)

    def shrunk(case: Case) -> Case:
        while smaller := next(filter(fault_in, case.smaller()), None):
            case = smaller
        return case

    if failed := list(itertools.islice(filter(fault_in, cases), 3)):
        case = min(map(shrunk, failed), key=lambda case: (len(case.jobs), case.devices))
        print(f"Not yet. {fault_in(case)}\nThe smallest case found, {case}")
    else:
        print(f"Correct, on all {len(cases)} workloads.")


def _fault(policy: Policy, referee: Referee, case: Case, limits_count: bool) -> str | None:
    """Simulate one case on ideal devices, and describe the first thing that went wrong, if any did."""
    faults: list[str] = []

    def watched(view: Any) -> Plan:
        view = view._replace(predictor=_Unbounded(view.predictor, case.unbounded))
        plan = policy(view)
        if isinstance(plan, Mapping) and all(isinstance(to, ts.Placement) for to in plan.values()):
            faults.extend(f"At {view.now:,.0f} s, {fault}" for fault in referee(view, plan))
        return None if faults else plan  # The simulator ends at a result that is not a plan.

    watched.__name__ = getattr(policy, "__name__", "yours")
    trace, known = pd.DataFrame(case.jobs), estimates if case.profiled else None
    try:
        result = ts.simulate(trace, truth, known, case.devices, watched, imperfect=False, progress=False)
    except ts.PolicyError as error:
        return faults[0] if faults else str(error)
    if limits_count and result.summary()["violations"]:
        job = next(result.to_frame().query("slowdown > max_slowdown").itertuples())
        return (
            f"{job.name} ended {job.slowdown:.3f}x slower, over its limit of {job.max_slowdown:g}. "
            f"It shared with {' and '.join(job.partners)}, and was itself paused for {job.paused_s:,.0f} s."
        )
    return None


def _starting(view: Any, plan: Plan, device: Any) -> list[Any]:
    return [job for job in view.waiting if job.id in plan and plan[job.id].device == device.address]


def _order_faults(view: Any, plan: Plan) -> Iterator[str]:
    left = [job for job in view.waiting if job.id not in plan]
    for device in view.devices:
        starting = _starting(view, plan, device)
        names = [job.task.name for job in device.jobs] + [job.name for job in starting]
        if len(names) > 1:
            yield f"{' and '.join(names)} shared a device."
        if left and not names:
            yield f"a device stood idle while {left[0].name} waited."
        for job, other in itertools.product(starting, left):
            if view.length_s(device, other) < view.length_s(device, job) - 1:
                yield f"{job.name} started while {other.name}, which is shorter, waited."


def _pairing_faults(view: Any, plan: Plan) -> Iterator[str]:
    left = [job for job in view.waiting if job.id not in plan]
    for device in view.devices:
        hosts, starting = [job.task for job in device.jobs], _starting(view, plan, device)
        if starting and len(pair := hosts + starting) == 2:
            safe, bounds = _bounds(view, device, *pair)
            if not safe:
                yield f"{pair[1].name} joined {pair[0].name}, though {bounds}."
        for job in left if len(hosts) == 1 and not starting else ():
            safe, bounds = _bounds(view, device, hosts[0], job)
            if safe:
                yield f"{job.name} was not let in beside {hosts[0].name}, though {bounds}."


def _bounds(view: Any, device: Any, host: Any, job: Any) -> tuple[bool, str]:
    """Tell whether both bounds are within their limits, and give the figures in words."""
    both = list(zip(view.estimates(device, host, job), (host, job), strict=True))
    words = [
        f"{task.name}'s bound is {f'{estimate.upper:.3f}' if estimate.upper else 'unknown'} "
        f"with a limit of {task.max_slowdown:g}"
        for estimate, task in both
    ]
    safe = all((estimate.upper or math.inf) <= task.max_slowdown for estimate, task in both)
    return safe, ", and ".join(words)


def _pausing_faults(view: Any, plan: Plan) -> Iterator[str]:
    for device in view.devices:
        paused = [job for job in device.jobs if job.task.id in plan and plan[job.task.id].paused]
        if paused and len(paused) == len(device.jobs):
            names = " and ".join(job.task.name for job in paused)
            yield f"the plan paused {names}, and left the device idle."
        for job, partner in itertools.permutations(device.jobs, 2):
            # A guard may pause early to be safe, but not while half of the partner's allowance is left.
            budget = partner.budget
            allowed_s = (budget.limit - 1) * (budget.done_s + (budget.remaining_s or 0.0))
            if job in paused and budget.slack_s() > allowed_s / 2:
                yield (
                    f"{job.task.name} was paused with {job.budget.slack_s():,.0f} s of slack, though its "
                    f"partner {partner.task.name} still had {budget.slack_s():,.0f} s."
                )
