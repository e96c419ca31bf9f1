"""A simulated service's latency beside another job, and what GPUColo's inner loop does about it.

Latency is a multiple of the service's own alone. It rises in a line with the share of the time for which
the other job runs, up to the table's slowdown.
"""

from typing import NamedTuple

PERIOD_S = 4.0  # of the loop, which sees one window before it acts
MOST_SLEEP_S = 1.0  # after each step


class Company(NamedTuple):
    """What one partner does to a service once it is stepping."""

    awake: float  # the share of the time for which the partner runs
    late_s: float  # for how long the objective is missed


def company(slowdown: float, limit: float, partner_step_s: float, controlled: bool) -> Company:
    if slowdown <= limit:
        return Company(1.0, 0.0)
    if not controlled:
        return Company(1.0, float("inf"))
    needed, least = (limit - 1) / (slowdown - 1), partner_step_s / (partner_step_s + MOST_SLEEP_S)
    return Company(needed, PERIOD_S) if needed >= least else Company(least, float("inf"))
