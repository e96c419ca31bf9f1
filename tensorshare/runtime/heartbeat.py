"""The file by which a supervisor shows that it is still at work, and by which clients see that it is not."""

import os
import struct
import time
from contextlib import suppress
from pathlib import Path

from tensorshare.runtime.allocation import may_run

BEAT = "supervisor.beat"
STALLED_AFTER_S = 10.0
# The record has the monotonic time of the latest beat, its Unix time, the process id, and the present task.
_RECORD = struct.Struct("<ddq200s")


class Heartbeat:
    """The supervisor's side of the file. It locks the file, so that a dead one never counts as stalled."""

    def __init__(self, lab: Path) -> None:
        import fcntl

        self._descriptor: int | None = None
        with suppress(OSError):  # A full disk must not keep the supervisor from guarding jobs.
            self._descriptor = os.open(lab / BEAT, os.O_RDWR | os.O_CREAT, 0o600)
            self.beat()
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def beat(self, doing: str = "") -> None:
        """Record that the supervisor is at work now. `doing` names what it begins, in case that hangs."""
        if self._descriptor is not None:
            record = _RECORD.pack(time.monotonic(), time.time(), os.getpid(), doing.encode(errors="replace"))
            with suppress(OSError):
                os.pwrite(self._descriptor, record, 0)


def _is_held(lab: Path) -> bool:
    """Tell whether the supervisor that keeps the heartbeat is alive."""
    import fcntl

    if not may_run(lab):  # Another node's clock and locks tell nothing here.
        return False
    try:
        with (lab / BEAT).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        # Another client that is looking just now holds the lock too, but exclusively.
        with suppress(OSError), (lab / BEAT).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    except OSError:
        pass
    return False


def stalled_process(lab: Path) -> int | None:
    """Return the process id of the lab's supervisor if it has stalled, or else None."""
    record = _stale_record(lab)
    return record and record[1]


def stall(lab: Path) -> str:
    """Return sentences that tell a user that the lab's supervisor has stalled, or "" if it has not."""
    if (record := _stale_record(lab)) is None:
        return ""
    since, pid, doing = record
    return (
        f"The supervisor has been stalled since {time.strftime('%H:%M:%S', time.localtime(since))}"
        f"{doing and f', {doing}'}. No job starts, no limit is held, and states are out of date. "
        f"Cancelling still works. After `kill -9 {pid}`, the next call starts another."
    )


def _stale_record(lab: Path) -> tuple[float, int, str] | None:
    """Return the Unix time, the process id and the task of a live supervisor's last beat, if that is old."""
    try:
        at, since, pid, doing = _RECORD.unpack(before := (lab / BEAT).read_bytes())
        # It is read again, since a new supervisor may have taken the lock in the meantime.
        if time.monotonic() > at + STALLED_AFTER_S and _is_held(lab) and (lab / BEAT).read_bytes() == before:
            return since, pid, doing.rstrip(b"\0").decode(errors="ignore")
    except (OSError, struct.error):
        pass
    return None
