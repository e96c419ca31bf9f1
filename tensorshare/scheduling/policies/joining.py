"""Decides whether one more job may join a group, and says what stops it if not.

`selection.judge` decides on pairs of profiled jobs, where one may wait for the other. This decides on larger
groups, and on *strangers*, which are jobs with no profile. Here no limit may depend on a pause.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorshare.core.budget import BASELINE_ERROR, NEAR_MISS, Budget
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.queue import PAIR, Task
from tensorshare.core.records import Bottleneck, Estimate, Profile
from tensorshare.core.scheduling import ClusterView, DeviceView, RunningJob
from tensorshare.scheduling.budget.group_plan import Outlook, outlooks
from tensorshare.scheduling.policies.trials import outlasts_most_jobs, timed_size

LEAST_GAIN = 0.1  # One more job is worth its risk only if it adds this many solo seconds of work a second.
GROWTH = 2  # A group grows to at most this many times the size at which it has been timed.
TRIAL_DELAY = 1.5  # A trial's worst case has this many times the expected delay.
STRANGER_PAUSE_S = 2.25  # A stranger is profiled while the others stand still for about this long.
STRANGER_MEMORY_SHARE = 0.2  # A stranger's memory is unknown, so it joins only a group that uses this little.
# A job's peak memory may lie ahead, as in its first validation. A group of three or more leaves room for
# this many times each peak, until the job's length is known because a sibling has run to its end.
UNFINISHED_PEAK = 1.5


class Member(NamedTuple):
    """A job that is on a device, or is about to start there, in which case `running` is None."""

    task: Task
    budget: Budget
    profile: Profile | None
    running: RunningJob | None = None

    @classmethod
    def of(cls, view: ClusterView, device: DeviceView, job: Task | RunningJob) -> "Member":
        """Describe a waiting or a running job."""
        task = job if isinstance(job, Task) else job.task
        profile = view.predictor.profile(device.info.kind, task.workload)
        if isinstance(job, Task):
            return cls(task, Budget(task.max_slowdown, view.length_s(device, task)), profile)
        return cls(task, job.budget, profile, job)

    @property
    def stepping(self) -> bool:
        """Whether the job has taken its first step, from which its slowdown counts."""
        return self.running is not None and self.running.first_step_at is not None

    @property
    def busy_share(self) -> float:
        """The job's busy share, which is taken to be 1 if it is unknown."""
        return 1.0 if self.profile is None or self.profile.busy_share is None else self.profile.busy_share


class Welcome(NamedTuple):
    """The verdict that a job may join a group.

    Attributes:
        gain: The solo seconds of work that the device then does more in each second.
        risky: True if only the rules for a trial allow it.
    """

    reason: str
    gain: float
    risky: bool = False


def group_outlooks(
    view: ClusterView,
    device: DeviceView,
    tasks: Sequence[Task],
    budgets: Sequence[Budget],
    figure: Callable[[Estimate], float],
    caution: float,
) -> list[Outlook]:
    """Return each job's outlook, if each slowdown were the `figure` of its estimate."""

    def slowdowns(present: Sequence[int]) -> list[float]:
        return list(map(figure, view.group_estimates(device, [tasks[at] for at in present])))

    return outlooks(budgets, slowdowns, caution)


def likely(estimate: Estimate) -> float:
    """Return the point estimate of a slowdown, which is infinite if it is unknown."""
    return estimate.slowdown or math.inf


def _upper(estimate: Estimate) -> float:
    return estimate.upper or math.inf


def _in_a_trial(estimate: Estimate) -> float:
    return min(_upper(estimate), 1 + TRIAL_DELAY * (likely(estimate) - 1))


def judge_joining(
    view: ClusterView, device: DeviceView, group: Sequence[Member], newcomer: Member
) -> Welcome | Bottleneck:
    """Decide whether `newcomer` may join the jobs in `group`. Reasons that last are given first."""
    members = [*group, newcomer]
    if reason := _ruled_out(view, device, members) or _short_of_memory(device, members):
        return Bottleneck(len(group), reason)
    if reason := _short_of_cores(view, device, members):
        return Bottleneck(len(group), reason)
    judged = _judge_stranger if newcomer.profile is None else _judge_profiled
    verdict = judged(view, device, members)
    if isinstance(verdict, Welcome) and (reason := unsettled(view, device, group)):
        return Bottleneck(len(group), reason, passing=True)
    return verdict


def unsettled(view: ClusterView, device: DeviceView, group: Sequence[Member]) -> str:
    """Say why a group must be left as it is for the moment, or return ""."""
    for job in (member.running for member in group if member.running):
        if job.profiling or job.baseline_overdue:
            return f"{job.task.name} must first be timed alone"
        if job.paused or job.leaving or job.resuming:
            return f"{job.task.name} is not running freely"
    if len(group) >= GROWTH * timed_size(view, device, [member.task for member in group]):
        return "the group grows in steps, and this size must first be timed"
    return ""


def _ruled_out(view: ClusterView, device: DeviceView, members: Sequence[Member]) -> str:
    if len(members) > (most := min(member.task.max_jobs_per_device for member in members)):
        return f"max_jobs_per_device is {most}"
    for member in members:
        task, profile = member.task, member.profile
        if task.alone or task.workers > 1 or task.resume_state:
            return f"{task.name} {'runs alone' if task.alone else 'joins no larger group'}"
        if profile is None and member is not members[-1]:
            return f"{task.name} has no profile yet"
        if profile and (profile.step_s is None or profile.workers not in (None, 1)):
            return f"{task.name} {'has several processes' if profile.step_s else 'shows no steps'}"
    if not view.fit(device, *(member.task for member in members)):
        return _short_of_memory(device, members) or f"{members[-1].task.name} may not share with these jobs"
    return ""


def _short_of_memory(device: DeviceView, members: Sequence[Member]) -> str:
    if device.memory_mib == math.inf:
        return ""
    needs = []
    for member in (member for member in members if member.profile):
        need = Memory.needed_by(member.profile, member.running.memory_mib if member.running else None)
        if members[-1].profile is None:
            need = need.times(1 / STRANGER_MEMORY_SHARE)
        elif len(members) > PAIR and member.task.steps is None:
            need = need.times(UNFINISHED_PEAK)
        needs.append(need)
    fit = check_memory(needs, device.free)
    if not fit.fits and members[-1].profile is None:
        return f"memory: that of {members[-1].task.name} is unknown, and the device is not nearly empty"
    return fit.reason


def _short_of_cores(view: ClusterView, device: DeviceView, members: Sequence[Member]) -> str:
    """Refuse a job if the machine's cores are taken, by the jobs of this device and of its neighbours."""
    cores = sum(member.profile.host_share or 0.0 for member in members if member.profile)
    for other in view.by_address.values() if cores else ():
        if other.info.machine == device.info.machine and other.address != device.address:
            profiles = (view.predictor.profile(other.info.kind, job.task.workload) for job in other.jobs)
            cores += sum(profile.host_share or 0.0 for profile in profiles if profile)
    return f"host cores: the jobs would want {cores:.0%} of them" if cores > 1 else ""


def _judge_profiled(view: ClusterView, device: DeviceView, members: Sequence[Member]) -> Welcome | Bottleneck:
    tasks, size = [member.task for member in members], len(members) - 1
    before, after = (view.group_estimates(device, some) for some in (tasks[:-1], tasks))
    for task, estimate in zip(tasks, after, strict=True):
        if estimate.slowdown is None:
            return Bottleneck(size, f"the slowdown of {task.name} is unknown: {estimate.basis}")
    now, then = (sum(1 / (e.slowdown or math.inf) for e in estimates) for estimates in (before, after))
    if then - now < LEAST_GAIN:
        return Bottleneck(size, "the device is full: one more would get little more done")

    budgets = [member.budget for member in members]
    paying = _after_startup(members, members[-1].profile, 0.0)
    short = _shortest(group_outlooks(view, device, tasks, paying, _upper, 1.0))
    if short is None:
        return Welcome("all stay within their limits, even at the upper bounds", then - now)
    # The rest of a sweep gains from what one trial finds, so that is worth a little more risk.
    sweep = len({task.workload for task in tasks}) == 1 and members[0].profile
    if (
        sweep
        and sweep.busy_share is not None
        and after[0].source != "measured"
        and _at_worst_a_near_miss(view, device, tasks, paying)
    ):
        return Welcome("a trial, which would at worst be a near miss", then - now, risky=True)

    upper, limit = max(
        ((e.upper or math.inf, b.limit) for e, b in zip(after, budgets, strict=True)), key=_excess
    )
    if upper + BASELINE_ERROR <= limit:
        return Bottleneck(size, f"{tasks[short].name} has yet to earn the slack for a start-up", passing=True)
    how = "over" if upper > limit else "too near"
    reason = f"with one more a job could slow by {upper:.2f}x, {how} its limit of {limit:g}"
    return Bottleneck(size, reason, False, looser_limit(upper), then / now - 1)


def looser_limit(upper: float) -> float:
    """Return the least round limit that a job keeps, with its reserve, at a slowdown of `upper`."""
    return math.ceil(20 * (upper + BASELINE_ERROR)) / 20


def _excess(upper_and_limit: tuple[float, float]) -> float:
    return upper_and_limit[0] / upper_and_limit[1]


def _judge_stranger(view: ClusterView, device: DeviceView, members: Sequence[Member]) -> Welcome | Bottleneck:
    tasks, group, name = [member.task for member in members], members[:-1], members[-1].task.name
    if not all(member.stepping for member in group):
        return Bottleneck(len(group), f"{name} has no profile, and joins only running jobs", passing=True)
    if len(group) == 1 and tasks[-1].steps is None and outlasts_most_jobs(view, group[0].budget):
        return Welcome(f"a trial, since {tasks[0].name} can afford to wait for most jobs", 0.0, risky=True)
    fresh = [_stretched(Budget(member.budget.limit, None)) for member in members]
    if _shortest(group_outlooks(view, device, tasks, fresh, likely, 0.0)) is not None:
        return Bottleneck(len(group), f"{name} has no profile, and would break a limit if it is fully busy")
    # The stranger's start-up is taken to be like that of a job which is already there.
    for member, budget in zip(
        group, _after_startup(members, group[0].profile, STRANGER_PAUSE_S), strict=False
    ):
        if budget.slack_s(0.0) < 0:
            reason = f"{member.task.name} has yet to earn the slack for timing {name} alone"
            return Bottleneck(len(group), reason, passing=True)
    return Welcome("it has no profile, and even if it is fully busy no limit is missed by much", 0.0)


def _after_startup(members: Sequence[Member], newcomer: Profile | None, pause_s: float) -> list[Budget]:
    """Return the jobs' budgets once they have paid for a start-up, which wants the whole device."""
    startup_s = (newcomer and newcomer.startup_s) or 0.0
    crowd = sum(member.busy_share for member in members[:-1])
    budgets = []
    for member in members:
        budget, share = member.budget, member.busy_share
        lasts_s = min(startup_s * (1 + crowd - share), budget.remaining_s or math.inf)
        cost_s = lasts_s * share + pause_s if member.stepping else 0.0
        budgets.append(budget._replace(lost_s=budget.lost_s + cost_s))
    return budgets


def _at_worst_a_near_miss(
    view: ClusterView, device: DeviceView, tasks: Sequence[Task], budgets: Sequence[Budget]
) -> bool:
    expected = group_outlooks(view, device, tasks, budgets, likely, 1.0)
    worst = group_outlooks(view, device, tasks, list(map(_stretched, budgets)), _in_a_trial, 0.0)
    return _shortest([*expected, *worst]) is None


def _stretched(budget: Budget) -> Budget:
    return budget._replace(limit=NEAR_MISS * budget.limit)


def _shortest(found: Sequence[Outlook]) -> int | None:
    """Return the position of the job that would be most short of slack, or None if all have enough."""
    at = min(range(len(found)), key=lambda at: found[at].spare_s)
    return at if found[at].spare_s < 0 else None
