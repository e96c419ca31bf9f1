"""The course of a job's steps over time, from which its user is told how long the rest will take."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorshare.core.budget import RemainingTime
from tensorshare.core.lengths import STAGES
from tensorshare.scheduling.budget.step_time import BLOCK_S

MOST_MARKS = 32
WARMING = 1.25  # The first stretches count as warm-up while they are this many times as slow as later ones.


class Mark(NamedTuple):
    """A job's totals at one moment. `gap_s` is its longest time without a step since the mark before."""

    steps: int
    work_s: float
    gap_s: float = 0.0


@dataclass
class Course:
    """A job's work against its steps in one segment, as a few marks that grow further apart.

    Attributes:
        marks: The marks so far. The last is the latest step, and moves on until it is `spacing_s` ahead.
        forecasts: For each of `STAGES` that the job has passed, the work at which its last step was then
            expected, the time left to that, and its relative error.
    """

    marks: list[Mark] = field(default_factory=list)
    spacing_s: float = BLOCK_S
    forecasts: list[tuple[float, float, float]] = field(default_factory=list)

    def observe(self, steps: int, work_s: float, total_steps: int | None) -> None:
        """Take note of the steps and the solo seconds so far. `total_steps` is None if it is unknown."""
        marks = self.marks
        if not marks:
            marks.append(Mark(steps, work_s))
            return
        last = marks[-1]
        if steps <= last.steps:
            return
        gap_s = work_s - last.work_s - (steps - last.steps) * work_s / steps
        if len(marks) > 1 and last.work_s - marks[-2].work_s < self.spacing_s:
            gap_s = max(gap_s, marks.pop().gap_s)
        marks.append(Mark(steps, work_s, max(0.0, gap_s)))
        if len(marks) > MOST_MARKS:
            pairs = zip(marks[1::2], marks[2::2], strict=True)
            marks[1:] = [kept._replace(gap_s=max(kept.gap_s, dropped.gap_s)) for dropped, kept in pairs]
            self.spacing_s *= 2
        stage = len(self.forecasts)
        due = total_steps and stage < len(STAGES) and STAGES[stage] * total_steps <= steps < total_steps
        if due and (left := self.remaining((total_steps or 0) - steps)):
            self.forecasts.append((work_s + left.seconds, *left))

    def remaining(self, steps: int) -> RemainingTime | None:
        """Return the time for so many more steps at the pace since the warm-up, or None if that is untimed.

        The error has two parts. One is how far the job has swung around its mean pace, scaled to the time
        left as for a random walk. The other is its longest gap, since one more or fewer may lie ahead.
        """
        marks = self._warm_marks()
        if not marks or (timed_s := marks[-1].work_s - marks[0].work_s) < BLOCK_S:
            return None
        step_s = _step_s(marks[0], marks[-1])
        if not (left_s := steps * step_s):
            return RemainingTime(0.0, 0.0)
        behind_s = [mark.work_s - mark.steps * step_s for mark in marks]
        ahead = left_s / timed_s
        swing_s = (max(behind_s) - min(behind_s)) * math.sqrt(ahead * (1 + ahead))
        return RemainingTime(left_s, math.hypot(swing_s, max(mark.gap_s for mark in marks[1:])) / left_s)

    def misses(self) -> tuple[float, ...]:
        """Return, once the job has ended, the drift that each stage's error needed to cover the truth."""
        if len(self.forecasts) < len(STAGES):
            return ()
        return tuple(
            math.sqrt(max(0.0, ((self.marks[-1].work_s - end_s) / left_s) ** 2 - error**2))
            for end_s, left_s, error in self.forecasts
        )

    def _warm_marks(self) -> list[Mark]:
        marks, half, first = self.marks, (len(self.marks) - 1) // 2, 0
        while first < half and _step_s(*marks[first : first + 2]) > WARMING * _step_s(marks[half], marks[-1]):
            first += 1
        return marks[first:]


def _step_s(since: Mark, until: Mark) -> float:
    return (until.work_s - since.work_s) / (until.steps - since.steps)
