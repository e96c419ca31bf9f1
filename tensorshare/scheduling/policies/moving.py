"""Decides which jobs the "tensorshare" policy suspends and moves, within their limits.

The policy parts a pair that has turned out badly, and lends a long job's device to a short job.
"""

import math
from itertools import islice

from tensorshare.core.budget import PROFILE_ERROR
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.scheduling.budget.feasibility import Side, feasible, throughput
from tensorshare.scheduling.policies.placing import MOST_KINDS

LENDER_LENGTH_RATIO = (
    4.0  # A job lends its device only if its remaining time is over this many times the loan's length.
)
LOAN_SLACK_SHARE = 0.5  # A job spends at most this share of its slack on one loan.


class Moves:
    """Suspends jobs to part a pair or lend a device, and keeps a device for each to resume on."""

    def __init__(self) -> None:
        self._movable: set[str] = set()  # These devices have a job that can be suspended.
        # By job id, this has the device that is kept for each job that was suspended here.
        self._homes: dict[int, str] = {}
        self._borrowers: dict[str, int] = {}  # By address, this has the job that borrows a kept device first.
        self._reclaimed_at: float | None = None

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
            if any(job.move_s is not None for job in device.jobs):
                self._movable.add(device.address)
            else:
                self._movable.discard(device.address)
        if not (self._movable or self._homes):
            return {}, {}, set()
        idle = [address for address, device in view.by_address.items() if not device.jobs]
        starts = {} if view.now == self._reclaimed_at else self._bring_back(view, idle)
        kept = {*self._homes.values(), *(to.device for to in starts.values())}
        idle, suspensions = [address for address in idle if address not in kept], Plan()
        devices = [d for a, d in view.by_address.items() if a in self._movable and a not in kept]
        for device in devices:
            if len(device.jobs) == 2 and idle:
                suspensions |= self._part(view, device, idle)
        if not idle and len(view.waiting) > len(starts):
            suspensions |= self._lend(view, [device for device in devices if len(device.jobs) == 1], starts)
        return starts, suspensions, kept | set(self._homes.values())

    def _bring_back(self, view: ClusterView, idle: list[str]) -> Plan:
        plan: Plan = {}
        suspending = {
            job.task.id for device in view.by_address.values() for job in device.jobs if job.leaving
        }
        self._homes = {j: home for j, home in self._homes.items() if j in suspending or view.waiting.get(j)}
        self._borrowers = {
            a: borrower for a, borrower in self._borrowers.items() if a in self._homes.values()
        }
        spare = [address for address in idle if address not in self._homes.values()]
        for job, home in list(self._homes.items()):
            if (task := view.waiting.get(job)) is None:
                continue
            if home in idle and (borrower := view.waiting.get(self._borrowers.pop(home, -1))):
                plan[borrower.id] = Placement(home, reason=f"in place of {task.name}")
            elif address := next(
                (a for a in [home] * (home in idle) + spare if view.may_take(a, task)), None
            ):
                plan[job] = Placement(address, reason="alone")
                spare = [other for other in spare if other != address]
                del self._homes[job]
        return plan

    def _part(self, view: ClusterView, device: DeviceView, idle: list[str]) -> Plan:
        if any(job.leaving for job in device.jobs) or not any(job.slowdown_now for job in device.jobs):
            return {}
        a, b = (Side(job.budget, job.slowdown_now or 1.0) for job in device.jobs)
        safe = feasible(a, b, caution=0.0)
        if safe and throughput(a.slowdown, b.slowdown) > 1:
            return {}
        together_s = min(math.inf if job.remaining is None else job.remaining.seconds for job in device.jobs)
        for job in sorted(device.jobs, key=lambda job: job.move_s or 0.0):
            cost_s = math.inf if job.move_s is None or job.anchored or job.addresses else job.move_s
            home = next((address for address in idle if view.may_take(address, job.task)), None)
            if home and 2 * cost_s < together_s and cost_s < job.budget.slack_s(1.0 if safe else 0.0):
                idle.remove(home)
                self._homes[job.task.id] = home
                why = "the pair does not pay" if safe else "the pair would break a limit"
                return {job.task.id: Placement(device.address, reason=f"moved: {why}", suspend=True)}
        return {}

    def _lend(self, view: ClusterView, devices: list[DeviceView], starts: Plan) -> Plan:
        if not devices:
            return {}
        taken = {*starts, *self._borrowers.values()}
        short = [task for _, task in islice(view.waiting.heads(taken), MOST_KINDS)]
        short = [
            task for task in short if task.workers == 1 and not task.resume_state and task.pinned is None
        ]
        lengths = [(view.length_s(devices[0], task) or math.inf, task.id, task) for task in short]
        if not lengths:
            return {}
        _, _, task = min(lengths)
        wait_s = min((_free_in_s(view, device) for device in view.by_address.values()), default=0.0)
        for device in devices:
            [job], profile = device.jobs, view.predictor.profile(device.info.kind, task.workload)
            if profile is None or not _can_lend(job) or job.task.priority > task.priority:
                continue
            length_s, move_s = view.length_s(device, task) or math.inf, job.move_s or 0.0
            away_s = (1 + PROFILE_ERROR) * (length_s + (profile.startup_s or 0.0) + move_s)
            pays = wait_s > away_s + move_s and LENDER_LENGTH_RATIO * away_s < _free_in_s(view, device)
            if pays and away_s < LOAN_SLACK_SHARE * job.budget.slack_s() and view.fit(device, task):
                self._homes[job.task.id], self._borrowers[device.address] = device.address, task.id
                return {
                    job.task.id: Placement(device.address, reason=f"to let {task.name} run", suspend=True)
                }
        return {}


def _can_lend(job: RunningJob) -> bool:
    return (
        job.remaining is not None
        and job.first_step_at is not None
        and job.task.workers == 1
        and not job.leaving
    )


def _free_in_s(view: ClusterView, device: DeviceView) -> float:
    left_s = max((job.remaining.seconds if job.remaining else math.inf for job in device.jobs), default=0.0)
    return left_s - (view.now - device.polled_at)
