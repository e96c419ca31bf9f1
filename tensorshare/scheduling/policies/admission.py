"""Decides which jobs the "tensorshare" policy starts, and beside which partners."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from tensorshare.core.memory import Memory
from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan
from tensorshare.scheduling.budget.feasibility import Side, can_share_throughout
from tensorshare.scheduling.policies.device_sets import placed_in
from tensorshare.scheduling.policies.overtaking import Overtaking
from tensorshare.scheduling.policies.placing import (
    LOOK_AGAIN_S,
    MOST_KINDS,
    Host,
    devices_beside,
    fill_idle,
    hosts,
    pair_up,
)
from tensorshare.scheduling.policies.trials import Trials, judge_trial, pair_estimates
from tensorshare.scheduling.selection import (
    WORTHWHILE,
    Candidate,
    Verdict,
    best_pairs,
    bound,
    judge,
    judge_pairs,
    likely_throughput,
)

MOST_MATCHED = 12  # On a single device, a queue of up to this many jobs is paired by an exact matching.


class Admission:
    """Fills the idle devices, and then gives each job that runs alone the partner that gains the most."""

    def __init__(self, trials: Trials, overtaking: Overtaking) -> None:
        self._trials, self._overtaking = trials, overtaking
        # By address, this has the host for which a partner was last sought, and when.
        self._looked: dict[str, tuple[int, float]] = {}

    def decide(self, view: ClusterView, placed: Plan) -> Plan:
        """Return the jobs to start now, including those that `placed` already starts."""
        plan = fill_idle(view, "alone", _first_to_profile(view), placed)
        seeking_partner = [
            h for h in hosts(view, plan) if not _join_pinned(view, h, plan) and self._due(view, h)
        ]
        if not seeking_partner or len(plan) == len(view.waiting):
            return plan
        verdicts: dict[tuple[str, int], Verdict] = {}
        risky: set[tuple[str, int]] = set()
        self._overtaking.look(view, plan)
        rates: dict[tuple[str, str, str], float] = {}
        hosting: dict[int, Candidate] = {}

        def ceiling(host: Host, task: Task) -> float | None:
            pair = (host.device.info.kind, host.task.workload, task.workload)
            if pair not in rates:
                rates[pair] = likely_throughput(*pair_estimates(view, host.device, host.task, task))
            # The present guests have already paid for slowing the host, so a further one may gain more.
            if host.guests:
                return 1.0
            return rates[pair] - 1 if rates[pair] >= WORTHWHILE else None

        def gain(host: Host, task: Task) -> float | None:
            device = host.device
            running = hosting.get(host.task.id) or hosting.setdefault(
                host.task.id, candidate(view, device, host.task, host)
            )
            newcomer = candidate(view, device, task)
            outlasts = (newcomer.budget.remaining_s or math.inf) > (running.budget.remaining_s or 0.0)
            if task.resume_state or (
                outlasts and not self._overtaking.may_outlast(view, device.address, task)
            ):
                return None
            if host.guests and not _all_can_share(view, host, running, task, newcomer):
                return None
            key, estimates = (device.address, task.id), pair_estimates(view, device, host.task, task)
            verdict = judge(running, newcomer, *estimates, device.free)
            if not verdict.allowed and (
                trial := judge_trial(view, running, newcomer, *estimates, device.free)
            ):
                verdict = trial
                risky.add(key)
            verdicts[key] = verdict
            allowed = verdict.allowed and self._trials.may_begin(
                view, device, (host.task, task), key in risky
            )
            return verdict.gain if allowed else None

        # On several devices, two waiting jobs that suit each other may never find one free together.
        if len(view.by_address) == 1 and len(view.waiting) <= MOST_MATCHED:
            [host] = seeking_partner
            options = [
                task
                for task in view.waiting
                if task.id not in plan and view.fit(host.device, host.task, task)
            ]
            allowed = {
                task.id: verdicts[host.device.address, task.id]
                for task in options
                if gain(host, task) is not None
            }
            chosen = dict.fromkeys(_matched(view, host, allowed, plan), host)
        else:
            chosen = pair_up(view, plan, seeking_partner, gain, ceiling, unequal=True)
        for job, host in chosen.items():
            address, partner = host.device.address, view.waiting.get(job)
            assert partner is not None
            trial = (view, host.device, (host.task, partner), (address, job) in risky)
            if not self._trials.may_begin(*trial):  # Another device has just chosen the same.
                del plan[job]
                continue
            self._trials.begin(*trial)
            self._overtaking.add(1)
            why = verdicts[address, job].reason
            plan[job] = replace(plan.get(job, Placement(address)), reason=f"beside {host.task.name}: {why}")
            if host.budget is None:
                plan[host.task.id] = replace(plan[host.task.id], reason=f"beside {partner.name}: {why}")
        return plan

    def _due(self, view: ClusterView, host: Host) -> bool:
        job, at = self._looked.get(host.device.address, (None, 0.0))
        if view.arrived or job != host.task.id or view.now >= at + LOOK_AGAIN_S:
            if host.fresh:
                self._looked[host.device.address] = (host.task.id, view.now)
            return True
        return False


def _join_pinned(view: ClusterView, host: Host, plan: Plan) -> bool:
    """Start a job's pinned partner with it. A pin does not override a refusal."""
    device, partner = host.device, None if host.task.pinned is None else view.waiting.get(host.task.pinned)
    if partner is None or host.budget is not None or not (addresses := devices_beside(view, host, partner)):
        return False
    a, b = (candidate(view, device, task) for task in (host.task, partner))
    if not judge(a, b, *view.estimates(device, host.task, partner), device.free).allowed:
        return False
    for task, other, where in ((host.task, partner, host.addresses), (partner, host.task, addresses)):
        plan[task.id] = placed_in(where, f"beside {other.name}: pinned")
    return True


def _all_can_share(
    view: ClusterView, host: Host, running: Candidate, task: Task, newcomer: Candidate
) -> bool:
    """Tell whether a host, its guests and a newcomer all keep their limits without any pause.

    A pause of the host for one guest would upset another's plan, so with several guests none may need one. At
    worst each guest delays the host at different moments, and their delays add up.
    """
    total = 1.0
    for guest, budget in [(task, newcomer.budget), *((job.task, job.budget) for job in host.guests)]:
        of_host, of_guest = view.estimates(host.device, host.task, guest)
        total += (of_host.upper or math.inf) - 1
        if not can_share_throughout(bound(budget, of_guest)):
            return False
    return can_share_throughout(Side(running.budget, total))


def _first_to_profile(view: ClusterView) -> Iterator[Task]:
    """Yield one job of each unprofiled workload that has several jobs waiting.

    These go first, because no job of such a workload can share until one has run.
    """
    if len(view.waiting) < 2:
        return
    kinds = {device.info.kind for device in view.by_address.values()}
    started = {job.task.workload for device in view.by_address.values() for job in device.jobs}
    for oldest, shortest in islice(view.waiting.heads(), MOST_KINDS):
        workload = oldest.workload
        if (
            workload not in started
            and oldest.workers == 1
            and view.waiting.count_like(oldest) > 1
            and not any(view.predictor.profile(k, workload) for k in kinds)
        ):
            started.add(workload)
            yield shortest


def _matched(view: ClusterView, host: Host, allowed: dict[int, Verdict], taken: Plan) -> list[int]:
    """Return the id of `host`'s partner, if it has one, in the best matching of it and the whole queue."""
    if not allowed:
        return []
    queue = [task for task in view.waiting if task.id not in taken]
    pairs = [
        (i, j) for i, j in combinations(range(len(queue)), 2) if view.fit(host.device, queue[i], queue[j])
    ]
    jobs = [candidate(view, host.device, task) for task in queue]
    verdicts = judge_pairs(jobs, pairs, view.predictor, host.device.info, host.device.free)
    verdicts |= {(at, len(queue)): allowed[task.id] for at, task in enumerate(queue) if task.id in allowed}
    return [queue[at].id for at, other in best_pairs(verdicts) if other == len(queue)]


def candidate(view: ClusterView, device: DeviceView, task: Task, host: Host | None = None) -> Candidate:
    """Describe a job for `judge`: a waiting one, or else the one that is `host`."""
    profile = view.predictor.profile(device.info.kind, task.workload)
    fresh = Candidate.fresh(task.name, task.workload, profile, task.max_slowdown, task.steps, task.workers)
    if host is None or host.budget is None:
        return fresh
    [job] = device.jobs
    memory = Memory.needed_by(profile, job.memory_mib)
    slowed = max((view.estimates(device, task, g.task)[0].slowdown or 1.0 for g in host.guests), default=1.0)
    stepping = job.first_step_at is not None
    return fresh._replace(budget=host.budget, memory=memory, stepping=stepping, slowed=slowed)
