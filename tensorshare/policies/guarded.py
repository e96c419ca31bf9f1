"""The "tensorshare" policy: pair by prediction, then hold the limits by accounting."""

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
        for device in view.polled:
            if (
                len(device.jobs) == 2
                and not any(j.leaving for j in device.jobs)
                and (pause := _guard(view, device))
            ):
                plan[pause[0].task.id] = Placement(device.address, True, pause[1])
        return plan | suspensions


def _without(view: ClusterView, addresses: set[str]) -> ClusterView:
    devices = {address: device for address, device in view.by_address.items() if address not in addresses}
    return view._replace(by_address=devices, polled=tuple(d for d in view.polled if d.address in devices))


def _guard(view: ClusterView, device: DeviceView) -> tuple[RunningJob, str] | None:
    """The job to pause, and why."""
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
        return b, f"start-up held: {a.task.name} cannot afford it yet"

    paused: Which | None = 0 if a.paused else 1 if b.paused else None
    sides = (
        Side(a.budget, a.slowdown_now or a_by_b.slowdown or UNTRIED_SLOWDOWN),
        Side(b.budget, b.slowdown_now or b_by_a.slowdown or UNTRIED_SLOWDOWN),
    )
    which = whom_to_pause(*sides, paused)
    if which is not None:
        return jobs[which], f"to keep the limits beside {jobs[1 - which].task.name}"
    for timed, waits in ((1, 0), (0, 1)) if paused == 0 else ((0, 1), (1, 0)):
        job, partner = jobs[timed], jobs[waits]
        cost_s = 0.0 if partner.paused else 2 * job.check_s
        if job.baseline_due and can_spare(sides[waits], cost_s, sides[timed]):
            return partner, f"to time {job.task.name} alone"
    return None
