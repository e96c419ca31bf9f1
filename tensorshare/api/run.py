"""The `Run` class, through which a user watches and steers a submitted batch."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tensorshare.api import growing, outputs, steering
from tensorshare.api.comparing import HasResults
from tensorshare.api.handle import RunHandle
from tensorshare.api.joining import Offer, devices_for
from tensorshare.api.metrics.tables import RunMetrics
from tensorshare.api.provenance import Provenance, rerun
from tensorshare.api.results.group_sizes import GroupOutlook, outlook_of
from tensorshare.api.results.report import Report, report_of
from tensorshare.api.submitting import Submission, submit
from tensorshare.core.arguments import as_list, check_count
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.files import read_log
from tensorshare.core.job import Job, Word, as_batch
from tensorshare.core.records import ENDED_EARLY, DeviceInfo
from tensorshare.core.table import Table
from tensorshare.runtime import heartbeat
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import JobRow, Store

if TYPE_CHECKING:
    import pandas

_TELL_HOLDS_AFTER_S = 30.0


class Run(HasResults):
    """A batch of jobs in a lab's queue. It goes on if this object, or the whole notebook, goes away.

    `Lab.run`, `Lab.search` and `Lab.runs` return runs. `name in run` tells whether a run has a job of that
    name. Where a method takes a job's name, `*` and `?` in it are wildcards.

    Attributes:
        id: The run's number in its lab.

    Example:
        >>> run = ts.Lab().run(ts.Job("python train.py", name="cnn"))
        >>> run.status()
        >>> print(run.logs("cnn", lines=20))
        >>> report = run.wait()
    """

    def __init__(
        self,
        store: Store,
        number: int,
        jobs: Sequence[Job] = (),
        own_policy: bytes | None = None,
        offer: Offer | None = None,
    ) -> None:
        self._offer = offer  # This has the devices of the lab that the run was reached through.
        self.id, self._store, self._handle = number, store, RunHandle(store, number)
        self._metrics = RunMetrics([self._handle])
        self._notes: Sequence[str] = ()  # These say what became of the last batch that was given by name.
        # A retry needs each job's `env` and the user's own policy, which the store does not keep for it.
        self._jobs_with_env, self._own_policy = {job.name: job for job in jobs if job.env}, own_policy

    def wait(self, timeout: float | None = None) -> Report:
        """Block until every job has ended, and return the report. A job's failure is not raised.

        An interrupt leaves the jobs running. If for half a minute no job runs and none can start,
        as when the GPU is lost, a warning says why. So does one if the supervisor stalls.

        Raises:
            TimeoutError: If a job has not ended after `timeout` seconds. The jobs go on.

        Example:
            >>> report = run.wait(timeout=3600)
            >>> report.to_frame()[["name", "state", "slowdown"]]
        """
        warn = warner(self)

        def ended(open_ids: set[int]) -> bool:
            warn(open_ids)
            return not open_ids

        self._handle.wait_until(ended, timeout)
        return self.status()

    def status(self) -> Report:
        """Return a report of where every job stands now, without waiting.

        Example:
            >>> run.status().left_s
        """
        return report_of(self._handle, self._notes)

    def to_frame(self) -> "pandas.DataFrame":
        """Return the present `status()` as a DataFrame with a row for each job.

        Example:
            >>> run.to_frame().query("state == 'failed'")
        """
        return self.status().to_frame()

    @property
    def name(self) -> str | None:
        """The name that the run was given, if any."""
        return self._store.run(self.id).name

    @property
    def finished(self) -> bool:
        """Whether every job has ended, successfully or not.

        Example:
            >>> if not run.finished:
            ...     run.cancel()
        """
        return not self._handle.open_ids()

    @property
    def devices(self) -> list[str]:
        """The names of the devices that this run's jobs may use.

        Example:
            >>> run.migrate("cnn", run.devices[-1])
        """
        return [info.name for info in self._store.run(self.id).devices]

    @property
    def mps(self) -> bool:
        """Whether this run's jobs, and any that are added to it, run under MPS."""
        return self._store.run(self.id).devices[0].mps

    def add(self, jobs: Job | Iterable[Job]) -> None:
        """Queue more jobs in this run, whether or not it has ended. They can come `after` earlier ones.

        In a named run, options that you leave out are taken from the run's jobs. If `Lab.run` has found this
        run under its name, jobs that are done are skipped here too.

        Raises:
            InputError: If the run already has a job of the same name. Nothing has then been queued.

        Example:
            >>> run.add(ts.Job("python evaluate.py", name="evaluate", after="cnn"))
        """
        batch = as_batch(jobs)
        if self._notes:  # The run's first batch has been given again, so this one may have been too.
            growth = growing.grow(self._store, batch, self.id, self._submission())
            self._remember(growth.queued)
            self._notes = growth.notes
            return
        if self.name:
            rows = {row.name: row for row in self._handle.rows()}
            batch, _ = growing.with_settings(self._store, self.id, batch, rows)
        self._queue(batch)

    def retry(self, job: str | Job | Iterable[str | Job] | None = None) -> list[str]:
        """Queue another attempt at jobs that ended unfinished, and return their names.

        A job's row and log then show the new attempt. It goes on from its last `ts.Checkpoint`, if it has
        one and the command is the same.

        Args:
            job: A job's name, or a job of that name to run in its place, or several of these. The default is
                every job that failed, was interrupted, or was cancelled by `fail_fast`, unless it may have
                finished. `env` is never stored, so from another notebook give the job itself if it had one.

        Raises:
            InputError: If a given job is done, or has not ended. Nothing has then been queued.

        Example:
            >>> run.retry()
            >>> run.retry("cnn")
            >>> run.retry(ts.Job("python finetune.py --batch-size 16", name="lm"))
        """
        if job is None:
            self._handle.wait_until(self._store.requests.aborted_ids(self.id).isdisjoint)
            given: list[str | Job] = [row.name for row in self._handle.rows() if _needs_retry(row)]
        else:
            given = [found for each in as_list(job) for found in self._to_retry(each)]
        batch = as_batch([each if isinstance(each, Job) else self._original_job(each) for each in given])
        if batch:
            self._queue(batch, is_retry=True)
        return [each.name for each in batch]

    def cancel(self, name: str | None = None) -> list[str]:
        """End the named job, or all jobs. Return the names of those ended, once their processes are gone.

        If the supervisor has stalled, this call ends it and the jobs itself, and starts another.

        Example:
            >>> run.cancel("cnn")
            >>> run.cancel()
        """
        return steering.cancel(self._handle, name)

    def update(
        self, name: str | None = None, *, max_slowdown: float | None = None, priority: int | None = None
    ) -> list[str]:
        """Change the limit or priority of the named job, or of all that have not ended. Return their names.

        A new limit covers the job's whole time, so what a running job has lost so far counts against it.
        Retries keep the new values.

        Raises:
            InputError: If a value cannot be used, or the named job has ended. Nothing has then changed.

        Example:
            >>> run.update("cnn", priority=1)
            >>> run.update(max_slowdown=2.0)
        """
        return steering.update(self._handle, name, max_slowdown, priority)

    def suspend(self, name: str) -> None:
        """Have a job save its state and free its device, and put it on hold until `resume`.

        The call returns once the device is free. A job that has not started is just put on hold.

        Raises:
            InputError: If the job has ended, or if it has started and has no suspend method or fails to
                save. It then carries on.

        Example:
            >>> run.suspend("cnn")
            >>> run.resume("cnn")
        """
        steering.suspend(self._handle, name)

    def resume(self, name: str) -> None:
        """Put a suspended job back in the queue. A job that has run before goes to the queue's head.

        Raises:
            InputError: If the job is neither suspended nor on hold.

        Example:
            >>> run.suspend("cnn")
            >>> run.resume("cnn")
        """
        steering.resume(self._handle, name)

    def migrate(self, name: str, device: str) -> None:
        """Suspend a job, and resume it on another of the run's devices once that is free.

        The call returns when the job has left the device that it was on.

        Raises:
            InputError: If the run has no such device, or if the job has ended, has several workers, or has
                no suspend method that lets it move.

        Example:
            >>> run.migrate("cnn", "cuda:1")
        """
        steering.migrate(self._handle, name, device)

    def result(self, name: str | Job | None = None, timeout: float | None = None) -> Any:
        """Wait for a job that runs a function, and return its value or raise its exception.

        Args:
            name: The job, or its name. It may be left out if the run has only one.

        Raises:
            JobFailed: If the job was cancelled or killed, or its outcome cannot be pickled or loaded.
            TimeoutError: If the job has not ended after `timeout` seconds. It goes on.

        Example:
            >>> run.result("lr=0.1 seed=0")
        """
        return outputs.result(self._handle, name, timeout)

    def show(self, name: str) -> Provenance:
        """Say where a job's result came from: its command, folders, git commit and diff, Python and device.

        Example:
            >>> run.show(run.best("val_acc")["name"])
        """
        return Provenance(self._store, self._handle.job(name))

    def rerun(self, name: str, *, env: Mapping[str, Word] | None = None) -> "Run":
        """Run a job again from its snapshot, whatever has been edited since, and return its new run.

        The job gets the same command and `PATH`, and a new output folder. Data and installed packages are as
        they are now, and a warning names the packages that have changed.

        Args:
            env: The job's `env`, which is never stored. It is not needed if this process has the same values.

        Example:
            >>> run.rerun("lr=0.1 seed=0").wait()
        """
        return self._rerun(name, env or {}, self._submission().devices)

    def logs(self, name: str, lines: int | None = None) -> str:
        """Return what a job has written to stdout and stderr, or the last `lines` of it.

        Example:
            >>> print(run.logs("cnn", lines=20))
        """
        if lines is not None:
            check_count(least=0, lines=lines)
        log = JobFolder.of(self._store.folder, self._handle.job(name).id).log
        secrets = outputs.secrets(self._handle, name, self._jobs_with_env)
        return "".join(outputs.hidden([read_log(log, lines)], secrets))

    def follow(self, name: str, lines: int = 10) -> Iterator[str]:
        """Yield the last `lines` of a job's output, and then the rest as it comes, until this attempt ends.

        The pieces of text are not split at the ends of lines.

        Example:
            >>> for text in run.follow("cnn"):
            ...     print(text, end="")
        """
        secrets = outputs.secrets(self._handle, name, self._jobs_with_env)
        return outputs.hidden(outputs.follow(self._handle, name, lines), secrets)

    def events(self) -> "pandas.DataFrame":
        """Return every start, pause, suspension and end, with its reason.

        The column `time_s` counts seconds since the run was submitted.

        Example:
            >>> run.events().query("name == 'cnn'")
        """
        began = self._store.run(self.id).submitted_at
        columns = {"time_s": "float64", "name": "str", "event": "str", "detail": "str"}
        rows = [
            dict(zip(columns, (at - began, *rest), strict=True)) for at, *rest in self._store.events(self.id)
        ]
        return Table("", columns, rows).to_frame()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._store.job(self.id, name) is not None

    def __repr__(self) -> str:
        return repr(self.status())

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    def _rerun(self, name: str, env: Mapping[str, Word], devices: Sequence[DeviceInfo]) -> "Run":
        known = self._jobs_with_env.get(self._handle.job(name).name)
        fresh = Submission("tensorshare", devices)
        number, job = rerun(self._handle, name, {**(known.env if known else {}), **env}, fresh)
        return Run(self._store, number, [job], offer=self._offer)

    def _group_outlook(self) -> GroupOutlook:
        return outlook_of(self._store, self.id, self._handle.rows())

    def _queue(self, batch: list[Job], **how: Any) -> None:
        """Queue jobs in this run. `how` has further fields of `Submission`."""
        submit(self._store, batch, replace(self._submission(), **how))
        self._remember(batch)

    def _submission(self) -> Submission:
        run = self._store.run(self.id)
        devices = devices_for(self._store, self.id, self._offer) if self._offer else run.devices
        return Submission(run.policy, devices, self.id, own_policy=self._own_policy, name=run.name)

    def _remember(self, batch: Iterable[Job]) -> None:
        self._jobs_with_env |= {job.name: job for job in batch if job.env}

    def _to_retry(self, given: str | Job) -> Sequence[str | Job]:
        """Return the job that is given or, for a wildcard, the matching ones that can be retried."""
        if not isinstance(given, str) or given in self:
            return [given]
        return [row.name for row in self._handle.jobs(given) if row.status.state in ENDED_EARLY]

    def _original_job(self, name: str) -> Job:
        """Return a stored job as the user gave it, or raise `InputError` if its `env` is no longer known."""
        row = self._handle.job(name)
        stored, env_names = self._store.described(row.id)
        if not env_names:
            return stored
        if (name := row.name) not in self._jobs_with_env:
            raise InputError(
                f"Job {name!r} had an env ({', '.join(env_names)}), which is never stored. "
                "Give the job itself: run.retry(job)."
            )
        # The job may have been updated since it was given.
        return replace(self._jobs_with_env[name], max_slowdown=row.max_slowdown, priority=stored.priority)


def _needs_retry(row: JobRow) -> bool:
    """Tell whether a job has surely not done its work, and was not cancelled by its user."""
    status = row.status
    is_wanted = status.state != "cancelled" or row.aborted
    return status.state in ENDED_EARLY and is_wanted and not status.may_have_finished


def warner(run: Run) -> Callable[[set[int]], None]:
    """Return a function that a waiting caller gives the open jobs' ids. It warns if they are stuck."""
    store, ran_at, told_stall = run._store, time.monotonic(), ""

    def warn(open_ids: set[int]) -> None:
        nonlocal ran_at, told_stall
        if open_ids and (stall := heartbeat.stall(store.folder)) and stall != told_stall:
            warn_caller(told_stall := stall)
        if ran_at == math.inf:
            return
        if not store.waits.holds() or any(job.id in open_ids for job in store.running()):
            ran_at = time.monotonic()
        elif time.monotonic() > ran_at + _TELL_HOLDS_AFTER_S and (holds := run.status().holds):
            warn_caller(f"{' '.join(holds)} The jobs stay queued.")
            ran_at = math.inf

    return warn
