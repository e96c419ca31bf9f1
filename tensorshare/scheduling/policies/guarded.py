"""The "tensorshare" policy: admit jobs by prediction, and then hold their limits by accounting."""

from itertools import combinations
from typing import NamedTuple

from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.scheduling.budget.feasibility import Side, can_spare, feasible
from tensorshare.scheduling.budget.guard import Which, whom_to_pause
from tensorshare.scheduling.policies.admission import Admission
from tensorshare.scheduling.policies.moving import Moves
from tensorshare.scheduling.selection import UNTRIED_SLOWDOWN, bound


class Guarded:
    """Decides in three stages: which jobs move, which start and beside whom, and which must pause."""

    def __init__(self) -> None:
        self._admission = Admission()
        self._moves = Moves()
        self.reclaim = self._moves.reclaim  # `ByRun` calls this before it serves any priority.

    def decide(self, view: ClusterView) -> Plan:
        """Return the plan for this moment."""
        starts, suspensions, reserved = self._moves.decide(view)
        plan = self._admission.decide(_without(view, reserved) if reserved else view, starts)
        return plan | guard(view) | suspensions


class _Pause(NamedTuple):
    """A pause of `job`, which the guard wants so that `protected_job` can run alone."""

    job: RunningJob
    protected_job: RunningJob
    reason: str
    for_timing: bool = False  # True if it only serves to time the solo speed of `protected_job`.


def guard(view: ClusterView) -> Plan:
    """Pause the jobs that would otherwise push a partner over its limit, in groups of any size."""
    wanted = {device.address: _guard_group(view, device) for device in view.polled if len(device.jobs) > 1}
    return {
        pause.job.task.id: Placement(address, True, pause.reason)
        for address, pauses in wanted.items()
        for pause in pauses
        if not pause.protected_job.addresses or _helps(view, pause, wanted)
    }


def _helps(view: ClusterView, pause: _Pause, wanted: dict[str, list[_Pause]]) -> bool:
    """Tell whether this pause speeds up a multi-worker job, which runs at the pace of its slowest device."""
    if pause.job.first_step_at is None:
        return True
    devices = [view.by_address.get(address) for address in pause.protected_job.addresses]
    by_device = [wanted.get(device.address, []) for device in devices if device and len(device.jobs) > 1]
    if any(other.job.task is pause.protected_job.task for pauses in by_device for other in pauses):
        return False  # The protected job stands still itself.
    return not pause.for_timing or all(by_device)


def _without(view: ClusterView, addresses: set[str]) -> ClusterView:
    devices = {address: device for address, device in view.by_address.items() if address not in addresses}
    return view._replace(by_address=devices, polled=tuple(d for d in view.polled if d.address in devices))


def _guard_group(view: ClusterView, device: DeviceView) -> list[_Pause]:
    """Settle the claims of each two jobs in turn, those of the longest-running jobs first.

    Each job is taken to be slowed by the whole group. One that is already to pause harms no other.
    """
    jobs = [job for job in device.jobs if not job.leaving]
    jobs.sort(key=lambda job: (job.first_step_at is None, job.first_step_at or 0))
    pauses: dict[int, _Pause] = {}
    for a, b in combinations(jobs, 2):
        if a.first_step_at is not None and a.task.id not in pauses and b.task.id not in pauses:
            running = [job for job in jobs if job.task.id not in pauses]
            if pause := _guard_pair(view, device, a, b, running):
                pauses[pause.job.task.id] = pause
    return list(pauses.values())


def _guard_pair(
    view: ClusterView, device: DeviceView, a: RunningJob, b: RunningJob, group: list[RunningJob]
) -> _Pause | None:
    """Decide whether one of two jobs must wait for the other. `a` took its first step before `b`."""
    of_a, of_b = (view.estimate(device, job.task, [o.task for o in group if o is not job]) for job in (a, b))
    if b.first_step_at is None:
        # Holding a job before its first step costs it no slack. So it goes on starting only while
        # its partner can pay for that, and the pair would be admitted were that step to come now.
        affordable = a.budget.slack_s() > (a.budget.resume_slack_s if b.paused else 0.0)
        if affordable and feasible(bound(a.budget, of_a), bound(b.budget, of_b)):
            return None
        return _Pause(b, a, f"start-up held: {a.task.name} cannot afford it yet")

    jobs = (a, b)
    paused: Which | None = 0 if a.paused else 1 if b.paused else None
    sides = (
        Side(a.budget, a.slowdown_now or of_a.slowdown or UNTRIED_SLOWDOWN),
        Side(b.budget, b.slowdown_now or of_b.slowdown or UNTRIED_SLOWDOWN),
    )
    which = whom_to_pause(*sides, paused)
    if which is not None:
        return _Pause(jobs[which], jobs[1 - which], f"to keep the limits beside {jobs[1 - which].task.name}")
    for timed, waits in ((1, 0), (0, 1)) if paused == 0 else ((0, 1), (1, 0)):
        job, partner = jobs[timed], jobs[waits]
        cost_s = 0.0 if partner.paused else 2 * job.check_s
        if job.baseline_due and can_spare(sides[waits], cost_s, sides[timed]):
            return _Pause(partner, job, f"to time {job.task.name} alone", for_timing=True)
    return None
