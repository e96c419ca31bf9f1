"""The part of the store through which a run's agent releases, refuses and prunes its jobs."""

from tensorshare.runtime.store.database import Database
from tensorshare.runtime.store.schema import OPEN

TRIAL, PARENTS = "trial", "parents"  # A pending job awaits its values, or only the jobs that it comes after.


class AgentRecords:
    """Reads and writes which runs need an agent, and what their jobs await from it."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, run: int, python: str, path: str) -> None:
        """Record that a run needs an agent, which is to have this interpreter and PYTHONPATH."""
        self._db.rows("REPLACE INTO agents VALUES (?, ?, ?)", run, python, path)

    def remove(self, run: int) -> None:
        """Record that a run's agent has nothing left to do."""
        self._db.rows("DELETE FROM agents WHERE run = ?", run)

    def needed(self) -> dict[int, tuple[str, str]]:
        """Return the interpreter and the PYTHONPATH of each agent that is needed, by its run."""
        return {run: (python, path) for run, python, path in self._db.rows("SELECT * FROM agents")}

    def is_needed(self, run: int, since: int = 0) -> bool:
        """Tell whether a run has an open job, from this id on, that is pending or may be pruned."""
        which = f"id >= ? AND +run = ? AND {OPEN} AND (pending != '' AND refusal IS NULL OR prune NOT NULL)"
        return bool(self._db.rows(f"SELECT 1 FROM jobs WHERE {which} LIMIT 1", since, run))

    def set_pending(self, job: int, awaited: str) -> None:
        """Keep a job out of the queue until its agent has given it what it awaits. "" releases it."""
        self._db.rows("UPDATE jobs SET pending = ? WHERE id = ?", awaited, job)

    def pending(self) -> dict[int, str | None]:
        """Return the open jobs that have not been released, each with the reason if it never will be."""
        return dict(self._db.rows(f"SELECT id, refusal FROM jobs WHERE {OPEN} AND pending != ''"))

    def refuse(self, run: int, reason: str, job: int | None = None) -> None:
        """Have the supervisor fail a pending job, or all of a run's."""
        which = f"run = ? AND {OPEN} AND pending != '' AND refusal IS NULL AND id = coalesce(?, id)"
        self._db.rows(f"UPDATE jobs SET refusal = ? WHERE {which}", reason, run, job)

    def allow_pruning(self, job: int) -> None:
        """Mark a job as a trial of a search that prunes."""
        self._db.rows("UPDATE jobs SET prune = 0 WHERE id = ?", job)

    def prune(self, job: int) -> None:
        """Have the supervisor end a trial, unless a user has cancelled it."""
        self._db.rows(f"UPDATE jobs SET prune = 1, cancel = 1 WHERE id = ? AND {OPEN} AND NOT cancel", job)
