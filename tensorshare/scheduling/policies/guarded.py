"""The "tensorshare" policy: admit jobs by prediction, and then hold their limits by accounting."""

from tensorshare.core.queue import PAIR
from tensorshare.core.records import Bottleneck
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, RunningJob
from tensorshare.scheduling.budget.feasibility import Side, can_spare, feasible
from tensorshare.scheduling.budget.guard import Which, whom_to_pause
from tensorshare.scheduling.policies.admission import Admission
from tensorshare.scheduling.policies.bottlenecks import bottlenecks
from tensorshare.scheduling.policies.group_guard import Pause, guard_group
from tensorshare.scheduling.policies.growing import Growing
from tensorshare.scheduling.policies.moving import Moves
from tensorshare.scheduling.policies.overtaking import Overtaking
from tensorshare.scheduling.policies.trials import Trials, pair_estimates
from tensorshare.scheduling.selection import UNTRIED_SLOWDOWN, bound


class Guarded:
    """Decides in four stages: which jobs move, which start alone or in pairs, which join, and which pause."""

    def __init__(self) -> None:
        self._trials, overtaking = Trials(), Overtaking()
        self._admission = Admission(self._trials, overtaking)
        self._growing = Growing(self._trials, overtaking)
        self._moves = Moves()
        self.reclaim = self._moves.reclaim  # `ByRun` calls this before it serves any priority.
        self._view: ClusterView | None = None  # This is the latest view in which any job was waiting.

    def decide(self, view: ClusterView) -> Plan:
        """Return the plan for this moment."""
        if self._view is None or self._view.now < view.now or not self._view.waiting:
            self._view = view
        starts, suspensions, reserved = self._moves.decide(view)
        pauses = guard(view, self._trials)
        open_to_jobs = _with_polled(view, self._trials.review(view))
        open_to_jobs = _without(open_to_jobs, reserved) if reserved else open_to_jobs
        plan = self._growing.decide(open_to_jobs, self._admission.decide(open_to_jobs, starts))
        return plan | pauses | suspensions

    def bottlenecks(self) -> dict[tuple[int, str], Bottleneck]:
        """Say what keeps the next job off each busy device, by that job's id and the device's address."""
        return bottlenecks(self._view) if self._view else {}


def _with_polled(view: ClusterView, addresses: set[str]) -> ClusterView:
    """Return a view in which these devices are looked at again, as if they had just been polled."""
    more = sorted((addresses & view.by_address.keys()) - {device.address for device in view.polled})
    return view._replace(polled=(*view.polled, *(view.by_address[at] for at in more))) if more else view


def guard(view: ClusterView, trials: Trials | None = None) -> Plan:
    """Pause the jobs that would otherwise push a partner over its limit, in groups of any size."""
    wanted = {d.address: _guard_device(view, d, trials) for d in view.polled if len(d.jobs) > 1}
    return {
        pause.job.task.id: Placement(address, True, pause.reason)
        for address, pauses in wanted.items()
        for pause in pauses
        if not pause.protected_job.addresses or _helps(view, pause, wanted)
    }


def _helps(view: ClusterView, pause: Pause, wanted: dict[str, list[Pause]]) -> bool:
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


def _guard_device(view: ClusterView, device: DeviceView, trials: Trials | None) -> list[Pause]:
    jobs = [job for job in device.jobs if not job.leaving]
    jobs.sort(key=lambda job: (job.first_step_at is None, job.first_step_at or 0))
    if len(jobs) < PAIR or jobs[0].first_step_at is None:
        return []
    if len(jobs) > PAIR or any(job.profiling and job.first_step_at is not None for job in jobs):
        return guard_group(view, device, jobs)
    risked = trials is not None and trials.is_risked(device.address)
    return list(filter(None, [_guard_pair(view, device, jobs[0], jobs[1], risked)]))


def _guard_pair(
    view: ClusterView, device: DeviceView, a: RunningJob, b: RunningJob, risked: bool
) -> Pause | None:
    """Decide whether one of two jobs must wait for the other. `a` took its first step before `b`.

    Args:
        risked: Whether the pair is a trial that its upper bounds do not allow.
    """
    of_a, of_b = pair_estimates(view, device, a.task, b.task)
    if b.first_step_at is None:
        # Holding a job before its first step costs it no slack. So it goes on starting only while
        # its partner can pay for that, and the pair would be admitted were that step to come now.
        affordable = a.budget.slack_s() > (a.budget.resume_slack_s if b.paused else 0.0)
        if affordable and (risked or b.profiling or feasible(bound(a.budget, of_a), bound(b.budget, of_b))):
            return None
        return Pause(b, a, f"start-up held: {a.task.name} cannot afford it yet")

    jobs = (a, b)
    paused: Which | None = 0 if a.paused else 1 if b.paused else None
    sides = (
        Side(a.budget, a.slowdown_now or of_a.slowdown or UNTRIED_SLOWDOWN),
        Side(b.budget, b.slowdown_now or of_b.slowdown or UNTRIED_SLOWDOWN),
    )
    which = whom_to_pause(*sides, paused)
    if which is not None:
        return Pause(jobs[which], jobs[1 - which], f"to keep the limits beside {jobs[1 - which].task.name}")
    for timed, waits in ((1, 0), (0, 1)) if paused == 0 else ((0, 1), (1, 0)):
        job, partner = jobs[timed], jobs[waits]
        cost_s = 0.0 if partner.paused else 2 * job.check_s
        if job.baseline_due and can_spare(sides[waits], cost_s, sides[timed]):
            return Pause(partner, job, f"to time {job.task.name} alone", for_timing=True)
    return None
