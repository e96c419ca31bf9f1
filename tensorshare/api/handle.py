"""Finding a run's jobs in the store, and waiting for them."""

import fnmatch
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensorshare.core.errors import InputError, TensorShareError, warn_caller
from tensorshare.core.files import read_log
from tensorshare.core.records import ENDED, Status
from tensorshare.hook._tensorshare_files import UNSAVED_PREFIX
from tensorshare.runtime import control, news, protocol
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import JobRow, Store
from tensorshare.runtime.store.codec import decode

POLL_S = 0.1
_CRASHING_S = 2.0  # A supervisor may fail to start for this long, since its package may be half installed.
_WARN_AFTER_S = 5.0


def has_wildcard(name: str) -> bool:
    """Tell whether a name has `*`, for any text, or `?`, for any one character."""
    return "*" in name or "?" in name


def matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that a pattern matches. Brackets are no wildcards, since lists in names have them."""
    return fnmatch.filter(names, pattern.replace("[", "[[]"))


class RunHandle:
    """A run's number in a store. Whatever waits through it also keeps a supervisor running.

    It gives each job's status as the supervisor knows it, even while that cannot be stored.
    """

    def __init__(self, store: Store, number: int) -> None:
        self.store, self.id = store, number
        self._crashes: list[float] = []
        self._last_rows: dict[Any, JobRow] = {}

    def rows(self) -> list[JobRow]:
        """Return the run's jobs. A panel asks several times a second, and most are as they were."""
        latest = news.read(self.store.folder)  # News is taken back only once it is in the store.
        self._last_rows = rows = self.store.jobs_again(self.id, self._last_rows)
        return [_with_news(row, latest) for row in rows.values()]

    def matching(self, name: object) -> list[JobRow]:
        """Return the job of this name or, if there is none, those that it matches."""
        if not isinstance(name, str):
            return []
        latest = news.read(self.store.folder)
        if job := self.store.job(self.id, name):
            return [_with_news(job, latest)]
        rows = {row.name: row for row in self.rows()} if has_wildcard(name) else {}
        return [rows[each] for each in matching_names(name, rows)]

    def jobs(self, name: str) -> list[JobRow]:
        """Return `matching(name)`, or raise `InputError` if the run has no such job."""
        if found := self.matching(name):
            return found
        self.store.run(self.id)  # This raises if the whole run has been deleted.
        raise InputError(f"This run has no job named {name!r}.")

    def job(self, name: str) -> JobRow:
        """Return the one job that a name stands for, or raise `InputError`."""
        first, *others = self.jobs(name)
        if others:
            raise InputError(
                f"{name!r} matches {1 + len(others):,} jobs, such as {first.name!r} and {others[0].name!r}. "
                "Name one of them."
            )
        return first

    def wait_until(self, done: Callable[[set[int]], bool], timeout: float | None = None) -> None:
        """Give `done` the ids of the open jobs until it returns True, or raise `TimeoutError`."""
        began, warn = time.monotonic(), self.warner()
        while not done(open_ids := self.open_ids()):
            warn()
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(
                    f"{len(open_ids)} of the jobs had not ended after {timeout:g} s. They go on."
                )
            time.sleep(POLL_S)

    def open_ids(self) -> set[int]:
        """Return the ids of the jobs that have not ended. If their supervisor has died, start another.

        Raises:
            TensorShareError: If each new supervisor crashes. Any number of them may be killed.
        """
        lab = self.store.folder
        latest, open_ids = news.read(lab), self.store.open_ids(self.id)
        if open_ids or self.id in (*self.store.finishers.due(), *self.store.agents.needed()):
            if has_started := control.ensure_running(lab):
                self._count_crash(latest.has_crashed and bool(open_ids))
            is_starting = news.read(lab).starting_at or latest.starting_at
            if has_started or (is_starting and (latest.trouble or self.store.running())):
                # The jobs may have ended unseen, or the machine may have restarted.
                latest, open_ids = control.await_start(lab), self.store.open_ids(self.id)
        if latest.is_passing or self.id < 0:  # A dry run is of no use until its measurements are stored.
            return open_ids
        return open_ids - {int(job) for job, (state, _) in latest.statuses.items() if state in ENDED}

    def _count_crash(self, has_crashed: bool) -> None:
        now, log = time.monotonic(), self.store.folder / control.LOG
        recent = [at for at in self._crashes if at > now - 30]
        self._crashes = [*recent, now] if has_crashed and protocol.installed() is not None else []
        if len(self._crashes) > control.MOST_CRASHES and now > self._crashes[0] + _CRASHING_S:
            self._crashes = []
            raise TensorShareError(
                "The supervisor keeps stopping. Jobs that have started run on, unguarded. "
                f"The end of {log}:\n{read_log(log, 15)}"
            )

    def store_trouble(self) -> str:
        """Return a sentence on why the supervisor cannot write to the store, or "" if it can."""
        latest = news.read(self.store.folder)
        is_lasting = latest.trouble and not (latest.is_passing or latest.starting_at or latest.has_crashed)
        return f"The lab's store is out of date: {latest.trouble}." if is_lasting else ""

    def _hindrance(self) -> str:
        """Return a sentence on what only the user can clear out of the run's way, or "" if nothing is."""
        lab, open_ids = self.store.folder, self.store.open_ids(self.id)
        for job in (job for job in self.store.running() if job.id in open_ids):
            if any(JobFolder.of(lab, job.id).path.glob(f"{UNSAVED_PREFIX}*")):
                return f"Job {job.name!r} cannot end until the lab's disk has room for its results."
        if protocol.installed() is None:
            return "tensorshare's files are missing. The queue waits until it is installed again."
        return self.store_trouble()

    def warner(self) -> Callable[[], None]:
        """Return a function for a waiting caller to keep calling. It warns once of each hindrance."""
        look_at, told = time.monotonic() + _WARN_AFTER_S, {""}

        def warn() -> None:
            nonlocal look_at
            if time.monotonic() >= look_at:
                look_at = time.monotonic() + _WARN_AFTER_S
                if (text := self._hindrance()) not in told:
                    told.add(text)
                    warn_caller(text)

        return warn

    def take_ended(self, awaited: dict[str, int | None], open_ids: set[int]) -> Iterator[JobRow]:
        """Yield each awaited job whose last attempt has ended, and then take it out of `awaited`.

        Args:
            awaited: By name, the id of each job's latest attempt, or None until that has been looked up.
        """
        for name in [name for name, job in awaited.items() if job not in open_ids]:
            row = self.job(name)
            awaited[name] = row.id
            if row.status.state in ENDED:
                yield row
                del awaited[name]


def _with_news(row: JobRow, latest: news.News) -> JobRow:
    """Return a job with any status that has yet to be stored, and with a note on why that is."""
    if not latest.trouble or row.status.state in ENDED:
        return row
    status = row.status
    if unstored := latest.statuses.get(str(row.id)):
        status = decode(Status, json.loads(unstored[1]), state=unstored[0])
    notes = () if latest.is_passing else (f"is not up to date in the lab's store: {latest.trouble}",)
    return replace(row, status=replace(status, notes=(*status.notes, *notes)))
