"""The part of the store that keeps why jobs wait, as the supervisor has recorded it."""

import json
from collections.abc import Mapping

from tensorshare.core.records import Refusal
from tensorshare.runtime.store.codec import decode, to_json
from tensorshare.runtime.store.database import Database


class WaitRecords:
    """Reads and writes each queued job's reason, and what keeps the next job off each device."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def set_holds(self, holds: Mapping[str, str]) -> None:
        """Replace the devices' holds, which say by address why a device takes no job."""
        self._db.rows("DELETE FROM holds")
        for address, reason in holds.items():
            self._db.rows("INSERT INTO holds VALUES (?, ?)", address, reason)

    def holds(self) -> dict[str, str]:
        """Return by address why a device takes no job, as the supervisor last saw it."""
        return dict(self._db.rows("SELECT address, reason FROM holds"))

    def set_reasons(self, reasons: Mapping[int, str]) -> None:
        """Replace the record of why each job waits, by id. Only what has changed is written."""
        before = self.reasons()
        for job in before.keys() - reasons.keys():
            self._db.rows("DELETE FROM reasons WHERE job = ?", job)
        for job, reason in reasons.items() - before.items():
            self._db.rows("REPLACE INTO reasons VALUES (?, ?)", job, reason)

    def reasons(self) -> dict[int, str]:
        """Return by id why each queued job waits, where that has been recorded."""
        return dict(self._db.rows("SELECT job, reason FROM reasons"))

    def set_refusal(self, job: int, address: str, refusal: Refusal) -> None:
        """Record, for the run of a waiting job, what keeps that job off a device."""
        values = (address, refusal.passing, to_json(refusal), job)
        self._db.rows("REPLACE INTO bottlenecks SELECT run, ?, ?, ? FROM jobs WHERE id = ?", *values)

    def forget_overtaken_refusals(self, job: int, address: str, size: int) -> None:
        """Delete the refusals of a job's run that a device has proved wrong by keeping so many jobs."""
        self._db.rows(
            "DELETE FROM bottlenecks WHERE run = (SELECT run FROM jobs WHERE id = ?) AND address = ? "
            "AND json_extract(bottleneck, '$.jobs') < ?",
            *(job, address, size),
        )

    def refusals(self, run: int) -> dict[str, list[Refusal]]:
        """Return by address a run's latest passing and lasting refusals, with the later one last."""
        found: dict[str, list[Refusal]] = {}
        sql = (
            "SELECT address, bottleneck FROM bottlenecks "
            "WHERE run = ? AND address NOT IN (SELECT address FROM drains) ORDER BY rowid"
        )
        for address, text in self._db.rows(sql, run):
            found.setdefault(address, []).append(decode(Refusal, json.loads(text)))
        return found
