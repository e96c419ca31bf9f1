"""The store, which keeps runs, jobs and events itself, and has a part for each other kind of record."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensorshare.core.configuration import configuration_of
from tensorshare.core.errors import InputError
from tensorshare.core.history import History
from tensorshare.core.job import Job, options_of
from tensorshare.core.objective import Objective
from tensorshare.core.patterns import StoredPatterns
from tensorshare.core.queue import DryRun
from tensorshare.core.records import DeviceInfo, JobOnDevice, State, Status
from tensorshare.core.secrets import masked, masked_data
from tensorshare.runtime.store.agents import AgentRecords
from tensorshare.runtime.store.codec import decode, to_json
from tensorshare.runtime.store.database import Database
from tensorshare.runtime.store.finishers import FinisherRecords
from tensorshare.runtime.store.measurements import MeasurementRecords
from tensorshare.runtime.store.past import PastRecords
from tensorshare.runtime.store.requests import RequestRecords
from tensorshare.runtime.store.runs import RunRecords
from tensorshare.runtime.store.schema import OPEN
from tensorshare.runtime.store.waits import WaitRecords
from tensorshare.scheduling.engine.tracker import Tracker

# These columns are the same in each attempt of a job.
_GIVEN = (
    "run, name, command, cwd, workload, max_slowdown, steps, env_names, apart, steps_learned, digest, "
    "configuration"
)
# These expressions give the next id. None is used twice, even once its row has been deleted.
_NEXT_JOB = "(SELECT max(last_job, coalesce((SELECT max(id) FROM jobs), 0)) + 1 FROM used_ids)"
_NEXT_RUN = "(SELECT max(last_run, coalesce((SELECT max(id) FROM runs), 0)) + 1 FROM used_ids)"
_NEXT_DRY_RUN = "(SELECT min(last_dry_run, coalesce((SELECT min(id) FROM runs), 0)) - 1 FROM used_ids)"


@dataclass(frozen=True)
class RunRow:
    """A run as the store keeps it.

    Attributes:
        id: The run's number. A dry run's is negative, so that it uses up none that users see.
        submitted_at: When the run was submitted, in Unix time.
        dry_run: The settings of a run that only measures, or None for a real run.
        own_policy: A user's own policy, pickled. It is kept only until the run has ended.
        max_jobs_per_device: The user's size limit for groups, if any.
        fail_fast: True if any job's failure cancels the rest of the run.
        patterns: By a metric's name, a pattern that was given for all of the run's jobs afterwards.
        former_devices: The devices that the run had before it was moved, on which its jobs may have run.
    """

    id: int
    submitted_at: float
    policy: str
    devices: tuple[DeviceInfo, ...]
    dry_run: DryRun | None
    own_policy: bytes | None
    max_jobs_per_device: int | None
    fail_fast: bool
    name: str | None = None
    patterns: Mapping[str, str] = field(default_factory=dict)
    former_devices: tuple[DeviceInfo, ...] = ()


@dataclass(frozen=True)
class JobRow:
    """One attempt of a job as the store keeps it. A retry is a new row under the same name.

    Attributes:
        steps_learned: True if `steps` comes from earlier runs and was not declared.
        pinned: The name of the job that this one is to start beside.
        submitted_at: When this attempt was queued, in Unix time.
        cancel: True if a user has asked to cancel the job.
        aborted: True if the job was cancelled because another failed, under `fail_fast`.
        hold: True if a user has put the job on hold.
        move_to: The address to which a user has asked to move the job, until it is there.
        pending: What the job awaits from its run's agent, "" once it is released, or None if it needs none.
        prune: In a search that prunes, whether the trial has been told to end. Otherwise it is None.
        apart: The names of the jobs that this one may not run beside.
        options: The keyword-only arguments of `Job` that were given.
        memo: The stored tracker, from which a new supervisor carries on with the job.
        history_text: The history as JSON. It is parsed only on demand, since a run may have thousands.
    """

    id: int
    run: int
    name: str
    workload: str
    max_slowdown: float
    steps: int | None
    steps_learned: bool
    pinned: str | None
    submitted_at: float
    attempt: int
    cancel: bool
    aborted: bool
    hold: bool
    move_to: str | None
    pending: str | None
    prune: bool | None
    apart: frozenset[str]
    options: Mapping[str, Any]
    status: Status
    memo: dict[str, Any] | None
    history_text: str | None

    @property
    def is_pending(self) -> bool:
        """Whether the job has yet to be released by its run's agent."""
        return bool(self.pending)

    @property
    def pruned(self) -> bool | None:
        """Whether a trial that is done was ended early by its search, or None for any other job."""
        is_trial = self.prune is not None and self.status.state == "done"
        return bool(self.prune and self.status.stopped) if is_trial else None

    def history(self) -> History:
        """Parse the job's history, which is empty until the job has had a partner or been suspended."""
        return _history(self.history_text)

    def shared_history(self) -> History:
        """Return the history for those who only read it. Only those that were lately used stay parsed."""
        return _shared_history(self.history_text)


def _history(text: str | None) -> History:
    return decode(History, json.loads(text or "{}"))


_shared_history = functools.lru_cache(maxsize=256)(_history)  # A panel draws fewer jobs than this.
Stored = tuple[Any, ...]  # This is a row of the table of jobs, as SQLite gives it.


@functools.lru_cache(maxsize=64)  # Thousands of queued jobs have the same values in these columns.
def _parsed(apart: str, options: str, state: State, status: str) -> tuple[Any, ...]:
    return frozenset(json.loads(apart)), _options(options), decode(Status, json.loads(status), state=state)


def _job_row(stored: Stored) -> JobRow:
    *plain, apart, options, state, status, memo, history = stored
    return JobRow(*[*plain, *_parsed(apart, options, state, status), memo and json.loads(memo), history])


def _options(text: str) -> dict[str, Any]:
    options: dict[str, Any] = json.loads(text)
    if "objective" in options:
        options["objective"] = decode(Objective, options["objective"])
    if "metrics" in options:
        options["metrics"] = StoredPatterns(options["metrics"])
    return options


class Store:
    """All that a lab keeps in its SQLite file. Clients and the supervisor talk only through it.

    Times are in Unix time. A job is *open* while it is queued, running or suspended.

    Attributes:
        transaction: A context in which the writes of the store and of all its parts are committed together.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.db = folder, Database(folder)
        self.transaction = self.db.transaction
        self.measurements = MeasurementRecords(self.db)
        self.requests = RequestRecords(self.db)
        self.waits = WaitRecords(self.db)
        self.finishers = FinisherRecords(self.db)
        self.past = PastRecords(self.db)
        self.runs = RunRecords(self.db)
        self.agents = AgentRecords(self.db)

    def add_run(
        self,
        at: float,
        policy: str,
        devices: Sequence[DeviceInfo],
        dry_run: DryRun | None,
        own_policy: bytes | None,
        max_jobs_per_device: int | None = None,
        fail_fast: bool = False,
    ) -> int:
        """Store a new run, and return its id."""
        values = (at, policy, to_json(devices), dry_run and to_json(dry_run), own_policy)
        self.db.rows(
            f"INSERT INTO runs VALUES ({_NEXT_DRY_RUN if dry_run else _NEXT_RUN}, ?,?,?,?,?)", *values
        )
        number = self.db.last_id()
        self.db.rows("INSERT INTO run_options VALUES (?, ?, ?)", number, max_jobs_per_device, fail_fast)
        return number

    def add_job(
        self, run: int, job: Job, at: float, pinned: str | None, apart: Iterable[str], attempt: int = 1
    ) -> int:
        """Queue a job in a run, and return its id. An attempt after the first supersedes the earlier ones."""
        self.measurements.name_workload(job.profile_key, job.name, job.family)
        if attempt > 1:
            self.db.rows("UPDATE jobs SET retried = 1 WHERE run = ? AND name = ?", run, job.name)
        self.db.rows(
            f"INSERT INTO jobs (id, {_GIVEN}, pinned, options, submitted_at, attempt) "
            f"VALUES ({_NEXT_JOB},?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)",
            *(run, job.name, json.dumps(job.cmd), str(job.cwd), job.profile_key, job.max_slowdown, job.steps),
            *(
                json.dumps(list(job.env)),
                json.dumps(sorted(apart)),
                job.steps_learned,
                job.digest,
                configuration_of(job),
                pinned,
                to_json(options_of(job)),
                at,
                attempt,
            ),
        )
        return self.db.last_id()

    def add_attempt(self, job: int, at: float, options: Mapping[str, Any]) -> int:
        """Queue the next attempt of a job with these options, and return the new attempt's id."""
        self.db.rows("UPDATE jobs SET retried = 1 WHERE id = ?", job)
        self.db.rows(
            f"INSERT INTO jobs (id, {_GIVEN}, hold, pending, prune, options, submitted_at, attempt) "
            f"SELECT {_NEXT_JOB}, {_GIVEN}, hold, pending, prune, ?, ?, attempt + 1 FROM jobs WHERE id = ?",
            *(to_json(options), at, job),
        )
        return self.db.last_id()

    def set_command(self, number: int, job: Job) -> None:
        """Give a job that has yet to start the command, workload and parameters of another."""
        self.measurements.name_workload(job.profile_key, job.name, job.family)
        self.db.rows(
            "UPDATE jobs SET command = ?, workload = ?, digest = ?, configuration = ?, env_names = ? "
            "WHERE id = ?",
            *(json.dumps(job.cmd), job.profile_key, job.digest, configuration_of(job)),
            *(json.dumps(list(job.env)), number),
        )
        [(text,)] = self.db.rows("SELECT options FROM jobs WHERE id = ?", number)
        options = to_json(json.loads(text) | {"parameters": job.parameters})
        self.db.rows("UPDATE jobs SET options = ? WHERE id = ?", options, number)

    def set_parameters(self, run: int, name: str, parameters: Mapping[str, Any]) -> None:
        """Replace the parameters of a job's latest attempt, for a job that learns them only as it runs."""
        which = "run = ? AND name = ? AND NOT retried"
        with self.transaction():
            for (text,) in self.db.rows(f"SELECT options FROM jobs WHERE {which}", run, name):
                options = to_json(json.loads(text) | {"parameters": masked_data(dict(parameters))})
                self.db.rows(f"UPDATE jobs SET options = ? WHERE {which}", options, run, name)

    def described(self, job: int) -> tuple[Job, list[str]]:
        """Return a job as it was given, and the names in its `env`. The values are never stored."""
        [(command, name, limit, steps, workload, cwd, family, options, env_names)] = self.db.rows(
            "SELECT command, jobs.name, max_slowdown, CASE WHEN NOT steps_learned THEN steps END, workload, "
            "cwd, family, options, env_names FROM jobs JOIN workloads USING (workload) WHERE id = ?",
            job,
        )
        given = Job(json.loads(command), name, limit, steps, workload, cwd, None, family, **_options(options))
        return given, json.loads(env_names)

    def run_ids(self) -> list[int]:
        """Return the ids of all runs but dry runs, oldest first."""
        return self.db.column("SELECT id FROM runs WHERE dry_run IS NULL ORDER BY id")

    def run(self, run: int) -> RunRow:
        """Return the run that has this id, or raise `InputError` if it has been deleted."""
        rows = self.db.rows(
            "SELECT runs.*, max_jobs_per_device, coalesce(fail_fast, 0), name, patterns FROM runs "
            "LEFT JOIN run_options ON run_options.run = id LEFT JOIN run_labels ON run_labels.run = id "
            "WHERE id = ?",
            run,
        )
        if not rows:
            raise InputError(f"Run {run} is gone: lab.clean has deleted it.")
        [(_, submitted_at, policy, devices, dry_run, *rest, patterns)] = rows
        infos: dict[bool, tuple[DeviceInfo, ...]] = {False: (), True: ()}
        for device in json.loads(devices):
            infos[device.pop("former", False)] += (decode(DeviceInfo, device),)
        settings = dry_run and decode(DryRun, json.loads(dry_run))
        more: list[Any] = [*rest, json.loads(patterns or "{}"), infos[True]]
        return RunRow(run, submitted_at, policy, infos[False], settings, *more)

    def add_devices(self, run: int, joined: Sequence[DeviceInfo]) -> None:
        """Add to a run the devices that have joined its cluster, unless the run has been deleted."""
        if not self.db.rows("SELECT 1 FROM runs WHERE id = ?", run):
            return
        row = self.run(run)
        if joined := [
            info for info in joined if info.cluster == row.devices[0].cluster
        ]:  # It may have moved.
            self._set_devices(run, [*row.devices, *joined], row.former_devices)

    def move_run(self, run: int, devices: Sequence[DeviceInfo]) -> None:
        """Give a run these devices for the jobs that follow. Call this in the transaction that adds those.

        Raises:
            InputError: They are other devices, and the run has jobs that have not ended.
        """
        row = self.run(run)
        if tuple(devices) == row.devices or "" != devices[0].cluster == row.devices[0].cluster:
            return
        if self.open_ids(run):
            had, given = (", ".join(info.name for info in infos[:8]) for infos in (row.devices, devices))
            raise InputError(
                f"Run {row.name or run} is under way on other devices ({had}) than this lab's ({given}). "
                "Open the lab with the run's devices, wait for its jobs to end, or start another run."
            )
        former = {info.address: info for info in (*row.former_devices, *row.devices)}
        self._set_devices(run, devices, former.values())

    def _set_devices(self, run: int, devices: Sequence[DeviceInfo], former: Iterable[DeviceInfo]) -> None:
        marked = [json.loads(to_json(info)) | {"former": True} for info in former]
        self.db.rows("UPDATE runs SET devices = ? WHERE id = ?", to_json([*devices, *marked]), run)

    def set_own_policy(self, run: int, own_policy: bytes | None) -> None:
        """Store the pickle of a user's own policy for a run."""
        self.db.rows("UPDATE runs SET own_policy = ? WHERE id = ?", own_policy, run)

    def forget_ended_policies(self) -> None:
        """Delete the pickled policies of the runs that have ended.

        Whatever a user's policy refers to was pickled with it, and may be large or secret.
        """
        self.db.rows(
            "UPDATE runs SET own_policy = NULL "
            f"WHERE own_policy IS NOT NULL AND id NOT IN (SELECT run FROM jobs WHERE {OPEN})"
        )

    def jobs(self, run: int) -> list[JobRow]:
        """Return the latest attempt of each job of a run."""
        return self._jobs("run = ? AND NOT retried", run)

    def jobs_again(self, run: int, earlier: Mapping[Stored, JobRow]) -> dict[Stored, JobRow]:
        """Return `jobs(run)` as values. Only those that have changed since `earlier` are parsed."""
        stored = self._stored_jobs("run = ? AND NOT retried", run)
        return {each: earlier.get(each) or _job_row(each) for each in stored}

    def job(self, run: int, name: str) -> JobRow | None:
        """Return the latest attempt of the run's job of this name, with or without its secrets, or None."""
        found = self._jobs("run = ? AND name IN (?, ?) AND NOT retried", run, name, masked(name))
        return next(iter(found), None)

    def next_ids(self) -> tuple[int, int]:
        """Return the ids that the next run and the next job will get."""
        [(run, job)] = self.db.rows(f"SELECT {_NEXT_RUN}, {_NEXT_JOB}")
        return run, job

    def job_with_id(self, job: int) -> JobRow:
        """Return the attempt that has this id, whether or not it is the latest."""
        return self._jobs("id = ?", job)[0]

    def running(self) -> list[JobOnDevice]:
        """Return a record for each device of each job that is running, or has been put back there."""
        jobs = self._jobs(f"{OPEN} AND state != 'suspended' AND json_extract(status, '$.device') NOT NULL")
        return [JobOnDevice(job.id, job.name, address) for job in jobs for address in job.status.addresses]

    def open_jobs(self, after: int = 0) -> list[JobRow]:
        """Return the open jobs whose ids are greater than `after`, oldest first."""
        return self._jobs(f"{OPEN} AND id > ?", after)

    def open_workloads(self) -> list[str]:
        """Return the workloads that have an open job."""
        return self.db.column(f"SELECT DISTINCT workload FROM jobs WHERE {OPEN}")

    def open_runs(self) -> list[RunRow]:
        """Return the runs that have an open job, dry runs included."""
        return [self.run(run) for run in self.db.column(f"SELECT DISTINCT run FROM jobs WHERE {OPEN}")]

    def open_count(self) -> int:
        """Count the open jobs of all runs."""
        return self.db.number(f"SELECT count(*) FROM jobs WHERE {OPEN}")

    def _jobs(self, condition: str, *values: object) -> list[JobRow]:
        return list(map(_job_row, self._stored_jobs(condition, *values)))

    def _stored_jobs(self, condition: str, *values: object) -> list[Stored]:
        return self.db.rows(
            "SELECT id, run, name, workload, max_slowdown, steps, steps_learned, pinned, submitted_at, "
            "attempt, cancel, aborted, hold, move_to, pending, prune, apart, options, state, status, "
            "memo, history "
            f"FROM jobs WHERE {condition} ORDER BY id",
            *values,
        )

    def open_ids(self, run: int) -> set[int]:
        """Return the ids of a run's open jobs."""
        return set(self.db.column(f"SELECT id FROM jobs WHERE run = ? AND {OPEN}", run))

    def set_status(self, job: int, status: Status, tracker: Tracker | None = None) -> None:
        """Store a job's status, and the tracker for a new supervisor. None clears the stored tracker.

        A trial is pruned by a cancel, but it has then done what was wanted of it.
        """
        if status.state == "cancelled" and self.db.rows("SELECT 1 FROM jobs WHERE id = ? AND prune", job):
            status = replace(status, state="done", stopped=True, exit_code=None, error="")
        values = (status.state, to_json(status), tracker and to_json(tracker), job)
        self.db.rows("UPDATE jobs SET state = ?, status = ?, memo = ? WHERE id = ?", *values)

    def set_history(self, job: int, history: History) -> None:
        """Replace a job's stored history."""
        self.db.rows("UPDATE jobs SET history = ? WHERE id = ?", to_json(history), job)

    def add_event(self, job: int, at: float, kind: str, detail: str) -> None:
        """Append to a job's events one that happened at the Unix time `at`."""
        self.db.rows("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", job, at, kind, detail)

    def events(self, run: int) -> list[tuple[float, str, str, str]]:
        """Return the Unix time, job name, kind and detail of each of a run's events, in the order stored."""
        return self.db.rows(
            "SELECT at, name, kind, detail FROM events JOIN jobs ON jobs.id = job "
            "WHERE run = ? ORDER BY events.id",
            run,
        )
