"""The part of the store that looks back on runs: their history, their lengths, and their deletion."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorshare.core.functions import is_call
from tensorshare.core.job import Job, masked_line
from tensorshare.core.records import State, Status
from tensorshare.runtime.store.codec import decode
from tensorshare.runtime.store.database import Database
from tensorshare.runtime.store.schema import OPEN

_MOST_LENGTHS_KEPT = 10  # This many of each workload's latest lengths outlive their runs.


class Attempt(NamedTuple):
    """One attempt of a job in a real run.

    Attributes:
        command: The command as a person would write it, with its secrets masked.
        submitted_at: When the attempt was queued, in Unix time.
        retried: True if a later attempt has taken its place.
    """

    run: int
    command: str
    submitted_at: float
    retried: bool
    status: Status


class EndedRun(NamedTuple):
    """A run that has no open job.

    Attributes:
        ended_at: The Unix time of the run's last event.
        jobs: The ids of all attempts of its jobs.
    """

    id: int
    is_dry: bool
    ended_at: float
    jobs: list[int]


class PastRecords:
    """Reads the runs of the past, and deletes them without losing what was learned from them."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def attempts(self) -> Iterator[Attempt]:
        """Yield every attempt of every job but those of dry runs, oldest first."""
        for run, command, parameters, at, retried, state, status in self._db.rows(
            "SELECT run, command, json_extract(options, '$.parameters'), jobs.submitted_at, retried, state, "
            "status FROM jobs JOIN runs ON runs.id = run WHERE dry_run IS NULL ORDER BY jobs.id"
        ):
            line = masked_line(json.loads(command), parameters and json.loads(parameters))
            yield Attempt(run, line, at, retried, decode(Status, json.loads(status), state=state))

    def lines(self, run: int) -> dict[int, str]:
        """Return by id the masked command of each of a run's jobs. For a function, that is only its name."""
        lines = {}
        for job, command, options in self._db.rows(
            "SELECT id, command, options FROM jobs WHERE run = ?", run
        ):
            line = masked_line(cmd := json.loads(command), json.loads(options).get("parameters"))
            lines[job] = line.partition("(")[0] if is_call(cmd) else line
        return lines

    def configurations(self, run: int) -> dict[int, str]:
        """Return by id the configuration of each of a run's jobs. An earlier version's job has none."""
        sql = "SELECT id, configuration FROM jobs WHERE run = ? AND NOT retried AND configuration NOT NULL"
        return dict(self._db.rows(sql, run))

    def digest(self, job: int) -> str | None:
        """Return a job's `Job.digest`, unless the first release queued it."""
        return next(iter(self._db.column("SELECT digest FROM jobs WHERE id = ?", job)), None)

    def attempts_of(self, run: int, name: str) -> list[int]:
        """Return the ids of all attempts of a job, oldest first."""
        return self._db.column("SELECT id FROM jobs WHERE run = ? AND name = ? ORDER BY id", run, name)

    def names_by(self, run: int, at: float) -> set[str]:
        """Return the names of the jobs that a run had by this Unix time."""
        return set(self._db.column("SELECT name FROM jobs WHERE run = ? AND submitted_at <= ?", run, at))

    def shown_steps(self, workload: str) -> int | None:
        """Return the total that a workload's latest dry run showed, or its steps if it ran to its end."""
        for (text,) in self._db.rows(
            "SELECT status FROM jobs WHERE workload = ? AND run < 0 AND state = 'done' "
            "ORDER BY id DESC LIMIT 1",
            workload,
        ):
            status = decode(Status, json.loads(text))
            return (status.steps if status.stopped else status.steps_done) or None
        return None

    def states(self, run: int) -> Counter[State]:
        """Count a run's jobs by the state of their latest attempts."""
        sql = "SELECT state, count(*) FROM jobs WHERE run = ? AND NOT retried GROUP BY state ORDER BY min(id)"
        return Counter(dict(self._db.rows(sql, run)))

    def lengths(self, workload: str, most: int) -> list[tuple[str | None, int]]:
        """Return the `Job.digest` and the number of steps of a workload's latest `most` jobs, newest first.

        Only jobs of real runs count, and only those that ended as done with no doubt on their measurements.
        One that may have resumed is left out. One that ended short counts as 0, so no other agrees with it.
        A job that an earlier release queued has no digest if it had an `env`.
        """
        found = self._lengths("workload = ?", workload, most)
        found += self._db.rows("SELECT * FROM kept_lengths WHERE workload = ?", workload)
        return [(digest, steps) for _, _, digest, steps in sorted(found, reverse=True)[:most]]

    def _lengths(self, condition: str, value: object, most: int) -> list[tuple[int, str, str | None, int]]:
        """Return the id, workload, digest and steps of the latest jobs that meet a condition."""
        rows = self._db.rows(
            "SELECT jobs.id, workload, digest, command, cwd, env_names, "
            "CASE WHEN json_extract(status, '$.ended_short') OR json_extract(options, '$.stops_early') "
            "THEN 0 ELSE json_extract(status, '$.steps_done') END "
            f"FROM jobs JOIN runs ON runs.id = run WHERE {condition} AND state = 'done' AND dry_run IS NULL "
            "AND NOT coalesce(json_extract(status, '$.resumed'), attempt > 1) "
            "AND coalesce(json_extract(status, '$.doubt'), '') = '' ORDER BY jobs.id DESC LIMIT ?",
            *(value, most),
        )
        return [
            (job, key, digest or (Job(json.loads(cmd), cwd=cwd).digest if names == "[]" else None), steps)
            for job, key, digest, cmd, cwd, names, steps in rows
        ]

    def may_resume(self, after: int) -> set[int]:
        """Return the open jobs, of ids above `after`, whose command took steps last time and did not finish.

        Such a command may have left a checkpoint, from which it will go on.
        """
        jobs = self._db.column(
            f"WITH new AS (SELECT id, workload, digest FROM jobs WHERE {OPEN} AND id > ?) "
            "SELECT id FROM new WHERE digest IN (SELECT digest FROM jobs JOIN runs ON runs.id = run "
            f"WHERE workload IN (SELECT workload FROM new) AND NOT {OPEN} AND dry_run IS NULL "
            "AND json_extract(status, '$.steps_done') > 0 GROUP BY digest "
            "HAVING max(jobs.id) = max(CASE WHEN state != 'done' THEN jobs.id END))",
            after,
        )
        return set(jobs)

    def runs_ended_before(self, at: float) -> list[EndedRun]:
        """Return the runs that had ended by this Unix time, less those whose `on_finish` has yet to start."""
        rows = self._db.rows(
            "SELECT id, dry_run IS NOT NULL, coalesce((SELECT max(at) FROM events JOIN jobs ON jobs.id = job "
            "WHERE run = runs.id), submitted_at) AS ended_at, "
            "(SELECT json_group_array(jobs.id) FROM jobs WHERE run = runs.id) FROM runs "
            f"WHERE id NOT IN (SELECT run FROM jobs WHERE {OPEN}) "
            "AND id NOT IN (SELECT run FROM finishers WHERE NOT started) "
            "AND id NOT IN (SELECT run FROM agents) AND ended_at <= ? "
            "ORDER BY submitted_at",
            at,
        )
        return [EndedRun(run, bool(dry), ended_at, json.loads(jobs)) for run, dry, ended_at, jobs in rows]

    def delete_runs(self, runs: Sequence[int]) -> None:
        """Delete runs with their jobs and events. Call this in a transaction.

        Measurements stay, under the ids of jobs that no longer exist.
        """
        self._db.rows(
            "UPDATE used_ids SET last_job = max(last_job, coalesce((SELECT max(id) FROM jobs), 0)), "
            "last_run = max(last_run, coalesce((SELECT max(id) FROM runs), 0)), "
            "last_dry_run = min(last_dry_run, coalesce((SELECT min(id) FROM runs), 0))"
        )
        for run in runs:
            for length in self._lengths("run = ?", run, -1):
                self._db.rows("INSERT INTO kept_lengths VALUES (?, ?, ?, ?)", *length)
            for table in ("events", "reasons"):
                self._db.rows(f"DELETE FROM {table} WHERE job IN (SELECT id FROM jobs WHERE run = ?)", run)
            for table in ("jobs", "bottlenecks", "finishers", "run_options", "run_labels", "agents"):
                self._db.rows(f"DELETE FROM {table} WHERE run = ?", run)
            self._db.rows("DELETE FROM runs WHERE id = ?", run)
        self._db.rows(
            "DELETE FROM kept_lengths WHERE job IN (SELECT job FROM (SELECT job, row_number() OVER "
            "(PARTITION BY workload ORDER BY job DESC) AS place FROM kept_lengths) WHERE place > ?)",
            _MOST_LENGTHS_KEPT,
        )
