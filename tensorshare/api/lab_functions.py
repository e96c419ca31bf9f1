"""The methods of `Lab` that run Python functions for other libraries."""

import math
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tensorshare.api.run import Run
from tensorshare.core.arguments import check_count, is_number
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.progress import Progress, reporting
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.launches import launches_for
from tensorshare.runtime.store import Store

if TYPE_CHECKING:
    import optuna

    from tensorshare.api.executor import LabExecutor


class FunctionMethods:
    """The part of `Lab` that serves `concurrent.futures` and Optuna."""

    _store: Store
    _devices: tuple[DeviceInfo, ...]
    if TYPE_CHECKING:
        run: Any  # `Lab` defines this method.

    def executor(self, *, profile_by: str | Iterable[str] | None = None, **options: Any) -> "LabExecutor":
        """Return a `concurrent.futures.Executor` that runs each call as a job, in a fresh process.

        The calls of one function share a profile and a device, as the jobs of a sweep do.

        Args:
            profile_by: The arguments that change speed or memory, as in `ts.sweep`.
            options: Arguments for every `Job`, such as `max_slowdown` or `retries`.

        Example:
            >>> with lab.executor(max_slowdown=1.5) as executor:
            ...     accuracies = list(executor.map(train, [0.1, 0.01, 0.001]))
            >>> executor.run.results()
        """
        from tensorshare.api.executor import LabExecutor

        return LabExecutor(self._store, self.run, profile_by, options)

    def optimize(
        self,
        study: "optuna.Study",
        objective: "Callable[[optuna.Trial], Any]",
        n_trials: int | None = None,
        *,
        timeout: float | None = None,
        catch: type[Exception] | Iterable[type[Exception]] = (),
        callbacks: "Iterable[Callable[[optuna.Study, optuna.trial.FrozenTrial], object]] | None" = None,
        policy: Any = "tensorshare",
        progress: Progress = True,
        **options: Any,
    ) -> Run:
        """Do as `study.optimize` does, with each trial as a job, and as many at once as the devices can take.

        The study stays in this process, and a trial is sampled only once its job runs. The call returns the
        run when all trials have ended. An interrupt fails the running trials, and cancels every job.

        Args:
            n_trials: How many trials to run. By default they go on until `timeout`, or until the study stops.
            timeout: Begin no trial after so many seconds.
            catch: Exceptions that only fail their trial. Any other is raised once the running trials have
                ended. A job that is killed or cancelled raises `ts.JobFailed`.
            callbacks: Functions of (study, trial), which are called in this process as each trial ends.
            policy: This is as in `run`.
            progress: Whether to show a bar, or a function of (done, total, doing) that may raise to cancel.
            options: Arguments for every `Job`, such as `max_slowdown` or `retries`.

        Raises:
            InputError: If an argument cannot be used, or the lab is on a cluster. No trial has then begun.

        Example:
            >>> def objective(trial):
            ...     return (trial.suggest_float("x", -10, 10) - 2) ** 2
            >>> study = optuna.create_study()
            >>> run = lab.optimize(study, objective, n_trials=20, max_slowdown=1.5)
            >>> study.best_params
        """
        if find_spec("optuna") is None:
            raise TensorShareError("lab.optimize needs Optuna. Install tensorshare with its [optuna] extra.")
        from tensorshare.api.tuning.search import Search, TrialJobs, shared_study

        if self._devices[0].cluster:
            raise InputError(
                "lab.optimize is for a lab of one machine. On a cluster, keep the study in a database, "
                "and submit calls of study.optimize to lab.executor()."
            )
        if n_trials is not None:
            check_count(least=0, n_trials=n_trials)
        if timeout is not None and not (is_number(timeout) and 0 <= timeout <= math.inf):
            raise InputError(f"timeout must be a number of seconds, or None, not {timeout!r}.")
        shared, jobs = shared_study(study, catch, callbacks), TrialJobs(study, objective, options)
        launches_for([jobs.job(0, "")], self._devices)  # A job that could never start leaves no run behind.
        with reporting(progress) as report:
            run: Run = self.run([], policy)
            Search(self._store, run, shared, jobs).carry_out(n_trials, timeout, report)
        return run
