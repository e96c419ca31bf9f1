"""What a client does in the place of a supervisor that has stalled, or is too old for a request."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from tensorshare.core.errors import TensorShareError
from tensorshare.core.files import try_lock
from tensorshare.core.records import Status
from tensorshare.runtime import control, heartbeat
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process import JobProcess, condition_of, end_parked
from tensorshare.runtime.store import JobRow, Store
from tensorshare.runtime.store.database import PATIENCE_S

_POLL_S = 0.05
_DYING_S = 3.0  # A supervisor that outlives SIGKILL by this long is stuck in the kernel, and will never act.
_ENDING_S = 30.0  # Jobs that take longer than this to end are left to the next supervisor.
_MODULE, _RELEASED_MODULE = "tensorshare.runtime.supervisor", "tensorshare.supervisor"


def replace_outdated(lab: Path) -> None:
    """Replace a supervisor of the first release, which can read neither new runs nor new requests."""
    with suppress(OSError, ValueError):
        process = _supervisor(lab, int((lab / control.LOCK).read_text()), [_RELEASED_MODULE])
        if process and not heartbeat.is_held(lab):
            if (lock := _kill(lab, process)) is not None:
                os.close(lock)
            control.ensure_running(lab)


def unlock_store(store: Store) -> None:
    """Wait until the store can be written. If a supervisor has stalled in the middle of a write, end it."""
    give_up_at = time.monotonic() + PATIENCE_S
    while store.is_locked(1.0) and time.monotonic() < give_up_at:
        if (process := _stalled(store.folder)) and (lock := _kill(store.folder, process)) is not None:
            os.close(lock)


def cancel_requested(store: Store) -> None:
    """End a stalled supervisor, cancel the jobs for which that has been asked, and start another supervisor.

    The jobs are not left to the new supervisor, since it may stall for the same reason. Only those that have
    started on a cluster are, since no one else can reach them.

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
        _cancel(store, [store.job_with_id(job) for job in store.cancel_requests()])
    finally:
        if lock is not None:
            os.close(lock)
    control.ensure_running(store.folder)


def _stalled(lab: Path) -> psutil.Process | None:
    pid = heartbeat.stalled_process(lab)
    return _supervisor(lab, pid, [_MODULE, _RELEASED_MODULE]) if pid else None


def _supervisor(lab: Path, pid: int, modules: Sequence[str]) -> psutil.Process | None:
    """Return the process that has this id, but only if its command line is that of this lab's supervisor."""
    with suppress(psutil.Error):
        words = (process := psutil.Process(pid)).cmdline()
        if any(words[-4:-1] == ["-m", module, str(lab)] for module in modules):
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
    on_cluster = {run: bool(store.run(run).devices[0].cluster) for run in {row.run for row in rows}}
    ended: list[tuple[JobRow, Status]] = []
    stopping: list[tuple[JobRow, Callable[[], Status | None]]] = []
    for row in rows:
        folder = JobFolder.of(store.folder, row.id)
        if not (folder.device.exists() or row.status.device):
            ended.append((row, Status("cancelled", wait_s=max(0.0, time.time() - row.submitted_at))))
        elif not on_cluster[row.run]:
            stopping.append((row, _stop(row, folder)))
    give_up_at = time.monotonic() + _ENDING_S
    while True:
        _record(store, ended)
        if not stopping or time.monotonic() > give_up_at:
            return
        time.sleep(_POLL_S)
        ended = [(row, status) for row, poll in stopping if (status := poll())]
        gone = {row.id for row, _ in ended}
        stopping = [(row, poll) for row, poll in stopping if row.id not in gone]


def _stop(row: JobRow, folder: JobFolder) -> Callable[[], Status | None]:
    """Tell a job that has been started to end. Return a function that gives its status once it has."""
    cancelled = replace(row.status, state="cancelled", stopped=True)
    if condition_of(folder) != "traceable":
        return lambda: cancelled
    if (end := folder.read_exit()) and end.code == 0:  # It finished while the supervisor was stalled.
        return lambda: replace(row.status, state="done", exit_code=0)
    process = JobProcess(folder)
    process.stop(time.monotonic(), abruptly=False)

    def poll() -> Status | None:
        end = process.poll(time.monotonic(), False).exit
        return replace(cancelled, exit_code=end.code) if end else None

    return poll


def _record(store: Store, ended: Sequence[tuple[JobRow, Status]]) -> None:
    with store.transaction():
        for row, status in ended:
            store.set_status(row.id, status)
            store.add_event(row.id, time.time(), "ended", status.state)
    for row, status in ended:
        end_parked(folder := JobFolder.of(store.folder, row.id))
        folder.close(done=status.state == "done")
