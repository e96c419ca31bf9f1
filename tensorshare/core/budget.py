"""How much slowing a job can still afford."""

import math
from dataclasses import dataclass

# Work done while sharing is valued at a solo step time that is only known this well.
BASELINE_ERROR = 0.04
# From a job running out of slack to its partner standing still, not counting the partner's step.
REACTION_S = 0.25
# Switching and cold caches: two jobs that never wait slow each other by about 2.3x, not 2x.
SWITCHING = 1.3


@dataclass(frozen=True)
class Budget:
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
        if math.isinf(self.limit):
            return math.inf
        ahead_s = self.remaining_s or 0.0
        allowed_s = (self.limit - 1) * (self.done_s + ahead_s)
        reserve_s = BASELINE_ERROR * (self.estimated_s + ahead_s) + self.stolen_share * (
            self.done_s + ahead_s
        )
        return allowed_s - self.lost_s - caution * reserve_s - min(REACTION_S, allowed_s / 4)

    @property
    def broken(self) -> bool:
        """Whether the limit is out of reach even if the job runs alone from now on."""
        return self.remaining_s is not None and self.slack_s(caution=-1) < -REACTION_S
