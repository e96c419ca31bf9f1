"""The "tensorshare" policy: pair by prediction, then hold the limits by accounting."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from tensorshare.budget.feasibility import Side, can_spare, feasible
from tensorshare.budget.guard import RESUME_SLACK_S, Which, whom_to_pause
from tensorshare.core.scheduling import ClusterView, DeviceView, Placement, Plan, Predictor, RunningJob, Task
from tensorshare.selection import UNTRIED_SLOWDOWN, Candidate, Verdict, best_pairs, bound, judge_pairs

LOOKAHEAD = 24  # waiting jobs considered as partners
# A running job becomes easier to pair as it nears its end, so look again even if nothing has changed.
LOOK_AGAIN_S = 0.5


class Guarded:
    def __init__(self) -> None:
        self._looked_at = (float("-inf"), 0, 0)

    def decide(self, view: ClusterView) -> Plan:
        plan: Plan = {}
        for device in view.devices:
            if len(device.jobs) == 2 and (pause := _guard(device, view.predictor)):
                plan[pause[0].task.id] = Placement(device.info.address, True, pause[1])

        counts = (len(view.waiting), sum(len(device.jobs) for device in view.devices))
        idle = any(not device.jobs for device in view.devices)
        if idle or counts != self._looked_at[1:] or view.now >= self._looked_at[0] + LOOK_AGAIN_S:
            self._looked_at = (view.now, *counts)
            plan |= _admit(view)
        return plan


def _guard(device: DeviceView, predictor: Predictor) -> tuple[RunningJob, str] | None:
    """The job to pause, and why."""
    a, b = jobs = sorted(device.jobs, key=lambda job: (job.first_step_at is None, job.first_step_at or 0))
    if a.first_step_at is None:
        return None
    a_by_b, b_by_a = predictor.predict(
        device.info.kind, [(a.task.workload, b.task.workload), (b.task.workload, a.task.workload)]
    )
    if b.first_step_at is None:
        # Holding a job before its first step costs it no slack. So it goes on starting only while
        # its partner can pay for that, and the pair would be admitted were that step to come now.
        affordable = a.budget.slack_s() > (RESUME_SLACK_S if b.paused else 0.0)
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


def _admit(view: ClusterView) -> Plan:
    plan: Plan = {}
    idle = [device for device in view.devices if not device.jobs]
    for position, device in enumerate(idle):
        address = device.info.address
        queue = _queue(view, plan, address, LOOKAHEAD + len(idle))
        if not queue:
            continue
        plan[queue[0].id] = Placement(address, reason="alone")
        # Sharing only slows jobs down if each could have a device of its own.
        spare = sum(other.info.address in queue[-1].devices for other in idle[position + 1 :])
        if len(queue) - 1 > spare:
            plan |= _partner(view, device, _waiting(view, device, queue[0]), queue[1:], queue[0])
    for device in view.devices:
        if len(device.jobs) == 1 and (queue := _queue(view, plan, device.info.address, LOOKAHEAD)):
            plan |= _partner(view, device, _running(view, device, device.jobs[0]), queue)
    return plan


def _queue(view: ClusterView, plan: Plan, address: str, most: int) -> list[Task]:
    queue = []
    for task in view.waiting:
        if task.id not in plan and address in task.devices:
            queue.append(task)
            if len(queue) == most:
                break
    return queue


def _partner(
    view: ClusterView,
    device: DeviceView,
    host: Candidate,
    queue: Sequence[Task],
    starting: Task | None = None,
) -> Plan:
    """Start the job that the best matching of `host` and the queue gives to `host`, if any."""
    jobs = [host, *(_waiting(view, device, task) for task in queue)]

    def verdicts(pairs: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Verdict]:
        return judge_pairs(jobs, pairs, view.predictor, device.info, device.memory_mib)

    with_host = verdicts([(0, j) for j in range(1, len(jobs))])
    if not any(verdict.allowed for verdict in with_host.values()):
        return {}
    among_queue = verdicts(list(combinations(range(1, len(jobs)), 2)))
    chosen = dict(best_pairs(with_host | among_queue)).get(0)
    if chosen is None:
        return {}
    address, partner, why = device.info.address, queue[chosen - 1], with_host[0, chosen].reason
    plan = {partner.id: Placement(address, reason=f"beside {host.name}: {why}")}
    if starting:
        plan[starting.id] = Placement(address, reason=f"beside {partner.name}: {why}")
    return plan


def _waiting(view: ClusterView, device: DeviceView, task: Task) -> Candidate:
    profile = view.predictor.profile(device.info.kind, task.workload)
    return Candidate.fresh(task.name, task.workload, profile, task.max_slowdown, task.steps)


def _running(view: ClusterView, device: DeviceView, job: RunningJob) -> Candidate:
    fresh = _waiting(view, device, job.task)
    peak_mib = None if fresh.memory_mib is None else max(fresh.memory_mib, job.memory_mib or 0.0)
    return replace(fresh, budget=job.budget, memory_mib=peak_mib, stepping=job.first_step_at is not None)
