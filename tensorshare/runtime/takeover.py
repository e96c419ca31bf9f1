"""What a client does in the place of a supervisor that has stalled, so that cancelling always works."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from tensorshare.core.errors import TensorShareError
from tensorshare.core.files import try_lock
from tensorshare.runtime import cancels, control, heartbeat
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process import JobProcess, condition_of, end_parked, has_finished
from tensorshare.runtime.keeper.room import is_full
from tensorshare.runtime.store import JobRow, Store

_POLL_S = 0.05
_DYING_S = 3.0  # A supervisor that outlives SIGKILL by this long is stuck in the kernel, and will never act.
_ENDING_S = 30.0  # Jobs that take longer than this to end are left to the next supervisor.


def cancel_requested(store: Store) -> None:
    """End a stalled supervisor, cancel the jobs for which that has been asked, and start another supervisor.

    The jobs are not left to the new supervisor, since it may stall for the same reason. Only those that have
    started on a cluster are, since no one else can reach them. All are, if the store cannot be written.

    Raises:
        TensorShareError: If the supervisor cannot be found from here, as from another container.
    """
    if (process := _stalled(store.folder)) is None:
        if heartbeat.stall(store.folder):
            raise TensorShareError(
                "The supervisor has stalled, and its process cannot be seen from here. The request stands. "
                "Cancel again from the machine or container in which the jobs were submitted."
            )
        return
    lock = _kill(store.folder, process)
    if lock is None and not heartbeat.stall(store.folder):
        return  # Another client has started a new supervisor already.
    try:
        jobs = set(store.requests.cancels())
        for run, ids in cancels.requested(store.folder).values():
            jobs |= store.open_ids(run).intersection(ids)
        if not (is_full(store.folder) or store.db.is_locked(1.0)):
            _cancel(store, [store.job_with_id(job) for job in sorted(jobs)])
    finally:
        if lock is not None:
            os.close(lock)
    control.ensure_running(store.folder)


def _stalled(lab: Path) -> psutil.Process | None:
    """Return the process that has stalled, but only if its command line is that of this lab's supervisor."""
    if pid := heartbeat.stalled_process(lab):
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).cmdline()[-4:-1] == ["-m", control.SUPERVISOR, str(lab)]:
                return process
    return None


def _kill(lab: Path, process: psutil.Process) -> int | None:
    """Kill a supervisor, and return the lab's lock if that comes free."""
    with suppress(psutil.Error):
        process.kill()
    give_up_at = time.monotonic() + _DYING_S
    while (lock := try_lock(lab / control.LOCK)) is None and time.monotonic() < give_up_at:
        time.sleep(_POLL_S / 10)
    return lock


def _cancel(store: Store, rows: Sequence[JobRow]) -> None:
    stopping: list[tuple[JobRow, JobProcess]] = []
    for row in rows:
        folder = JobFolder.of(store.folder, row.id)
        if not (folder.device.exists() or row.status.device):
            _end(store, row, state="cancelled", wait_s=max(0.0, time.time() - row.submitted_at))
        elif store.run(row.run).devices[0].cluster:
            continue
        elif condition_of(folder) != "traceable":
            _end(store, row, state="cancelled", stopped=True)
        elif has_finished(folder):
            _end(store, row, state="done", exit_code=0)
        else:
            (process := JobProcess(folder)).stop(time.monotonic(), abruptly=False)
            stopping.append((row, process))
    give_up_at = time.monotonic() + _ENDING_S
    for row, process in stopping:
        while not (end := process.poll(time.monotonic(), False).exit) and time.monotonic() < give_up_at:
            time.sleep(_POLL_S)
        if end:
            _end(store, row, state="cancelled", stopped=True, exit_code=end.code)


def _end(store: Store, row: JobRow, **changes: Any) -> None:
    """Record a job's end, with these changes to its status, and clean up after it."""
    status = replace(row.status, **changes)
    with store.transaction():
        store.set_status(row.id, status)
        store.add_event(row.id, time.time(), "ended", status.state)
    end_parked(folder := JobFolder.of(store.folder, row.id))
    folder.close(done=status.state == "done")
