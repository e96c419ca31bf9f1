"""Upper bounds from how far predictions fell short on hidden families.

Families, not pairs, are what a new job is exchangeable with, so each family has the same weight. The exact
guarantee for grouped data would need nine families for a finite 90% bound. Tables seldom have those, so
the level is raised for few families instead, and the coverage is approximate.
"""

import math
from dataclasses import dataclass

import numpy as np

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.trials import Trials

LEAST_FAMILIES = 3
LEAST_MARGIN = 0.02
_FLOOR = 0.3  # errors grow with the log of the slowdown, but do not vanish at none


def least_slowdowns(coverage: float) -> int:
    """Enough that two of them are expected above the bound."""
    return math.ceil(round(2 / (1 - coverage), 6))


@dataclass(frozen=True)
class Margin:
    """For one kind of pair: with both jobs probed, or not."""

    quantile: float | None  # None if there is too little data
    families: int
    slowdowns: int

    def upper(self, slowdown: Floats, novelty: Floats) -> Floats:
        quantile = math.nan if self.quantile is None else self.quantile
        return slowdown * np.exp(np.maximum(quantile * _difficulty(slowdown, novelty), LEAST_MARGIN))


def calibrate(trials: Trials, predicted: Floats, coverage: float) -> Margin:
    families, family, counts = np.unique(trials.family, return_inverse=True, return_counts=True)
    distinct = len(np.unique(np.stack([trials.job, trials.partner]), axis=1).T)
    if len(families) < LEAST_FAMILIES or distinct < least_slowdowns(coverage):
        return Margin(None, len(families), distinct)
    scores = np.log(trials.measured / predicted) / _difficulty(predicted, trials.novelty)
    level = min(1.0, coverage + (1 - coverage) / len(families) + 1 / distinct)
    quantile = np.quantile(scores, level, weights=1 / counts[family], method="inverted_cdf")
    return Margin(float(quantile), len(families), distinct)


def _difficulty(slowdown: Floats, novelty: Floats) -> Floats:
    return (_FLOOR + np.log(np.maximum(slowdown, 1))) * (1 + novelty)
