"""Share a GPU between training runs, and hold each to its slowdown limit."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would triple the time that this file takes to load.
if TYPE_CHECKING:
    from tensorshare import datasets, widgets, workloads
    from tensorshare.api.commands import read_jobs
    from tensorshare.api.lab import Lab
    from tensorshare.api.results.pipeline import pipeline_schedule
    from tensorshare.api.simulating import compare, devices_needed, simulate
    from tensorshare.api.sweeps import sweep
    from tensorshare.checkpoint.checkpoint import Checkpoint
    from tensorshare.core.errors import (
        DataError,
        DeviceError,
        InputError,
        JobFailed,
        PolicyError,
        TensorShareError,
    )
    from tensorshare.core.job import Job
    from tensorshare.core.objective import Objective
    from tensorshare.core.scheduling import Placement
    from tensorshare.datasets.tables.reading import read_measurements
    from tensorshare.datasets.traces.reading import read_trace
    from tensorshare.datasets.traces.synthetic import synthetic_trace
    from tensorshare.gradients import schedule_gradients
    from tensorshare.hook import step
    from tensorshare.hook._tensorshare_metrics import log
    from tensorshare.hook._tensorshare_serving import report_latency, request
    from tensorshare.packing.logs import read_gpu_log
    from tensorshare.packing.methods import pack
    from tensorshare.prediction.learning.fitting import fit
    from tensorshare.prediction.learning.model import load_model
    from tensorshare.scheduling.matching import match
    from tensorshare.simulation.world import Imperfections

__version__ = "0.3.0"
__all__ = [
    "Checkpoint",
    "DataError",
    "DeviceError",
    "Imperfections",
    "InputError",
    "Job",
    "JobFailed",
    "Lab",
    "Objective",
    "Placement",
    "PolicyError",
    "TensorShareError",
    "compare",
    "datasets",
    "devices_needed",
    "fit",
    "load_model",
    "log",
    "match",
    "pack",
    "pipeline_schedule",
    "read_gpu_log",
    "read_jobs",
    "read_measurements",
    "read_trace",
    "report_latency",
    "request",
    "schedule_gradients",
    "simulate",
    "step",
    "sweep",
    "synthetic_trace",
    "widgets",
    "workloads",
]

# Each public name is imported from its module on first use, so that `import tensorshare` stays fast.
_MODULE_OF = {
    "Checkpoint": "checkpoint.checkpoint",
    "DataError": "core.errors",
    "DeviceError": "core.errors",
    "Imperfections": "simulation.world",
    "InputError": "core.errors",
    "Job": "core.job",
    "JobFailed": "core.errors",
    "Lab": "api.lab",
    "Objective": "core.objective",
    "Placement": "core.scheduling",
    "PolicyError": "core.errors",
    "TensorShareError": "core.errors",
    "compare": "api.simulating",
    "devices_needed": "api.simulating",
    "fit": "prediction.learning.fitting",
    "load_model": "prediction.learning.model",
    "log": "hook._tensorshare_metrics",
    "match": "scheduling.matching",
    "pack": "packing.methods",
    "pipeline_schedule": "api.results.pipeline",
    "read_gpu_log": "packing.logs",
    "read_jobs": "api.commands",
    "read_measurements": "datasets.tables.reading",
    "read_trace": "datasets.traces.reading",
    "report_latency": "hook._tensorshare_serving",
    "request": "hook._tensorshare_serving",
    "schedule_gradients": "gradients",
    "simulate": "api.simulating",
    "step": "hook",
    "sweep": "api.sweeps",
    "synthetic_trace": "datasets.traces.synthetic",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tensorshare' has no attribute {name!r}")
    module = import_module(f"tensorshare.{_MODULE_OF.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _MODULE_OF else module
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
