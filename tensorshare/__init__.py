"""Share a GPU between training runs, and hold each to its slowdown limit."""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would triple the time that this file takes
if TYPE_CHECKING:
    from tensorshare import datasets, widgets, workloads
    from tensorshare.checkpoint.checkpoint import Checkpoint
    from tensorshare.commands import read_jobs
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
    from tensorshare.hook import step
    from tensorshare.hook._tensorshare_serving import report_latency, request
    from tensorshare.lab import Lab
    from tensorshare.learning.fitting import fit
    from tensorshare.learning.model import load_model
    from tensorshare.matching import match
    from tensorshare.packing.logs import read_gpu_log
    from tensorshare.packing.methods import pack
    from tensorshare.results.pipeline import pipeline_schedule
    from tensorshare.simulation.questions import compare, devices_needed, simulate
    from tensorshare.simulation.world import Imperfections
    from tensorshare.sweeps import sweep
    from tensorshare.tables.reading import read_measurements
    from tensorshare.traces.reading import read_trace
    from tensorshare.traces.synthetic import synthetic_trace

__version__ = "0.1.0"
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
    "match",
    "pack",
    "pipeline_schedule",
    "read_gpu_log",
    "read_jobs",
    "read_measurements",
    "read_trace",
    "report_latency",
    "request",
    "simulate",
    "step",
    "sweep",
    "synthetic_trace",
    "widgets",
    "workloads",
]

_HOMES = {
    "Checkpoint": "checkpoint.checkpoint",
    "DataError": "core.errors",
    "DeviceError": "core.errors",
    "Imperfections": "simulation.world",
    "InputError": "core.errors",
    "Job": "core.job",
    "JobFailed": "core.errors",
    "Lab": "lab",
    "Objective": "core.objective",
    "Placement": "core.scheduling",
    "PolicyError": "core.errors",
    "TensorShareError": "core.errors",
    "compare": "simulation.questions",
    "devices_needed": "simulation.questions",
    "fit": "learning.fitting",
    "load_model": "learning.model",
    "match": "matching",
    "pack": "packing.methods",
    "pipeline_schedule": "results.pipeline",
    "read_gpu_log": "packing.logs",
    "read_jobs": "commands",
    "read_measurements": "tables.reading",
    "read_trace": "traces.reading",
    "report_latency": "hook._tensorshare_serving",
    "request": "hook._tensorshare_serving",
    "simulate": "simulation.questions",
    "step": "hook",
    "sweep": "sweeps",
    "synthetic_trace": "traces.synthetic",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tensorshare' has no attribute {name!r}")
    module = import_module(f"tensorshare.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
