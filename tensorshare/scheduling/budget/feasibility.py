"""Decides whether two jobs can run on one device in a way that keeps both within their slowdown limits."""

import math
from typing import NamedTuple

from tensorshare.core.budget import Budget

# A caution is the share of a budget's reserve for noise that is kept unspent. These are tried in order, since
# spending the reserve is better than giving up a limit.
CAUTIONS = (1.0, 0.5, 0.0)


class Side(NamedTuple):
    """One job of a pair: its budget, and its slowdown while both run. An unknown slowdown is infinite."""

    budget: Budget
    slowdown: float


def throughput(slowdown_a: float, slowdown_b: float) -> float:
    """Return the solo seconds of work that a pair does in a second. Sharing pays only above 1."""
    return 1 / slowdown_a + 1 / slowdown_b


def shared_s(first: Side, second: Side, caution: float = 1.0) -> float:
    """Return how long both jobs can run before either ends or `first` has no slack left.

    The result is 0 if sharing does not pay.
    """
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
    """Tell whether `second` can afford to let `first` finish first.

    In that plan the jobs share while sharing pays and `first` has slack. Then `second` is paused until
    `first` ends, so the length of `first` must be known.
    """
    if first.budget.remaining_s is None:
        return False
    both_s = shared_s(first, second, caution)
    span_s = first.budget.remaining_s + both_s * (1 - 1 / first.slowdown)
    return span_s - both_s / second.slowdown <= second.budget.slack_s(caution)


def can_share_throughout(side: Side, caution: float = 1.0) -> bool:
    """Tell whether a job keeps its limit without any pause of its partner, however long that partner runs."""
    budget = side.budget
    if budget.remaining_s is None:
        return side.slowdown <= budget.limit
    return budget.remaining_s * (side.slowdown - 1) <= budget.slack_s(caution)


def feasible(a: Side, b: Side, caution: float = 1.0) -> bool:
    """Tell whether both limits can be kept, by sharing throughout or by letting one job finish first."""
    return (
        can_finish_first(a, b, caution)
        or can_finish_first(b, a, caution)
        or (can_share_throughout(a, caution) and can_share_throughout(b, caution))
    )


def can_spare(side: Side, seconds: float, partner: Side) -> bool:
    """Tell whether a job can be paused for `seconds` while its partner runs.

    The job must have slack left afterwards, and a feasible pair must stay feasible at the same caution.
    """
    after_pause = Side(side.budget._replace(lost_s=side.budget.lost_s + seconds), side.slowdown)
    if after_pause.budget.slack_s() <= 0:
        return False
    for caution in CAUTIONS:
        if feasible(side, partner, caution):
            return feasible(after_pause, Side(partner.budget.after_alone(seconds), partner.slowdown), caution)
    return True
