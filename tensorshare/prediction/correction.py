"""A correction to the contention prior from a lab's own measurements, for when no model can be fitted yet."""

import statistics

from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.prediction.prior import contention_prior

MIN_MEASURED = 6  # The prior is corrected only once this many ordered pairs have been measured.


def prior_factor(predictor: SlowdownPredictor, device_kind: str) -> tuple[float, int]:
    """Return the factor by which to multiply the prior, and the number of slowdowns that it rests on.

    It is the prior's median error. A few co-runs are reason enough to raise the prior, but not to lower it.
    """
    errors = []
    for pair, measured in predictor.measured(device_kind).items():
        prior = contention_prior(*(predictor.profile(device_kind, workload) for workload in pair))
        if prior.slowdown and measured.slowdown:
            errors.append(measured.slowdown / prior.slowdown)
    return (max(1.0, statistics.median(errors)) if len(errors) >= MIN_MEASURED else 1.0), len(errors)
