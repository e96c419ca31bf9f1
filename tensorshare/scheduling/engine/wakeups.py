"""Works out how long it will be until the accounts of a device's jobs could call for a decision.

The supervisor polls ten times a second. The simulator skips the polls in between these moments, so its
guard can react later than the live one.
"""

import math
from collections.abc import Sequence

from tensorshare.core.budget import BASELINE_ERROR, LAST_CALL_S, TIMED_S, Budget
from tensorshare.core.queue import PAIR
from tensorshare.core.scheduling import DeviceView, RunningJob
from tensorshare.scheduling.budget.ledger import LONG_STEPS
from tensorshare.scheduling.engine.tracker import Tracker

SOON_S = 1.0
# A caution is the share of a budget's reserve that is kept unspent. A job is polled as it passes each one.
CAUTIONS = (1.0, 0.5, 0.0)
LAST_LOOK_SHARE = 0.05  # A job is not looked at again once it has less than this share of its length left.
# Polls close in on the end of a job's slack from above. To get there, they aim past it by this share of the
# reserve.
OVERSHOOT = 0.05
# While a miss is being shared out, the jobs are compared after each such share of the shortest one's length.
COMPARE_SHARE, COMPARE_S = 0.01, 0.5


def quiet_s(group: Sequence[Tracker], device: DeviceView, refused_for_now: bool) -> float:
    """Return how long a device can go unpolled. `group` has the tracker of each of its `jobs`.

    Args:
        refused_for_now: Whether a job waits to join the group for a reason that will soon pass.
    """
    views, soonest = device.jobs, math.inf
    starting = any(view.first_step_at is None for view in views)  # A first step brings a poll of its own.
    for tracker, view in zip(group, views, strict=True):
        ledger = tracker.ledger
        if ledger.first_step_at is None:
            continue
        partners = [other for other in group if other is not tracker]
        others_paused = all(other.paused for other in partners)
        if not starting and (refused_for_now or (device.put_back and ledger.company_s < SOON_S)):
            soonest = min(soonest, max(SOON_S, ledger.company_s / 2))
        if tracker.profiler and others_paused:
            soonest = min(soonest, max(view.check_s, ledger.checks.alone_for_s / 2))
        elif tracker.profiler:  # A policy that never pauses the partners leaves it unprofiled for life.
            soonest = min(soonest, max(COMPARE_S, ledger.elapsed_s / 2))
        if not tracker.paused:
            soonest = min(soonest, _look_again_s(view.budget))
        if not partners:
            continue
        if view.allowance_s > LAST_CALL_S and tracker is not group[0] and not tracker.paused:
            # A newcomer is judged for the last time just before its allowance ends. Until it has been
            # timed within its limit, it may have to be put back long before that.
            ahead_s = view.allowance_s - SOON_S - (ledger.solo.step_s or 0.0)
            fits = view.slowdown_now and view.slowdown_now <= view.budget.limit
            ahead_s = ahead_s * (view.slowdown_now or 1.0) if fits else min(ahead_s / 2, 1.5 * TIMED_S)
            soonest = min(soonest, max(SOON_S, ahead_s))
        if tracker.paused:
            soonest = min(soonest, _slack_s(view.budget, 0.0))
        elif any(other.paused for other in partners):
            soonest = min(soonest, _resume_s(view.budget))
        if others_paused and not tracker.paused:
            soonest = min(soonest, ledger.check_ends_in_s)
            step_s = ledger.solo.step_s or 0.0
            if soonest < LONG_STEPS * step_s and set(ledger.pending) != {"alone"}:
                soonest = min(soonest, 2 * step_s)  # A short check must start from a whole step alone.
        elif not tracker.paused:
            slowdown = (1 + BASELINE_ERROR) * (view.slowdown_now or math.inf)
            due_in_s = ledger.check_due_in_s
            soonest = min(
                soonest, _slack_s(view.budget, 1 / slowdown), due_in_s if due_in_s > 0 else math.inf
            )
            if view.slowdown_now is None and not starting:
                # Wait long enough to time the group. If that keeps failing, try less and less often.
                tried_s = min(ledger.company_s, *(other.ledger.elapsed_s for other in partners))
                soonest = min(soonest, max(1.5 * TIMED_S, 12 * (ledger.solo.step_s or 0.0), tried_s))
            if starting and view.budget.slack_s(0.0) <= 0:  # The start-up may have to be put back.
                soonest = min(soonest, max(SOON_S, ledger.company_s))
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
    short = (
        view.first_step_at is not None and not view.profiling and view.budget.slack_s() <= 0 for view in views
    )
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
