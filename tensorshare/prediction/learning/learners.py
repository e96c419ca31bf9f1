"""The learners that can correct the completion, and the models that are made of them."""

from collections.abc import Callable
from importlib import import_module
from typing import Protocol

from tensorshare.datasets.tables.measurements import Floats
from tensorshare.prediction.learning.features import Features


class Learner(Protocol):
    """A trained regressor that predicts how far the completion is off for a pair."""

    def predict(self, features: Features) -> Floats:
        """Return the log of measured over completed slowdown that is expected for each row."""

    def to_bytes(self) -> bytes:
        """Serialise the learner without pickling, for its module's `from_bytes`."""


class Library(Protocol):
    """A module of this package that trains and loads one kind of learner.

    Importing the module imports the third-party library that it needs.

    Attributes:
        FILE: The name of the learner's file within a saved model.
    """

    FILE: str
    train: Callable[[Features, Floats], Learner]
    from_bytes: Callable[[bytes], Learner]


MODULES = {"xgboost": "boosted", "mlp": "network"}
# A model's correction is the mean of its learners'.
MODELS = {"completion": (), "xgboost": ("xgboost",), "mlp": ("mlp",), "ensemble": ("xgboost", "mlp")}


def library(learner: str) -> Library:
    """Import a learner's module. This raises ImportError if the library that it needs is not installed."""
    module: Library = import_module(f"tensorshare.prediction.learning.{MODULES[learner]}")
    return module
