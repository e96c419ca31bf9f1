"""The one scheduling loop. It reads no clock, and does not know whether its devices are real."""

from tensorshare.scheduling.engine.engine import Engine

__all__ = ["Engine"]
