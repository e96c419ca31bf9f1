"""Decides in which mode of the ledger a stretch of a job's time is booked."""

from collections.abc import Mapping, Sequence

from tensorshare.core.device import JobSample
from tensorshare.scheduling.budget.ledger import LONG_S, LONG_STEPS, Mode
from tensorshare.scheduling.engine.tracker import Tracker

_BY_WEIGHT: tuple[Mode, ...] = ("paused", "mixed", "shared", "alone")


def mode_of(
    tracker: Tracker, partners: Sequence[Tracker], samples: Mapping[int, JobSample], now: float
) -> Mode:
    """Return the mode in which a job spent the time since the last poll.

    Whatever slows one of its ranks slows them all, so the partner that disturbs it most decides.
    """
    if len(partners) > 1:
        modes = {_beside(tracker, partner, samples, now) for partner in partners}
        # With only some of its partners paused, a job has neither its solo pace nor its group's.
        return "mixed" if modes == {"alone", "shared"} else min(modes, key=_BY_WEIGHT.index)
    return _beside(tracker, partners[0] if partners else None, samples, now)


def _beside(tracker: Tracker, partner: Tracker | None, samples: Mapping[int, JobSample], now: float) -> Mode:
    mine = samples[tracker.task.id]
    # A pause begins or ends within a step of the poll that ordered it. In a long stretch that is nothing.
    step_s = max(tracker.ledger.solo.step_s or 1.0, (partner and partner.ledger.solo.step_s) or 0.0)
    long = now - tracker.polled_at > max(LONG_S, LONG_STEPS * step_s)
    if mine.standing_still or (tracker.sample.standing_still and not (long and not tracker.paused)):
        return "paused"
    if partner is None:
        return "alone"
    if partner.service:
        return "shared"
    before, after = partner.sample, samples[partner.task.id]
    if (
        partner.paused
        and after.standing_still
        and (long or (before.standing_still and before.steps == after.steps))
    ):
        return "alone"
    resumed = long and not partner.paused
    if (
        (before.standing_still and not resumed)
        or after.standing_still
        or after.exit
        or before.step_at is None
        or after.step_at is None
    ):
        return "mixed"
    # A partner that is validating, saving or shutting down is not the partner that was profiled.
    stepping = now - after.step_at < 0.2 + 10 * (partner.ledger.solo.step_s or 1.0)
    return "shared" if stepping else "mixed"
