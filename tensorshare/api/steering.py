"""Changes what becomes of a run's jobs. `Run`'s methods of the same names describe each change."""

import math
import time
from collections.abc import Callable, Collection

from tensorshare.api.handle import POLL_S, RunHandle
from tensorshare.core.arguments import check_count, check_limit
from tensorshare.core.errors import InputError, TensorShareError, warn_caller
from tensorshare.core.records import ENDED
from tensorshare.runtime import cancels, heartbeat, takeover
from tensorshare.runtime.store import JobRow
from tensorshare.runtime.supervisor.backlog import stopped_writer

# A job that has shown no step may turn out to have a suspend method for this long.
_METHOD_WAIT_STARTING_S = 60.0
_METHOD_WAIT_STEPPING_S = 2.0  # A job that takes steps needs only the time for its status to be rewritten.
_WRITE_WAIT_S = 1.0  # A cancel waits this long for the store, and then does without it.
_TROUBLE_S = 2.0  # The news of a full disk outlives it until the supervisor has stored its backlog.
_DECLINED = "could not be suspended, and runs on. Its log may say why."
_NO_METHOD = (
    "cannot be suspended, and runs on. That takes ts.Checkpoint in its script, a signal that it "
    "catches given as suspend=, or cuda-checkpoint on the PATH."
)


def cancel(run: RunHandle, name: str | None = None) -> list[str]:
    """End the named job or all jobs, even if the supervisor has stalled, and return their names."""
    names = [None] if name is None else [row.name for row in run.jobs(name)]
    if not run.store.open_ids(run.id):
        return []
    jobs, is_stored = request_cancel(run, names)

    def ended(open_ids: set[int]) -> bool:
        if open_ids.isdisjoint(jobs):
            return True
        if heartbeat.stall(run.store.folder):
            takeover.cancel_requested(run.store)
        return False

    run.wait_until(ended)
    while not is_stored and (later := _cancel_past_the_store(run, list(jobs.values()))):
        jobs |= later  # These attempts were queued just before the request.
        run.wait_until(ended)
    if not is_stored and (trouble := run.store_trouble()):
        warn_caller(f"The jobs have ended. {trouble}")
    return list(dict.fromkeys(jobs.values()))


def request_cancel(run: RunHandle, names: Collection[str | None]) -> tuple[dict[int, str], bool]:
    """Ask for the open jobs of these names to be cancelled, where None stands for all.

    Returns:
        Their names by id, and whether the request could be stored.
    """
    run.store.db.claim()  # A visitor to a Slurm job's lab may not cancel through files either.
    try:
        with run.store.db.impatient(_WRITE_WAIT_S):
            return run.store.requests.cancel(run.id, *names), True
    except TensorShareError:  # A runaway job must be stoppable on the very disk that it has filled.
        return _cancel_past_the_store(run, names), False


def _cancel_past_the_store(run: RunHandle, names: Collection[str | None]) -> dict[int, str]:
    """Ask through files for the open jobs of these names to be cancelled, and return their names by id."""
    wanted = set(names)
    rows = (row for row in run.rows() if row.status.state not in ENDED)
    jobs = {row.id: row.name for row in rows if None in wanted or row.name in wanted}
    try:
        cancels.request(run.store.folder, run.id, jobs)
    except OSError as error:
        raise TensorShareError(f"Cannot ask for a cancel in {run.store.folder}: {error.strerror}.") from error
    return jobs


def _check_unlocked(run: RunHandle) -> None:
    """Raise at once if a write would wait for a process that has been stopped."""
    if cause := stopped_writer(run.store.folder):
        raise TensorShareError(f"The lab's store is locked: {cause}. Nothing has changed.")


def update(run: RunHandle, name: str | None, max_slowdown: float | None, priority: int | None) -> list[str]:
    """Change the limit or priority of the named job or of all open ones, and return their names."""
    given = {"max_slowdown": max_slowdown, "priority": priority}
    if not (change := ", ".join(f"{key}={value}" for key, value in given.items() if value is not None)):
        raise InputError("Give a new max_slowdown, a new priority, or both.")
    if max_slowdown is not None:
        check_limit(max_slowdown)
    if priority is not None:
        check_count(-(10**6), 10**6, priority=priority)
    store = run.store
    _check_unlocked(run)
    with store.transaction():
        rows = store.jobs(run.id) if name is None else run.jobs(name)
        if name is not None and len(rows) == 1:
            _open_job(run, name, "updated")
        rows = [row for row in rows if row.status.state not in ENDED]
        for row in rows:
            if max_slowdown is not None and "objective" in row.options:
                raise InputError(f"Job {row.name!r} is a service, which has no max_slowdown to change.")
            limit = None if max_slowdown is None else float(max_slowdown)
            store.requests.update(row.id, limit, None if priority is None else int(priority))
            store.add_event(row.id, time.time(), "updated", change)
    run.open_ids()
    return [row.name for row in rows]


def suspend(run: RunHandle, name: str) -> None:
    """Put a job on hold, and wait until it has left its device."""
    _request(run, name, True, None, lambda row: row.status.state == "suspended")


def resume(run: RunHandle, name: str) -> None:
    """Take a job off hold."""
    row = _open_job(run, name, "resumed")
    if not row.hold and row.status.state != "suspended":
        raise InputError(f"Job {name!r} is {row.status.state}, not suspended.")
    run.store.requests.place(row.id, False, row.move_to)
    run.open_ids()


def migrate(run: RunHandle, name: str, device: str) -> None:
    """Ask for a job to move to a device, and wait until it has left the one that it was on."""
    addresses = {info.name: info.address for info in run.store.run(run.id).devices}
    if not isinstance(device, str) or device not in addresses:
        raise InputError(f"This run has no device {device!r}. It has {', '.join(addresses)}.")
    if run.job(name).options.get("workers", 1) > 1:
        raise InputError(f"Job {name!r} has several workers, so it cannot go to one device. Suspend it.")
    if (to := addresses[device]) in run.store.requests.drains():
        raise InputError(f"{device} is drained, so no job can go there.")
    _request(run, name, False, to, lambda row: not row.status.on_device or row.status.device == to)


def _open_job(run: RunHandle, name: str, participle: str) -> JobRow:
    if (row := run.job(name)).status.state in ENDED:
        raise InputError(f"Job {name!r} is {row.status.state}, so it cannot be {participle}.")
    _check_unlocked(run)
    return row


def _request(
    run: RunHandle, name: str, hold: bool, move_to: str | None, is_met: Callable[[JobRow], bool]
) -> None:
    """Ask the supervisor to put a job on hold or to move it, and wait until `is_met` says that it has.

    A job that is still starting is first given time to show whether it has a suspend method.
    """
    row, asked, no_method_since = _open_job(run, name, "suspended" if hold else "moved"), False, math.inf
    stepped, sound_at = False, time.monotonic()
    while row.id in run.open_ids():
        row, now = run.store.job_with_id(row.id), time.monotonic()
        status, already_there = row.status, row.status.device == move_to
        if move_to and status.suspends_by == "cuda-checkpoint" and not already_there:
            run.store.requests.place(row.id, row.hold, None)
            raise InputError(f"Job {name!r} cannot move: with cuda-checkpoint it resumes only where it was.")
        if status.stepping and not stepped:  # The shorter wait for a suspend method begins only now.
            stepped, no_method_since = True, math.inf
        if not status.on_device or status.suspends_by or (move_to and already_there):
            no_method_since = math.inf
            if not asked:
                run.store.requests.place(row.id, hold, move_to)
                asked = True
            if is_met(row):
                return
        elif now > (no_method_since := min(no_method_since, now)) + (
            _METHOD_WAIT_STEPPING_S if status.stepping else _METHOD_WAIT_STARTING_S
        ):
            run.store.requests.place(row.id, False, None)
            raise InputError(f"Job {name!r} {_DECLINED if asked else _NO_METHOD}")
        if not (trouble := run.store_trouble()):
            sound_at = now
        lasting_trouble = trouble if now > sound_at + _TROUBLE_S else ""
        if stall := heartbeat.stall(run.store.folder) or lasting_trouble:
            raise TensorShareError(f"{stall} {'The request stands.' if asked else 'Nothing has changed.'}")
        time.sleep(POLL_S)
