"""Tables of measurements: this project's own, and public ones that are fetched from their makers."""

from tensorshare.datasets.own import bundled
from tensorshare.datasets.public import gavel, lucid

__all__ = ["bundled", "gavel", "lucid"]
