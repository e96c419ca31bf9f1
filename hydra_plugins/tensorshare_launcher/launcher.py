"""The launcher and its config.

Hydra imports this module whenever any Hydra app starts, so it loads nothing of tensorshare's, and nothing
that an old Hydra lacks. The modules whose names begin with "_" load only when a sweep is launched.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from hydra.types import HydraContext, TaskFunction
    from omegaconf import DictConfig


@dataclass
class TensorShareLauncherConf:
    """The keys of `hydra.launcher`. None stands for the default, and tensorshare checks other values."""

    _target_: str = "hydra_plugins.tensorshare_launcher.launcher.TensorShareLauncher"
    # These are the arguments of `ts.Lab`, whose `path` is called `lab` here.
    lab: Any = None
    devices: Any = None
    max_jobs_per_device: Any = None
    mps: Any = None
    beside_others: Any = None
    cluster: Any = None
    shared: Any = None
    # These are as in `lab.run` and `ts.sweep`.
    policy: Any = None
    profile_by: Any = None
    # These are arguments for every `ts.Job`.
    max_slowdown: Any = None
    steps: Any = None
    stops_early: Any = None
    workload: Any = None
    priority: Any = None
    alone: Any = None
    retries: Any = None
    restartable: Any = None
    fail_fast: Any = None
    time_limit_s: Any = None
    memory_cap_mib: Any = None
    device_as_number: Any = None
    suspend: Any = None
    owner: Any = None
    metrics: Any = None


ConfigStore.instance().store(
    group="hydra/launcher", name="tensorshare", node=TensorShareLauncherConf, provider="tensorshare"
)


class TensorShareLauncher(Launcher):
    """Runs the jobs of a multirun as one run of a lab, in which they share devices.

    Example:
        python train.py -m hydra/launcher=tensorshare hydra.launcher.max_slowdown=1.5 lr=0.1,0.01
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(
        self, *, hydra_context: "HydraContext", task_function: "TaskFunction", config: "DictConfig"
    ) -> None:
        """Take the task and the config of the whole multirun."""
        from hydra_plugins.tensorshare_launcher._multirun import Multirun

        self._multirun = Multirun(hydra_context, task_function, config, self._settings)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence["JobReturn"]:
        """Run a job for each list of overrides, and return their results in order once all have ended."""
        return self._multirun.launch(job_overrides, initial_job_idx)
