"""The part of the store that sees to it that a run's `on_finish` command starts only once."""

from tensorshare.runtime.store.database import Database
from tensorshare.runtime.store.schema import OPEN

_DUE = f"NOT started AND run NOT IN (SELECT run FROM jobs WHERE {OPEN})"


class FinisherRecords:
    """Reads and writes whether each `on_finish` command has started, and how it ended."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, run: int) -> None:
        """Record that a run has a command to start at its end, even if an earlier one has run."""
        self._db.rows("REPLACE INTO finishers (run) VALUES (?)", run)

    def due(self) -> list[int]:
        """Return the runs that have ended, and whose command has yet to start."""
        return self._db.column(f"SELECT run FROM finishers WHERE {_DUE}")

    def claim(self, run: int) -> bool:
        """Mark a run's command as started if it is due, and tell whether the caller may start it."""
        with self._db.transaction():
            self._db.rows(f"UPDATE finishers SET started = 1 WHERE run = ? AND {_DUE}", run)
            return self._db.number("SELECT changes()") > 0

    def end(self, run: int, error: str) -> None:
        """Record how a run's command ended. `error` is empty if it succeeded."""
        self._db.rows("UPDATE finishers SET error = ? WHERE run = ?", error, run)

    def progress(self, run: int) -> tuple[bool, str | None]:
        """Return whether a run has started a command and, once that has ended, its error or ""."""
        rows = self._db.rows("SELECT started, error FROM finishers WHERE run = ?", run)
        return (bool(rows[0][0]), rows[0][1]) if rows else (False, None)
