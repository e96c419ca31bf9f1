"""Reads and writes the queue and its events."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorshare.core.history import History
from tensorshare.core.job import Job, options_of
from tensorshare.core.objective import Objective
from tensorshare.core.queue import DryRun
from tensorshare.core.records import DeviceInfo, JobOnDevice, State, Status
from tensorshare.runtime.store.codec import decode, to_json
from tensorshare.runtime.store.measurements import MeasurementStore
from tensorshare.runtime.store.schema import OPEN
from tensorshare.scheduling.engine.tracker import Tracker

_GIVEN = (
    "run, name, command, cwd, workload, max_slowdown, steps, env_names, apart"  # the same in each attempt
)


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
    submitted_at: float
    attempt: int
    cancel: bool
    hold: bool
    move_to: str | None
    apart: frozenset[str]
    options: Mapping[str, Any]
    status: Status
    memo: dict[str, Any] | None
    history_text: str | None  # parsed only when wanted, since a run may have thousands

    def history(self) -> History:
        return decode(History, json.loads(self.history_text or "{}"))


@functools.lru_cache(maxsize=64)  # thousands of queued jobs have the same
def _parsed(apart: str, options: str, state: State, status: str) -> tuple[Any, ...]:
    return frozenset(json.loads(apart)), _options(options), decode(Status, json.loads(status), state=state)


def _options(text: str) -> dict[str, Any]:
    return {name: decode(Objective, v) if name == "objective" else v for name, v in json.loads(text).items()}


class Store(MeasurementStore):
    def add_run(
        self,
        at: float,
        policy: str,
        devices: Sequence[DeviceInfo],
        dry_run: DryRun | None,
        own_policy: bytes | None,
    ) -> int:
        values = (to_json(devices), dry_run and to_json(dry_run))
        self._rows("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)", at, policy, *values, own_policy)
        return self._last_id()

    def add_job(
        self, run: int, job: Job, at: float, pinned: str | None, apart: Iterable[str], attempt: int = 1
    ) -> int:
        self.name_workload(job.profile_key, job.name, job.family)
        if attempt > 1:
            self._rows("UPDATE jobs SET retried = 1 WHERE run = ? AND name = ?", run, job.name)
        self._rows(
            f"INSERT INTO jobs ({_GIVEN}, pinned, options, submitted_at, attempt) "
            "VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)",
            *(run, job.name, json.dumps(job.cmd), str(job.cwd), job.profile_key, job.max_slowdown, job.steps),
            *(
                json.dumps(list(job.env)),
                json.dumps(sorted(apart)),
                pinned,
                to_json(options_of(job)),
                at,
                attempt,
            ),
        )
        return self._last_id()

    def add_attempt(self, job: int, at: float, options: Mapping[str, Any]) -> int:
        self._rows("UPDATE jobs SET retried = 1 WHERE id = ?", job)
        self._rows(
            f"INSERT INTO jobs ({_GIVEN}, hold, options, submitted_at, attempt) "
            f"SELECT {_GIVEN}, hold, ?, ?, attempt + 1 FROM jobs WHERE id = ?",
            *(to_json(options), at, job),
        )
        return self._last_id()

    def described(self, job: int) -> tuple[Job, list[str]]:
        """A job as it was given but for its `env`, and the names that that had."""
        [(command, name, limit, steps, workload, cwd, family, options, env_names)] = self._rows(
            "SELECT command, jobs.name, max_slowdown, steps, workload, cwd, family, options, env_names "
            "FROM jobs JOIN workloads USING (workload) WHERE id = ?",
            job,
        )
        given = Job(json.loads(command), name, limit, steps, workload, cwd, None, family, **_options(options))
        return given, json.loads(env_names)

    def lengths(self, workload: str, most: int) -> list[tuple[Any, int]]:
        """The command and the steps of its latest real runs that were done, and not in doubt."""
        rows = self._rows(
            "SELECT command, json_extract(status, '$.steps_done') FROM jobs JOIN runs ON runs.id = run "
            "WHERE workload = ? AND state = 'done' AND dry_run IS NULL "
            "AND coalesce(json_extract(status, '$.doubt'), '') = '' ORDER BY jobs.id DESC LIMIT ?",
            *(workload, most),
        )
        return [(json.loads(command), steps) for command, steps in rows]

    def run_ids(self) -> list[int]:
        return [run for (run,) in self._rows("SELECT id FROM runs WHERE dry_run IS NULL ORDER BY id")]

    def run(self, run: int) -> RunRow:
        [(_, submitted_at, policy, devices, dry_run, own)] = self._rows(
            "SELECT * FROM runs WHERE id = ?", run
        )
        infos = tuple(decode(DeviceInfo, device) for device in json.loads(devices))
        return RunRow(run, submitted_at, policy, infos, dry_run and decode(DryRun, json.loads(dry_run)), own)

    def add_devices(self, run: int, joined: Sequence[DeviceInfo]) -> None:
        devices = to_json([*self.run(run).devices, *joined])
        self._rows("UPDATE runs SET devices = ? WHERE id = ?", devices, run)

    def set_own_policy(self, run: int, own_policy: bytes | None) -> None:
        self._rows("UPDATE runs SET own_policy = ? WHERE id = ?", own_policy, run)

    def forget_ended_policies(self) -> None:
        """Whatever a user's policy refers to was pickled with it, and may be large or secret."""
        self._rows(
            "UPDATE runs SET own_policy = NULL "
            f"WHERE own_policy IS NOT NULL AND id NOT IN (SELECT run FROM jobs WHERE {OPEN})"
        )

    def jobs(self, run: int) -> list[JobRow]:
        """The latest attempt of each."""
        return self._jobs("run = ? AND NOT retried", run)

    def job(self, run: int, name: str) -> JobRow | None:
        return next(iter(self._jobs("run = ? AND name = ? AND NOT retried", run, name)), None)

    def job_with_id(self, job: int) -> JobRow:
        return self._jobs("id = ?", job)[0]

    def running(self) -> list[JobOnDevice]:
        """One for each device of each job."""
        jobs = self._jobs(f"{OPEN} AND state = 'running'")
        return [JobOnDevice(job.id, job.name, address) for job in jobs for address in job.status.addresses]

    def open_jobs(self, after: int = 0) -> list[JobRow]:
        return self._jobs(f"{OPEN} AND id > ?", after)

    def open_workloads(self) -> list[str]:
        return [key for (key,) in self._rows(f"SELECT DISTINCT workload FROM jobs WHERE {OPEN}")]

    def open_count(self) -> int:
        return int(self._rows(f"SELECT count(*) FROM jobs WHERE {OPEN}")[0][0])

    def _jobs(self, condition: str, *values: object) -> list[JobRow]:
        rows = self._rows(
            "SELECT id, run, name, workload, max_slowdown, steps, pinned, submitted_at, attempt, cancel, "
            "hold, move_to, apart, options, state, status, memo, history "
            f"FROM jobs WHERE {condition} ORDER BY id",
            *values,
        )
        return [
            JobRow(*[*plain, *_parsed(apart, options, state, status), memo and json.loads(memo), history])
            for *plain, apart, options, state, status, memo, history in rows
        ]

    def open_ids(self, run: int) -> set[int]:
        return {job for (job,) in self._rows(f"SELECT id FROM jobs WHERE run = ? AND {OPEN}", run)}

    def request_cancel(self, run: int, name: str | None) -> dict[int, str]:
        """Of one job or all, in whichever attempt they are by now. Returns their names by id."""
        which = f"run = ? AND {OPEN} AND (? IS NULL OR name = ?)"
        with self.transaction():
            self._rows(f"UPDATE jobs SET cancel = 1 WHERE {which}", run, name, name)
            return dict(self._rows(f"SELECT id, name FROM jobs WHERE {which}", run, name, name))

    def set_holds(self, holds: Mapping[str, str]) -> None:
        self._rows("DELETE FROM holds")
        for address, reason in holds.items():
            self._rows("INSERT INTO holds VALUES (?, ?)", address, reason)

    def holds(self) -> dict[str, str]:
        return dict(self._rows("SELECT address, reason FROM holds"))

    def cancel_requests(self) -> list[int]:
        return [job for (job,) in self._rows(f"SELECT id FROM jobs WHERE {OPEN} AND cancel")]

    def set_request(self, job: int, hold: bool, move_to: str | None) -> None:
        self._rows("UPDATE jobs SET hold = ?, move_to = ? WHERE id = ?", hold, move_to, job)

    def requests(self) -> tuple[set[int], dict[int, str]]:
        """The jobs to hold, and where those that are to move should be."""
        rows = self._rows(f"SELECT id, hold, move_to FROM jobs WHERE {OPEN} AND (hold OR move_to NOT NULL)")
        return {job for job, hold, _ in rows if hold}, {job: to for job, _, to in rows if to}

    def forget_moves_made(self) -> None:
        there = "state = 'running' AND move_to = json_extract(status, '$.device')"
        self._rows(f"UPDATE jobs SET move_to = NULL WHERE {OPEN} AND {there}")

    def set_status(self, job: int, status: Status, tracker: Tracker | None = None) -> None:
        values = (status.state, to_json(status), tracker and to_json(tracker), job)
        self._rows("UPDATE jobs SET state = ?, status = ?, memo = ? WHERE id = ?", *values)

    def set_history(self, job: int, history: History) -> None:
        self._rows("UPDATE jobs SET history = ? WHERE id = ?", to_json(history), job)

    def add_event(self, job: int, at: float, kind: str, detail: str) -> None:
        self._rows("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", job, at, kind, detail)

    def events(self, run: int) -> list[tuple[float, str, str, str]]:
        """Unix time, job name, kind and detail."""
        return self._rows(
            "SELECT at, name, kind, detail FROM events JOIN jobs ON jobs.id = job "
            "WHERE run = ? ORDER BY events.id",
            run,
        )
