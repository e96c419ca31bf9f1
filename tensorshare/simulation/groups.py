"""The true slowdown in a simulated group of three or more, which no table of pairs gives.

It is derived from the pairs, and then made as wrong as such a derivation has been found to be.
"""

import functools
import math
from random import Random

from tensorshare.prediction.queueing import MEDIAN_RATIO, PARTNER_SPREAD, crowding, error_weight
from tensorshare.simulation.world import World

NOTE = (
    "Groups of three or more are not measured. Their slowdowns are derived from the pairs, with an error "
    "like that found on real triples."
)


def group_slowdown(world: World, workload: str, partners: tuple[str, ...], in_pairs: float) -> float:
    """Return a job's slowdown beside `partners`, whose delays in pairs add up to the slowdown `in_pairs`.

    With no noise in pairs there is no error in groups either. Otherwise each partner adds an error of its
    own, which is the same whenever they meet.
    """
    if world.in_group:
        return world.in_group(workload, partners)
    shares = tuple(world.workloads[name].busy_share for name in (workload, *partners))
    factor, error = _crowding_and_error(workload, partners, shares)
    return max(1.0, (1 + factor * (in_pairs - 1)) * (error if world.imperfections.pair_noise else 1.0))


@functools.lru_cache(maxsize=4096)
def _crowding_and_error(
    workload: str, partners: tuple[str, ...], shares: tuple[float | None, ...]
) -> tuple[float, float]:
    known = tuple(1.0 if share is None else share for share in shares)
    log_error = (len(partners) - 1) * math.log(MEDIAN_RATIO)
    for at, partner in enumerate(partners):
        log_error += Random(repr((workload, partner, partners[:at].count(partner)))).gauss(0, PARTNER_SPREAD)
    return crowding(known[1:]), math.exp(error_weight(known) * log_error)
