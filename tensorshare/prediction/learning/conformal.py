"""Conformal upper bounds, calibrated on how far predictions fell short for hidden families.

Families, not pairs, are what a new job is exchangeable with, so each family has the same weight. The exact
guarantee for grouped data would need nine families for a finite 90% bound. Tables seldom have those, so
the level is raised for few families instead, and the coverage is approximate.

A scheduler acts on the pairs with low estimates, and a margin that is right on average can be too narrow for
those. So a second margin is calibrated on them alone, and a bound takes the wider of the two.
"""

import math
from dataclasses import dataclass

import numpy as np

from tensorshare.datasets.tables.measurements import Floats, Ints
from tensorshare.prediction.learning.baselines import answers, better_baseline
from tensorshare.prediction.learning.trials import Trials
from tensorshare.scheduling.selection import WORTHWHILE

LEAST_FAMILIES = 3
LEAST_MARGIN = 0.02
LIMITS = tuple(tenths / 10 for tenths in range(11, 21))  # Selection is pooled over these slowdown limits.


@dataclass(frozen=True)
class Method:
    """The rules by which trials become a calibration. A saved model keeps those that it was fitted under.

    Attributes:
        floor: The difficulty of a pair with no slowdown, to which the log of its slowdown is added.
        selective: True if a second margin is calibrated on the pairs that selection favours.
        falls_back: True if a baseline answers wherever it beats the model.
    """

    floor: float = 1.0
    selective: bool = True
    falls_back: bool = True


@dataclass(frozen=True)
class Calibration:
    """Which predictor answers for one kind of pair, probed or not, and how far above it the bound lies.

    Attributes:
        quantile: The log error to allow for each unit of difficulty, or None if there is too little data.
        families: The number of families that it was calibrated on.
        slowdowns: The number of distinct ordered pairs that it was calibrated on.
        selected_quantile: The log error that selected pairs need at no novelty. No bound allows for less.
        baseline: The name of the baseline that answers in the model's place, if any.
        floor: The difficulty of a pair with no slowdown.
    """

    quantile: float | None = None
    families: int = 0
    slowdowns: int = 0
    selected_quantile: float = 0.0
    baseline: str | None = None
    floor: float = Method.floor

    def upper(self, slowdown: Floats, novelty: Floats) -> Floats:
        """Return the upper bound for each estimated slowdown, or NaN if there is too little data."""
        quantile = math.nan if self.quantile is None else self.quantile
        margin = np.maximum(quantile * _difficulty(slowdown, self.floor), self.selected_quantile)
        return slowdown * np.exp(np.maximum(margin * (1 + novelty), LEAST_MARGIN))


def least_slowdowns(coverage: float) -> int:
    """Return how many slowdowns a calibration needs, which is enough to expect two above the bound."""
    return math.ceil(round(2 / (1 - coverage), 6))


def calibrate(trials: Trials, predicted: Floats, coverage: float, method: Method) -> Calibration:
    """Choose between `predicted` and the baselines, and find the margins that cover a share `coverage`."""
    families, family, counts = np.unique(trials.family, return_inverse=True, return_counts=True)
    distinct = _distinct_pairs(trials)
    if len(families) < LEAST_FAMILIES or distinct < least_slowdowns(coverage):
        return Calibration(None, len(families), distinct)
    baseline = better_baseline(trials, predicted) if method.falls_back else None
    estimates = answers(trials, predicted, baseline)
    scores, weights = np.log(trials.measured / estimates) / (1 + trials.novelty), 1 / counts[family]
    quantile = _quantile(trials, scores / _difficulty(estimates, method.floor), weights, coverage)
    selected_quantile = 0.0
    if method.selective and (limits := _limits_met(trials, estimates)).any():
        rows = limits > 0
        selected_quantile = _quantile(trials[rows], scores[rows], (weights * limits)[rows], coverage)
    return Calibration(quantile, len(families), distinct, selected_quantile, baseline, method.floor)


def _limits_met(trials: Trials, slowdown: Floats) -> Ints:
    """Count the `LIMITS` under which each trial's pair would be admitted, if its estimates were its bounds.

    The bounds themselves cannot say which pairs to calibrate on. Each widening would drop the doubtful pairs
    and keep the confident mistakes, until almost nothing was admitted.
    """
    keys = list(zip(trials.fold.tolist(), trials.job.tolist(), trials.partner.tolist(), strict=True))
    rows = {key: row for row, key in enumerate(keys)}
    # A pair that was measured in one direction only is taken to slow both of its jobs alike.
    other = slowdown[[rows.get((fold, partner, job), row) for row, (fold, job, partner) in enumerate(keys)]]
    within = len(LIMITS) - np.searchsorted(LIMITS, np.maximum(slowdown, other))
    return np.where(1 / slowdown + 1 / other >= WORTHWHILE, within, 0)


def _quantile(trials: Trials, scores: Floats, weights: Floats, coverage: float) -> float:
    """Return the weighted quantile of the trials' scores, at a level raised for few families or few pairs."""
    level = coverage + (1 - coverage) / len(np.unique(trials.family)) + 1 / _distinct_pairs(trials)
    return float(np.quantile(scores, min(1.0, level), weights=weights, method="inverted_cdf"))


def _distinct_pairs(trials: Trials) -> int:
    return len(set(zip(trials.job.tolist(), trials.partner.tolist(), strict=True)))


def _difficulty(slowdown: Floats, floor: float) -> Floats:
    """Return the scale of the log error to expect at no novelty, which grows with the slowdown."""
    return floor + np.log(np.maximum(slowdown, 1))
