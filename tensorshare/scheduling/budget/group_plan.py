"""Works out how each job of a group would end, if all ran freely from now on and no other job joined."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorshare.core.budget import BASELINE_ERROR, Budget

# Given the positions of the jobs that are still there, this returns the slowdown of each, in that order.
Slowdowns = Callable[[Sequence[int]], Sequence[float]]


class Outlook(NamedTuple):
    """What lies ahead of one job of a group.

    Attributes:
        spare_s: The least slack that the job would have. It is negative if the job would need help.
        loses_s: The time that the job would lose. It is infinite for a job that may share for ever.
        ends_in_s: The time until the job ends, which is infinite if its length is unknown.
    """

    spare_s: float
    loses_s: float
    ends_in_s: float


def outlooks(budgets: Sequence[Budget], slowdowns: Slowdowns, caution: float = 1.0) -> list[Outlook]:
    """Play a group forward, from one job's end to the next, and return each job's outlook.

    A job of unknown length is taken to stay for ever, and yet to be able to end at any moment.
    """
    left_s = [math.inf if budget.remaining_s is None else budget.remaining_s for budget in budgets]
    slack_s = [_slack_s(budget, caution) for budget in budgets]
    spare_s, loses_s, ends_in_s = slack_s.copy(), [0.0] * len(budgets), [math.inf] * len(budgets)
    present, now_s, paces = list(range(len(budgets))), 0.0, [math.inf] * len(budgets)
    while len(present) > 1:
        for at, slowdown in zip(present, slowdowns(present), strict=True):
            paces[at] = min(paces[at], slowdown)  # No job is slower for having fewer partners.
        span_s = min(left_s[at] * paces[at] if left_s[at] else 0.0 for at in present)
        now_s += span_s
        for at in present:
            speed, budget = 1 / paces[at], budgets[at]
            drain = 1 - speed
            loses_s[at] += drain * span_s if drain > 0 else 0.0
            if budget.remaining_s is None:
                drain -= (budget.limit - 1 - caution * BASELINE_ERROR) * speed if speed else 0.0
            elif speed:
                left_s[at] -= speed * span_s
            if budget.limit < math.inf and (drain > 0 or span_s < math.inf):
                slack_s[at] -= drain * span_s
                spare_s[at] = min(spare_s[at], slack_s[at])
            if left_s[at] <= 1e-6:
                ends_in_s[at] = now_s
        if span_s == math.inf:
            break
        present = [at for at in present if ends_in_s[at] == math.inf]
    if len(present) == 1:
        ends_in_s[present[0]] = now_s + left_s[present[0]]
    return list(map(Outlook, spare_s, loses_s, ends_in_s))


def _slack_s(budget: Budget, caution: float) -> float:
    """Return a job's slack. A young job of unknown length is not short for having yet to earn its reserve."""
    slack_s = budget.slack_s(caution)
    return 0.0 if slack_s < 0 and budget.remaining_s is None and budget.within_limit else slack_s
