"""Reads and writes the queue, the events and the measurements."""

import json
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

from tensorshare.core.errors import TensorShareError
from tensorshare.core.history import History
from tensorshare.core.job import Job
from tensorshare.core.queue import DryRun
from tensorshare.core.records import CoRun, DeviceInfo, Estimate, Profile, Status, Tenant, Timing
from tensorshare.predictors.knowledge import Knowledge, PairKey
from tensorshare.store import schema

_OPEN = "state IN ('queued', 'running')"
_CORUN = ", ".join(field.name for field in fields(CoRun))
_TIMING = ", ".join(field.name for field in fields(Timing))


@dataclass(frozen=True)
class RunRow:
    id: int
    submitted_at: float
    policy: str
    devices: tuple[DeviceInfo, ...]
    dry_run: DryRun | None
    own_policy: bytes | None


@dataclass(frozen=True)
class JobRow:
    id: int
    run: int
    name: str
    workload: str
    max_slowdown: float
    steps: int | None
    pinned: str | None
    apart: frozenset[str]
    submitted_at: float
    attempt: int
    status: Status
    memo: dict[str, Any] | None
    history_text: str | None  # parsed only when wanted, since a run may have thousands

    def history(self) -> History:
        return History(**json.loads(self.history_text or "{}"))


class Store:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "lab.sqlite"
        self._lock = threading.RLock()
        with self._explained():
            self._db = sqlite3.connect(self._file, timeout=30, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        if self._version() == 0:
            self._create()
        # With a write-ahead log, a reader never delays the supervisor. Switching to it needs the file
        # to itself and does not wait, so whoever finds it in use leaves that to the next one in.
        with suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA journal_mode = WAL")
        self._rows("PRAGMA synchronous = NORMAL")

    def _version(self) -> int:
        version = int(self._rows("PRAGMA user_version")[0][0])
        if version > schema.VERSION:
            raise TensorShareError(
                f"{self._file} has schema version {version}, and this tensorshare reads up to "
                f"{schema.VERSION}. Upgrade tensorshare."
            )
        return version

    def _create(self) -> None:
        with self.transaction():
            if self._version() != 0:  # someone else was quicker
                return
            if self._rows("SELECT 1 FROM sqlite_master"):
                raise TensorShareError(f"{self._file} is another program's database. Choose another folder.")
            for statement in (*schema.TABLES, f"PRAGMA user_version = {schema.VERSION}"):
                self._rows(statement)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise TensorShareError(f"Cannot use the lab's store {self._file}: {error}") from error

    def _rows(self, sql: str, *values: object) -> list[Any]:
        with self._lock, self._explained():
            return self._db.execute(sql, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the writes inside, or none."""
        with self._lock, self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def version_of_others(self) -> int:
        """Changes whenever another connection has written."""
        return int(self._rows("PRAGMA data_version")[0][0])

    # The queue

    def add_run(
        self,
        at: float,
        policy: str,
        devices: Sequence[DeviceInfo],
        dry_run: DryRun | None,
        own_policy: bytes | None,
    ) -> int:
        values = (json.dumps([asdict(d) for d in devices]), dry_run and json.dumps(asdict(dry_run)))
        self._rows("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)", at, policy, *values, own_policy)
        return self._last_id()

    def add_job(
        self, run: int, job: Job, at: float, pinned: str | None, apart: Iterable[str], attempt: int = 1
    ) -> int:
        self.name_workload(job.profile_key, job.name, job.family)
        if attempt > 1:
            self._rows("UPDATE jobs SET retried = 1 WHERE run = ? AND name = ?", run, job.name)
        self._rows(
            "INSERT INTO jobs (run, name, command, cwd, workload, max_slowdown, steps, "
            "env_names, pinned, apart, submitted_at, attempt) VALUES (?,?,?,?,?,?,?,?,?,?,?,?)",
            *(run, job.name, json.dumps(job.cmd), str(job.cwd), job.profile_key, job.max_slowdown, job.steps),
            *(json.dumps(list(job.env)), pinned, json.dumps(sorted(apart)), at, attempt),
        )
        return self._last_id()

    def described(self, job: int) -> tuple[Job, list[str]]:
        """A job as it was given but for its `env`, and the names that that had."""
        [(command, *arguments, family, env_names)] = self._rows(
            "SELECT command, jobs.name, max_slowdown, steps, workload, cwd, family, env_names "
            "FROM jobs JOIN workloads USING (workload) WHERE id = ?",
            job,
        )
        name, limit, steps, workload, cwd = arguments
        return Job(json.loads(command), name, limit, steps, workload, cwd, family=family), json.loads(
            env_names
        )

    def _last_id(self) -> int:
        return int(self._rows("SELECT last_insert_rowid()")[0][0])

    def run_ids(self) -> list[int]:
        return [run for (run,) in self._rows("SELECT id FROM runs WHERE dry_run IS NULL ORDER BY id")]

    def run(self, run: int) -> RunRow:
        [(_, submitted_at, policy, devices, dry_run, own)] = self._rows(
            "SELECT * FROM runs WHERE id = ?", run
        )
        infos = tuple(DeviceInfo(**device) for device in json.loads(devices))
        return RunRow(run, submitted_at, policy, infos, dry_run and DryRun(**json.loads(dry_run)), own)

    def set_own_policy(self, run: int, own_policy: bytes | None) -> None:
        self._rows("UPDATE runs SET own_policy = ? WHERE id = ?", own_policy, run)

    def forget_ended_policies(self) -> None:
        """Whatever a user's policy refers to was pickled with it, and may be large or secret."""
        self._rows(
            "UPDATE runs SET own_policy = NULL "
            f"WHERE own_policy IS NOT NULL AND id NOT IN (SELECT run FROM jobs WHERE {_OPEN})"
        )

    def jobs(self, run: int) -> list[JobRow]:
        """The latest attempt of each."""
        return self._jobs("run = ? AND NOT retried", run)

    def job(self, run: int, name: str) -> JobRow | None:
        return next(iter(self._jobs("run = ? AND name = ? AND NOT retried", run, name)), None)

    def running(self) -> list[Tenant]:
        sql = (
            f"SELECT id, name, json_extract(status, '$.device') FROM jobs WHERE {_OPEN} AND state = 'running'"
        )
        return [Tenant(*row) for row in self._rows(sql)]

    def open_jobs(self, after: int = 0) -> list[JobRow]:
        return self._jobs(f"{_OPEN} AND id > ?", after)

    def _jobs(self, condition: str, *values: object) -> list[JobRow]:
        rows = self._rows(
            "SELECT id, run, name, workload, max_slowdown, steps, pinned, apart, submitted_at, attempt, "
            f"state, status, memo, history FROM jobs WHERE {condition} ORDER BY id",
            *values,
        )
        jobs = []
        for job, run, name, workload, limit, steps, pinned, apart, at, attempt, *progress in rows:
            state, status, memo, history = progress
            details = json.loads(status)
            details["partners"] = tuple(details.get("partners", ()))
            given = (
                job,
                run,
                name,
                workload,
                limit,
                steps,
                pinned,
                frozenset(json.loads(apart)),
                at,
                attempt,
            )
            jobs.append(JobRow(*given, Status(state, **details), memo and json.loads(memo), history))
        return jobs

    def open_ids(self, run: int) -> set[int]:
        return {job for (job,) in self._rows(f"SELECT id FROM jobs WHERE run = ? AND {_OPEN}", run)}

    def request_cancel(self, jobs: Iterable[int]) -> None:
        with self.transaction():
            for job in jobs:
                self._rows(f"UPDATE jobs SET cancel = 1 WHERE id = ? AND {_OPEN}", job)

    def cancel_requests(self) -> list[int]:
        return [job for (job,) in self._rows(f"SELECT id FROM jobs WHERE {_OPEN} AND cancel")]

    def set_status(self, job: int, status: Status, memo: Mapping[str, Any] | None = None) -> None:
        details = asdict(status)
        values = (details.pop("state"), json.dumps(details), memo and json.dumps(memo), job)
        self._rows("UPDATE jobs SET state = ?, status = ?, memo = ? WHERE id = ?", *values)

    def set_history(self, job: int, history: History) -> None:
        text = json.dumps(vars(history), separators=(",", ":"))
        self._rows("UPDATE jobs SET history = ? WHERE id = ?", text, job)

    # Events

    def add_event(self, job: int, at: float, kind: str, detail: str) -> None:
        self._rows("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", job, at, kind, detail)

    def events(self, run: int) -> list[tuple[float, str, str, str]]:
        """Unix time, job name, kind and detail."""
        return self._rows(
            "SELECT at, name, kind, detail FROM events JOIN jobs ON jobs.id = job "
            "WHERE run = ? ORDER BY events.id",
            run,
        )

    # Measurements

    def add_profile(self, profile: Profile) -> None:
        key = (profile.device_kind, profile.workload)
        about_it = "WHERE device_kind = ? AND ? IN (workload, partner_workload)"
        if self._rows("SELECT 1 FROM profiles WHERE device_kind = ? AND workload = ?", *key):
            for table in ("coruns", "timings"):
                self._rows(f"UPDATE {table} SET outdated = 1 {about_it}", *key)
            self._rows(f"DELETE FROM estimates {about_it}", *key)
        self._rows(
            "REPLACE INTO profiles VALUES (?, ?, ?, ?)", *key, time.time(), json.dumps(asdict(profile))
        )

    def paces(self, device_kind: str) -> dict[str, tuple[float, float]]:
        """Each timed workload's seconds for a step, and before the first."""
        rows = self._rows(
            "SELECT workload, json_extract(profile, '$.step_s'), json_extract(profile, '$.startup_s') "
            "FROM profiles WHERE device_kind = ?",
            device_kind,
        )
        return {workload: (step_s, startup_s or 0.0) for workload, step_s, startup_s in rows if step_s}

    def add_corun(self, corun: CoRun) -> None:
        self._rows(f"REPLACE INTO coruns ({_CORUN}) VALUES (?,?,?,?,?,?,?,?,?)", *astuple(corun))

    def coruns(self, run: int) -> list[tuple[str, str, CoRun]]:
        """With the names of the job and its partner."""
        columns = ", ".join(f"coruns.{field.name}" for field in fields(CoRun))
        rows = self._rows(
            f"SELECT a.name, b.name, {columns} FROM coruns JOIN jobs a ON a.id = job "
            "JOIN jobs b ON b.id = partner WHERE a.run = ? ORDER BY job, partner",
            run,
        )
        return [(name, partner, CoRun(*rest)) for name, partner, *rest in rows]

    def add_timing(self, timing: Timing, meter: int | None = None) -> None:
        """An imported one, which has no meter, replaces any earlier import of its pair."""
        self._rows(f"REPLACE INTO timings (job, {_TIMING}) VALUES (?,?,?,?,?,?)", meter, *astuple(timing))

    def timings(self, meter: int | None = None) -> list[Timing]:
        """All that still hold, or those of one meter."""
        sql = f"SELECT {_TIMING} FROM timings WHERE NOT outdated AND (? IS NULL OR job = ?) ORDER BY id"
        return [Timing(*row) for row in self._rows(sql, meter, meter)]

    def name_workload(self, workload: str, name: str, family: str) -> None:
        self._rows("REPLACE INTO workloads VALUES (?, ?, ?)", workload, name, family)

    def workloads(self) -> dict[str, tuple[str, str]]:
        """Each one's name and family, the most recently used last."""
        return {
            key: (name, family) for key, name, family in self._rows("SELECT * FROM workloads ORDER BY rowid")
        }

    def add_imported(
        self, device_kind: str, workload: str, origin: str, figures: Mapping[str, float]
    ) -> None:
        self._rows(
            "REPLACE INTO imported VALUES (?, ?, ?, ?)", device_kind, workload, origin, json.dumps(figures)
        )

    def imported(self, device_kind: str) -> dict[str, tuple[str, dict[str, float]]]:
        """Each imported workload's origin and solo figures."""
        rows = self._rows("SELECT workload, origin, figures FROM imported WHERE device_kind = ?", device_kind)
        return {workload: (origin, json.loads(figures)) for workload, origin, figures in rows}

    def knowledge(self) -> Knowledge:
        profiles = []
        for (text,) in self._rows("SELECT profile FROM profiles"):
            values = json.loads(text)
            profiles.append(Profile(**values | {"utilisation": tuple(map(tuple, values["utilisation"]))}))
        coruns = [CoRun(*row) for row in self._rows(f"SELECT {_CORUN} FROM coruns WHERE NOT outdated")]
        return Knowledge(profiles, coruns, self.timings())

    def set_estimates(self, estimates: Mapping[PairKey, Estimate]) -> None:
        if not self._rows(f"SELECT 1 FROM jobs WHERE {_OPEN} LIMIT 1"):
            self._rows("DELETE FROM estimates")
        for key, e in estimates.items():
            self._rows(
                "REPLACE INTO estimates VALUES (?,?,?,?,?,?,?)", *key, e.slowdown, e.upper, e.source, e.basis
            )

    def estimates(self) -> dict[PairKey, Estimate]:
        return {(kind, a, b): Estimate(*rest) for kind, a, b, *rest in self._rows("SELECT * FROM estimates")}
