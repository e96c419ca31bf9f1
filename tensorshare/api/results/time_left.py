"""A job's time left and its error, from the job's own steps and from the runs that ended before it."""

import math
from typing import NamedTuple

from tensorshare.core.budget import PROFILE_ERROR
from tensorshare.core.lengths import Drift, Pace
from tensorshare.core.records import Status

OWN_PACE_FROM = 0.25  # From this share of its steps on, a job's own pace has replaced that of earlier runs.
LAST_STEPS_S = 0.5  # The last steps are reported late, so a job with less than this left may be past them.


class TimeLeft(NamedTuple):
    """The seconds until a job ends, and by how many that may be off either way, if that is known."""

    seconds: float
    error_s: float | None = None


def before_first_step(status: Status, steps: int | None, pace: Pace | None) -> TimeLeft | None:
    """Return the time alone of a job that is queued or starting up, or None if that is unknown."""
    if steps is None or pace is None:
        return None
    startup_s = max(0.0, pace.startup_s - (status.run_s or 0.0))
    return TimeLeft(startup_s + steps * pace.step_s + (pace.tail_s or 0.0))


def under_way(
    status: Status, steps: int | None, pace: Pace | None, drift: Drift, max_slowdown: float
) -> TimeLeft | None:
    """Return the time left of a job that has taken steps, if it stays as slowed as it has been."""
    if (alone := _alone(status, steps or 0, pace, drift)) is None:
        return None
    worked_share = 1 - status.suspended_s / status.run_s if status.run_s else 1.0
    slowdown = max(1.0, min((status.slowdown or 1) * worked_share, max_slowdown))
    delay_s = (slowdown - 1) * alone.seconds  # This goes away if the job's partners do.
    error_s = None if alone.error_s is None else math.hypot(slowdown * alone.error_s, delay_s)
    return TimeLeft(slowdown * alone.seconds, error_s)


def _alone(status: Status, steps: int, pace: Pace | None, drift: Drift) -> TimeLeft | None:
    done, own_s = status.steps_done, status.remaining_s
    earlier_s = (steps - done) * pace.step_s if pace and steps >= done else None
    tail_s = pace.tail_s if pace else None
    if own_s is None:
        return None if earlier_s is None else TimeLeft(earlier_s + (tail_s or 0.0))
    progress, stepping_s = done / max(steps, done), own_s
    if tail_s is not None and earlier_s is not None:
        # A whole run has seen the validation passes that a young job has yet to meet.
        stepping_s += max(0.0, 1 - progress / OWN_PACE_FROM) * (earlier_s - own_s)
    error_s = math.hypot(status.remaining_error or 0.0, drift.at(progress)) * stepping_s
    error_s = max(error_s, abs(stepping_s - own_s))
    if tail_s is None:
        # Other workloads' tails stand in for its own, but those of far longer jobs say little of it.
        length_s = (status.run_s or 0.0) - status.suspended_s + stepping_s
        tail_s, tail_error_s = min(drift.tail_s, length_s / 2), min(drift.tail_error_s, length_s)
    else:
        tail_error_s = PROFILE_ERROR * tail_s + LAST_STEPS_S
    passed_s = status.stepless_s if stepping_s < LAST_STEPS_S else 0.0
    return TimeLeft(stepping_s + max(0.0, tail_s - passed_s), error_s + tail_error_s)
