"""Finding a run's jobs in the store, and waiting for them."""

import fnmatch
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.files import read_log
from tensorshare.core.records import ENDED
from tensorshare.runtime import control
from tensorshare.runtime.store import JobRow, Store

POLL_S = 0.1
_MOST_RESTARTS = 5  # The supervisor may be restarted this often in half a minute.


def has_wildcard(name: str) -> bool:
    """Tell whether a name has `*`, for any text, or `?`, for any one character."""
    return "*" in name or "?" in name


def matching_names(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that a pattern matches. Brackets are no wildcards, since lists in names have them."""
    return fnmatch.filter(names, pattern.replace("[", "[[]"))


class RunHandle:
    """A run's number in a store. Whatever waits through it also keeps a supervisor running."""

    def __init__(self, store: Store, number: int) -> None:
        self.store, self.id = store, number
        self._restarts: list[float] = []
        self._last_rows: dict[Any, JobRow] = {}

    def rows(self) -> list[JobRow]:
        """Return the run's jobs. A panel asks several times a second, and most are as they were."""
        self._last_rows = rows = self.store.jobs_again(self.id, self._last_rows)
        return list(rows.values())

    def matching(self, name: object) -> list[JobRow]:
        """Return the job of this name or, if there is none, those that it matches."""
        if not isinstance(name, str):
            return []
        if job := self.store.job(self.id, name):
            return [job]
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
        began = time.monotonic()
        while not done(open_ids := self.open_ids()):
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(
                    f"{len(open_ids)} of the jobs had not ended after {timeout:g} s. They go on."
                )
            time.sleep(POLL_S)

    def open_ids(self) -> set[int]:
        """Return the ids of the jobs that have not ended. If their supervisor has died, start another."""
        open_ids, lab = self.store.open_ids(self.id), self.store.folder
        if not open_ids and self.id in (*self.store.finishers.due(), *self.store.agents.needed()):
            control.ensure_running(lab)
        elif open_ids and control.ensure_running(lab):
            now = time.monotonic()
            self._restarts = [at for at in self._restarts if at > now - 30] + [now]
            if len(self._restarts) > _MOST_RESTARTS:
                self._restarts = []
                raise TensorShareError(
                    "The supervisor keeps stopping. Jobs that have started run on, unguarded. "
                    f"The end of {lab / control.LOG}:\n{read_log(lab / control.LOG, 15)}"
                )
        return open_ids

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
