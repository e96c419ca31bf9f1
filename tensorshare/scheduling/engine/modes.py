"""Decides in which mode of the ledger a stretch of a job's time is booked."""

from collections.abc import Mapping, Sequence

from tensorshare.core.device import JobSample
from tensorshare.scheduling.budget.ledger import LONG_S, LONG_STEPS, Mode
from tensorshare.scheduling.engine.tracker import Tracker


def mode_of(
    tracker: Tracker, others: Sequence[Tracker], samples: Mapping[int, JobSample], now: float
) -> Mode:
    """Return the mode in which a job spent the time since the last poll, given all others on its devices.

    Only time that shows a job's pace in its group is "shared". Every partner must then be past its warm-up
    and running freely, and at least half of them must be taking steps.
    """
    mine, step_s = samples[tracker.task.id], tracker.ledger.solo.step_s or 1.0
    for other in others:
        step_s = max(step_s, other.ledger.solo.step_s or 0.0)
    # A pause begins or ends within a step of the poll that ordered it. In a long stretch that is nothing.
    long = now - tracker.polled_at > max(LONG_S, LONG_STEPS * step_s)
    if mine.standing_still or (tracker.sample.standing_still and not (long and not tracker.paused)):
        return "paused"
    active = [other for other in others if not _stood_still(other, samples[other.task.id], long)]
    if not active:
        return "alone"
    if active[0].service:
        return "shared"
    if len(active) < sum(not other.put_back for other in others):
        return "mixed"
    stepping = 0
    for other in active:
        before, after = other.sample, samples[other.task.id]
        woke = before.standing_still and not long
        if woke or other.put_back or after.standing_still or after.exit or not other.ledger.warm:
            return "mixed"
        stepping += now - (after.step_at or 0.0) < 0.2 + 10 * (other.ledger.solo.step_s or 1.0)
    return "shared" if 2 * stepping >= len(active) else "mixed"


def _stood_still(other: Tracker, after: JobSample, long: bool) -> bool:
    before = other.sample
    throughout = long or (before.standing_still and before.steps == after.steps)
    return other.paused and after.standing_still and throughout and not other.service
