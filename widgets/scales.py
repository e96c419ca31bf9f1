"""Chooses the range of a metric's axis, so that a job which has blown up does not flatten the others."""

import statistics
from collections.abc import Sequence

Range = tuple[float, float]


def range_of(extents: Sequence[Range], reach: float) -> Range:
    """Return the range that holds the first extent, which is the best job's, and every other that is near.

    Args:
        extents: The least and the greatest value of each job.
        reach: How far off is still near, in multiples of the distance from the best to the typical job.
    """
    lows, highs = zip(*extents, strict=True)
    low, high = min(lows[0], statistics.median_high(lows)), max(highs[0], statistics.median_low(highs))
    margin = reach * (high - low)
    if len(extents) < 4 or not margin:  # Nothing is typical then, so the values' own size has to serve.
        margin = max(margin, reach * max(abs(low), abs(high))) or float("inf")
    near = [end for extent in extents for end in extent if low - margin <= end <= high + margin]
    return min(near), max(near)
