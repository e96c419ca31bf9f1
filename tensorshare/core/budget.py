"""A job's slowdown budget: how much more time it can lose and still keep its limit."""

import math
from typing import NamedTuple

# Work done while sharing is valued at a solo step time that is only known this well.
BASELINE_ERROR = 0.04
# A partner stands still this long after a job runs out of slack, not counting the partner's own step.
REACTION_S = 0.25
RESUME_SLACK_S, RESUME_SHARE = 0.3, 0.01  # The second is a share of the job's length.
# This is the relative error of a job's length that rests on a profile, or on the job's very first steps.
PROFILE_ERROR = 0.25
# Because of context switches and cold caches, two jobs that never wait slow each other by about 2.3x, not 2x.
SWITCHING = 1.3
# A job's allowance: it can be put back until it has done this much steady work, or this many steps if those
# take longer.
ALLOWANCE_S, ALLOWANCE_STEPS = 10.0, 20
LAST_CALL_S = 1.5  # A newcomer is judged for the last time with this much allowance left, and two steps.
TIMED_S = 1.2  # A job's pace in its group counts as measured once it has been timed for this long.


class RemainingTime(NamedTuple):
    """The work that a job has left, in solo seconds, as estimated from a sample of its steps."""

    seconds: float
    error: float  # The error is relative, and may go either way.


class Budget(NamedTuple):
    """A job's account of work done and time lost. Work is in solo seconds: the time that it takes alone.

    Attributes:
        limit: The job's `max_slowdown`.
        remaining_s: The work that is left, or None if the job's length is unknown.
        done_s: The work done so far.
        lost_s: The time since the first step, less `done_s`.
        estimated_s: The part of `done_s` that rests on the baseline, which is the job's solo step time.
        stolen_share: The share of the job's time that a hypervisor took. That would happen alone too, so it
            is no slowdown. The user waits for it all the same, so it is held in reserve rather than added to
            `lost_s`.
    """

    limit: float
    remaining_s: float | None
    done_s: float = 0.0
    lost_s: float = 0.0
    estimated_s: float = 0.0
    stolen_share: float = 0.0

    def slack_s(self, caution: float = 1.0) -> float:
        """Return the seconds that the job may still lose, after a reserve for noise scaled by `caution`.

        A job of unknown length may end at any moment, so it has only what it has earned so far.
        """
        limit, ahead_s, done_s, lost_s, _, _ = self
        if limit == math.inf:
            return limit
        allowed_s = (limit - 1) * (done_s + (ahead_s or 0.0))
        reaction_s = REACTION_S if allowed_s > 4 * REACTION_S else allowed_s / 4
        return allowed_s - lost_s - reaction_s - (caution and caution * self.reserve_s)

    @property
    def reserve_s(self) -> float:
        """The slack that is kept back for an error in the baseline, and for time that a hypervisor takes."""
        ahead_s = self.remaining_s or 0.0
        return BASELINE_ERROR * (self.estimated_s + ahead_s) + self.stolen_share * (self.done_s + ahead_s)

    @property
    def resume_slack_s(self) -> float:
        """The slack that the job needs before its partner's pause ends, so that pauses do not flicker."""
        return max(RESUME_SLACK_S, RESUME_SHARE * (self.done_s + (self.remaining_s or 0.0)))

    def after(self, seconds: float, slowdown: float = 1.0) -> "Budget":
        """Return the budget as it would be once the job had run for this long at this slowdown."""
        limit, ahead_s, done_s, lost_s, estimated_s, stolen_share = self
        work_s = seconds / slowdown if ahead_s is None else min(seconds / slowdown, ahead_s)
        return Budget(
            limit,
            None if ahead_s is None else ahead_s - work_s,
            done_s + work_s,
            lost_s + work_s * (slowdown - 1),
            estimated_s + work_s * (slowdown > 1),
            stolen_share,
        )

    def after_pause(self, seconds: float) -> "Budget":
        """Return the budget as it would be once the job had stood still for this long."""
        return self._replace(lost_s=self.lost_s + seconds)

    @property
    def projected_slowdown(self) -> float:
        """The slowdown that the job would end with, if alone from now on. The guard keeps it in the limit."""
        length_s = self.done_s + (self.remaining_s or 0.0)
        return 1 + max(0.0, self.lost_s) / length_s if length_s > 0 else 1.0

    @property
    def broken(self) -> bool:
        """Whether the limit is out of reach even if the job runs alone from now on."""
        return self.remaining_s is not None and self.slack_s(caution=-1) < -REACTION_S
