"""Writing the engine's events to the store. While the store is busy or its disk is full, they wait here."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorshare.core.errors import TensorShareError
from tensorshare.core.history import History
from tensorshare.core.lengths import WholeRun
from tensorshare.core.queue import Task
from tensorshare.core.records import CoRun, GroupRun, OomPair, Peak, Profile, Status
from tensorshare.core.scheduling import Event
from tensorshare.runtime.isolation.versions import settle
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.keeper.process import end_parked
from tensorshare.runtime.store import JobRow, Store
from tensorshare.runtime.store.database import StoreBusy
from tensorshare.runtime.supervisor.intake import Intake, clock_offset
from tensorshare.runtime.supervisor.reasons import write_reasons
from tensorshare.scheduling.engine.tracker import Tracker
from tensorshare.scheduling.scheduler import Scheduler

SAVE_EVERY_S = 1.0
RAN_AGAIN = (
    "ran out of memory beside other jobs, so it was started again alone. What its first attempt wrote was "
    "still there, and any lines that it appends to a file may be there twice"
)


class Recorder:
    """Stores events, statuses and measurements, and queues the next attempt of a job that is retried.

    Attributes:
        pending: The events that have not been stored yet.
    """

    def __init__(self, store: Store, scheduler: Scheduler, intake: Intake) -> None:
        self._store, self._scheduler, self._engine, self._intake = store, scheduler, scheduler.engine, intake
        self.pending: list[Event] = []
        self._histories: dict[int, History] = {}
        self._holds: dict[str, str] | None = None
        self._saved_at, self._explained_at, self._logged_error = 0.0, 0.0, ""
        # By job id, this has the launches of the jobs that we may give company. They stay off the disk.
        self._launches: dict[int, Launch] = {}
        self._run_again: set[int] = set()  # These attempts follow one that was crowded out.
        self._engine.on_start = self._remember_launch

    def _remember_launch(self, task: Task) -> None:
        """Keep the means to start a job again, in case the company that we choose takes its memory."""
        if task.policy == "tensorshare" and not task.dry_run:
            with suppress(OSError):  # The device then reports that the job could not start.
                self._launches[task.id] = JobFolder.of(self._store.folder, task.id).read_launch()

    def record(self, events: list[Event], now: float) -> None:
        """Store these events and the jobs' statuses. If the store fails, keep the events for the next call.

        While there are no events and no device's hold changes, statuses are saved every `SAVE_EVERY_S`.
        """
        self.pending += events
        if not self._is_due(now):
            return
        try:
            with self._store.transaction():
                ended = self._write(now)
        except TensorShareError as error:
            if str(error) != self._logged_error and not isinstance(error, StoreBusy):
                self._logged_error = str(error)
                with suppress(OSError):  # The log is on the same disk as the store, which may be full.
                    print(f"{error} Jobs run on, and this is tried again.", file=sys.stderr, flush=True)
            return
        self.pending, self._saved_at, self._holds = [], now, self._scheduler.holds
        self._intake.inventory.unrecorded.clear()
        for row, retried in ended:
            end_parked(folder := JobFolder.of(self._store.folder, row.id))
            settle(folder)  # Its keeper has done this, unless the machine restarted.
            folder.close(done=retried or row.status.state == "done")
            self._histories.pop(row.id, None)
            self._launches.pop(row.id, None)
            self._run_again.discard(row.id)
            if retried or (row.id in self._engine.fail_fast and row.status.state == "failed"):
                self._intake.look_again()
            self._engine.fail_fast.discard(row.id)
            if not retried:
                self._intake.on_end(row, now)

    def _is_due(self, now: float) -> bool:
        engine = self._engine
        if self._holds != self._scheduler.holds:
            return True
        if any(engine.idle or not isinstance(event.record, GroupRun) for event in self.pending):
            return True
        return bool(engine.running or engine.suspended.trackers) and now >= self._saved_at + SAVE_EVERY_S

    def _write(self, now: float) -> list[tuple[JobRow, bool]]:
        """Write all that is pending. Return the jobs that ended, each with whether it is queued again."""
        store, offset, ended = self._store, clock_offset(), []
        if self._holds != self._scheduler.holds:
            store.waits.set_holds(self._scheduler.holds)
        for run, joined in self._intake.inventory.unrecorded.items():
            store.add_devices(run, joined)
        for tracker in self._engine.suspended.trackers.values():
            tracker.wait_until(max(now, tracker.polled_at))
        known = self._engine.running | self._engine.suspended.trackers
        for job, tracker in known.items():
            self._save(job, tracker.status(), tracker)
        if now >= self._explained_at + SAVE_EVERY_S or any(
            event.kind == "put back" for event in self.pending
        ):
            self._explained_at = now
            write_reasons(store, self._scheduler, self._intake)
        for event in self.pending:
            self._add(event, event.at + offset, tracked=event.job in known)
            if isinstance(event.record, Status):
                ended.append(self._end(event.job, event.record, event.at + offset))
        for row in (row for row, retried in ended if not retried):
            self._fail_fast(row)
        store.requests.forget_moves_made()
        return ended

    def _add(self, event: Event, at: float, tracked: bool) -> None:
        """Store an event that happened at the Unix time `at`, with any measurement that it brings.

        Args:
            tracked: Whether the event's job has a tracker, from which its status has been saved already.
        """
        store = self._store
        if not isinstance(event.record, GroupRun | WholeRun):  # These come too often to be listed.
            store.add_event(event.job, at, event.kind, event.detail)
        if event.kind in ("held", "released") and not tracked:
            store.set_status(event.job, Status("suspended" if event.kind == "held" else "queued"))
        match event.record:
            case GroupRun() as group_run:
                store.measurements.set_group_run(group_run)
            case WholeRun() as whole_run:
                store.measurements.add_whole_run(whole_run)
            case Profile() as profile:
                store.measurements.add_profile(profile)
            case CoRun() as corun:
                store.measurements.add_corun(corun)
            case Peak() as peak:
                store.measurements.raise_peak(peak)
            case OomPair() as oom_pair:
                store.measurements.add_oom_pair(oom_pair)

    def _end(self, job: int, status: Status, at: float) -> tuple[JobRow, bool]:
        """Store a job's last status, and queue any further attempt. Return its row, and whether one was."""
        store, folder = self._store, JobFolder.of(self._store.folder, job)
        self._save(job, replace(status, error=status.error and folder.explain(status.error)))
        row = store.job_with_id(job)
        launch = folder.read_launch() if folder.launch.exists() else self._launches.get(job)
        if launch is None or (options := _next_attempt(row, launch.keep, job in self._launches)) is None:
            return row, False
        number = store.add_attempt(job, at, options)
        (again := JobFolder.of(store.folder, number)).prepare(launch)
        again.inherit(folder)
        if status.crowded_out:
            self._run_again.add(number)
        store.add_event(number, at, "retried", status.error.partition("\n")[0])
        return row, True

    def _fail_fast(self, row: JobRow) -> None:
        """Cancel the rest of the run if this job calls for that. One that never got a device does not."""
        status, store = row.status, self._store
        failed = status.state == "failed" and status.device and row.id in self._engine.fail_fast
        if failed and (count := store.requests.abort(row.run)):
            others = f"{count:,} other job{'s' * (count > 1)}"
            store.set_status(row.id, replace(status, note=f"failed, so fail_fast ended {others}"))

    def _save(self, job: int, status: Status, tracker: Tracker | None = None) -> None:
        if job in self._run_again and status.device and RAN_AGAIN not in status.notes:
            status = replace(status, notes=(RAN_AGAIN, *status.notes))
        self._store.set_status(job, status, tracker)
        # A job that has only ever run alone and unbroken needs no history.
        if status.partners or status.suspensions or status.paused_s:
            if job not in self._histories:
                self._histories[job] = self._store.job_with_id(job).history()
            self._histories[job].add(status)
            self._store.set_history(job, self._histories[job])


def _next_attempt(row: JobRow, may_restart: bool, shared_by_us: bool) -> Mapping[str, Any] | None:
    """Return the options of a job's next attempt, or None if it gets none.

    An ending that was not the job's own fault uses up none of its retries. A job that has run out of memory
    in company of our choosing runs again alone, once, even if it may not otherwise restart: its user would
    do just that. A job that never began runs again too. One that may have finished never does.
    """
    status, options = row.status, row.options
    if row.cancel or status.device is None or status.may_have_finished:
        return None
    if status.never_began:
        return options
    if shared_by_us and status.crowded_out and not options.get("alone"):
        return {**options, "alone": True}
    if not may_restart:
        return None
    if status.state == "interrupted":
        return options
    # On a cluster every launch is kept, in case its machine is lost. That permits no other restart.
    if status.state != "failed" or status.stopped or not options.keys() & {"restartable", "retries"}:
        return None
    if status.cut_short:
        return options
    if status.crowded_out:
        return {**options, "alone": True}
    return {**options, "retries": options["retries"] - 1} if options.get("retries") else None
