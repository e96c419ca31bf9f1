"""The budget guard: which job of a pair, if either, must stand still now."""

from typing import Literal

from tensorshare.scheduling.budget.feasibility import CAUTIONS, Side, can_finish_first, throughput

Which = Literal[0, 1]


def whom_to_pause(incumbent: Side, newcomer: Side, paused: Which | None) -> Which | None:
    """0 for the incumbent, 1 for the newcomer, None to let both run. `paused` is the last answer."""
    sides = (incumbent, newcomer)
    pays = throughput(incumbent.slowdown, newcomer.slowdown) > 1
    # (runs, waits). Where both orders would do, keep the one in force, else finish the shorter job.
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
    needy = [(f, g) for f, g in sorted(orders) if spent(f) and not sides[f].budget.broken]
    if len(needy) == 2 and pays and all(side.slowdown < side.budget.limit for side in sides):
        return None  # both earn slack by sharing
    if not pays and all(side.budget.remaining_s is not None for side in sides):
        return 0 if incumbent.budget.broken else 1
    if needy:
        return needy[0][1]  # if only one limit can be kept, it is the incumbent's
    return None if pays else 0
