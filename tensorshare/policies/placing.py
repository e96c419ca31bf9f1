"""What the policies have in common: filling idle devices, and finding partners for jobs that run alone."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from tensorshare.core.budget import Budget
from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.policies.rooms import cheapest_room, placed_in

MOST_KINDS = 48  # of waiting job, that are considered as partners


class Host(NamedTuple):
    """A job that has a device to itself, or is about to."""

    device: DeviceView
    task: Task
    budget: Budget | None  # None if it has not started
    fresh: bool  # or else only jobs that have just arrived are new to it


def idle_devices(view: ClusterView) -> list[DeviceView]:
    return [device for device in view.by_address.values() if not device.jobs] if view.waiting else []


def fill_idle(
    view: ClusterView, reason: str = "", first: Iterable[Task] = (), placed: Plan | None = None
) -> Plan:
    """One job on each idle device: those that go `first`, then the oldest. Of a pinned pair, one.

    None overtakes a job of several workers, or that might never find enough devices free.
    """
    plan = dict(placed or {})
    idle = idle_devices(view)
    for task in chain(first, view.waiting) if idle else ():
        if task.id in plan or task.pinned in plan:
            continue
        if task.workers > 1:
            room = cheapest_room(view, task, {device.address: 0.0 for device in idle})
            if room is None:
                break
            plan[task.id], idle = placed_in(room, reason), [d for d in idle if d.address not in room]
        elif device := next((d for d in idle if d.address in task.devices), None):
            plan[task.id] = Placement(device.address, reason=reason)
            idle = [other for other in idle if other is not device]
        if not idle:
            break
    return plan


def hosts(view: ClusterView, plan: Plan) -> list[Host]:
    """After `plan` has filled the idle devices. Empty if no job is left waiting."""
    if len(view.waiting) <= len(plan):
        return []
    found = []
    for device in view.by_address.values() if view.arrived else view.polled:
        if len(device.jobs) == 1 and _may_host(device.jobs[0]):
            job, unpolled_s = device.jobs[0], view.now - device.polled_at
            budget = job.budget.after_alone(unpolled_s) if job.first_step_at is not None else job.budget
            found.append(Host(device, job.task, budget, not unpolled_s))
    starting = ((view.by_address.get(to.device), view.waiting.get(job)) for job, to in plan.items())
    return [Host(d, task, None, True) for d, task in starting if d and task and not task.past] + found


def _may_host(job: RunningJob) -> bool:
    """Unlike a first start-up, a later one counts in its slowdown, so it is not to be disturbed."""
    return not (job.leaving or job.resuming or job.task.alone)


def candidates(view: ClusterView, host: Host, taken: Plan) -> list[Task]:
    """The oldest and the shortest waiting job of each kind, of those that are new to `host`."""
    if not host.fresh and len(view.arrived) <= MOST_KINDS:
        return [task for task in view.arrived if task.id not in taken]
    heads = (pair for pair in view.waiting.heads(taken) if host.device.address in pair[0].devices)
    return [task for a, b in islice(heads, MOST_KINDS) for task in ((a,) if a is b else (a, b))]


Score = Callable[[Host, Task], float | None]


def pair_up(
    view: ClusterView, plan: Plan, hosts: Sequence[Host], score: Score, ceiling: Score | None = None
) -> dict[int, Host]:
    """Add partners to `plan`, the highest scores first and then the oldest. A score of None forbids.

    `ceiling` is a cheap score that `score` never exceeds, so that most candidates need only that.
    """

    def best(at: int) -> list[tuple[float, int, int]]:
        host, found = hosts[at], list[tuple[float, int, int]]()
        rough = [((ceiling or score)(host, task), -task.id, task) for task in candidates(view, host, plan)]
        for most, job, task in sorted((row for row in rough if row[0] is not None), reverse=True):
            if found and (most, job) <= found[0][:2]:
                break
            value = score(host, task) if view.fit(host.device, host.task, task) else None
            if value is not None:
                found = [max([*found, (value, job, -at)])]
        return found

    offers, chosen = sorted(offer for at in range(len(hosts)) for offer in best(at)), {}
    while offers:
        _, job, at = offers.pop()
        if -job in plan:
            offers = sorted(offers + best(-at))
        else:
            plan[-job], chosen[-job] = Placement(hosts[-at].device.address), hosts[-at]
    return chosen
