"""Works out how long it will be until the accounts of a device's jobs could call for a decision.

The supervisor polls ten times a second. The simulator skips the polls in between these moments.
"""

import math
from collections.abc import Sequence

from tensorshare.core.budget import BASELINE_ERROR, Budget
from tensorshare.core.queue import PAIR
from tensorshare.core.scheduling import RunningJob
from tensorshare.scheduling.budget.feasibility import CAUTIONS
from tensorshare.scheduling.budget.ledger import LONG_STEPS
from tensorshare.scheduling.engine.measurements import FIRST_REPORT_S
from tensorshare.scheduling.engine.tracker import Tracker

PROFILING_S = 2.0
LAST_LOOK_SHARE = 0.05  # A job is not looked at again once it has less than this share of its length left.
# Polls close in on the end of a job's slack from above. To get there, they aim past it by this share of the
# reserve.
OVERSHOOT = 0.05
# While a miss is being shared out, the jobs are compared after each such share of the shortest one's length.
COMPARE_SHARE, COMPARE_S = 0.01, 0.5


def quiet_s(group: Sequence[Tracker], views: Sequence[RunningJob]) -> float:
    """Return how long a group can go unpolled. `views` has the view of each job, in the same order."""
    soonest = math.inf
    for tracker, view in zip(group, views, strict=True):
        ledger = tracker.ledger
        if ledger.first_step_at is None:
            continue
        partners = [other for other in group if other is not tracker]
        others_paused = all(other.paused for other in partners)
        if tracker.profiler and not partners:
            soonest = min(soonest, max(PROFILING_S, ledger.elapsed_s / 2))
        elif tracker.profiler:  # A policy that never pauses the partners leaves it unprofiled for life.
            waited_s = 0.0 if others_paused else ledger.elapsed_s
            soonest = min(soonest, max(COMPARE_S, waited_s / 2))
        if not partners or (others_paused and not tracker.paused) or tracker.company:
            soonest = min(soonest, _look_again_s(view.budget))
        if not partners:
            continue
        if tracker.paused:
            soonest = min(soonest, _slack_s(view.budget, 0.0))
        elif others_paused:
            soonest = min(soonest, ledger.check_ends_in_s, _resume_s(view.budget))
            step_s = ledger.solo.step_s or 0.0
            if soonest < LONG_STEPS * step_s and set(ledger.pending) != {"alone"}:
                soonest = min(soonest, step_s)  # A short check must start from a whole step alone.
        else:
            slowdown = (1 + BASELINE_ERROR) * (view.slowdown_now or math.inf)
            soonest = min(soonest, _slack_s(view.budget, 1 / slowdown), ledger.check_due_in_s or math.inf)
            reported_s = tracker.company_reported[1] if tracker.company else tracker.corun_reported_s
            if not reported_s and any(p.ledger.first_step_at is not None for p in partners):
                # Wait long enough to time the pair. If that keeps failing, try less and less often.
                step_s = ledger.solo.step_s or 0.0
                soonest = min(soonest, max(1.2 * FIRST_REPORT_S, 25 * step_s, ledger.company_s))
    if len(group) > 1 and _is_sharing_out(views):
        length_s = min(map(_length_s, group, views))
        soonest = min(soonest, max(COMPARE_S, COMPARE_SHARE * length_s))
    return soonest


def _length_s(tracker: Tracker, view: RunningJob) -> float:
    """Return what is known of a job's length. Without a profile, that is the time that it has run."""
    if tracker.profiler:
        return tracker.ledger.elapsed_s
    return view.budget.done_s + (view.budget.remaining_s or 0.0)


def _is_sharing_out(views: Sequence[RunningJob]) -> bool:
    """Tell whether the guard may be weighing the jobs against each other, not just against their slack."""
    short = (view.first_step_at is not None and view.budget.slack_s() <= 0 for view in views)
    return all(short) if len(views) == PAIR else any(short) or any(view.paused for view in views)


def _look_again_s(budget: Budget) -> float:
    """Return how long to wait before looking for a partner for this job again.

    A job becomes easier to pair as it nears its end or, if its length is unknown, as it earns slack.
    """
    if budget.remaining_s is None:
        return max(10.0, 2 * budget.done_s)
    return (
        2 / 3 * budget.remaining_s
        if budget.remaining_s > max(1.0, LAST_LOOK_SHARE * budget.done_s)
        else math.inf
    )


def _slack_s(budget: Budget, speed: float) -> float:
    """Return the time until a job at this speed uses up its slack, or else the next part of its reserve."""
    drain = 1 - speed
    if budget.remaining_s is None:
        drain -= (budget.limit - 1 - BASELINE_ERROR) * speed
    if not drain > 0:
        return math.inf
    for caution in CAUTIONS:
        if (slack_s := budget.slack_s(caution)) > 0:
            return (slack_s + OVERSHOOT * budget.reserve_s) / drain
    return math.inf


def _resume_s(budget: Budget) -> float:
    """Return the time until a job that runs alone has gained enough slack for its partner to go on."""
    gain = budget.limit - 1 if budget.remaining_s is None else BASELINE_ERROR
    lacking_s = budget.resume_slack_s - budget.slack_s()
    return (lacking_s + budget.resume_slack_s / 2) / gain if lacking_s >= 0 and gain > 0 else math.inf
