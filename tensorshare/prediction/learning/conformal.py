"""Conformal upper bounds, calibrated on how far predictions fell short for hidden families.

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
_FLOOR = 0.3  # Errors grow with the log of the slowdown, but do not vanish where there is no slowdown.


def least_slowdowns(coverage: float) -> int:
    """Return how many slowdowns a calibration needs, which is enough to expect two above the bound."""
    return math.ceil(round(2 / (1 - coverage), 6))


@dataclass(frozen=True)
class Margin:
    """The calibrated gap between estimate and bound for one kind of pair: with both jobs probed, or not.

    Attributes:
        quantile: The log error to allow for each unit of difficulty, or None if there is too little data.
        families: The number of families that it was calibrated on.
        slowdowns: The number of distinct ordered pairs that it was calibrated on.
    """

    quantile: float | None
    families: int
    slowdowns: int

    def upper(self, slowdown: Floats, novelty: Floats) -> Floats:
        """Return the upper bound for each estimated slowdown, or NaN if there is too little data."""
        quantile = math.nan if self.quantile is None else self.quantile
        return slowdown * np.exp(np.maximum(quantile * _difficulty(slowdown, novelty), LEAST_MARGIN))


def calibrate(trials: Trials, predicted: Floats, coverage: float) -> Margin:
    """Find the margin above `predicted` that should cover a share `coverage` of true slowdowns."""
    families, family, counts = np.unique(trials.family, return_inverse=True, return_counts=True)
    distinct = len(np.unique(np.stack([trials.job, trials.partner]), axis=1).T)
    if len(families) < LEAST_FAMILIES or distinct < least_slowdowns(coverage):
        return Margin(None, len(families), distinct)
    scores = np.log(trials.measured / predicted) / _difficulty(predicted, trials.novelty)
    level = min(1.0, coverage + (1 - coverage) / len(families) + 1 / distinct)
    quantile = np.quantile(scores, level, weights=1 / counts[family], method="inverted_cdf")
    return Margin(float(quantile), len(families), distinct)


def _difficulty(slowdown: Floats, novelty: Floats) -> Floats:
    """Return the scale of the log error to expect, which grows with the slowdown and with novelty."""
    return (_FLOOR + np.log(np.maximum(slowdown, 1))) * (1 + novelty)
