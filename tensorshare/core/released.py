"""Keeps pickles working between this release and earlier ones, whose modules were laid out differently."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

# A user's stored policy may refer to anything that the API exports or returns. The first match applies.
_MOVED = {
    "learning.saving.load_model": "prediction.learning.model.load_model",
    "learning.conformal.Margin": "prediction.learning.conformal.Calibration",
    "simulation.questions": "api.simulating",
    "results.usage.Usage": "api.results.usage.DeviceUsage",
    "results.simulation.Stay": "simulation.result.Segment",
    "results.simulation": "simulation.result",
    "results.comparison": "simulation.comparison",
    "results.table": "core.table",
    **{
        f"results.{name}": f"prediction.{name}"
        for name in ("estimates", "evaluation", "explanation", "profiles")
    },
    **{name: f"api.{name}" for name in ("results", "lab", "run", "planning", "sweeps", "commands")},
    **{name: f"scheduling.{name}" for name in ("policies", "selection", "matching")},
    **{name: f"datasets.{name}" for name in ("tables", "traces")},
    "learning": "prediction.learning",
}


def _present_path(module: str, name: str) -> tuple[str, str]:
    for old, new in _MOVED.items():
        if f"{module}.{name}.".startswith(f"tensorshare.{old}."):
            module, *names = f"{module}.{name}".replace(old, new, 1).rsplit(".", 1 + name.count("."))
            return module, ".".join(names)
    return module, name


def unpickle(data: bytes) -> Any:
    """Load a pickle that this release or an earlier one has written."""
    import pickle  # A keeper imports this module, and has no use for that one.

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(*_present_path(module, name))

    return Unpickler(io.BytesIO(data)).load()


def pickled_as(module: str, name: str) -> Callable[[Class], Class]:
    """Have a class pickled under its earlier path, so that an earlier release's Ray actor can read it.

    That path must lead to the class in this release too.
    """

    def rename(cls: Class) -> Class:
        cls.__module__, cls.__qualname__ = module, name
        return cls

    return rename
