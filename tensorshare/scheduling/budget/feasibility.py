"""Is there a way to run two jobs on one device that keeps both within their limits?"""

import math
from typing import NamedTuple

from tensorshare.core.budget import Budget

# How much of the reserve to keep, in order of preference: spending it is better than giving a limit up.
CAUTIONS = (1.0, 0.5, 0.0)


class Side(NamedTuple):
    """One job of a pair, and how much it slows while both run. Infinity stands for "no idea"."""

    budget: Budget
    slowdown: float


def throughput(slowdown_a: float, slowdown_b: float) -> float:
    """Solo seconds of work done in a second of sharing. Sharing pays only above 1."""
    return 1 / slowdown_a + 1 / slowdown_b


def shared_s(first: Side, second: Side, caution: float = 1.0) -> float:
    """How long both can run before either ends or `first` has no slack left."""
    if throughput(first.slowdown, second.slowdown) <= 1:
        return 0.0
    seconds = math.inf
    if first.slowdown > 1:
        slack_s = first.budget.slack_s(caution)
        seconds = slack_s / (1 - 1 / first.slowdown) if slack_s > 0 else 0.0
    for budget, slowdown in (first, second):
        if budget.remaining_s is not None and budget.remaining_s * slowdown < seconds:
            seconds = budget.remaining_s * slowdown
    return seconds


def can_finish_first(first: Side, second: Side, caution: float = 1.0) -> bool:
    """Whether `second` can afford this: share while that pays and `first` has slack, then wait for it."""
    if first.budget.remaining_s is None:
        return False
    both_s = shared_s(first, second, caution)
    span_s = first.budget.remaining_s + both_s * (1 - 1 / first.slowdown)
    return span_s - both_s / second.slowdown <= second.budget.slack_s(caution)


def can_share_throughout(side: Side, caution: float = 1.0) -> bool:
    """Whether a job keeps its limit however long its partner stays."""
    budget = side.budget
    if budget.remaining_s is None:
        return side.slowdown <= budget.limit
    return budget.remaining_s * (side.slowdown - 1) <= budget.slack_s(caution)


def feasible(a: Side, b: Side, caution: float = 1.0) -> bool:
    return (
        can_finish_first(a, b, caution)
        or can_finish_first(b, a, caution)
        or (can_share_throughout(a, caution) and can_share_throughout(b, caution))
    )


def can_spare(side: Side, seconds: float, partner: Side) -> bool:
    """Whether a job can stand still for `seconds`, while its partner runs, and spoil no plan by that."""
    poorer = Side(side.budget._replace(lost_s=side.budget.lost_s + seconds), side.slowdown)
    if poorer.budget.slack_s() <= 0:
        return False
    for caution in CAUTIONS:
        if feasible(side, partner, caution):
            return feasible(poorer, Side(partner.budget.after_alone(seconds), partner.slowdown), caution)
    return True
