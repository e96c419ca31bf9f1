"""Share a GPU between training runs, and hold each to its slowdown limit."""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would triple the time that this file takes
if TYPE_CHECKING:
    from tensorshare import datasets, widgets, workloads
    from tensorshare.core.errors import DataError, DeviceError, InputError, JobFailed, TensorShareError
    from tensorshare.core.job import Job
    from tensorshare.hook import step
    from tensorshare.lab import Lab
    from tensorshare.learning.fitting import fit
    from tensorshare.learning.saving import load_model
    from tensorshare.tables.reading import read_measurements

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "DeviceError",
    "InputError",
    "Job",
    "JobFailed",
    "Lab",
    "TensorShareError",
    "datasets",
    "fit",
    "load_model",
    "read_measurements",
    "step",
    "widgets",
    "workloads",
]

_HOMES = {
    "DataError": "core.errors",
    "DeviceError": "core.errors",
    "InputError": "core.errors",
    "Job": "core.job",
    "JobFailed": "core.errors",
    "Lab": "lab",
    "TensorShareError": "core.errors",
    "fit": "learning.fitting",
    "load_model": "learning.saving",
    "read_measurements": "tables.reading",
    "step": "hook",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tensorshare' has no attribute {name!r}")
    module = import_module(f"tensorshare.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
