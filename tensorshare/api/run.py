"""The `Run` class, a user's handle on a submitted batch, and the function that submits one."""

import math
import statistics
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tensorshare.api.results.report import Entry, Report
from tensorshare.api.run_results import ResultMethods
from tensorshare.core.arguments import check_count
from tensorshare.core.batch_checks import check_order, check_queue_size
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.files import read_log
from tensorshare.core.job import Job, as_batch
from tensorshare.core.pairing import NO_RULES, Pairing
from tensorshare.core.queue import DryRun
from tensorshare.core.records import ENDED, ENDED_EARLY, DeviceInfo, Estimate
from tensorshare.core.table import Table
from tensorshare.prediction.predictor import PairKey
from tensorshare.runtime import control
from tensorshare.runtime.devices.folder import JobFolder, Launch
from tensorshare.runtime.launches import check_mps_agrees, launches_for
from tensorshare.runtime.store import JobRow, Store
from tensorshare.scheduling.policies import POLICIES
from tensorshare.scheduling.policies.beside_services import SERVICE_LAWS

if TYPE_CHECKING:
    import pandas

_POLL_S = 0.1
# A job that has shown no step may turn out to have a suspend method for this long.
_METHOD_WAIT_STARTING_S = 60.0
_METHOD_WAIT_STEPPING_S = 2.0  # A job that takes steps needs only the time for its status to be rewritten.
_DECLINED = "could not be suspended, and runs on. Its log may say why."
_NO_METHOD = (
    "cannot be suspended, and runs on. That takes ts.Checkpoint in its script, a signal that it "
    "catches given as suspend=, or cuda-checkpoint on the PATH."
)
_TELL_HOLDS_AFTER_S = 30.0
_MOST_RESTARTS = 5  # The supervisor may be restarted this often in half a minute.

# An adviser takes jobs and a policy's name. It returns the jobs with any learned lengths, and estimates.
Adviser = Callable[[list[Job], str], tuple[list[Job], Mapping[PairKey, Estimate]]]


class Run(ResultMethods):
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
        self._store, self.id, self._adviser = store, number, adviser
        # A retry needs each job's `env` and the user's own policy, which the store does not keep for it.
        self._jobs_with_env, self._own_policy = {job.name: job for job in jobs if job.env}, own_policy
        self._restarts: list[float] = []

    def wait(self, timeout: float | None = None) -> Report:
        """Block until every job has ended, and return the report. A job's failure is not raised.

        An interrupt leaves the jobs running. If for half a minute no job runs and none can start,
        as when the GPU is lost, a warning says why.

        Raises:
            TimeoutError: If a job has not ended after `timeout` seconds. The jobs go on.

        Example:
            >>> report = run.wait(timeout=3600)
            >>> report.to_frame()[["name", "state", "slowdown"]]
        """
        ran_at = time.monotonic()

        def ended(open_ids: set[int]) -> bool:
            nonlocal ran_at
            if ran_at == math.inf:
                return not open_ids
            if not self._store.holds() or any(job.id in open_ids for job in self._store.running()):
                ran_at = time.monotonic()
            elif time.monotonic() > ran_at + _TELL_HOLDS_AFTER_S and (holds := self.status().holds):
                warnings.warn(f"{' '.join(holds)} The jobs stay queued.", stacklevel=4)
                ran_at = math.inf
            return not open_ids

        self._wait_until(ended, timeout)
        return self.status()

    def status(self) -> Report:
        """Return a report of where every job stands now, without waiting.

        Example:
            >>> run.status().left_s
        """
        self._open_ids()
        run = self._store.run(self.id)
        paces = self._store.paces(run.devices[0].kind)
        rows = self._store.jobs(self.id)
        likely_steps = _likely_steps(rows)
        entries = [
            Entry(
                job.name,
                job.max_slowdown,
                job.steps,
                job.attempt,
                job.submitted_at - run.submitted_at,
                paces.get(job.workload),
                job.status,
                job.history,
                job.options.get("objective"),
                job.options.get("workers", 1),
                job.workload,
                likely_steps.get(job.workload),
            )
            for job in rows
        ]
        coruns, bottlenecks = self._store.coruns(self.id), self._store.bottlenecks(self.id)
        return Report(run.policy, run.devices, entries, coruns, self._store.holds(), bottlenecks)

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

    def cancel(self, name: str | None = None) -> list[str]:
        """End the named job, or all jobs. Return the names of those ended, once their processes are gone.

        Example:
            >>> run.cancel("cnn")
            >>> run.cancel()
        """
        jobs = self._store.request_cancel(self.id, None if name is None else self._job(name).name)
        self._wait_until(jobs.keys().isdisjoint, None)
        return list(jobs.values())

    def suspend(self, name: str) -> None:
        """Have a job save its state and free its device, and put it on hold until `resume`.

        The call returns once the device is free. A job that is still queued is just put on hold.

        Raises:
            InputError: If the job has ended, or if it is running and has no suspend method or fails to
                save. It then runs on.

        Example:
            >>> run.suspend("cnn")
            >>> run.resume("cnn")
        """
        self._request(name, True, None, lambda row: row.status.state == "suspended")

    def resume(self, name: str) -> None:
        """Put a suspended job back in the queue. A job that has run before goes to the queue's head.

        Raises:
            InputError: If the job is neither suspended nor on hold.

        Example:
            >>> run.suspend("cnn")
            >>> run.resume("cnn")
        """
        row = self._open_job(name, "resumed")
        if not row.hold and row.status.state != "suspended":
            raise InputError(f"Job {name!r} is {row.status.state}, not suspended.")
        self._store.set_request(row.id, False, row.move_to)
        self._open_ids()

    def migrate(self, name: str, device: str) -> None:
        """Suspend a job, and resume it on another of the run's devices once that is free.

        The call returns when the job has left the device that it was on.

        Raises:
            InputError: If the run has no such device, or if the job has ended, has several workers, or has
                no suspend method that lets it move.

        Example:
            >>> run.migrate("cnn", "cuda:1")
        """
        addresses = {info.name: info.address for info in self._store.run(self.id).devices}
        if not isinstance(device, str) or device not in addresses:
            raise InputError(f"This run has no device {device!r}. It has {', '.join(addresses)}.")
        if self._job(name).options.get("workers", 1) > 1:
            raise InputError(f"Job {name!r} has several workers, so it cannot go to one device. Suspend it.")
        to = addresses[device]
        self._request(name, False, to, lambda row: row.status.state != "running" or row.status.device == to)

    def _open_job(self, name: str, participle: str) -> JobRow:
        if (row := self._job(name)).status.state in ENDED:
            raise InputError(f"Job {name!r} is {row.status.state}, so it cannot be {participle}.")
        return row

    def _request(self, name: str, hold: bool, move_to: str | None, is_met: Callable[[JobRow], bool]) -> None:
        """Ask the supervisor to put a job on hold or to move it, and wait until `is_met` says that it has.

        A job that is still starting is first given time to show whether it has a suspend method.
        """
        row, asked, no_method_since = self._open_job(name, "suspended" if hold else "moved"), False, math.inf
        stepped = False
        while row.id in self._open_ids():
            row, now = self._store.job_with_id(row.id), time.monotonic()
            status, already_there = row.status, row.status.device == move_to
            if move_to and status.suspends_by == "cuda-checkpoint" and not already_there:
                self._store.set_request(row.id, row.hold, None)
                raise InputError(
                    f"Job {name!r} cannot move: with cuda-checkpoint it resumes only where it was."
                )
            if status.stepping and not stepped:  # The shorter wait for a suspend method begins only now.
                stepped, no_method_since = True, math.inf
            if status.state != "running" or status.suspends_by or (move_to and already_there):
                no_method_since = math.inf
                if not asked:
                    self._store.set_request(row.id, hold, move_to)
                    asked = True
                if is_met(row):
                    return
            elif now > (no_method_since := min(no_method_since, now)) + (
                _METHOD_WAIT_STEPPING_S if status.stepping else _METHOD_WAIT_STARTING_S
            ):
                self._store.set_request(row.id, False, None)
                raise InputError(f"Job {name!r} {_DECLINED if asked else _NO_METHOD}")
            time.sleep(_POLL_S)

    def add(self, jobs: Job | Iterable[Job]) -> None:
        """Queue more jobs in this run, whether or not it has ended. They can come `after` earlier ones.

        Raises:
            InputError: If the run already has a job of the same name. Nothing has then been queued.

        Example:
            >>> run.add(ts.Job("python evaluate.py", name="evaluate", after="cnn"))
        """
        self._queue(as_batch(jobs), is_retry=False)

    def retry(self, job: str | Job) -> None:
        """Queue another attempt at a job that ended unfinished. Its row and log then show the new attempt.

        The job goes on from its last `ts.Checkpoint`, if it has one and the command is the same.

        Args:
            job: The job's name, or a job of that name to run in its place. `env` is never stored, so from
                another notebook give the job itself if it had one.

        Raises:
            InputError: If the job is done, or has not ended.

        Example:
            >>> run.retry("cnn")
            >>> run.retry(ts.Job("python finetune.py --batch-size 16", name="lm"))
        """
        self._queue([job if isinstance(job, Job) else self._original_job(self._job(job))], is_retry=True)

    def _queue(self, batch: list[Job], is_retry: bool) -> None:
        check_queue_size(len(batch))
        store, estimates = self._store, dict[PairKey, Estimate]()
        if self._adviser:
            batch, advised = self._adviser(batch, store.run(self.id).policy)
            estimates |= advised
        launches = launches_for(batch, store.run(self.id).devices)
        with _queueing(store, len(batch), estimates) as queue:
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
            time.sleep(_POLL_S)
        if log.exists():
            with log.open(encoding="utf-8", errors="replace", newline="") as file:
                yield "".join(deque(file, lines))
                while True:
                    still_open = job in self._open_ids()
                    yield from iter(lambda: file.read(2**16), "")
                    if not still_open:
                        return
                    time.sleep(_POLL_S)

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

    def _job(self, name: str) -> JobRow:
        if isinstance(name, str) and (job := self._store.job(self.id, name)):
            return job
        raise InputError(f"This run has no job named {name!r}.")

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
        return self._jobs_with_env[row.name]

    def _wait_until(self, done: Callable[[set[int]], bool], timeout: float | None) -> None:
        began = time.monotonic()
        while not done(open_ids := self._open_ids()):
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(
                    f"{len(open_ids)} of the jobs had not ended after {timeout:g} s. They go on."
                )
            time.sleep(_POLL_S)

    def _open_ids(self) -> set[int]:
        """Return the ids of the jobs that have not ended. If their supervisor has died, start another."""
        open_ids, lab = self._store.open_ids(self.id), self._store.folder
        if open_ids and control.ensure_running(lab):
            now = time.monotonic()
            self._restarts = [at for at in self._restarts if at > now - 30] + [now]
            if len(self._restarts) > _MOST_RESTARTS:
                self._restarts = []
                raise TensorShareError(
                    "The supervisor keeps stopping. Jobs that have started run on, unguarded. "
                    f"The end of {lab / control.LOG}:\n{read_log(lab / control.LOG, 15)}"
                )
        return open_ids


def _likely_steps(rows: Sequence[JobRow]) -> dict[str, int]:
    """Return by workload the median steps of the jobs that are done, or have shown how many they take."""
    lengths: dict[str, list[int]] = {}
    for row in rows:
        status = row.status
        steps = status.steps_done if status.state == "done" else status.steps
        if steps and not (status.doubt or status.state in ENDED_EARLY):
            lengths.setdefault(row.workload, []).append(steps)
    return {workload: statistics.median_high(steps) for workload, steps in lengths.items()}


def submit(
    store: Store,
    jobs: Sequence[tuple[Job, Launch]],
    policy: str,
    devices: Sequence[DeviceInfo],
    estimates: Mapping[PairKey, Estimate],
    dry_run: DryRun | None = None,
    own_policy: bytes | None = None,
    pairing: Pairing = NO_RULES,
    adviser: Adviser | None = None,
    max_jobs_per_device: int | None = None,
) -> Run:
    """Store a new run and all of its jobs, make sure that a supervisor is running, and return the run.

    Args:
        dry_run: The settings of a run that only measures, or None for a real run.
        own_policy: The user's own policy, pickled, or None if `policy` names a built-in one.
        adviser: What supplies lengths and estimates for jobs that are added or retried later.
    """
    with _queueing(store, len(jobs), estimates) as queue:
        check_mps_agrees(store, devices)
        at = time.time()
        number = store.add_run(at, policy, devices, dry_run, own_policy, max_jobs_per_device)
        for job, launch in jobs:
            rules = pairing.pinned.get(job.name), pairing.apart.get(job.name, ())
            queue(store.add_job(number, job, at, *rules), launch)
    return Run(store, number, [job for job, _ in jobs], own_policy, adviser)


@contextmanager
def _queueing(
    store: Store, count: int, estimates: Mapping[PairKey, Estimate]
) -> Iterator[Callable[[int, Launch], None]]:
    """Yield a function that queues a job. All jobs are queued or none, and a supervisor is then started."""
    if sys.platform != "linux":
        raise TensorShareError("Jobs can be profiled and run on Linux only.")
    folders: list[JobFolder] = []

    def queue(job: int, launch: Launch) -> None:
        folders.append(JobFolder.of(store.folder, job))
        folders[-1].prepare(launch)

    with store.transaction():
        check_queue_size(count, store.open_count())
        store.set_estimates(estimates)
        try:
            yield queue
        except BaseException:  # Clean up before the rollback, after which other jobs may get these ids.
            for folder in folders:
                folder.discard_launch()
            raise
    if count:
        control.ensure_running(store.folder)
