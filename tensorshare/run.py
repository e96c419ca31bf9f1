"""The handle on a batch that has been submitted."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.files import read_log
from tensorshare.core.job import Job
from tensorshare.core.queue import DryRun
from tensorshare.core.records import DeviceInfo, Estimate
from tensorshare.devices.folder import JobFolder, Launch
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

    def __init__(self, store: Store, number: int) -> None:
        self._store, self.id = store, number
        self._restarts: list[float] = []

    def wait(self, timeout: float | None = None) -> Report:
        """Block until every job has ended. An interrupt or a `TimeoutError` leaves the jobs running."""
        self._wait_until(lambda open_ids: not open_ids, timeout)
        return self.status()

    def status(self) -> Report:
        """Where every job stands now."""
        self._open_ids()
        run = self._store.run(self.id)
        entries = [Entry(job.name, job.max_slowdown, job.status) for job in self._store.jobs(self.id)]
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
        for job in self._store.jobs(self.id):
            if job.name == name:
                return job
        raise InputError(f"This run has no job named {name!r}.")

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
) -> Run:
    """Queue all of the jobs or none, and see that a supervisor is running."""
    if sys.platform != "linux":
        raise TensorShareError("Jobs can be profiled and run on Linux only.")
    with store.transaction():
        store.set_estimates(estimates)
        number = store.add_run(policy, devices, dry_run, own_policy)
        for job, launch in jobs:
            JobFolder.of(store.folder, store.add_job(number, job)).prepare(launch)
    if jobs:
        control.ensure_running(store.folder)
    return Run(store, number)
