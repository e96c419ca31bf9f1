"""Share a GPU between training runs, and hold each to its slowdown limit."""

from importlib import import_module

TYPE_CHECKING = False  # Importing `typing` would triple the time that this file takes to load.
if TYPE_CHECKING:  # Editors and type checkers read these lines. A test checks that `_NAMES` agrees with them.
    from tensorshare import datasets as datasets
    from tensorshare import widgets as widgets
    from tensorshare import workloads as workloads
    from tensorshare.api.commands import read_jobs as read_jobs
    from tensorshare.api.lab import Lab as Lab
    from tensorshare.api.results.pipeline import pipeline_schedule as pipeline_schedule
    from tensorshare.api.simulating import compare as compare
    from tensorshare.api.simulating import devices_needed as devices_needed
    from tensorshare.api.simulating import simulate as simulate
    from tensorshare.api.sweeps import sweep as sweep
    from tensorshare.checkpoint.checkpoint import Checkpoint as Checkpoint
    from tensorshare.core.errors import DataError as DataError
    from tensorshare.core.errors import DeviceError as DeviceError
    from tensorshare.core.errors import InputError as InputError
    from tensorshare.core.errors import JobFailed as JobFailed
    from tensorshare.core.errors import PolicyError as PolicyError
    from tensorshare.core.errors import TensorShareError as TensorShareError
    from tensorshare.core.job import Job as Job
    from tensorshare.core.objective import Objective as Objective
    from tensorshare.core.scheduling import Placement as Placement
    from tensorshare.datasets.tables.reading import read_measurements as read_measurements
    from tensorshare.datasets.traces.reading import read_trace as read_trace
    from tensorshare.datasets.traces.synthetic import synthetic_trace as synthetic_trace
    from tensorshare.gradients import schedule_gradients as schedule_gradients
    from tensorshare.hook import step as step
    from tensorshare.hook._tensorshare_metrics import log as log
    from tensorshare.hook._tensorshare_serving import report_latency as report_latency
    from tensorshare.hook._tensorshare_serving import request as request
    from tensorshare.packing.logs import read_gpu_log as read_gpu_log
    from tensorshare.packing.methods import pack as pack
    from tensorshare.prediction.learning.fitting import fit as fit
    from tensorshare.prediction.learning.model import load_model as load_model
    from tensorshare.scheduling.matching import match as match
    from tensorshare.simulation.world import Imperfections as Imperfections

__version__ = "0.3.0"

# Each name is imported from its module on first use. lazy-loader would do that from one list, but jobs import
# this package where it was installed with `--no-deps`, and reading that list would cost each of them 7 ms.
_SUBMODULES = ["datasets", "widgets", "workloads"]
_NAMES = {
    "api.commands": ["read_jobs"],
    "api.lab": ["Lab"],
    "api.results.pipeline": ["pipeline_schedule"],
    "api.simulating": ["compare", "devices_needed", "simulate"],
    "api.sweeps": ["sweep"],
    "checkpoint.checkpoint": ["Checkpoint"],
    "core.errors": ["DataError", "DeviceError", "InputError", "JobFailed", "PolicyError", "TensorShareError"],
    "core.job": ["Job"],
    "core.objective": ["Objective"],
    "core.scheduling": ["Placement"],
    "datasets.tables.reading": ["read_measurements"],
    "datasets.traces.reading": ["read_trace"],
    "datasets.traces.synthetic": ["synthetic_trace"],
    "gradients": ["schedule_gradients"],
    "hook": ["step"],
    "hook._tensorshare_metrics": ["log"],
    "hook._tensorshare_serving": ["report_latency", "request"],
    "packing.logs": ["read_gpu_log"],
    "packing.methods": ["pack"],
    "prediction.learning.fitting": ["fit"],
    "prediction.learning.model": ["load_model"],
    "scheduling.matching": ["match"],
    "simulation.world": ["Imperfections"],
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted([*_SUBMODULES, *_MODULE_OF])


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"tensorshare.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'tensorshare' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"tensorshare.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
