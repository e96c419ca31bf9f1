"""The choice of which pairs to measure next: those least like any that is measured or already picked."""

import numpy as np

from tensorshare.datasets.tables.measurements import Floats, Ints
from tensorshare.prediction.learning.completion import alike, standardised
from tensorshare.prediction.learning.threads import one_thread

MOST_RANKED = 5000  # Only so many pairs of the highest worth are ranked. The rest follow in order of worth.
MOST_ROUNDS = 200
_NOISE = 0.1


@one_thread()
def most_informative(figures: Floats, family: Ints, measured: Ints, wanted: Ints, worth: Floats) -> Ints:
    """Return the indices of `wanted`, with the most informative pair first.

    Each row of `wanted` and of `measured` is a pair of jobs, given as row numbers of `figures`.

    Each round takes the pair with the most variance left, times its `worth`, in a Gaussian process over
    pairs. That depends on which pairs are measured and not on the results, so it can be planned ahead.
    """
    solo = np.nan_to_num(standardised(figures, figures))
    jobs = 0.5 * alike(2 * solo, 2 * solo) + 0.25 * (family[:, None] == family) + 0.25 * np.eye(len(family))
    by_worth = np.argsort(-worth, kind="stable")
    ranked, measured = by_worth[:MOST_RANKED], measured[-MOST_ROUNDS:]
    a, b = np.vstack([measured, wanted[ranked]]).T

    def covariance(c: Ints, d: Ints) -> Floats:
        ac, ad, bc, bd = jobs[a, c], jobs[a, d], jobs[b, c], jobs[b, d]
        both: Floats = ac + ad + bc + bd + ac * bd + ad * bc
        return both

    scale = np.sqrt(covariance(a, b))
    variance, gain = np.ones(len(a)), np.concatenate([np.zeros(len(measured)), worth[ranked]])
    factors, order = np.zeros((len(measured) + min(len(ranked), MOST_ROUNDS), len(a))), []
    for turn in range(len(factors)):
        pick = turn if turn < len(measured) else int(np.argmax(gain * variance))
        shared = (
            covariance(a[[pick]], b[[pick]]) / (scale * scale[pick]) - factors[:turn, pick] @ factors[:turn]
        )
        factors[turn] = shared / np.sqrt(variance[pick] + _NOISE)
        variance -= factors[turn] ** 2
        if turn >= len(measured):
            order.append(pick - len(measured))
            gain[pick] = -1
    rest = np.argsort(-(gain * variance)[len(measured) :], kind="stable")[: len(ranked) - len(order)]
    return np.concatenate([ranked[np.array(order, np.intp)], ranked[rest], by_worth[MOST_RANKED:]])
