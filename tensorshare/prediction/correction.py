"""How far the contention prior has been off in this lab, while there is too little to fit a model."""

import statistics

from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.prediction.prior import contention_prior

MIN_MEASURED = 6  # directional pairs


def prior_errors(predictor: SlowdownPredictor, device_kind: str) -> list[float]:
    """Measured over predicted slowdown. Empty until there are enough to go by."""
    errors = []
    for pair, measured in predictor.measured(device_kind).items():
        prior = contention_prior(*(predictor.profile(device_kind, workload) for workload in pair))
        if prior.slowdown and measured.slowdown:
            errors.append(measured.slowdown / prior.slowdown)
    return errors if len(errors) >= MIN_MEASURED else []


def prior_factor(errors: list[float]) -> float:
    """A few co-runs are reason enough to raise the prior, but not to lower it."""
    return max(1.0, statistics.median(errors)) if errors else 1.0
