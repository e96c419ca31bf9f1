"""A made-up trace, so that tutorials need no download."""

import math

import numpy as np
import pandas as pd

from tensorshare.core.arguments import check_count, check_positive
from tensorshare.datasets.traces.layout import MOST_JOBS, Arrival, as_frame

# With this standard deviation of log length, a few long jobs hold most of the work, as in real clusters.
_SPREAD = 1.2
_SWEEP = 3  # On average, this many jobs arrive together.


def synthetic_trace(
    jobs: int = 200, *, load: float = 4.0, median_s: float = 1800.0, seed: int = 0
) -> pd.DataFrame:
    """Make up a trace of jobs of log-normal length, which arrive at random in small sweeps.

    The jobs name no workload, so `ts.simulate` draws one for each from its table.

    Args:
        jobs: The number of jobs.
        load: How many GPUs the jobs would keep busy on average, with one job on each.
        median_s: The median time that a job takes alone.

    Example:
        >>> trace = ts.synthetic_trace(50, load=2)
        >>> ts.simulate(trace, ts.datasets.bundled(), devices=2)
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
