"""Grows groups beyond a pair, and starts jobs that have no profile beside others."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, cast

from tensorshare.core.queue import PAIR, Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.scheduling.policies.joining import (
    Member,
    Welcome,
    group_outlooks,
    judge_joining,
    likely,
    unsettled,
)
from tensorshare.scheduling.policies.overtaking import Overtaking
from tensorshare.scheduling.policies.placing import LOOK_AGAIN_S, MOST_KINDS
from tensorshare.scheduling.policies.trials import Trials, is_new

MOST_JUDGED = 3  # Only this many waiting jobs are judged in full for each place in a group.
_Jobs = list[Task | RunningJob]


class _Look(NamedTuple):
    """A group for which no job could be found, since when it has been that group, and when to look again."""

    jobs: list[int]
    since: float
    again_at: float


class Growing:
    """Adds to each device's group the job that gains the most, for as long as any may join."""

    def __init__(self, trials: Trials, overtaking: Overtaking) -> None:
        self._trials, self._overtaking = trials, overtaking
        self._looks: dict[str, _Look] = {}  # This is keyed by address.
        self._held_up = False  # True if a job was last refused for a reason that will soon pass.

    def decide(self, view: ClusterView, placed: Plan) -> Plan:
        """Return the jobs to start now, including those that `placed` already starts."""
        plan, starting = dict(placed), dict[str, list[Task]]()
        for job, placement in placed.items():
            if task := view.waiting.get(job):
                for address in placement.addresses:
                    starting.setdefault(address, []).append(task)
        fresh = {device.address for device in view.polled} | (starting.keys() & view.by_address.keys())
        for address in sorted(view.by_address if view.arrived else fresh):
            if len(plan) >= len(view.waiting):
                break
            device, new = view.by_address[address], starting.get(address, [])
            tasks = [*(job.task for job in device.jobs), *new]
            if not 0 < len(tasks) < min((task.max_jobs_per_device for task in tasks), default=0):
                continue
            ids, look = [task.id for task in tasks], self._looks.get(address)
            since = look.since if look and look.jobs == ids else view.now
            due = address in fresh and (look is None or since == view.now or view.now >= look.again_at)
            if due or view.arrived:
                group = [Member.of(view, device, job) for job in cast(_Jobs, [*device.jobs, *new])]
                self._grow(view, device, group, due, plan)
            if due:
                self._looks[address] = _Look(ids, since, view.now + self._wait_s(group, view.now - since))
        return plan

    def _wait_s(self, group: Sequence[Member], unchanged_s: float) -> float:
        """Return how long to leave a group alone. The longer it has stood, the less likely is any news."""
        shortest_s = min(member.budget.remaining_s or math.inf for member in group)
        return LOOK_AGAIN_S if self._held_up else max(LOOK_AGAIN_S, min(unchanged_s, shortest_s) / 2)

    def _grow(
        self, view: ClusterView, device: DeviceView, group: list[Member], due: bool, plan: Plan
    ) -> None:
        """Add jobs for one device to `group` and `plan`. Unless it is `due`, only new arrivals are tried."""
        while len(plan) < len(view.waiting):
            self._held_up = bool(unsettled(view, device, group))
            tasks = [] if self._held_up else list(_candidates(view, device, len(group), due, plan))
            if not tasks or not _has_room(view, device, group):
                return
            self._overtaking.look(view, plan)
            tasks = _most_promising(view, device, group, tasks)
            offers = [offer for task in tasks if (offer := self._offer(view, device, group, task))]
            if not offers:
                return
            newcomer, welcome = max(offers, key=lambda offer: (offer[1].gain, -offer[0].task.id))
            beside = group[0].task.name if len(group) == 1 else f"{len(group)} jobs"
            plan[newcomer.task.id] = Placement(device.address, reason=f"beside {beside}: {welcome.reason}")
            group.append(newcomer)
            self._overtaking.add(1)
            self._trials.begin(view, device, [member.task for member in group], welcome.risky)

    def _offer(
        self, view: ClusterView, device: DeviceView, group: Sequence[Member], task: Task
    ) -> tuple[Member, Welcome] | None:
        newcomer = Member.of(view, device, task)
        longest_s = max(member.budget.remaining_s or 0.0 for member in group)
        outlasts = (newcomer.budget.remaining_s or math.inf) > longest_s
        if outlasts and not self._overtaking.may_outlast(view, device.address, task):
            return None
        verdict = judge_joining(view, device, group, newcomer)
        if not isinstance(verdict, Welcome):
            self._held_up |= verdict.passing
            return None
        tasks = [*(member.task for member in group), task]
        if not self._trials.may_begin(view, device, tasks, verdict.risky and is_new(view, device, tasks)):
            self._held_up = True
            return None
        return newcomer, verdict


def _most_promising(
    view: ClusterView, device: DeviceView, group: Sequence[Member], tasks: Sequence[Task]
) -> list[Task]:
    """Return the few jobs that are worth judging in full: those whose pairs with the group delay least."""
    kind, members, delays = device.info.kind, [member.task.workload for member in group], dict[str, float]()
    for workload in {task.workload for task in tasks}:
        pairs = [pair for other in members for pair in ((workload, other), (other, workload))]
        slowdowns = [estimate.slowdown for estimate in view.predictor.predict(kind, pairs)]
        if view.predictor.profile(kind, workload) is None:
            delays[workload] = 1.0  # A stranger comes after every job that is known to gain anything.
        elif all(slowdowns):
            lost = sum(1 - 1 / slowdown for slowdown in slowdowns if slowdown)
            # In a sweep, the timings of whole groups say more than so many copies of one pair.
            if lost < 1 or set(members) == {workload}:
                delays[workload] = lost
    ranked = sorted(
        (task for task in tasks if task.workload in delays), key=lambda t: (delays[t.workload], t.id)
    )
    fitting = (task for task in ranked if view.fit(device, *(member.task for member in group), task))
    return list(islice(fitting, MOST_JUDGED))


def _candidates(view: ClusterView, device: DeviceView, size: int, due: bool, taken: Plan) -> Iterator[Task]:
    """Yield the waiting jobs that might join a group of this size.

    A lone job is offered only strangers, since `Admission` finds its other partners. A stranger whose sibling
    is running waits for that one's profile.
    """
    if due or len(view.arrived) > MOST_KINDS:
        heads = (pair for pair in view.waiting.heads(taken) if device.address in pair[0].devices)
        tasks = [task for a, b in islice(heads, MOST_KINDS) for task in ((a,) if a is b else (a, b))]
    else:
        tasks = [task for task in view.arrived if task.id not in taken]
    started: set[str] | None = None
    for task in tasks:
        if view.predictor.profile(device.info.kind, task.workload):
            yield from [task] * (size >= PAIR)
            continue
        if started is None:
            started = {job.task.workload for each in view.by_address.values() for job in each.jobs}
            started |= {other.workload for job in taken if (other := view.waiting.get(job))}
        if task.workload not in started:
            yield task


def _has_room(view: ClusterView, device: DeviceView, group: Sequence[Member]) -> bool:
    """Tell cheaply whether any job could join: a group that needs pauses as it is has no room."""
    tasks, budgets = [member.task for member in group], [member.budget for member in group]
    return all(each.spare_s >= 0 for each in group_outlooks(view, device, tasks, budgets, likely, 1.0))
