"""Writes a job's metrics and its function's outcome, so that a full disk loses neither.

The job trains on while its lines wait in memory, and it does not exit until they are written. That holds up
no other job, since none starts on a full disk. While a process has something unwritten it keeps a mark in the
job's folder, from which the keeper can tell if it was killed too soon.
"""

from __future__ import annotations

import _thread
import atexit
import os
import time

from . import _tensorshare_remarks as remarks
from ._tensorshare_files import NO_ROOM, UNSAVED_PREFIX, this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

WAITED = "has had to wait for room on the disk to store its results"
_RETRY_S = 0.2
_MOST_LINES = 100_000  # With more lines than this in memory, the job stops training until there is room.


class _Backlog:
    """The lines that this process has yet to write, each with its file."""

    def __init__(self, is_forked: bool = False) -> None:
        self._lines: list[tuple[str, bytes]] = []
        self._lock = _thread.RLock()  # A signal handler may log.
        self._is_forked, self._has_thread = is_forked, False

    def append(self, path: str, line: bytes) -> None:
        """Add a line to a file, now or once there is room."""
        if not self._lines and _appended(path, line):
            return
        with self._lock:
            self._lines.append((path, line))
            _mark(True)
        if self._is_forked or len(self._lines) > _MOST_LINES:  # A forked process may run no exit handler.
            self.flush()
        elif not self._has_thread:
            self._has_thread = True
            with remarks.ignoring(RuntimeError):  # Python is exiting, and `flush` follows.
                _thread.start_new_thread(self._keep_trying, ())

    def flush(self) -> None:
        """Wait until all lines are written."""
        _wait_until(self._try_to_flush)

    def _keep_trying(self) -> None:
        while True:
            time.sleep(_RETRY_S)
            self._try_to_flush()

    def _try_to_flush(self) -> bool:
        with self._lock:
            if self._lines:
                while self._lines and _appended(*self._lines[0]):
                    del self._lines[0]
                _mark(bool(self._lines))
            return not self._lines


_backlog = _Backlog()


def append(path: str, line: bytes) -> None:
    """Add a line to a file, in one write, so that two lines never mix."""
    _backlog.append(path, line)


def store(path: str, data: bytes) -> None:
    """Write a whole file that lasts through a power cut, after all lines. This waits for room."""
    _backlog.flush()
    if not _stored(path, data):
        _mark(True)
        try:
            _wait_until(lambda: _stored(path, data))
        finally:
            _mark(False)


def _appended(path: str, line: bytes) -> bool:
    """Try to append a line, and return False if there was no room for it."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab", buffering=0) as file:
            written = file.write(line)
            if written < len(line):  # JSON may begin with spaces, so these do not spoil the next line.
                with open(path, "r+b", buffering=0) as cut:
                    os.pwrite(cut.fileno(), b" " * written, file.tell() - written)
    except OSError as error:
        if remarks.from_signal_handler(error):
            raise
        if error.errno in NO_ROOM:
            return False
        remarks.remark(remarks.NOTE, f"has lost metrics, which could not be written: {error.strerror}")
        return True
    return written == len(line)


def _stored(path: str, data: bytes) -> bool:
    """Try to write a file, and return False if there was no room for it."""
    draft, disk = f"{path}.{os.getpid()}", os.statvfs(os.path.dirname(path))
    if disk.f_blocks and disk.f_bfree * disk.f_frsize < len(data):
        return False  # Trying would take the last room from everyone else.
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        with remarks.ignoring(OSError):
            os.unlink(draft)
        if error.errno not in NO_ROOM:
            raise
        return False
    return True


def _wait_until(written: Callable[[], bool]) -> None:
    while True:
        began = time.monotonic()
        if written():
            return
        remarks.remark(remarks.NOTE, WAITED)
        time.sleep(max(_RETRY_S, 10 * (time.monotonic() - began)))


def _mark(is_unsaved: bool) -> None:
    """Make or remove this process's mark, which is empty and so takes no room."""
    path = os.path.join(this_job().path, f"{UNSAVED_PREFIX}{os.getpid()}")
    with remarks.ignoring(OSError):
        if is_unsaved:
            open(path, "a").close()
        else:
            os.unlink(path)


def _forget_parent() -> None:
    global _backlog
    _backlog = _Backlog(is_forked=True)


if this_job().path:
    atexit.register(lambda: _backlog.flush())
    os.register_at_fork(after_in_child=_forget_parent)
