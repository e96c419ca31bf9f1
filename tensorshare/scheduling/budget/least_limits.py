"""Computes `feasibility.feasible` for thousands of pairs and many limits at once, for the heatmap's slider.

The rule is stated a second time here in arrays, which is far faster than one call for each pair and limit. A
test checks that the two agree.
"""

from collections.abc import Sequence

import numpy as np

from tensorshare.core.budget import Budget


def least_limits(
    lengths_s: Sequence[float | None],
    pairs: Sequence[tuple[int, int]],
    bounds: Sequence[tuple[float, float]],
    limits: Sequence[float],
) -> list[float]:
    """Return, for each pair of jobs that have not started, the first of `limits` that both could keep.

    The result is NaN for a pair that could keep none of them.

    Args:
        lengths_s: Each job's length when it runs alone, or None if that is unknown.
        pairs: Pairs of positions in `lengths_s`.
        bounds: For each pair, the upper bounds of its two jobs' slowdowns.
    """
    if not pairs:
        return []
    slacks = np.array([[Budget(limit, length_s).slack_s() for limit in limits] for length_s in lengths_s])
    # The arrays' axes are side, pair and limit, so reversing the first axis gives the partner's values.
    # An unknown length is NaN.
    jobs, slowdown = np.array(pairs).T, np.array(bounds).T[..., None]
    length, slack = np.array(lengths_s, float)[jobs][..., None], slacks[jobs]
    with np.errstate(divide="ignore", invalid="ignore"):
        drain = 1 - 1 / slowdown
        until_spent_s = np.where(slowdown > 1, np.maximum(slack, 0) / drain, np.inf)
        both_s = np.fmin(until_spent_s, np.fmin.reduce(length * slowdown))
        both_s = np.where((1 / slowdown).sum(axis=0) > 1, both_s, 0.0)
        finishes_first = length + both_s * drain - both_s / slowdown[::-1] <= slack[::-1]
        throughout = np.where(np.isnan(length), slowdown <= limits, length * (slowdown - 1) <= slack)
    kept = (finishes_first.any(axis=0) | throughout.all(axis=0)) & (slack >= 0).all(axis=0)
    return [
        float(limit) for limit in np.where(kept.any(axis=1), np.array(limits)[kept.argmax(axis=1)], np.nan)
    ]
