"""The `Run` class, a user's handle on a submitted batch."""

import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tensorshare.api.results import edits
from tensorshare.api.results.group_sizes import GroupOutlook, outlook_of
from tensorshare.api.results.report import Entry, Report
from tensorshare.api.run_handle import POLL_S
from tensorshare.api.run_results import ResultMethods
from tensorshare.api.run_steering import SteeringMethods
from tensorshare.api.submitting import queueing
from tensorshare.core.arguments import check_count
from tensorshare.core.batch_checks import check_order, check_queue_size
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_log
from tensorshare.core.job import Job, as_batch
from tensorshare.core.records import ENDED_EARLY, Estimate
from tensorshare.core.table import Table
from tensorshare.prediction.predictor import PairKey
from tensorshare.runtime import finisher, heartbeat
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.launches import check_mps_agrees, launches_for
from tensorshare.runtime.store import JobRow, Store
from tensorshare.scheduling.policies import POLICIES
from tensorshare.scheduling.policies.beside_services import SERVICE_LAWS

if TYPE_CHECKING:
    import pandas

_TELL_HOLDS_AFTER_S = 30.0

# An adviser takes jobs and a policy's name. It returns the jobs with any learned lengths, and estimates.
Adviser = Callable[[list[Job], str], tuple[list[Job], Mapping[PairKey, Estimate]]]


class Run(SteeringMethods, ResultMethods):
    """A batch of jobs in a lab's queue. It goes on if this object, or the whole notebook, goes away.

    `Lab.run` and `Lab.runs` return runs. `name in run` tells whether a run has a job of that name.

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
        adviser: Adviser | None = None,
    ) -> None:
        super().__init__(store, number)
        self._adviser = adviser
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
        warn = self._warner(stacklevel=5)

        def ended(open_ids: set[int]) -> bool:
            warn(open_ids)
            return not open_ids

        self._wait_until(ended, timeout)
        return self.status()

    def _warner(self, stacklevel: int) -> Callable[[set[int]], None]:
        """Return a function that a waiting caller gives the open jobs' ids. It warns if they are stuck."""
        ran_at, told_stall = time.monotonic(), ""

        def warn(open_ids: set[int]) -> None:
            nonlocal ran_at, told_stall
            if open_ids and (stall := heartbeat.stall(self._store.folder)) and stall != told_stall:
                warnings.warn(told_stall := stall, stacklevel=stacklevel)
            if ran_at == math.inf:
                return
            if not self._store.holds() or any(job.id in open_ids for job in self._store.running()):
                ran_at = time.monotonic()
            elif time.monotonic() > ran_at + _TELL_HOLDS_AFTER_S and (holds := self.status().holds):
                warnings.warn(f"{' '.join(holds)} The jobs stay queued.", stacklevel=stacklevel)
                ran_at = math.inf

        return warn

    def status(self) -> Report:
        """Return a report of where every job stands now, without waiting.

        Example:
            >>> run.status().left_s
        """
        stall = heartbeat.stall(self._store.folder) if self._open_ids() else ""
        run = self._store.run(self.id)
        paces, drift = self._store.paces(run.devices[0].kind), self._store.drift(run.devices[0].kind)
        rows = self._rows()
        likely_steps, reasons = _likely_steps(rows), self._store.reasons()
        entries = [
            Entry(
                job.name,
                job.max_slowdown,
                # The supervisor may have dropped a learned length, so a job that is on its way speaks for it.
                None if job.steps_learned and job.status.on_device else job.steps,
                job.attempt,
                job.submitted_at - run.submitted_at,
                paces.get(job.workload),
                job.status,
                partial(getattr, job, "shared_history"),
                job.options.get("objective"),
                job.options.get("workers", 1),
                job.workload,
                likely_steps.get(job.workload),
                drift,
                reasons.get(job.id, ""),
            )
            for job in rows
        ]
        coruns, refusals = self._store.coruns(self.id), self._store.refusals(self.id)
        holds, notes = self._store.holds(), finisher.notes(self._store, self.id) + edits.notes(rows)
        return Report(run.policy, run.devices, entries, coruns, holds, refusals, stall, notes)

    def _group_outlook(self) -> GroupOutlook:
        return outlook_of(self._store, self.id, self._rows())

    def to_frame(self) -> "pandas.DataFrame":
        """Return the present `status()` as a DataFrame with a row for each job.

        Example:
            >>> run.to_frame().query("state == 'failed'")
        """
        return self.status().to_frame()

    @property
    def finished(self) -> bool:
        """Whether every job has ended, successfully or not.

        Example:
            >>> if not run.finished:
            ...     run.cancel()
        """
        return not self._open_ids()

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

        Raises:
            InputError: If the run already has a job of the same name. Nothing has then been queued.

        Example:
            >>> run.add(ts.Job("python evaluate.py", name="evaluate", after="cnn"))
        """
        self._queue(as_batch(jobs), is_retry=False)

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
            self._wait_until(self._store.aborted_ids(self.id).isdisjoint, None)
            early = (row for row in self._store.jobs(self.id) if row.status.state in ENDED_EARLY)
            early = (row for row in early if not row.status.may_have_finished)
            batch = [self._original_job(r) for r in early if r.aborted or r.status.state != "cancelled"]
        else:
            given = job if isinstance(job, Iterable) and not isinstance(job, str) else [job]
            batch = as_batch(j if isinstance(j, Job) else self._original_job(self._job(j)) for j in given)
        if batch:
            self._queue(batch, is_retry=True)
        return [each.name for each in batch]

    def _queue(self, batch: list[Job], is_retry: bool) -> None:
        check_queue_size(len(batch))
        store, estimates = self._store, dict[PairKey, Estimate]()
        if self._adviser:
            batch, advised = self._adviser(batch, store.run(self.id).policy)
            estimates |= advised
        launches = launches_for(batch, store.run(self.id).devices)
        with queueing(store, len(batch), estimates) as queue:
            run, named = store.run(self.id), {name for job in batch for name in job.after}
            check_mps_agrees(store, run.devices)
            check_order(batch, {name for name in named if store.job(self.id, name)})
            if run.policy not in (*POLICIES, *SERVICE_LAWS) and run.own_policy is None:
                if self._own_policy is None:
                    raise InputError(
                        f"The run has ended, and its policy {run.policy} is no longer stored. Use lab.run."
                    )
                store.set_own_policy(self.id, self._own_policy)
            for job, launch in zip(batch, launches, strict=True):
                row = self._job(job.name) if is_retry else store.job(self.id, job.name)
                if row and not is_retry:
                    raise InputError(f"This run already has a job named {job.name!r}. Give it another name=.")
                if row and row.status.state not in ENDED_EARLY:
                    raise InputError(f"Job {row.name!r} is {row.status.state}, so it cannot be retried.")
                apart, attempt = (row.apart, row.attempt + 1) if row else (frozenset(), 1)
                queue(number := store.add_job(self.id, job, time.time(), None, apart, attempt), launch)
                if row and store.described(row.id)[0].cmd == job.cmd:
                    JobFolder.of(store.folder, number).inherit(JobFolder.of(store.folder, row.id))
        self._jobs_with_env |= {job.name: job for job in batch if job.env}

    def logs(self, name: str, lines: int | None = None) -> str:
        """Return what a job has written to stdout and stderr, or the last `lines` of it.

        Example:
            >>> print(run.logs("cnn", lines=20))
        """
        if lines is not None:
            check_count(least=0, lines=lines)
        return read_log(JobFolder.of(self._store.folder, self._job(name).id).log, lines)

    def follow(self, name: str, lines: int = 10) -> Iterator[str]:
        """Yield the last `lines` of a job's output, and then the rest as it comes, until this attempt ends.

        The pieces of text are not split at the ends of lines.

        Example:
            >>> for text in run.follow("cnn"):
            ...     print(text, end="")
        """
        job = self._job(name).id
        log = JobFolder.of(self._store.folder, job).log
        while job in self._open_ids() and not log.exists():
            time.sleep(POLL_S)
        if log.exists():
            with log.open(encoding="utf-8", errors="replace", newline="") as file:
                size = file.seek(0, os.SEEK_END)
                tail = read_log(log, lines, until=size)
                whole = tail and os.pread(file.fileno(), 1, size - 1) == b"\n"
                yield tail + "\n" * bool(whole)
                while True:
                    still_open = job in self._open_ids()
                    yield from iter(lambda: file.read(2**16), "")
                    if not still_open:
                        return
                    time.sleep(POLL_S)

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

    def _original_job(self, row: JobRow) -> Job:
        """Return a stored job as the user gave it, or raise `InputError` if its `env` is no longer known."""
        stored, env_names = self._store.described(row.id)
        if not env_names:
            return stored
        if row.name not in self._jobs_with_env:
            raise InputError(
                f"Job {row.name!r} had an env ({', '.join(env_names)}), which is never stored. "
                "Give the job itself: run.retry(job)."
            )
        # The job may have been updated since it was given.
        return replace(self._jobs_with_env[row.name], max_slowdown=row.max_slowdown, priority=stored.priority)


def _likely_steps(rows: Sequence[JobRow]) -> dict[str, int]:
    """Return by workload the median steps of the jobs that are done, or have shown how many they take."""
    lengths: dict[str, list[int]] = {}
    for row in rows:
        status = row.status
        steps = status.steps_done if status.state == "done" else status.steps
        if steps and not (status.doubt or status.resumed or status.state in ENDED_EARLY):
            lengths.setdefault(row.workload, []).append(steps)
    return {workload: statistics.median_high(steps) for workload, steps in lengths.items()}
