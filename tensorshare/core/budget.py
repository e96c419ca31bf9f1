"""How much slowing a job can still afford."""

import math
from typing import NamedTuple

# Work done while sharing is valued at a solo step time that is only known this well.
BASELINE_ERROR = 0.04
# From a job running out of slack to its partner standing still, not counting the partner's step.
REACTION_S = 0.25
RESUME_SLACK_S, RESUME_SHARE = 0.3, 0.01  # the second is of the job's length
PROFILE_ERROR = 0.25  # of a length that rests on a profile, or on a job's very first steps
# Switching and cold caches: two jobs that never wait slow each other by about 2.3x, not 2x.
SWITCHING = 1.3


class RemainingTime(NamedTuple):
    """The work that a job has left, in solo seconds, as estimated from a sample of its steps."""

    seconds: float
    error: float  # relative, either way


class Budget(NamedTuple):
    """A job's account. Work is in solo seconds: the time that it takes alone."""

    limit: float
    remaining_s: float | None  # None if the job's length is unknown
    done_s: float = 0.0
    lost_s: float = 0.0  # time since the first step, less `done_s`
    estimated_s: float = 0.0  # the part of `done_s` that rests on the baseline
    # The part of its time that a hypervisor took. That would happen alone too, so it is no slowdown,
    # but the user waits for it all the same: it is held in reserve rather than added to.
    stolen_share: float = 0.0

    def slack_s(self, caution: float = 1.0) -> float:
        """The seconds that the job may still lose, after a reserve for noise scaled by `caution`.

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
        ahead_s = self.remaining_s or 0.0
        return BASELINE_ERROR * (self.estimated_s + ahead_s) + self.stolen_share * (self.done_s + ahead_s)

    @property
    def resume_slack_s(self) -> float:
        """A partner's pause ends only once there is this much slack to spend, so that it does not flicker."""
        return max(RESUME_SLACK_S, RESUME_SHARE * (self.done_s + (self.remaining_s or 0.0)))

    def after_alone(self, seconds: float) -> "Budget":
        if self.remaining_s is None:
            return self._replace(done_s=self.done_s + seconds)
        seconds = min(seconds, self.remaining_s)
        return self._replace(remaining_s=self.remaining_s - seconds, done_s=self.done_s + seconds)

    @property
    def projected_slowdown(self) -> float:
        """What it would end with, were it alone from now on. The guard holds this under the limit."""
        length_s = self.done_s + (self.remaining_s or 0.0)
        return 1 + max(0.0, self.lost_s) / length_s if length_s > 0 else 1.0

    @property
    def broken(self) -> bool:
        """Whether the limit is out of reach even if the job runs alone from now on."""
        return self.remaining_s is not None and self.slack_s(caution=-1) < -REACTION_S
