"""The part of the store that keeps what users have called their runs, and the patterns given for them."""

import json
from collections.abc import Mapping
from contextlib import suppress

from tensorshare.runtime.store.database import Database

_LATEST = "latest-run"


class RunRecords:
    """Reads and writes runs' names and patterns."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def find(self, label: str | int) -> int | None:
        """Return the id of the run that has this name or number, or None if there is none."""
        sql = "SELECT id FROM runs LEFT JOIN run_labels ON run = id WHERE id > 0 AND ? IN (name, '' || id)"
        return next(iter(self._db.column(sql, str(label))), None)

    def names(self) -> list[str]:
        """Return the names of the runs that have one, oldest first."""
        return self._db.column("SELECT name FROM run_labels WHERE name NOT NULL ORDER BY run")

    def in_order(self) -> list[int]:
        """Return the ids of all runs but dry runs, oldest first. The last is the latest to get a batch."""
        ids = self._db.column("SELECT id FROM runs WHERE dry_run IS NULL ORDER BY id")
        with suppress(OSError, ValueError):
            latest, newest_then = map(int, (self._db.folder / _LATEST).read_text().split())
            if ids[-1:] == [newest_then]:
                ids.sort(key=latest.__eq__)
        return ids

    def set_latest(self, run: int) -> None:
        """Record that a run has just been given a batch, even if all of that was skipped."""
        newest, file = self._db.number("SELECT max(id) FROM runs"), self._db.folder / _LATEST
        with suppress(OSError):
            file.unlink(missing_ok=True)
            if run != newest:
                file.write_text(f"{run} {newest}")

    def set_name(self, run: int, name: str) -> None:
        """Name a new run."""
        self._db.rows("INSERT INTO run_labels VALUES (?, ?, NULL)", run, name)

    def add_patterns(self, run: int, patterns: Mapping[str, str]) -> None:
        """Store patterns for all of a run's jobs, in place of any earlier ones of the same names."""
        with self._db.transaction(must_last=False):
            self._db.rows(
                "INSERT OR IGNORE INTO run_labels SELECT id, NULL, NULL FROM runs WHERE id = ?", run
            )
            for text in self._db.column("SELECT patterns FROM run_labels WHERE run = ?", run):
                merged = json.dumps(json.loads(text or "{}") | dict(patterns))
                self._db.rows("UPDATE run_labels SET patterns = ? WHERE run = ?", merged, run)
