"""The learner that corrects the completion with XGBoost's gradient-boosted trees."""

import numpy as np
import xgboost

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.features import Features

FILE = "xgboost.ubj"
_TREES = 30
# The trees are few and small, because the many rows come from only a handful of families.
_SETTINGS = {
    "objective": "reg:absoluteerror",
    "max_depth": 2,
    "eta": 0.03,
    "min_child_weight": 20,
    "colsample_bynode": 0.5,
    "max_bin": 32,
    "base_score": 0.0,
    "nthread": 1,
    "seed": 0,
}


class Trees:
    """A `Learner` that is a trained XGBoost booster."""

    def __init__(self, booster: xgboost.Booster) -> None:
        self._booster = booster

    def predict(self, features: Features) -> Floats:
        """Return the log of measured over completed slowdown that is expected for each row."""
        return np.asarray(self._booster.inplace_predict(features), float)

    def to_bytes(self) -> bytes:
        """Serialise the trees as XGBoost's UBJSON."""
        return bytes(self._booster.save_raw("ubj"))


def train(features: Features, errors: Floats) -> Trees:
    """Fit trees to `errors`, the log of measured over completed slowdown for each row of `features`."""
    return Trees(xgboost.train(_SETTINGS, xgboost.DMatrix(features, errors, nthread=1), _TREES))


def from_bytes(data: bytes) -> Trees:
    """Load the trees that `Trees.to_bytes` serialised."""
    return Trees(xgboost.Booster({"nthread": 1}, model_file=bytearray(data)))
