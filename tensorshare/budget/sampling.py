"""A job's time for a step, with its uncertainty, from the steps that it has taken since warming up.

Unlike the guard's baseline, this counts all that the job does between steps, such as validation.
"""

import math
from dataclasses import dataclass

BLOCK_S = 0.25  # neighbouring steps are alike, so their spread is taken between blocks of this long
PRIOR_VARIANCE = 0.15**2  # of one second's speed, until blocks say otherwise
DRIFT = 0.04  # of a machine's speed, which no length of sample takes away
DEVIATIONS = 2.0


@dataclass
class Sampling:
    steps: int = 0  # and the solo seconds, at the end of the latest block
    work_s: float = 0.0
    blocks: int = 0
    sampled_steps: int = 0
    sampled_s: float = 0.0
    squares: float = 0.0  # the sum over blocks of seconds squared over steps
    step_s: float | None = None
    error: float = 0.0  # relative

    def add(self, steps: int, work_s: float) -> None:
        """Both are totals so far."""
        new_steps, new_s = steps - self.steps, work_s - self.work_s
        if self.steps and (new_s < BLOCK_S or new_steps < 1):
            return
        if self.steps:
            self.blocks += 1
            self.sampled_steps += new_steps
            self.sampled_s += new_s
            self.squares += new_s**2 / new_steps
            self.step_s = self.sampled_s / self.sampled_steps
            variance = (max(0.0, self.squares / self.step_s - self.sampled_s) + PRIOR_VARIANCE) / self.blocks
            self.error = DEVIATIONS * math.sqrt(variance / self.sampled_s + DRIFT**2)
        self.steps, self.work_s = steps, work_s
