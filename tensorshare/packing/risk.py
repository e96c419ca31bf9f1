"""The risk that a device overloads on another day, which decides between packings that are equal today.

A packing that only just avoids overload owes that to luck. So its risk is the time spent near or over 100%,
in the series as they are and in copies in which each job runs a little early or late.
"""

import numpy as np

from tensorshare.packing.demand import FULL, Floats

NEAR_PCT = 4.0  # A load this far under 100% counts as an eighth of an overload.
COPIES, MOST_SHIFT = 3, 10  # Each job has so many shifted copies, moved by at most so many samples.
_SAMPLES = 1500


def with_shifts(jobs: Floats, random: np.random.Generator) -> Floats:
    """Return a row for each job, with some of its samples and then the same ones of its shifted copies."""
    samples = jobs.shape[1]
    kept = random.permutation(samples)[:_SAMPLES]
    shifts = random.integers(-MOST_SHIFT, MOST_SHIFT + 1, (COPIES, len(jobs), 1))
    copies = [np.take_along_axis(jobs, (kept + shift) % samples, axis=1) for shift in shifts]
    return np.hstack([jobs[:, kept], *copies])


def risk(loads: Floats) -> Floats:
    """Return each device's risk, from 0 to 1, given the sum of its jobs' rows from `with_shifts`."""
    over = loads.astype(np.float32)  # Single precision is several times as fast.
    over -= FULL
    over /= NEAR_PCT
    return np.asarray((1 + np.tanh(over, out=over).mean(axis=-1)) / 2)
