"""A `concurrent.futures.Executor` whose calls are the jobs of one run."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from tensorshare.api import steering
from tensorshare.api.function_jobs import FunctionJobs, template_of
from tensorshare.api.handle import POLL_S, RunHandle
from tensorshare.api.results.outcomes import outcome
from tensorshare.api.run import Run
from tensorshare.api.sweeps import profiled_names
from tensorshare.core.arguments import as_list
from tensorshare.core.batch_checks import MOST_QUEUED, check_queue_size
from tensorshare.core.errors import InputError, TensorShareError, warn_caller
from tensorshare.core.functions import Function
from tensorshare.core.job import Job
from tensorshare.runtime.store import JobRow

Value = TypeVar("Value")
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class JobFuture(Future[Value]):
    """The future of one job.

    Attributes:
        name: The job's name in the executor's run.
    """

    def __init__(self, run: RunHandle, name: str) -> None:
        super().__init__()
        self._run, self.name = run, name
        self._claim = threading.RLock()
        self._claimed = False

    def cancel(self) -> bool:
        """Cancel the job and return True, unless it has started. `executor.run.cancel` ends one that has."""
        if not (self.running() or self.done()):
            row = self._run.store.job(self._run.id, self.name)
            if row and (row.status.device is not None or row.attempt > 1):
                self.leave_pending()
        with self._claim:  # The job is asked first, so that a cancelled future's job never goes on.
            if self._claimed:
                return self.cancelled()
            steering.request_cancel(self._run, [self.name])
            super().cancel()
            self.leave_pending()
        return True

    def leave_pending(self) -> None:
        """Mark the future as running, or tell its waiters that it is cancelled. Only the first call acts."""
        with self._claim:
            if not self._claimed:
                self._claimed = True
                self.set_running_or_notify_cancel()


class LabExecutor(Executor):
    """Runs each call as a job, in a fresh process. `Lab.executor` makes one.

    Attributes:
        run: The run of all of the executor's jobs, or None until the first call is submitted.
    """

    def __init__(
        self,
        start: Callable[[list[Job]], Run],
        profile_by: str | Iterable[str] | None,
        options: Mapping[str, Any],
    ) -> None:
        self._start, self._options = start, dict(options)
        self._profile_by = None if profile_by is None else as_list(profile_by)
        self._cwd = template_of(options, "lab.executor").cwd
        self.run: Run | None = None
        self._lock = threading.Lock()  # This guards the attributes below, and the queueing of jobs.
        self._futures: dict[str, JobFuture[Any]] = {}  # By name, these are of the jobs that have not ended.
        self._watcher: threading.Thread | None = None
        self._submitted, self._is_shut_down = 0, False

    def submit(self, fn: Callable[..., Value], /, *args: Any, **kwargs: Any) -> JobFuture[Value]:
        """Queue `fn(*args, **kwargs)` as a job, and return its future.

        Raises:
            InputError: If the function or an argument cannot be pickled, or is too large.
            RuntimeError: If the executor has been shut down.
        """
        return self._submit(fn, [(args, kwargs)])[0]

    def map(
        self,
        fn: Callable[..., Value],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Value]:
        """Queue all calls at once, and yield their results in order. Each is a job, whatever `chunksize`."""
        if buffersize is not None:  # Python has this from 3.14.
            buffered: dict[str, Any] = {"buffersize": buffersize}
            return super().map(fn, *iterables, timeout=timeout, **buffered)
        deadline = None if timeout is None else time.monotonic() + timeout
        calls = [
            (args, dict[str, Any]()) for _, *args in zip(range(MOST_QUEUED + 1), *iterables, strict=False)
        ]
        check_queue_size(len(calls))
        return _in_order(self._submit(fn, calls if iterables else []), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse further calls. `cancel_futures` cancels the queued ones, and `wait` awaits the rest."""
        with self._lock:
            self._is_shut_down, futures, watcher = True, list(self._futures.values()), self._watcher
        for future in reversed(futures) if cancel_futures else ():
            future.cancel()
        if wait and watcher and watcher is not threading.current_thread():
            watcher.join()

    def _submit(self, fn: Callable[..., Value], calls: Sequence[Arguments]) -> list[JobFuture[Value]]:
        if not callable(fn):
            raise InputError(f"An executor runs functions, not {fn!r}. For a command, use lab.run.")
        maker = FunctionJobs(Function(fn, self._cwd), self._options)
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            jobs = [self._job(maker, self._submitted + at, *call) for at, call in enumerate(calls)]
            if not jobs:
                return []
            if self.run is None:
                self.run = self._start(jobs)
            else:
                self.run.add(jobs)
            self._submitted += len(jobs)
            futures = [JobFuture[Value](self.run._handle, job.name) for job in jobs]
            self._futures |= {future.name: future for future in futures}
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, args=[self.run], name="tensorshare")
                self._watcher.start()
        return futures

    def _job(self, maker: FunctionJobs, number: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Job:
        """Return the job for a call. Calls of one function are siblings, as in a sweep."""
        call, settings = maker.function.call(args, kwargs), maker.function.arguments(args, kwargs)
        for config in list(settings.values()):  # Settings often come in one dict or dataclass.
            inner = config if isinstance(config, Mapping) else getattr(config, "__dataclass_fields__", {})
            for key in (key for key in inner if isinstance(key, str)):
                settings.setdefault(key, config[key] if inner is config else getattr(config, key, None))
        names = profiled_names(settings) if self._profile_by is None else self._profile_by
        work = {name: settings[name] for name in names if name in settings}
        return maker.job(call, f"{maker.prefix}-{number}", work, None)

    def _watch(self, run: Run) -> None:
        """Resolve futures as their jobs end. The thread ends when none is left, and a new call starts one."""
        awaited: dict[str, int | None] = {}
        warn, has_failed = run._handle.warner(), False
        while True:
            with self._lock:
                if not (futures := dict(self._futures)):
                    self._watcher = None
                    return
            try:
                awaited = {name: awaited.get(name) for name in futures}
                self._poll(run._handle, futures, awaited)
                with suppress(Warning):  # Warnings may have been made errors, and this one ends no job.
                    warn()
            except Exception as error:
                if not _may_pass(error, run):
                    for future in futures.values():
                        future.leave_pending()
                        self._resolve(future, error=error)
                elif not has_failed:
                    has_failed = True
                    with suppress(Warning):
                        warn_caller(f"The executor's jobs go on, and their futures wait. {error}")
            if self._futures:
                time.sleep(POLL_S)

    def _poll(
        self, run: RunHandle, futures: Mapping[str, JobFuture[Any]], awaited: dict[str, int | None]
    ) -> None:
        for row in run.take_ended(awaited, run.open_ids()):
            self._settle(futures[row.name], run, row)
        running = {job.id for job in run.store.running()}
        for name in (name for name, job in awaited.items() if job in running):
            futures[name].leave_pending()

    def _settle(self, future: JobFuture[Any], run: RunHandle, row: JobRow) -> None:
        """Give a future the outcome of its job, which has ended."""
        if row.status.state == "cancelled":
            Future.cancel(future)
        future.leave_pending()
        try:
            value = None if future.cancelled() else outcome(run.store.folder, row)
        except Exception as error:
            self._resolve(future, error=error)
        else:
            self._resolve(future, value)

    def _resolve(self, future: JobFuture[Any], value: Any = None, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # The future has been cancelled.
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)
        with self._lock:
            self._futures.pop(future.name, None)


def _may_pass(error: Exception, run: Run) -> bool:
    """Tell whether a run's jobs may yet succeed after an error in looking at them. A deleted run's cannot."""
    is_of_the_lab = isinstance(error, TensorShareError | OSError) and not isinstance(error, InputError)
    return is_of_the_lab and run._store.folder.is_dir()


def _in_order(futures: list[JobFuture[Value]], deadline: float | None) -> Iterator[Value]:
    """Yield the futures' results. If that stops early, the jobs that have not started are cancelled."""
    futures.reverse()
    try:
        while futures:
            yield futures[-1].result(None if deadline is None else deadline - time.monotonic())
            futures.pop()
    finally:
        for future in futures:
            future.cancel()
