"""The queueing model of a group, in which each job alternates between the device and the host.

The jobs that want the device at one moment share it equally. That is a closed queueing network, whose mean
values have a product form. So the exact answer takes time quadratic in the group's size, however unlike its
jobs are. It uses no numpy, because the supervisor imports it.
"""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist

# On one public set of V100 triples under MPS, the true slowdown was this many times what the pairs' delays
# add up to: at the median, and at the 90th percentile. Each further job is taken to add the median again.
MEDIAN_RATIO, HIGH_RATIO = 1.08, 1.32
# This is the standard deviation that each partner adds to the logarithm of that ratio.
PARTNER_SPREAD = math.log(HIGH_RATIO / MEDIAN_RATIO) / NormalDist().inv_cdf(0.9) / math.sqrt(2)


def queueing_slowdown(busy_share: float, partner_shares: Sequence[float]) -> float:
    """Return the slowdown of a job in a group, from its own busy share and those of its partners.

    Example:
        >>> round(queueing_slowdown(0.25, [0.25] * 3), 2)
        1.26
    """
    # Element m is the chance that m of the partners would want the device, if they did not delay each other.
    chances = [1.0]
    for share in partner_shares:
        chances = [
            (1 - share) * same + share * fewer
            for same, fewer in zip([*chances, 0.0], [0.0, *chances], strict=True)
        ]
    # When m jobs share the device, each stays m times as long, which makes that state m! times as likely.
    weights = [chance * math.factorial(count) for count, chance in enumerate(chances)]
    on_device = sum(count * weight for count, weight in enumerate(weights)) / sum(weights)
    return 1 + busy_share * on_device


@functools.lru_cache(maxsize=1024)
def crowding(partner_shares: tuple[float, ...]) -> float:
    """Return how many times a job's delay in a group exceeds the sum of its delays in pairs.

    Partners that delay each other stay longer on the device, and so are met there more often.
    """
    total = sum(partner_shares)
    return (queueing_slowdown(1.0, partner_shares) - 1) / total if total else 1.0


def error_weight(shares: Sequence[float]) -> float:
    """Return the power to which the ratios found on triples apply to jobs with these busy shares.

    Jobs that seldom want the device seldom meet there, so their pairs cannot mislead as much.
    """
    return sum(shares) / len(shares)
