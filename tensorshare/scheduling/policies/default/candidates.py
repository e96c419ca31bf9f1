"""Narrows a long queue, or a large cluster, to the few matches that are worth judging in full.

It goes by the predictor's pairs alone, which costs far less than a forecast.
"""

from collections.abc import Container, Iterable, Sequence
from heapq import nsmallest
from itertools import islice
from typing import NamedTuple

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, DeviceView, Plan, RunningJob
from tensorshare.scheduling.policies.default.delays import DEFAULT_DELAY
from tensorshare.scheduling.policies.default.group import Group, groups_on
from tensorshare.scheduling.policies.placing import MOST_KINDS, heads_for

MOST_JUDGED = 8  # Only so many jobs are judged for one place, and so many places for one new job.


class Promise(NamedTuple):
    """About the best score that a job could get in a group."""

    precedes: bool
    fits: bool
    gain: float


class _Partner(NamedTuple):
    """A job of a group, with whether its length is known and its slowdown there."""

    task: Task
    has_length: bool
    slowdown: float

    @classmethod
    def of(cls, job: RunningJob) -> "_Partner":
        return cls(job.task, job.remaining is not None, job.slowdown_now or 1.0)


def precedes(group: Group, task: Task) -> bool:
    """Tell whether a job goes before any better match: it is pinned here, or loses time as it waits."""
    return task.resume_state is not None or any(member.task.pinned == task.id for member in group.members)


def promising(
    group: Group, tasks: Sequence[Task] | None, taken: Plan, away: Container[int]
) -> list[tuple[Promise, Task, tuple[str, ...]]]:
    """List the most promising of these jobs, or else of the queue, each with its devices in the group."""
    partners = [
        _Partner(member.task, member.budget.remaining_s is not None, slowdown.likely)
        for member, slowdown in zip(group.members, group.slowdowns, strict=True)
    ]
    # A sibling that is put back here tells what its like would do, for as long as it can still be tried.
    tried = {member.task.workload for member in group.put_back if member.triable and partners}
    found, promises = [], dict[object, tuple[bool, float]]()
    for task in _heads(group, taken) if tasks is None else tasks:
        if not (task.id in taken or task.id in away or task.workload in tried):
            key = (task.workload, task.max_slowdown, task.steps is None)
            if key not in promises:
                promises[key] = _promise(group.view, group.kind, partners, task)
            promise = Promise(precedes(group, task), *promises[key])
            found += [(promise, task, addresses) for addresses in _addresses(group, task)]
    return nsmallest(MOST_JUDGED, found, key=lambda each: (*(-float(part) for part in each[0]), each[1].id))


def places_for(
    view: ClusterView, arrived: Sequence[Task], devices: Sequence[DeviceView]
) -> list[tuple[Group, Sequence[Task] | None]]:
    """Return the most promising groups for jobs that have just arrived, each with the jobs to consider."""
    if len(arrived) > MOST_KINDS:
        return [(group.without_offers(), None) for group in groups_on(view, devices)]
    chosen: dict[str, DeviceView] = {}
    for task in arrived:
        ranked, promises = [], dict[object, tuple[bool, float]]()
        for device in devices:
            if not any(job.paused for job in device.jobs):
                key = (device.info.kind, *(job.task.workload for job in device.jobs))
                if key not in promises:
                    promises[key] = _promise(
                        view, device.info.kind, list(map(_Partner.of, device.jobs)), task
                    )
                fits, gain = promises[key]
                ranked.append((len(device.jobs) >= task.max_jobs_per_device, not fits, -gain, device.address))
        chosen |= {address: view.by_address[address] for *_, address in nsmallest(MOST_JUDGED, ranked)}
    return [(group.without_offers(), arrived) for group in groups_on(view, chosen.values())]


def _heads(group: Group, taken: Plan) -> Iterable[Task]:
    """Return the first waiting job, any that is pinned here, and the oldest and the shortest of each kind."""
    waiting = group.view.waiting
    pinned = (waiting.get(member.task.pinned) for member in group.members if member.task.pinned is not None)
    tasks = (*islice(waiting, 1), *filter(None, pinned), *heads_for(group.view, group.addresses[0], taken))
    return {task.id: task for task in tasks}.values()


def _addresses(group: Group, task: Task) -> list[tuple[str, ...]]:
    """List where in a group a job could go. Two multi-worker jobs share all of their devices, or none."""
    allowed = [address for address in group.addresses if address in task.devices]
    if task.workers == 1:
        return [(address,) for address in allowed]
    whole = task.workers == len(allowed) == len(group.addresses)
    one_machine = len({device.info.machine for device in group.devices}) == 1
    alike = all(member.task.workers > 1 for member in group.members)
    return [group.addresses] if whole and alike and (one_machine or not task.spawns) else []


def _promise(view: ClusterView, kind: str, partners: Sequence[_Partner], task: Task) -> tuple[bool, float]:
    """Tell whether a job could fit beside these partners, and what it would gain."""
    if not partners:
        return True, 0.0
    forward = view.predictor.predict(kind, [(task.workload, each.task.workload) for each in partners])
    backward = view.predictor.predict(kind, [(each.task.workload, task.workload) for each in partners])
    own, gain, over = 1.0, 0.0, False
    for partner, mine, theirs in zip(partners, forward, backward, strict=True):
        own += mine.slowdown - 1 if mine.slowdown else DEFAULT_DELAY
        slowdown = partner.slowdown + (theirs.slowdown - 1 if theirs.slowdown else DEFAULT_DELAY)
        gain -= 1 / partner.slowdown - 1 / slowdown
        over |= slowdown > partner.task.max_slowdown
    gain += 1 / own
    one_may_wait = len(partners) == 1 and (task.steps is not None or partners[0].has_length)
    fits = gain > 0 and (one_may_wait or not (over or own > task.max_slowdown))
    # What has been measured not to fit comes after all that has only been predicted not to.
    hopeless = not fits and all(estimate.source == "measured" for estimate in forward)
    return fits, round(gain - hopeless, 2)
