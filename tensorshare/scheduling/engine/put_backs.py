"""The record of a job's time put back, and the test of whether its own wall clock cut it short."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorshare.core.lengths import AGREE_WITHIN
from tensorshare.scheduling.budget.ledger import WARM_UP_STEPS

MOST_SPANS = 16
LEAST_S = 1.0  # A shorter time put back is too little to have ended a job.
# Two jobs that stop by one clock have wall times within this share of each other, plus this many seconds.
SAME_SHARE, SAME_S = 0.003, 0.5
SOON_SHARE = 0.1  # A script that reads its clock once an epoch stops within this share of its usual steps.
CUT_SHORT = (
    "ended after only {steps:,} steps, having been put back for {seconds:,.0f} s. It seems to train until "
    "its own wall clock says stop, so jobs like it will now run alone"
)


class Finish(NamedTuple):
    """How far a job got before it exited with 0. `wall_s` counts from its first step, with all its waits."""

    steps: int
    wall_s: float


@dataclass
class PutBacks:
    """The times for which one job was put back.

    Attributes:
        spans: The start and the end of each of the latest, in seconds since the job was submitted.
        steps: The steps that the job had taken when it last stood still in this way.
        reason: Why it was last put back.
    """

    seconds: float = 0.0
    spans: list[tuple[float, float]] = field(default_factory=list)
    steps: int = 0
    reason: str = ""

    def add(self, since_s: float, seconds: float, steps: int) -> None:
        """Book a stretch for which the job stood still, having taken so many steps."""
        until_s = since_s + seconds
        if self.spans and since_s - self.spans[-1][1] < 1e-3:
            since_s = self.spans.pop()[0]
        self.spans = [*self.spans[1 - MOST_SPANS :], (since_s, until_s)]
        self.seconds, self.steps = self.seconds + seconds, steps

    def cut_short(self, finish: Finish, stated_steps: int | None, siblings: Sequence[Finish]) -> bool:
        """Tell whether the job stopped because its wall clock ran on while it was put back.

        It did if it has fewer steps than expected, and ended as soon as it was let go, or after the same wall
        time as its siblings.

        Args:
            stated_steps: The steps that the job was expected to take, if that is known.
            siblings: The finishes of siblings that were never put back, unless this job may stop at any step.
        """
        expected = [steps for steps in (stated_steps, *(each.steps for each in siblings)) if steps]
        if self.seconds < LEAST_S or any(AGREE_WITHIN * finish.steps >= steps for steps in expected):
            return False
        since = finish.steps - self.steps
        if since <= 1 and self.steps >= WARM_UP_STEPS:
            return True
        walls_s = [each.wall_s for each in siblings]
        if not walls_s or max(walls_s) > AGREE_WITHIN * min(walls_s):
            return False
        margin_s = SAME_SHARE * finish.wall_s + SAME_S
        soon = len(siblings) > 1 and since <= SOON_SHARE * siblings[0].steps
        return min(walls_s) - margin_s <= finish.wall_s and (soon or finish.wall_s <= max(walls_s) + margin_s)
