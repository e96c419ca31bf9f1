"""What finished runs teach of time: each workload's pace, and how far a machine's speed drifts."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A run's estimate of its time left is noted at these shares of its steps, and scored when it has ended.
STAGES = (0.05, 0.25, 0.5, 0.75)
COVERAGE = 0.9
AGREE_WITHIN = 1.05  # Two lengths agree if the longer is at most this many times the shorter.
LEAST_LENGTH_S = 10.0  # A shorter run says little of a machine's drift.
RECENT_RUNS = 40  # The drift is learned from this many of the latest runs on a kind of device.


@dataclass(frozen=True)
class WholeRun:
    """The timing of one command that ran from its start to its end. Times are in solo seconds.

    Attributes:
        step_s: The mean time from one step to the next, validation and other gaps included.
        tail_s: The time from the last step to the exit.
        misses: For each of `STAGES`, the drift that the stated error needed in order to cover the truth. It
            is empty if the run was not scored.
    """

    device_kind: str
    workload: str
    step_s: float
    tail_s: float
    misses: tuple[float, ...] = ()


class Pace(NamedTuple):
    """How long each part of a workload's command takes alone.

    Attributes:
        step_s: The mean time from one step to the next, gaps included.
        startup_s: The time from the launch to the first step.
        tail_s: The time from the last step to the exit, or None if no run has been seen whole.
    """

    step_s: float
    startup_s: float
    tail_s: float | None = None


class Drift(NamedTuple):
    """What a job's own steps cannot tell of its time left. The defaults are those of a new lab.

    Attributes:
        by_stage: For each of `STAGES`, the share by which the rest of a run may differ from its pace so far.
        tail_s: The usual time from a run's last step to its exit.
        tail_error_s: How far a run's own tail may be from that.
    """

    by_stage: tuple[float, ...] = (0.3, 0.2, 0.15, 0.15)
    tail_s: float = 0.0
    tail_error_s: float = 2.0

    @classmethod
    def learned(cls, runs: Sequence[WholeRun]) -> "Drift":
        """Return the drift that would have covered nine in ten of these scored runs.

        The defaults count as one more run, so the drift falls below them only after nine.
        """
        default = cls()
        stages = zip(default.by_stage, *(run.misses for run in runs), strict=True)
        tail_s = statistics.median(run.tail_s for run in runs) if runs else default.tail_s
        tail_errors_s = [default.tail_error_s, *(abs(run.tail_s - tail_s) for run in runs)]
        return cls(tuple(map(_covering, stages)), tail_s, _covering(tail_errors_s))

    def at(self, progress: float) -> float:
        """Return the drift for a job that has taken this share of its steps."""
        after = min(max(1, bisect_left(STAGES, progress)), len(STAGES) - 1)
        part = min(1.0, max(0.0, (progress - STAGES[after - 1]) / (STAGES[after] - STAGES[after - 1])))
        return (1 - part) * self.by_stage[after - 1] + part * self.by_stage[after]


def _covering(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(round(COVERAGE * len(values), 6)) - 1]
