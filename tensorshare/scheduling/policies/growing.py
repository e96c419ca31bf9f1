"""Grows groups beyond a pair, and starts jobs that have no profile beside others."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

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


class Growing:
    """Adds to each device's group the job that gains the most, for as long as any may join."""

    def __init__(self, trials: Trials, overtaking: Overtaking) -> None:
        self._trials, self._overtaking = trials, overtaking
        # By address, this has the size of the group for which a job was last sought, and when.
        self._looked: dict[str, tuple[int, float]] = {}

    def decide(self, view: ClusterView, placed: Plan) -> Plan:
        """Return the jobs to start now, including those that `placed` already starts."""
        plan, starting = dict(placed), dict[str, list[Task]]()
        for job, placement in placed.items():
            for address in placement.addresses if (task := view.waiting.get(job)) else ():
                starting.setdefault(address, []).extend(filter(None, [task]))
        fresh = {device.address for device in view.polled} | (starting.keys() & view.by_address.keys())
        for address in sorted(view.by_address if view.arrived else fresh):
            if len(plan) >= len(view.waiting):
                break
            device, new = view.by_address[address], starting.get(address, [])
            if new or (device.jobs and self._due(view, device)):
                self._grow(view, device, new, address in fresh, plan)
        return plan

    def _due(self, view: ClusterView, device: DeviceView) -> bool:
        size, at = self._looked.get(device.address, (0, 0.0))
        if view.arrived or size != len(device.jobs) or view.now >= at + LOOK_AGAIN_S:
            self._looked[device.address] = (len(device.jobs), view.now)
            return True
        return False

    def _grow(
        self, view: ClusterView, device: DeviceView, new: Sequence[Task], fresh: bool, plan: Plan
    ) -> None:
        """Add jobs for one device to `plan`. If it is not `fresh`, only new arrivals can be of use."""
        jobs: list[Task | RunningJob] = [*device.jobs, *new]
        if len(jobs) >= min(task.max_jobs_per_device for task in (*new, *(job.task for job in device.jobs))):
            return
        group = [Member.of(view, device, job) for job in jobs]
        while len(plan) < len(view.waiting):
            tasks = list(_candidates(view, device, len(group), fresh, plan))
            if not tasks or not _has_room(view, device, group):
                return
            self._overtaking.look(view, plan)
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
        if not isinstance(welcome := judge_joining(view, device, group, newcomer), Welcome):
            return None
        tasks = [*(member.task for member in group), task]
        risky = welcome.risky and is_new(view, device, tasks)
        return (newcomer, welcome) if self._trials.may_begin(view, device, tasks, risky) else None


def _candidates(view: ClusterView, device: DeviceView, size: int, fresh: bool, taken: Plan) -> Iterator[Task]:
    """Yield the waiting jobs that might join a group of this size.

    A lone job is offered only strangers, since `Admission` finds its other partners. A stranger whose sibling
    is running waits for that one's profile.
    """
    if fresh or len(view.arrived) > MOST_KINDS:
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
    if unsettled(view, device, group):
        return False
    tasks, budgets = [member.task for member in group], [member.budget for member in group]
    return all(each.spare_s >= 0 for each in group_outlooks(view, device, tasks, budgets, likely, 1.0))
