"""The budget guard, which decides whether one job of a pair must be paused now."""

from typing import Literal

from tensorshare.core.budget import BASELINE_ERROR
from tensorshare.scheduling.budget.feasibility import CAUTIONS, Side, can_finish_first, throughput

Which = Literal[0, 1]
EVEN_WITHIN = 0.01  # A miss is shared out until the jobs' slowdowns over their limits are this near.


def whom_to_pause(incumbent: Side, newcomer: Side, paused: Which | None) -> Which | None:
    """Return 0 to pause the incumbent, 1 to pause the newcomer, or None to let both run.

    Args:
        incumbent: The job that took its first step earlier.
        paused: The previous answer for this pair.
    """
    sides = (incumbent, newcomer)
    pays = throughput(incumbent.slowdown, newcomer.slowdown) > 1
    # Each order is (the job that runs, the job that waits). Where both orders would do, the one in force is
    # kept, or else the shorter job finishes first.
    orders: list[tuple[Which, Which]] = [(0, 1), (1, 0)]
    orders.sort(key=lambda order: (order[1] != paused, sides[order[0]].budget.remaining_s or 0.0))

    def spent(which: Which, caution: float = 1.0) -> bool:
        budget = sides[which].budget
        return budget.slack_s(caution) <= (budget.resume_slack_s if paused == 1 - which else 0.0)

    for caution in CAUTIONS:
        safe = [(f, g) for f, g in orders if can_finish_first(sides[f], sides[g], caution)]
        if safe:
            return None if pays and any(not spent(f, caution) for f, _ in safe) else safe[0][1]

    # No plan is certain: a length is unknown, or the pair is worse than its bound said.
    if pays and spent(0) and spent(1):
        earning = all(side.slowdown < side.budget.limit for side in sides)
        return None if earning else _share_out_miss(sides, paused)
    out_of_slack = [(f, g) for f, g in sorted(orders) if spent(f) and (pays or not sides[f].budget.broken)]
    if pays and paused is None and all(_catches_up(sides[f]) for f, _ in out_of_slack):
        return None
    if not pays and all(side.budget.remaining_s is not None for side in sides):
        return 0 if incumbent.budget.broken else 1
    if out_of_slack:
        return out_of_slack[0][1]  # If only one limit can be kept, it is the incumbent's.
    return None if pays else 0


def _catches_up(side: Side) -> bool:
    """Tell whether a job that is short only of its reserve is earning that as it shares."""
    budget = side.budget
    return (
        budget.remaining_s is None and budget.within_limit and side.slowdown < budget.limit - BASELINE_ERROR
    )


def _share_out_miss(sides: tuple[Side, Side], paused: Which | None) -> Which | None:
    """Pause the better-off of two jobs that have no slack, so that neither misses its limit by much."""
    first, second = (side.budget.projected_slowdown / side.budget.limit for side in sides)
    better: Which = 0 if first < second else 1
    return better if paused == better or abs(first - second) > EVEN_WITHIN else None
