"""The models that can stand on the completion. Each predicts the log of measured over completed slowdown."""

from collections.abc import Callable
from importlib import import_module
from typing import Protocol

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.features import Features


class Learner(Protocol):
    def predict(self, features: Features) -> Floats: ...

    def to_bytes(self) -> bytes: ...


class Library(Protocol):
    """A module of this package. Importing it imports its library."""

    FILE: str
    train: Callable[[Features, Floats], Learner]
    from_bytes: Callable[[bytes], Learner]


MODULES = {"xgboost": "boosted", "mlp": "network"}
# A model's correction is the mean of its learners'.
MODELS = {"completion": (), "xgboost": ("xgboost",), "mlp": ("mlp",), "ensemble": ("xgboost", "mlp")}


def library(learner: str) -> Library:
    """Raises ImportError if the learner's library is not installed."""
    module: Library = import_module(f"tensorshare.prediction.learning.{MODULES[learner]}")
    return module
