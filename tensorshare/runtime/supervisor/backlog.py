"""Tells clients through the lab's news what the supervisor cannot store for now."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from tensorshare.core.errors import TensorShareError
from tensorshare.core.records import Status
from tensorshare.runtime import news
from tensorshare.runtime.keeper.room import lacks_room
from tensorshare.runtime.store.codec import to_json
from tensorshare.runtime.store.database import StoreBusy

_EVERY_S = 0.5  # The store is often busy for less than this, which is no news.
_LONG_S = 15.0  # A writer that takes longer than this may be stopped where that cannot be seen.
_BUSY = "another process is writing to it"
_WRITE_LOCK = "120"  # This byte of the index is the writer's. See https://www.sqlite.org/walformat.html.


class Backlog:
    """Posts the statuses that are waiting for the store, and takes the news back once they are in it."""

    def __init__(self, lab: Path) -> None:
        self._lab, self._has_news, self._due_at = lab, True, 0.0
        self._stored_at = time.monotonic()

    def tell(self, error: TensorShareError | None, statuses: Callable[[], Mapping[int, Status]]) -> None:
        """Bring the news up to date after a tick. `error` is why the last write failed, if it did."""
        if error is None:
            if self._has_news:
                news.post(self._lab, news.News())
            self._has_news, self._stored_at = False, time.monotonic()
            self._due_at = self._stored_at + _EVERY_S
        elif time.monotonic() >= self._due_at:
            stored = {str(job): (status.state, to_json(status)) for job, status in statuses().items()}
            cause = self._cause(error)
            news.post(self._lab, news.News(trouble=cause or _BUSY, statuses=stored, is_passing=not cause))
            self._has_news, self._due_at = True, time.monotonic() + _EVERY_S

    def _cause(self, error: TensorShareError) -> str:
        """Return why the store cannot be written, or "" if that is likely to pass in a moment."""
        if isinstance(error, StoreBusy):
            return stopped_writer(self._lab) or _BUSY * (time.monotonic() > self._stored_at + _LONG_S)
        if lacks_room(error.__cause__ or error, self._lab):
            return "its disk is full. No job starts until there is room"
        return f"it cannot be written: {error.__cause__ or error}"


def stopped_writer(lab: Path) -> str:
    """Return a clause that names the process which is stopped while it writes to the store, or ""."""
    with suppress(OSError, ValueError, psutil.Error):
        inode = (lab / "lab.sqlite-shm").stat().st_ino
        for *_, kind, pid, file, start, _ in map(str.split, Path("/proc/locks").read_text().splitlines()):
            is_writer = (kind, start) == ("WRITE", _WRITE_LOCK) and file.endswith(f":{inode}")
            if is_writer and psutil.Process(int(pid)).status() == psutil.STATUS_STOPPED:
                return f"process {pid} is stopped in the middle of a write. Continue it with `fg`, or end it"
    return ""
