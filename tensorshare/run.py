"""The handle on a batch that has been submitted."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.files import read_log
from tensorshare.core.job import Job
from tensorshare.core.pairing import NO_RULES, Pairing
from tensorshare.core.queue import DryRun
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.devices.folder import JobFolder, Launch
from tensorshare.devices.launch import prepare
from tensorshare.policies import POLICIES
from tensorshare.predictors.knowledge import PairKey
from tensorshare.results.report import Entry, Report
from tensorshare.results.table import Table
from tensorshare.store import JobRow, Store
from tensorshare.supervisor import control

if TYPE_CHECKING:
    import pandas

_POLL_S = 0.1
_MOST_RESTARTS = 5  # of the supervisor in half a minute


class Run:
    """A batch in a lab's queue. It goes on if this object, or the whole notebook, goes away."""

    def __init__(
        self, store: Store, number: int, jobs: Sequence[Job] = (), own_policy: bytes | None = None
    ) -> None:
        self._store, self.id = store, number
        # What a retry needs and the store does not keep.
        self._given, self._own_policy = {job.name: job for job in jobs if job.env}, own_policy
        self._restarts: list[float] = []

    def wait(self, timeout: float | None = None) -> Report:
        """Block until every job has ended. An interrupt or a `TimeoutError` leaves the jobs running."""
        self._wait_until(lambda open_ids: not open_ids, timeout)
        return self.status()

    def status(self) -> Report:
        """Where every job stands now."""
        self._open_ids()
        run = self._store.run(self.id)
        paces = self._store.paces(run.devices[0].kind)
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
            )
            for job in self._store.jobs(self.id)
        ]
        return Report(run.policy, run.devices, entries, self._store.coruns(self.id))

    def to_frame(self) -> "pandas.DataFrame":
        return self.status().to_frame()

    @property
    def finished(self) -> bool:
        return not self._open_ids()

    def cancel(self, name: str | None = None) -> None:
        """End one job, or all. Returns once all of their processes are gone."""
        jobs = self._store.open_ids(self.id) if name is None else {self._job(name).id}
        self._store.request_cancel(jobs)
        self._wait_until(jobs.isdisjoint, None)

    def retry(self, job: str | Job) -> None:
        """Queue a failed or cancelled job again, from its start. Its row then tells of the new attempt.

        Args:
            job: Its name, or a job of that name to run in its place.
        """
        with self._store.transaction():
            row, run = self._job(job.name if isinstance(job, Job) else job), self._store.run(self.id)
            if row.status.state not in ("failed", "cancelled"):
                raise InputError(
                    f"Job {row.name!r} is {row.status.state}. Only a failed or cancelled job can be retried."
                )
            job = job if isinstance(job, Job) else self._as_given(row)
            launch = prepare(job, dry_run=False)
            if run.policy not in POLICIES and run.own_policy is None:
                if self._own_policy is None:
                    raise InputError(
                        f"The run has ended, and its policy {run.policy} is no longer stored. Use lab.run."
                    )
                self._store.set_own_policy(self.id, self._own_policy)
            number = self._store.add_job(self.id, job, time.time(), None, row.apart, row.attempt + 1)
            JobFolder.of(self._store.folder, number).prepare(launch)
        self._given[job.name] = job
        control.ensure_running(self._store.folder)

    def logs(self, name: str, lines: int | None = None) -> str:
        """What a job has written to stdout and stderr, or the last `lines` of it."""
        return read_log(JobFolder.of(self._store.folder, self._job(name).id).log, lines)

    def events(self) -> "pandas.DataFrame":
        """Every start, pause and end with its reason, in seconds since the run was submitted."""
        began = self._store.run(self.id).submitted_at
        columns = {"time_s": "float64", "name": "str", "event": "str", "detail": "str"}
        rows = [
            dict(zip(columns, (at - began, *rest), strict=True)) for at, *rest in self._store.events(self.id)
        ]
        return Table("", columns, rows).to_frame()

    def __repr__(self) -> str:
        return repr(self.status())

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    def _job(self, name: str) -> JobRow:
        if isinstance(name, str) and (job := self._store.job(self.id, name)):
            return job
        raise InputError(f"This run has no job named {name!r}.")

    def _as_given(self, row: JobRow) -> Job:
        stored, env_names = self._store.described(row.id)
        if not env_names:
            return stored
        if row.name not in self._given:
            raise InputError(
                f"Job {row.name!r} had an env ({', '.join(env_names)}), which is never stored. "
                "Give the job itself: run.retry(job)."
            )
        return self._given[row.name]

    def _wait_until(self, done: Callable[[set[int]], bool], timeout: float | None) -> None:
        began = time.monotonic()
        while not done(open_ids := self._open_ids()):
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(
                    f"{len(open_ids)} of the jobs had not ended after {timeout:g} s. They go on."
                )
            time.sleep(_POLL_S)

    def _open_ids(self) -> set[int]:
        """The jobs that have not ended. If their supervisor has died, this starts another."""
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


def submit(
    store: Store,
    jobs: Sequence[tuple[Job, Launch]],
    policy: str,
    devices: Sequence[DeviceInfo],
    estimates: Mapping[PairKey, Estimate],
    dry_run: DryRun | None = None,
    own_policy: bytes | None = None,
    pairing: Pairing = NO_RULES,
) -> Run:
    """Queue all of the jobs or none, and see that a supervisor is running."""
    if sys.platform != "linux":
        raise TensorShareError("Jobs can be profiled and run on Linux only.")
    with store.transaction():
        store.set_estimates(estimates)
        at = time.time()
        number = store.add_run(at, policy, devices, dry_run, own_policy)
        for job, launch in jobs:
            rules = pairing.pinned.get(job.name), pairing.apart.get(job.name, ())
            JobFolder.of(store.folder, store.add_job(number, job, at, *rules)).prepare(launch)
    if jobs:
        control.ensure_running(store.folder)
    return Run(store, number, [job for job, _ in jobs], own_policy)
