"""Locks that keep a store whole when a program reads or copies its files while it has the store open.

SQLite marks a database as in use with POSIX locks, and a process loses those when it closes any descriptor
of the file, as `shutil.copytree` does. The next process to leave then deletes the write-ahead log, and
the first goes on with a log that nobody else sees. We hold the same bytes with Linux's open file description
locks, which only their own descriptor releases.
"""

import os
import sqlite3
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

# Each entry is a file's suffix, with the start and length of the bytes that mark it as in use.
# They are part of SQLite's file format: see https://www.sqlite.org/walformat.html.
_IN_USE = (("", 2**30 + 2, 510), ("-shm", 128, 1))
_mutex = threading.RLock()  # The garbage collector may close one connection while another is being opened.
_by_inode: dict[tuple[int, int], "FileLocks"] = {}


class FileLocks:
    """The locks on one store. A process's connections share them, since closing a descriptor affects all."""

    def __init__(self, inode: tuple[int, int]) -> None:
        self._inode, self._users = inode, 0
        self._descriptors: list[int] = []

    @classmethod
    def join(cls, file: Path) -> "FileLocks":
        """Count one more connection to this file. Call this before the connection's first statement."""
        status = file.stat()
        fresh = cls((status.st_dev, status.st_ino))
        with _mutex:
            locks = _by_inode.setdefault(fresh._inode, fresh)
            locks._users += 1
            return locks

    def hold(self, file: Path) -> None:
        """Take the locks, where the file system has them. The store must be using its write-ahead log."""
        with _mutex, suppress(OSError):
            for suffix, start, length in _IN_USE[len(self._descriptors) :]:
                self._descriptors.append(descriptor := os.open(f"{file}{suffix}", os.O_RDONLY))
                _set_lock(descriptor, True, start, length)

    def close(self, connection: sqlite3.Connection) -> None:
        """Close a connection. The last one unlocks first, so that SQLite can fold its log into the file."""
        with _mutex:
            self._users -= 1
            descriptors = [] if self._users else _by_inode.pop(self._inode)._descriptors
            for descriptor in descriptors:
                with suppress(OSError):
                    _set_lock(descriptor, False)
            connection.close()
            for descriptor in descriptors:
                os.close(descriptor)


def _set_lock(descriptor: int, held: bool, start: int = 0, length: int = 0) -> None:
    """Take or release a shared lock on some bytes. A length of 0 reaches to the end of the file."""
    if sys.platform == "linux":
        import fcntl

        kind = fcntl.F_RDLCK if held else fcntl.F_UNLCK
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi", kind, os.SEEK_SET, start, length, 0))
