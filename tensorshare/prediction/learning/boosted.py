"""Gradient-boosted trees."""

import numpy as np
import xgboost

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.features import Features

FILE = "xgboost.ubj"
_TREES = 30
# Few, small trees: the rows are many, but they come from a handful of families.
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
    def __init__(self, booster: xgboost.Booster) -> None:
        self._booster = booster

    def predict(self, features: Features) -> Floats:
        return np.asarray(self._booster.inplace_predict(features), float)

    def to_bytes(self) -> bytes:
        return bytes(self._booster.save_raw("ubj"))


def train(features: Features, errors: Floats) -> Trees:
    return Trees(xgboost.train(_SETTINGS, xgboost.DMatrix(features, errors, nthread=1), _TREES))


def from_bytes(data: bytes) -> Trees:
    return Trees(xgboost.Booster({"nthread": 1}, model_file=bytearray(data)))
