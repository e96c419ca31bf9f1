"""Estimates how long a job takes for a step. Profiles, the ledger and pair timings all use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

BLOCK_S = 0.25  # Neighbouring steps are alike, so their spread is taken between blocks of this length.
PRIOR_VARIANCE = 0.15**2  # This is assumed of one second's speed, until blocks say otherwise.
DRIFT = 0.04  # A machine's speed drifts by this share, which no length of sample takes away.
DEVIATIONS = 2.0
AGREES_WITHIN = 0.15  # Two timings of the same thing may differ by this share.


def is_gap(seconds: float, expected_s: float) -> bool:
    """Tell whether a stretch is so long that the job must have been doing something other than steps."""
    return seconds > 0.3 + 10 * expected_s


def disagree(step_s: float | None, other_s: float | None, within: float = AGREES_WITHIN) -> bool:
    """Tell whether two timings are both known, and too far apart to be of the same thing."""
    return bool(step_s and other_s and abs(math.log(step_s / other_s)) > within)


@dataclass
class StepTime:
    """The mean time of a step, from blocks of steps that were timed together.

    Attributes:
        step_s: The mean, or None while there is no evidence.
        squares: The sum over the blocks of seconds squared over steps, which gives the spread.
    """

    steps: float = 0.0
    seconds: float = 0.0
    blocks: int = 0
    squares: float = 0.0

    def __post_init__(self) -> None:
        self.step_s = self.seconds / self.steps if self.steps else None

    @classmethod
    def of(cls, durations_s: Sequence[float]) -> "StepTime":
        """Make an estimate from steps that were timed one by one."""
        count = len(durations_s)
        return cls(count, math.fsum(durations_s), count, math.fsum(each * each for each in durations_s))

    def add(self, steps: float, seconds: float, memory_s: float = math.inf) -> None:
        """Add a block of steps. In the mean, evidence fades over about `memory_s` of later evidence."""
        keep = math.exp(-seconds / max(memory_s, 5 * seconds / steps))
        self.steps = keep * self.steps + steps
        self.seconds = keep * self.seconds + seconds
        self.step_s = self.seconds / self.steps
        self.blocks += 1
        self.squares += seconds**2 / steps

    @property
    def std_s(self) -> float | None:
        """The standard deviation of one step, if no evidence has faded. It is None until two blocks."""
        return (
            math.sqrt(self._scatter * (self.step_s or 0.0) / (self.blocks - 1)) if self.blocks > 1 else None
        )

    @property
    def error(self) -> float:
        """The relative error of the mean, either way, for evidence that has not faded."""
        return DEVIATIONS * math.hypot(self.noise, DRIFT)

    @property
    def noise(self) -> float:
        """The relative standard error of the mean, which leaves drift out."""
        return math.sqrt((self._scatter + PRIOR_VARIANCE) / max(1, self.blocks) / self.seconds)

    @property
    def _scatter(self) -> float:
        return max(0.0, self.squares / self.step_s - self.seconds) if self.step_s else 0.0


@dataclass
class RunningStepTime(StepTime):
    """A `StepTime` that is fed a job's running totals, so that validation and other gaps count in it.

    The totals are kept as they were at the end of the latest block.
    """

    total_steps: int = 0
    total_s: float = 0.0

    def observe(self, total_steps: int, total_s: float) -> None:
        """Take note of the steps and the work so far, and close a block if there is enough for one."""
        if self.total_steps:
            steps, seconds = total_steps - self.total_steps, total_s - self.total_s
            if seconds < BLOCK_S or steps < 1:
                return
            self.add(steps, seconds)
        self.total_steps, self.total_s = total_steps, total_s
