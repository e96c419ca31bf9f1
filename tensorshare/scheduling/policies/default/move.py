"""Decides which jobs the "tensorshare" policy suspends and moves, within their limits.

The policy gives an idle device to a job that is put back or whose group has turned out badly, and lends a
long job's device to a short job.
"""

import math
from collections.abc import Container, Iterator
from itertools import islice

from tensorshare.core.budget import PROFILE_ERROR
from tensorshare.core.queue import PAIR
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.scheduling.policies.default.forecast import best_plan, forecast
from tensorshare.scheduling.policies.default.group import Group
from tensorshare.scheduling.policies.default.guard import TOLERANCE
from tensorshare.scheduling.policies.default.member import Member
from tensorshare.scheduling.policies.placing import MOST_KINDS

# A job lends its device only if its remaining time is over this many times the loan's length.
LENDER_LENGTH_RATIO = 4.0
LOAN_SLACK_SHARE = 0.5  # A job spends at most this share of its slack on one loan.


class Moves:
    """Suspends jobs to part a group or lend a device, and keeps a device for each to resume on."""

    def __init__(self) -> None:
        self._movable: set[str] = set()  # These devices have a job that can be suspended.
        # By job id, this has the device that is kept for each job that was suspended here.
        self._homes: dict[int, str] = {}
        self._borrowers: dict[str, int] = {}  # By address, this has the job that borrows a kept device first.
        self._reclaimed_at: float | None = None

    @property
    def away(self) -> Container[int]:
        """The ids of the jobs that were suspended here, and for which a device is being kept."""
        return self._homes

    def reclaim(self, view: ClusterView) -> tuple[Plan, set[str]]:
        """Return the jobs that start on kept devices, and the idle devices on which no other job may start.

        This takes the view of the whole cluster. Call it first if `decide` is to see only a part of the
        queue, in which a job that is away may be missing.
        """
        self._reclaimed_at = view.now
        if not self._homes:
            return {}, set()
        idle = [address for address, device in view.by_address.items() if not device.jobs]
        starts = self._bring_back(view, idle)
        return starts, {*self._homes.values(), *(to.device for to in starts.values())}.intersection(idle)

    def decide(self, view: ClusterView) -> tuple[Plan, Plan, set[str]]:
        """Return the jobs to start, the jobs to suspend, and the devices on which no other job may start."""
        for device in view.polled:
            if any(job.move_s is not None for job in device.all_jobs):
                self._movable.add(device.address)
            else:
                self._movable.discard(device.address)
        if not (self._movable or self._homes):
            return {}, {}, set()
        idle = [address for address, device in view.by_address.items() if not device.jobs]
        starts = {} if view.now == self._reclaimed_at else self._bring_back(view, idle)
        kept = {*self._homes.values(), *(to.device for to in starts.values())}
        idle, suspensions = [a for a in idle if a not in kept and not view.by_address[a].put_back], Plan()
        devices = [d for a, d in view.by_address.items() if a in self._movable and a not in kept]
        for device in devices:
            if device.jobs and len(device.all_jobs) > 1 and idle:
                suspensions |= self._part(Group.on(view, device), idle)
        if not idle:
            suspensions |= self._lend(view, [device for device in devices if len(device.jobs) == 1], starts)
        return starts, suspensions, kept | set(self._homes.values())

    def _bring_back(self, view: ClusterView, idle: list[str]) -> Plan:
        plan: Plan = {}
        suspending = {
            job.task.id for device in view.by_address.values() for job in device.jobs if job.leaving
        }
        for job in [job for job in self._homes if not (job in suspending or view.waiting.get(job))]:
            del self._homes[job]
        self._borrowers = {
            a: borrower for a, borrower in self._borrowers.items() if a in self._homes.values()
        }
        spare = [a for a in idle if a not in self._homes.values() and not view.by_address[a].put_back]
        for job, home in list(self._homes.items()):
            if (task := view.waiting.get(job)) is None:
                continue
            borrower = self._borrowers.pop(home, -1) if home in idle else -1
            put_back = [each.task.id for each in view.by_address[home].put_back] if home in idle else []
            places = [home, *spare] if home in idle else spare
            if view.waiting.get(borrower) or borrower in put_back:
                plan[borrower] = Placement(home, reason=f"in place of {task.name}")
            elif address := next((a for a in places if view.may_take(a, task)), None):
                plan[job] = Placement(address, reason="alone")
                spare = [other for other in spare if other != address]
                del self._homes[job]
        return plan

    def _part(self, group: Group, idle: list[str]) -> Plan:
        """Suspend one job of a group, if it is better off on one of the idle devices."""
        if any(member.job and member.job.leaving for member in group.members):
            return {}
        for member, together_s, why in sorted(_movers(group), key=lambda each: _move_s(each[0])):
            job, task = member.job, member.task
            if not job or job.move_s is None or 2 * job.move_s >= together_s or job.anchored or job.addresses:
                continue
            if home := next((address for address in idle if group.view.may_take(address, task)), None):
                idle.remove(home)
                self._homes[task.id] = home
                return {task.id: Placement(member.addresses[0], reason=f"moved: {why}", suspend=True)}
        return {}

    def _lend(self, view: ClusterView, devices: list[DeviceView], starts: Plan) -> Plan:
        """Suspend one long job, if it can afford to let the shortest waiting job have its device."""
        devices = [
            device for device in devices if _can_lend(device.jobs[0]) and (view.waiting or device.put_back)
        ]
        if not devices:
            return {}
        heads = islice(view.waiting.heads({*starts, *self._borrowers.values()}), MOST_KINDS)
        short = [task for _, task in heads if not task.resume_state and task.pinned is None]
        shortest = min(short, key=lambda task: view.length_s(devices[0], task) or math.inf, default=None)
        wait_s = min(_free_in_s(view, device) for device in view.by_address.values())
        for device in devices:
            [job], here_s = device.jobs, _free_in_s(view, device)
            # Each of these has a job, the time that it needs, and how long it would otherwise wait.
            needs = [
                (each.task, each.remaining.seconds, here_s) for each in device.put_back if each.remaining
            ]
            if shortest and (profile := view.predictor.profile(device.info.kind, shortest.workload)):
                length_s = (view.length_s(device, shortest) or math.inf) + (profile.startup_s or 0.0)
                needs += [(shortest, length_s, wait_s)] if view.fit(device, shortest) else []
            for task, needed_s, waits_s in needs:
                move_s = job.move_s or 0.0
                away_s = (1 + PROFILE_ERROR) * (needed_s + move_s)
                pays = waits_s > away_s + move_s and LENDER_LENGTH_RATIO * away_s < here_s
                affordable = away_s < LOAN_SLACK_SHARE * job.budget.slack_s()
                if pays and affordable and task.workers == 1 and task.priority >= job.task.priority:
                    self._homes[job.task.id], self._borrowers[device.address] = device.address, task.id
                    return {
                        job.task.id: Placement(device.address, reason=f"to let {task.name} run", suspend=True)
                    }
        return {}


def _movers(group: Group) -> Iterator[tuple[Member, float, str]]:
    """Yield each job that would be better off alone, for how long it would otherwise stay so, and why."""
    left_s = sorted(member.left_s for member in group.members)
    for member in group.put_back:
        yield member, left_s[-1], "another device is idle"
    if len(left_s) < PAIR or not any(member.job and member.job.slowdown_now for member in group.members):
        return
    entries = group.entries("likely")
    worst = best_plan(entries, 2 * TOLERANCE).worst
    safe = worst <= 1 + 2 * TOLERANCE
    if safe and group.rate("likely") >= 1:
        return
    for member, entry in zip(group.members, entries, strict=True):
        moved = entry._replace(budget=entry.budget.after_pause(_move_s(member)))
        if forecast([moved]).worst < (1 if safe else worst):
            yield member, left_s[-2], "the group does not pay" if safe else "the group would break a limit"


def _move_s(member: Member) -> float:
    return (member.job and member.job.move_s) or 0.0


def _can_lend(job: RunningJob) -> bool:
    return (
        job.remaining is not None
        and job.move_s is not None
        and job.first_step_at is not None
        and job.task.workers == 1
        and not job.leaving
    )


def _free_in_s(view: ClusterView, device: DeviceView) -> float:
    left_s = max((job.remaining.seconds if job.remaining else math.inf for job in device.jobs), default=0.0)
    return left_s - (view.now - device.polled_at)
