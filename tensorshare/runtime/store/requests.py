"""The part of the store that keeps what users have asked of the supervisor."""

import json

from tensorshare.runtime.store.database import Database
from tensorshare.runtime.store.schema import OPEN


class RequestRecords:
    """Reads and writes the requests to cancel, hold, move or update a job, and to drain a device."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def cancel(self, run: int, *names: str | None) -> dict[int, str]:
        """Ask the supervisor to cancel a run's open jobs of these names. The name None stands for all.

        The request applies to whichever attempt a job is in by now.

        Returns:
            The names of those jobs, by id.
        """
        found: list[tuple[int, str]] = []
        with self._db.transaction():
            for given in ([] if name is None else [name] for name in names):
                which = f"run = ? AND {OPEN}" + " AND name = ?" * len(given)
                self._db.rows(f"UPDATE jobs SET cancel = 1 WHERE {which}", run, *given)
                found += self._db.rows(f"SELECT id, name FROM jobs WHERE {which}", run, *given)
        return dict(sorted(found))

    def abort(self, run: int) -> int:
        """Cancel the rest of a run because one job has failed, and return how many jobs that is."""
        self._db.rows(f"UPDATE jobs SET cancel = 1, aborted = 1 WHERE run = ? AND {OPEN} AND NOT cancel", run)
        return self._db.number("SELECT changes()")

    def aborted_ids(self, run: int) -> set[int]:
        """Return the ids of a run's jobs that `abort` has cancelled, whether or not they have ended yet."""
        return set(self._db.column("SELECT id FROM jobs WHERE run = ? AND aborted", run))

    def cancels(self) -> list[int]:
        """Return the ids of the open jobs that a user has asked to cancel."""
        return self._db.column(f"SELECT id FROM jobs WHERE {OPEN} AND cancel")

    def place(self, job: int, hold: bool, move_to: str | None) -> None:
        """Record whether a user wants a job on hold, and to which address it is to move, if any."""
        self._db.rows("UPDATE jobs SET hold = ?, move_to = ? WHERE id = ?", hold, move_to, job)

    def places(self) -> tuple[set[int], dict[int, str]]:
        """Return the ids of the jobs to keep on hold, and by id the address to which a job is to move."""
        rows = self._db.rows(
            f"SELECT id, hold, move_to FROM jobs WHERE {OPEN} AND (hold OR move_to NOT NULL)"
        )
        return {job for job, hold, _ in rows if hold}, {job: to for job, _, to in rows if to}

    def forget_moves_made(self) -> None:
        """Clear the request to move of each job that now runs on the requested device."""
        there = "state = 'running' AND move_to = json_extract(status, '$.device')"
        self._db.rows(f"UPDATE jobs SET move_to = NULL WHERE {OPEN} AND {there}")

    def update(self, job: int, max_slowdown: float | None, priority: int | None) -> None:
        """Change a job's limit and its priority. None leaves either as it is."""
        # Before SQLite 3.42, its JSON functions refuse options that hold a parameter such as infinity.
        [(text,)] = self._db.rows("SELECT options FROM jobs WHERE id = ?", job)
        options = text if priority is None else json.dumps(json.loads(text) | {"priority": priority})
        self._db.rows(
            "UPDATE jobs SET updated = 1, max_slowdown = coalesce(?, max_slowdown), options = ? WHERE id = ?",
            *(max_slowdown, options, job),
        )

    def updates(self) -> dict[int, tuple[float, int]]:
        """Return by id the limit and the priority of each open job that a user has updated."""
        rows = self._db.rows(f"SELECT id, max_slowdown, options FROM jobs WHERE {OPEN} AND updated")
        return {job: (limit, json.loads(options).get("priority", 0)) for job, limit, options in rows}

    def drain(self, address: str, name: str, suspend: bool) -> None:
        """Keep new jobs off a device. With `suspend`, also ask its running jobs to leave."""
        self._db.rows("REPLACE INTO drains VALUES (?, ?, ?)", address, name, suspend)

    def undrain(self, address: str) -> None:
        """Let jobs onto a drained device again."""
        self._db.rows("DELETE FROM drains WHERE address = ?", address)

    def drains(self) -> dict[str, tuple[str, bool]]:
        """Return by address each drained device's name, and whether its running jobs are to leave."""
        rows = self._db.rows("SELECT * FROM drains ORDER BY name")
        return {address: (name, bool(suspend)) for address, name, suspend in rows}
