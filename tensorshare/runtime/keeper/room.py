"""Keeps room on the disk for what a job is about to write to its log, and says when that has run out."""

import os
from contextlib import suppress
from pathlib import Path

from tensorshare.hook._tensorshare_files import NO_ROOM, UNSAVED_PREFIX
from tensorshare.runtime.keeper.folder import Ending, JobFolder

AHEAD_BYTES = 2**20  # A job can print at least half of this on a full disk, before its writes fail.
_BLOCK, _KEEP_SIZE = 4096, 1
_NEARLY_NOTHING = 2**18
_LOG_CUT = "may have lost output, and the metrics printed in it, since the lab's disk was full"
_RESULTS_LOST = "has lost its last results, since it was ended while the disk had no room for them"


def is_full(folder: Path) -> bool:
    """Tell whether the disk of a folder is full. A quota does not show here."""
    with suppress(OSError):
        disk = os.statvfs(folder)
        free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
        return bool((disk.f_blocks and free < _NEARLY_NOTHING) or (disk.f_files and not disk.f_favail))
    return False


def lacks_room(error: BaseException, folder: Path) -> bool:
    """Tell whether a folder's full disk, or a quota, is the likely cause of an error.

    An error that says so is believed, since there may be room again by now.
    """
    code = getattr(error, "errno", None) or getattr(error, "sqlite_errorname", None)
    return code in (*NO_ROOM, "SQLITE_FULL") or is_full(folder)


def note_unsaved(folder: JobFolder) -> None:
    """Have the report say so if a process of an ended job still had results to write."""
    if marks := list(folder.path.glob(f"{UNSAVED_PREFIX}*")):
        folder.note(_RESULTS_LOST)
    for mark in marks:
        mark.unlink(missing_ok=True)


class Room:
    """The room beyond the end of one job's log.

    Raises:
        OSError: The disk is full already.
    """

    def __init__(self, folder: JobFolder) -> None:
        from tensorshare.runtime.keeper import libc  # Only a keeper needs ctypes.

        self._folder, self._end, self._call = folder, 0, libc.call
        self._is_refused = self._has_run_out = False
        with folder.remarks.open("a") as remarks:
            remarks.write("\n")  # The file now has a block, which is enough for several notes.
        self._log = os.open(folder.log, os.O_WRONLY | os.O_CREAT, 0o666)
        self.watch()

    def watch(self) -> None:
        """Keep the room ahead of the log, and leave a note if the log has come to its end."""
        size = os.fstat(self._log).st_size
        if size + AHEAD_BYTES // 2 > self._end:
            try:
                self._call("fallocate", self._log, _KEEP_SIZE, size, AHEAD_BYTES)
                self._end, self._is_refused = size + AHEAD_BYTES, False
            except OSError as error:  # Some file systems cannot set room aside.
                self._is_refused = error.errno in NO_ROOM
        if size + _BLOCK > self._end and not self._has_run_out and is_full(self._folder.path):
            self._has_run_out = True
            self._folder.note(_LOG_CUT)

    def blamed(self, ending: Ending) -> Ending:
        """Return a failure with the full disk named, since the job may have had no room to say so itself."""
        self.watch()
        if not ending.code or ending.error or not (self._is_refused or is_full(self._folder.path)):
            return ending
        explained = self._folder.exit_of(0.0, ending).explained
        return ending._replace(error=f"{explained} while the lab's disk was full")
