"""The methods of `Run` that change what becomes of its jobs."""

import math
import time
from collections.abc import Callable

from tensorshare.api.run_handle import POLL_S, RunHandle
from tensorshare.core.arguments import check_count, check_limit
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.records import ENDED
from tensorshare.runtime import heartbeat, takeover
from tensorshare.runtime.store import JobRow

# A job that has shown no step may turn out to have a suspend method for this long.
_METHOD_WAIT_STARTING_S = 60.0
_METHOD_WAIT_STEPPING_S = 2.0  # A job that takes steps needs only the time for its status to be rewritten.
_DECLINED = "could not be suspended, and runs on. Its log may say why."
_NO_METHOD = (
    "cannot be suspended, and runs on. That takes ts.Checkpoint in its script, a signal that it "
    "catches given as suspend=, or cuda-checkpoint on the PATH."
)


class SteeringMethods(RunHandle):
    """The part of `Run` that cancels, updates, suspends and moves jobs."""

    def cancel(self, name: str | None = None) -> list[str]:
        """End the named job, or all jobs. Return the names of those ended, once their processes are gone.

        If the supervisor has stalled, this call ends it and the jobs itself, and starts another.

        Example:
            >>> run.cancel("cnn")
            >>> run.cancel()
        """
        name = None if name is None else self._job(name).name
        if not self._store.open_ids(self.id):
            return []
        takeover.unlock_store(self._store)
        jobs = self._store.request_cancel(self.id, name)

        def ended(open_ids: set[int]) -> bool:
            if open_ids.isdisjoint(jobs):
                return True
            if heartbeat.stall(self._store.folder):
                takeover.cancel_requested(self._store)
            return False

        self._wait_until(ended, None)
        return list(jobs.values())

    def update(
        self, name: str | None = None, *, max_slowdown: float | None = None, priority: int | None = None
    ) -> list[str]:
        """Change the limit or priority of the named job, or of all that have not ended. Return their names.

        A new limit covers the job's whole time, so what a running job has lost so far counts against it.
        Retries keep the new values.

        Raises:
            InputError: If a value cannot be used, or the named job has ended. Nothing has then changed.

        Example:
            >>> run.update("cnn", priority=1)
            >>> run.update(max_slowdown=2.0)
        """
        given = {"max_slowdown": max_slowdown, "priority": priority}
        if not (change := ", ".join(f"{key}={value}" for key, value in given.items() if value is not None)):
            raise InputError("Give a new max_slowdown, a new priority, or both.")
        if max_slowdown is not None:
            check_limit(max_slowdown)
        if priority is not None:
            check_count(-(10**6), 10**6, priority=priority)
        store = self._store
        with store.transaction():
            rows = store.jobs(self.id) if name is None else [self._open_job(name, "updated")]
            rows = [row for row in rows if row.status.state not in ENDED]
            for row in rows:
                if max_slowdown is not None and "objective" in row.options:
                    raise InputError(f"Job {row.name!r} is a service, which has no max_slowdown to change.")
                limit = None if max_slowdown is None else float(max_slowdown)
                store.request_update(row.id, limit, None if priority is None else int(priority))
                store.add_event(row.id, time.time(), "updated", change)
        takeover.replace_outdated(store.folder)
        self._open_ids()
        return [row.name for row in rows]

    def suspend(self, name: str) -> None:
        """Have a job save its state and free its device, and put it on hold until `resume`.

        The call returns once the device is free. A job that has not started is just put on hold.

        Raises:
            InputError: If the job has ended, or if it has started and has no suspend method or fails to
                save. It then carries on.

        Example:
            >>> run.suspend("cnn")
            >>> run.resume("cnn")
        """
        self._request(name, True, None, lambda row: row.status.state == "suspended")

    def resume(self, name: str) -> None:
        """Put a suspended job back in the queue. A job that has run before goes to the queue's head.

        Raises:
            InputError: If the job is neither suspended nor on hold.

        Example:
            >>> run.suspend("cnn")
            >>> run.resume("cnn")
        """
        row = self._open_job(name, "resumed")
        if not row.hold and row.status.state != "suspended":
            raise InputError(f"Job {name!r} is {row.status.state}, not suspended.")
        self._store.set_request(row.id, False, row.move_to)
        self._open_ids()

    def migrate(self, name: str, device: str) -> None:
        """Suspend a job, and resume it on another of the run's devices once that is free.

        The call returns when the job has left the device that it was on.

        Raises:
            InputError: If the run has no such device, or if the job has ended, has several workers, or has
                no suspend method that lets it move.

        Example:
            >>> run.migrate("cnn", "cuda:1")
        """
        addresses = {info.name: info.address for info in self._store.run(self.id).devices}
        if not isinstance(device, str) or device not in addresses:
            raise InputError(f"This run has no device {device!r}. It has {', '.join(addresses)}.")
        if self._job(name).options.get("workers", 1) > 1:
            raise InputError(f"Job {name!r} has several workers, so it cannot go to one device. Suspend it.")
        if (to := addresses[device]) in self._store.drains():
            raise InputError(f"{device} is drained, so no job can go there.")
        self._request(name, False, to, lambda row: not row.status.on_device or row.status.device == to)

    def _open_job(self, name: str, participle: str) -> JobRow:
        if (row := self._job(name)).status.state in ENDED:
            raise InputError(f"Job {name!r} is {row.status.state}, so it cannot be {participle}.")
        return row

    def _request(self, name: str, hold: bool, move_to: str | None, is_met: Callable[[JobRow], bool]) -> None:
        """Ask the supervisor to put a job on hold or to move it, and wait until `is_met` says that it has.

        A job that is still starting is first given time to show whether it has a suspend method.
        """
        row, asked, no_method_since = self._open_job(name, "suspended" if hold else "moved"), False, math.inf
        stepped = False
        while row.id in self._open_ids():
            row, now = self._store.job_with_id(row.id), time.monotonic()
            status, already_there = row.status, row.status.device == move_to
            if move_to and status.suspends_by == "cuda-checkpoint" and not already_there:
                self._store.set_request(row.id, row.hold, None)
                raise InputError(
                    f"Job {name!r} cannot move: with cuda-checkpoint it resumes only where it was."
                )
            if status.stepping and not stepped:  # The shorter wait for a suspend method begins only now.
                stepped, no_method_since = True, math.inf
            if not status.on_device or status.suspends_by or (move_to and already_there):
                no_method_since = math.inf
                if not asked:
                    self._store.set_request(row.id, hold, move_to)
                    asked = True
                if is_met(row):
                    return
            elif now > (no_method_since := min(no_method_since, now)) + (
                _METHOD_WAIT_STEPPING_S if status.stepping else _METHOD_WAIT_STARTING_S
            ):
                self._store.set_request(row.id, False, None)
                raise InputError(f"Job {name!r} {_DECLINED if asked else _NO_METHOD}")
            if stall := heartbeat.stall(self._store.folder):
                raise TensorShareError(
                    f"{stall} {'The request stands.' if asked else 'Nothing has changed.'}"
                )
            time.sleep(POLL_S)
