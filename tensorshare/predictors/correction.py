"""XGBoost learns how far the contention prior has been off on this lab's own co-runs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tensorshare.core.records import Estimate, Profile
from tensorshare.predictors.knowledge import Knowledge, PairKey
from tensorshare.predictors.prior import BASIS, contention_prior

MIN_MEASURED = 6  # directional pairs
_TREES = 60
_SETTINGS = {"max_depth": 3, "eta": 0.1, "lambda": 3.0, "base_score": 0.0, "nthread": 1, "seed": 0}


def corrected(knowledge: Knowledge, device_kind: str, workloads: Sequence[str]) -> dict[PairKey, Estimate]:
    """Estimates for every pair of `workloads` that has a prior. Empty until enough is measured."""
    seen = knowledge.measured(device_kind)
    training = _with_priors(knowledge, device_kind, list(seen))
    if len(training) < MIN_MEASURED:
        return {}
    distinct = list(dict.fromkeys(workloads))
    wanted = _with_priors(knowledge, device_kind, [(a, b) for a in distinct for b in distinct])
    if not wanted:
        return {}
    try:
        import xgboost
    except ImportError:
        basis = f"{BASIS} (xgboost is not installed)"
        return {(device_kind, *pair): replace(prior, basis=basis) for pair, (prior, _) in wanted.items()}

    errors = [
        math.log((seen[pair].slowdown or 1) / (prior.slowdown or 1)) for pair, (prior, _) in training.items()
    ]
    examples = xgboost.DMatrix([row for _, row in training.values()], label=errors, nthread=1)
    model = xgboost.train(_SETTINGS, examples, _TREES)
    predicted = model.predict(xgboost.DMatrix([row for _, row in wanted.values()], nthread=1))
    basis = f"{BASIS}, corrected by XGBoost on {len(training)} measured slowdowns"
    estimates = {}
    for (pair, (prior, _)), error in zip(wanted.items(), predicted, strict=True):
        factor = math.exp(error)
        # A few co-runs are reason enough to widen a bound, but not to tighten one.
        upper = (prior.upper or 1) * max(1.0, factor)
        estimates[device_kind, *pair] = Estimate(
            max(1.0, (prior.slowdown or 1) * factor), upper, "predicted", basis
        )
    return estimates


def _with_priors(
    knowledge: Knowledge, device_kind: str, pairs: Sequence[tuple[str, str]]
) -> dict[tuple[str, str], tuple[Estimate, list[float]]]:
    rows = {}
    for pair in pairs:
        job, partner = (knowledge.profile(device_kind, workload) for workload in pair)
        prior = contention_prior(job, partner)
        if job and partner and prior.slowdown:
            rows[pair] = (prior, [prior.slowdown, *_features(job), *_features(partner)])
    return rows


def _features(profile: Profile) -> list[float]:
    values = (profile.busy_share, profile.host_share, profile.step_s, profile.peak_memory_mib)
    return [math.nan if value is None else value for value in values]
