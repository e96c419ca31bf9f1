"""The launcher's side of a multirun. It queues each batch in one run, waits, and collects the results."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from hydra_plugins.tensorshare_launcher import _siblings, _task
from tensorshare.api.function_jobs import FunctionJobs, template_of
from tensorshare.api.lab import Lab
from tensorshare.api.results.outcomes import outcome
from tensorshare.api.run import Run, warner
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.job import Job
from tensorshare.core.pickling import unpacked
from tensorshare.core.secrets import masked
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import JobRow

_LAB_OPTIONS = ("devices", "max_jobs_per_device", "mps", "beside_others", "cluster", "shared")
log = logging.getLogger("tensorshare")


@contextmanager
def _briefly() -> Iterator[None]:
    """Have Hydra show an error in the user's settings as one line, without a traceback."""
    try:
        yield
    except (InputError, DeviceError) as error:
        raise CompactHydraException(f"tensorshare: {error}") from error


class Multirun:
    """The jobs of one multirun. A sweeper may launch them in several batches.

    Args:
        settings: The keys of `hydra.launcher`.
    """

    def __init__(
        self, context: HydraContext, task: Callable[..., Any], config: DictConfig, settings: Mapping[str, Any]
    ) -> None:
        self._context, self._config, self._name = context, config, str(config.hydra.job.name)
        options: dict[str, Any] = {
            key: OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            for key, value in settings.items()
            if value is not None
        }
        self._policy, by = options.pop("policy", "tensorshare"), options.pop("profile_by", None)
        self._profile_by = None if by is None else list(map(str, by if isinstance(by, list) else [by]))
        folder = str(options.pop("lab")) if "lab" in options else None
        self._status = shlex.join(["tensorshare", "status", *(["--lab", folder] if folder else [])])
        lab_options = {key: options.pop(key) for key in _LAB_OPTIONS if key in options}
        with _briefly():
            template_of(options, "hydra.launcher")
            self._maker = FunctionJobs(_task.sendable(task, self._name), options)
            self._lab = Lab(folder, **lab_options)
        self._run: Run | None = None

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        """Run a job for each list of overrides, and return their results. An interrupt cancels them."""
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        # This also fixes the `${now:...}` in the folder's name, for the configs that are composed next.
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        configs = [self._compose(overrides, number) for number, overrides in enumerate(batch, first)]
        state = Singleton.get_state()
        with _briefly():
            jobs = [
                self._job(config, overrides, state) for config, overrides in zip(configs, batch, strict=True)
            ]
            run = self._run = self._run or self._lab.run([], self._policy)
        try:
            with _briefly():
                run.add(jobs)
            log.info(f"Launching {len(jobs)} jobs on {', '.join(run.devices)} as run {run.id}")
            for job, overrides in zip(jobs, batch, strict=True):
                log.info(masked(f"\t{job.name} : {' '.join(filter_overrides(overrides))}"))
            log.info(f"Results go to {self._config.hydra.sweep.dir}. To watch: {self._status}")
            rows = self._wait(run, [job.name for job in jobs])
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                log.info(f"Cancelling run {run.id}")
            run.cancel()
            raise
        return [self._result(row, config) for row, config in zip(rows, configs, strict=True)]

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        """Return a job's config. It is composed now, so that editing a file changes no waiting job."""
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
            if "CUDA_VISIBLE_DEVICES" in list(config.hydra.job.env_set):
                del config.hydra.job.env_set["CUDA_VISIBLE_DEVICES"]
                log.warning(
                    f"Job {number} sets CUDA_VISIBLE_DEVICES, which is ignored. Use hydra.launcher.devices."
                )
        return config

    def _job(self, config: DictConfig, overrides: Sequence[str], state: Any) -> Job:
        work = _siblings.work_of(config, self._profile_by)
        if self._profile_by is not None:  # Another multirun, with another model, must not get this profile.
            work["multirun"] = _siblings.work_of(self._config)
        # The arguments go as one, so that no word of the command line is shown or stored as a parameter.
        call = self._maker.function.call([(config, self._context, state, sys.argv)], {})
        return self._maker.job(
            call, f"{self._name}-{config.hydra.job.num}", work, _siblings.parameters(overrides)
        )

    def _wait(self, run: Run, names: Sequence[str]) -> list[JobRow]:
        """Log each of these jobs as it ends, and return their last attempts once all have."""
        awaited: dict[str, int | None] = dict.fromkeys(names)
        handle, warn = run._handle, warner(run)

        def ended(open_ids: set[int]) -> bool:
            warn(open_ids)
            for row in handle.take_ended(awaited, open_ids):
                slowdown = f", slowdown {row.status.slowdown:.2f}" if row.status.slowdown else ""
                output = JobFolder.of(self._lab.path, row.id).log
                where = f". Its output is in {output}" if output.exists() else ""
                log.info(f"\t{row.name} : {row.status.state}{slowdown}{where}")
            return not awaited

        handle.wait_until(ended)
        return list(map(handle.job, names))

    def _result(self, row: JobRow, config: DictConfig) -> JobReturn:
        result: JobReturn
        try:
            result = unpacked((JobFolder.of(self._lab.path, row.id).products / _task.JOB_RETURN).read_bytes())
        except Exception:  # The job was killed, or has called `sys.exit`.
            result = JobReturn(
                overrides=list(config.hydra.overrides.task),
                cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
                hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
                task_name=self._name,
            )
        result.status = JobStatus.COMPLETED if row.status.state == "done" else JobStatus.FAILED
        try:
            result.return_value = outcome(self._lab.path, row)
        except Exception as error:
            if result.status is JobStatus.FAILED:
                result.return_value = error.with_traceback(None)
                if getattr(result, "_remote_traceback", None):  # From 1.4, Hydra restores causes itself.
                    error.__cause__, error.__suppress_context__ = None, False
            else:  # Most sweeps never read the value, so one that cannot be pickled must not fail them.
                log.warning(str(error))
        return result
