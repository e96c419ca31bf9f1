"""The guard for a group of three or more, and for any group in which a job is being profiled."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.budget import REACTION_S, Budget
from tensorshare.core.scheduling import ClusterView, DeviceView, RunningJob
from tensorshare.scheduling.budget.group_plan import Outlook, outlooks
from tensorshare.scheduling.budget.guard import EVEN_WITHIN
from tensorshare.scheduling.selection import UNTRIED_SLOWDOWN

CAUTION = 0.5  # Admission keeps the whole reserve, so the guard acts only once half of it would be spent.
SURPRISE = 1.1  # A job's own pace replaces its estimate if it is this many times as slow.
LEAST_SPARE_S = 1.0  # A job is first paused for another only if it has this much slack to spare.
FAR_BETTER = 1.1  # A miss is shared out only between jobs whose slowdowns over their limits differ this much.


class Pause(NamedTuple):
    """A pause of `job`, which the guard wants so that `protected_job` can run faster."""

    job: RunningJob
    protected_job: RunningJob
    reason: str
    for_timing: bool = False  # True if it only serves to time the solo speed of `protected_job`.


class _Standing(NamedTuple):
    """How one job of a group is doing.

    Attributes:
        slowdown: Its slowdown while all of the group run.
        pressure: Its slowdown over its limit: at its end if its length is known, and else so far.
    """

    job: RunningJob
    slowdown: float
    outlook: Outlook
    pressure: float


def guard_group(view: ClusterView, device: DeviceView, jobs: Sequence[RunningJob]) -> list[Pause]:
    """Return the pauses that keep the worst-off job nearest its limit, or else that time one job alone."""
    stepping = [job for job in jobs if job.first_step_at is not None]
    if not stepping:
        return []
    starting = [job for job in jobs if job.first_step_at is None]
    standings = _standings(view, device, stepping)
    worst = max(standings, key=lambda standing: standing.pressure)
    helping = any(job.paused for job in jobs)
    if not any(job.profiling for job in stepping) and _needs_help(worst, helping):
        name = worst.job.task.name
        # Holding a job before its first step costs it no slack.
        pauses = [Pause(job, worst.job, f"start-up held: {name} cannot afford it yet") for job in starting]
        helpers = [standing.job for standing in standings if _can_help(standing, worst)]
        if pauses or helpers:
            return pauses + [Pause(job, worst.job, f"to keep the limits beside {name}") for job in helpers]
    if timed := _job_to_time(standings):
        others = [job for job in jobs if job is not timed]
        return [Pause(job, timed, f"to time {timed.task.name} alone", for_timing=True) for job in others]
    return []


def _standings(view: ClusterView, device: DeviceView, jobs: Sequence[RunningJob]) -> list[_Standing]:
    def likely(present: Sequence[int]) -> list[float]:
        estimates = view.group_estimates(device, [jobs[at].task for at in present])
        return [
            estimate.slowdown or 1 + (len(present) - 1) * (UNTRIED_SLOWDOWN - 1) for estimate in estimates
        ]

    everyone = range(len(jobs))
    expected = likely(everyone) if len(jobs) > 1 else [1.0]
    full = [
        job.slowdown_now if job.slowdown_now and job.slowdown_now > SURPRISE * slowdown else slowdown
        for job, slowdown in zip(jobs, expected, strict=True)
    ]

    def slowdowns(present: Sequence[int]) -> Sequence[float]:
        if len(present) == len(jobs):
            return full
        # A job that surprises keeps that share of its delay which its remaining partners cause.
        share = (len(present) - 1) / (len(jobs) - 1)
        pairs = zip(present, likely(present), strict=True)
        return [slowdown + share * (full[at] - expected[at]) for at, slowdown in pairs]

    found = outlooks([job.budget for job in jobs], slowdowns, CAUTION)
    return [
        _Standing(jobs[at], full[at], found[at], _pressure(jobs[at].budget, found[at])) for at in everyone
    ]


def _pressure(budget: Budget, outlook: Outlook) -> float:
    ahead_s = 0.0 if budget.remaining_s is None else outlook.loses_s
    length_s = budget.done_s + (budget.remaining_s or 0.0)
    lost_s = budget.lost_s + ahead_s + CAUTION * budget.reserve_s
    return (1 + lost_s / length_s) / budget.limit if length_s > 0 else 0.0


def _needs_help(worst: _Standing, helping: bool) -> bool:
    budget = worst.job.budget
    if worst.pressure <= (1 - EVEN_WITHIN if helping else 1):
        return False
    # A young job's account is coarse. One that earns slack as it shares is let off a moment's worth.
    catches_up = budget.remaining_s is None and worst.slowdown < budget.limit
    return not (catches_up and budget.lost_s <= (budget.limit - 1) * budget.done_s + REACTION_S)


def _can_help(helper: _Standing, worst: _Standing) -> bool:
    """Tell whether a job should stand still for the worst-off one.

    In a large group a pause costs one job far more than it gains another, so pauses that go round would sink
    them all. A job therefore helps only out of slack that it will not need, or if the group suits it far
    better than the other.
    """
    job, outlook = helper.job, helper.outlook
    # Pausing a job that will end first anyway only puts its company off, unless it waits the other out.
    overlap_s = worst.outlook.ends_in_s - outlook.ends_in_s if worst.outlook.ends_in_s < math.inf else 0.0
    if outlook.spare_s > max(0.0, overlap_s) + (REACTION_S if job.paused else LEAST_SPARE_S):
        return True
    suits = FAR_BETTER * helper.slowdown / job.budget.limit < worst.slowdown / worst.job.budget.limit
    return suits and overlap_s <= 0 and helper.pressure < worst.pressure - (0 if job.paused else EVEN_WITHIN)


def _job_to_time(standings: Sequence[_Standing]) -> RunningJob | None:
    """Return a job that needs a profile or a check, if all of the others can afford to stand still for it."""
    running = [standing.job for standing in standings if not standing.job.paused]
    due = [standing for standing in standings if standing.job.profiling or standing.job.baseline_due]
    for timed in sorted(
        due, key=lambda each: (each.job.paused, not each.job.profiling, each.outlook.spare_s)
    ):
        job = timed.job
        under_way = len(running) == 1 and running[0] is job
        others = [standing for standing in standings if standing is not timed]
        if job.profiling:  # Its partners' outlooks assume the worst of it, until this pause has told more.
            spare_s = min((other.job.budget.slack_s(0.0) for other in others), default=math.inf)
        else:
            spare_s = min((other.outlook.spare_s for other in others), default=math.inf)
        if spare_s > (-REACTION_S if under_way else job.check_s + REACTION_S * (not job.profiling)):
            return job
    return None
