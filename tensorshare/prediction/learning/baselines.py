"""The simple predictors that a model must beat on held-out families, and that answer where it does not."""

import numpy as np

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.trials import Trials

BASELINES = {"median": "the median slowdown", "prior": "the contention prior"}


def baseline_slowdown(name: str, median: Floats | float, prior: Floats, least: Floats) -> Floats:
    """Return a baseline's estimates, with `least` as a floor. The median stands in for an unknown prior."""
    return np.maximum(np.where(np.isnan(prior) | (name == "median"), median, prior), least)


def better_baseline(trials: Trials, predicted: Floats) -> str | None:
    """Name the baseline with the least error on these trials, or return None if none beats `predicted`."""
    if not len(trials):
        return None
    return min((None, *BASELINES), key=lambda name: mean_error(trials, answers(trials, predicted, name)))


def answers(trials: Trials, predicted: Floats, baseline: str | None) -> Floats:
    """Return the estimates for these trials: the named baseline's, or `predicted` if none is named."""
    return baseline_slowdown(baseline, trials.median, trials.prior, trials.least) if baseline else predicted


def mean_error(trials: Trials, predicted: Floats) -> float:
    """Return the mean absolute error of `predicted`, as a share of the measured slowdowns."""
    return float(np.abs(predicted / trials.measured - 1).mean())
