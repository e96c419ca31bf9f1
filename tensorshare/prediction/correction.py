"""A correction to the contention prior from a lab's own measurements, for when no model can be fitted yet."""

import statistics

from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.prediction.prior import contention_prior

MIN_MEASURED = 6  # The prior is corrected only once this many ordered pairs have been measured.


def prior_errors(predictor: SlowdownPredictor, device_kind: str) -> list[float]:
    """Return each measured slowdown divided by the prior's, or an empty list if there are too few."""
    errors = []
    for pair, measured in predictor.measured(device_kind).items():
        prior = contention_prior(*(predictor.profile(device_kind, workload) for workload in pair))
        if prior.slowdown and measured.slowdown:
            errors.append(measured.slowdown / prior.slowdown)
    return errors if len(errors) >= MIN_MEASURED else []


def prior_factor(errors: list[float]) -> float:
    """Return the factor by which to multiply the prior: the median error, but at least 1.

    A few co-runs are reason enough to raise the prior, but not to lower it.
    """
    return max(1.0, statistics.median(errors)) if errors else 1.0
