"""A made-up trace, so that tutorials need no download."""

import math

import numpy as np
import pandas as pd

from tensorshare.core.arguments import check_count, check_positive
from tensorshare.datasets.traces.layout import MOST_JOBS, Arrival, as_frame

_SPREAD = 1.2  # of the log of a job's length: a few long jobs hold most of the work, as in real clusters
_SWEEP = 3  # jobs that arrive together, on average


def synthetic_trace(
    jobs: int = 200, *, load: float = 4.0, median_s: float = 1800.0, seed: int = 0
) -> pd.DataFrame:
    """Jobs of log-normal length that arrive at random, in small sweeps. They name no workload.

    Args:
        load: How many GPUs the jobs would keep busy on average, one on each.
        median_s: The median length alone.
    """
    check_count(most=MOST_JOBS, jobs=jobs)
    check_count(least=0, seed=seed)
    check_positive(load=load, median_s=median_s)
    random = np.random.default_rng(seed)
    lengths_s = median_s * random.lognormal(0, _SPREAD, jobs)
    between_sweeps_s = _SWEEP * median_s * math.exp(_SPREAD**2 / 2) / load
    gaps_s = random.exponential(between_sweeps_s, jobs) * (random.random(jobs) < 1 / _SWEEP)
    times = zip((gaps_s.cumsum() - gaps_s[0]).round(1).tolist(), lengths_s.round(1).tolist(), strict=True)
    return as_frame((Arrival(at, duration_s=s) for at, s in times), f"a synthetic trace (seed {seed})")
