"""Decides, for `select_pairs`, whether two jobs can share a device and both keep their slowdown limits."""

import math
from typing import NamedTuple

from tensorshare.core.budget import Budget


class Side(NamedTuple):
    """One job of a pair: its budget, and its slowdown while both run. An unknown slowdown is infinite."""

    budget: Budget
    slowdown: float


def throughput(slowdown_a: float, slowdown_b: float) -> float:
    """Return the solo seconds of work that a pair does in a second. Sharing pays only above 1."""
    return 1 / slowdown_a + 1 / slowdown_b


def shared_s(first: Side, second: Side) -> float:
    """Return how long both jobs can run before either ends or `first` has no slack left.

    The result is 0 if sharing does not pay.
    """
    if throughput(first.slowdown, second.slowdown) <= 1:
        return 0.0
    seconds = math.inf
    if first.slowdown > 1:
        slack_s = first.budget.slack_s()
        seconds = slack_s / (1 - 1 / first.slowdown) if slack_s > 0 else 0.0
    for budget, slowdown in (first, second):
        if budget.remaining_s is not None and budget.remaining_s * slowdown < seconds:
            seconds = budget.remaining_s * slowdown
    return seconds


def can_finish_first(first: Side, second: Side) -> bool:
    """Tell whether `second` can afford to let `first` finish first.

    In that plan the jobs share while sharing pays and `first` has slack. Then `second` is paused until
    `first` ends, so the length of `first` must be known.
    """
    if first.budget.remaining_s is None:
        return False
    both_s = shared_s(first, second)
    span_s = first.budget.remaining_s + both_s * (1 - 1 / first.slowdown)
    return span_s - both_s / second.slowdown <= second.budget.slack_s()


def can_share_throughout(side: Side, caution: float = 1.0) -> bool:
    """Tell whether a job keeps its limit without any pause of its partner, however long that partner runs."""
    budget = side.budget
    if budget.remaining_s is None:
        return side.slowdown <= budget.limit
    return budget.remaining_s * (side.slowdown - 1) <= budget.slack_s(caution)


def feasible(a: Side, b: Side) -> bool:
    """Tell whether both limits can be kept, by sharing throughout or by letting one job finish first."""
    return (
        can_finish_first(a, b)
        or can_finish_first(b, a)
        or (can_share_throughout(a) and can_share_throughout(b))
    )
