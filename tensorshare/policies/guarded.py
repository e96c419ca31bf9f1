"""The "tensorshare" policy: pair by prediction, then hold the limits by accounting."""

from typing import NamedTuple

from tensorshare.budget.feasibility import Side, can_spare, feasible
from tensorshare.budget.guard import Which, whom_to_pause
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.policies.admission import Admission
from tensorshare.policies.moving import Moves
from tensorshare.selection import UNTRIED_SLOWDOWN, bound


class Guarded:
    def __init__(self) -> None:
        self._admission = Admission()
        self._moves = Moves()

    def decide(self, view: ClusterView) -> Plan:
        starts, suspensions, kept = self._moves.decide(view)
        plan = self._admission.decide(_without(view, kept) if kept else view, starts)
        pairs = [d for d in view.polled if len(d.jobs) == 2 and not (d.jobs[0].leaving or d.jobs[1].leaving)]
        pauses = {device.address: pause for device in pairs if (pause := _guard(view, device))}
        for address, pause in pauses.items():
            if not pause.sake.room or _helps(view, pause, pauses):
                plan[pause.job.task.id] = Placement(address, True, pause.why)
        return plan | suspensions


class _Pause(NamedTuple):
    job: RunningJob
    sake: RunningJob  # its partner
    why: str
    to_time: bool = False


def _helps(view: ClusterView, pause: _Pause, pauses: dict[str, _Pause]) -> bool:
    """Of a pause for the sake of a job of several workers, which may have a guest on each device."""
    if pause.job.first_step_at is None:
        return True
    devices = [view.by_address.get(address) for address in pause.sake.room]
    others = [pauses.get(device.address) for device in devices if device and len(device.jobs) == 2]
    if any(other and other.job.task is pause.sake.task for other in others):
        return False  # it stands still itself
    return not pause.to_time or all(others)


def _without(view: ClusterView, addresses: set[str]) -> ClusterView:
    devices = {address: device for address, device in view.by_address.items() if address not in addresses}
    return view._replace(by_address=devices, polled=tuple(d for d in view.polled if d.address in devices))


def _guard(view: ClusterView, device: DeviceView) -> _Pause | None:
    a, b = jobs = sorted(device.jobs, key=lambda job: (job.first_step_at is None, job.first_step_at or 0))
    if a.first_step_at is None:
        return None
    a_by_b, b_by_a = view.estimates(device, a.task, b.task)
    if b.first_step_at is None:
        # Holding a job before its first step costs it no slack. So it goes on starting only while
        # its partner can pay for that, and the pair would be admitted were that step to come now.
        affordable = a.budget.slack_s() > (a.budget.resume_slack_s if b.paused else 0.0)
        if affordable and feasible(bound(a.budget, a_by_b), bound(b.budget, b_by_a)):
            return None
        return _Pause(b, a, f"start-up held: {a.task.name} cannot afford it yet")

    paused: Which | None = 0 if a.paused else 1 if b.paused else None
    sides = (
        Side(a.budget, a.slowdown_now or a_by_b.slowdown or UNTRIED_SLOWDOWN),
        Side(b.budget, b.slowdown_now or b_by_a.slowdown or UNTRIED_SLOWDOWN),
    )
    which = whom_to_pause(*sides, paused)
    if which is not None:
        return _Pause(jobs[which], jobs[1 - which], f"to keep the limits beside {jobs[1 - which].task.name}")
    for timed, waits in ((1, 0), (0, 1)) if paused == 0 else ((0, 1), (1, 0)):
        job, partner = jobs[timed], jobs[waits]
        cost_s = 0.0 if partner.paused else 2 * job.check_s
        if job.baseline_due and can_spare(sides[waits], cost_s, sides[timed]):
            return _Pause(partner, job, f"to time {job.task.name} alone", to_time=True)
    return None
