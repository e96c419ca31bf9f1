"""Loads a run's stored policy, which an earlier release may have pickled with other module paths."""

import io
import pickle
from typing import Any

# A user's policy may refer to anything that a release exported or returned. The first match applies.
MOVED = {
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


class _Unpickler(pickle.Unpickler):
    """An unpickler that follows `MOVED`."""

    def find_class(self, module: str, name: str) -> Any:
        """Return the class or function of this path, wherever it has moved."""
        for old, new in MOVED.items():
            if f"{module}.{name}.".startswith(f"tensorshare.{old}."):
                module, *names = f"{module}.{name}".replace(old, new, 1).rsplit(".", 1 + name.count("."))
                return super().find_class(module, ".".join(names))
        return super().find_class(module, name)


def unpickle(data: bytes) -> Any:
    """Load a pickle that this release or an earlier one has written."""
    return _Unpickler(io.BytesIO(data)).load()
