"""Steps the engine on the real clock, and is the only writer of run state."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorshare.core.errors import PolicyError
from tensorshare.core.files import try_lock
from tensorshare.core.history import History
from tensorshare.core.queue import Task
from tensorshare.core.records import CoRun, Profile, Status
from tensorshare.core.scheduling import TICK_S, Event
from tensorshare.devices.discovery import open_device
from tensorshare.devices.folder import JobFolder
from tensorshare.devices.local import LocalDevice
from tensorshare.engine import Engine
from tensorshare.policies import POLICIES
from tensorshare.policies.by_run import ByRun
from tensorshare.policies.custom import unpacked
from tensorshare.store import JobRow, RunRow, Store
from tensorshare.supervisor.control import LOCK

CALM_TICK_S = 0.2
SAVE_EVERY_S = 1.0
IDLE_EXIT_S = 1.0


def serve(lab: Path, held: int) -> None:
    store = Store(lab)
    lock: int | None = held
    while lock is not None:
        os.ftruncate(lock, 0)
        os.pwrite(lock, str(os.getpid()).encode(), 0)
        Supervisor(store).run_until_idle()
        store.forget_ended_policies()
        os.close(lock)
        # A client may have queued a job just now, seen the lock held, and trusted us with it.
        lock = try_lock(lab / LOCK) if store.open_jobs() else None


class Supervisor:
    def __init__(self, store: Store) -> None:
        self._store, self._knowledge = store, store.knowledge()
        self._policies = ByRun({name: make() for name, make in POLICIES.items()})
        self._engine = Engine(self._policies, self._knowledge)
        self._devices: dict[str, LocalDevice] = {}
        self._histories: dict[int, History] = {}
        self._seen_version = self._seen_job = -1
        self._saved_at = 0.0

    def run_until_idle(self) -> None:
        busy_at = time.monotonic()
        while (now := time.monotonic()) < busy_at + IDLE_EXIT_S or not self._engine.idle:
            self._take_requests(now)
            self._record(self._engine.step(time.monotonic()), now)
            self._fail_unplanned(now)
            if not self._engine.idle:
                busy_at = now
            devices = [tracker.device for tracker in self._engine.running.values()]
            time.sleep(TICK_S if len(set(devices)) < len(devices) else CALM_TICK_S)

    def _fail_unplanned(self, now: float) -> None:
        """Jobs whose policy has failed. Those that have started run on freely."""
        failures = self._policies.failures
        for task in [task for task in self._engine.waiting if task.policy in failures] if failures else ():
            self._engine.drop(task, Status("failed", error=f"never started. {failures[task.policy]}"), now)

    def _policy_name(self, run: RunRow) -> str:
        if run.own_policy is None:
            return run.policy
        name = f"run {run.id}"
        if name not in self._policies.policies and name not in self._policies.failures:
            try:
                self._policies.policies[name] = unpacked(run.own_policy)
            except PolicyError as error:
                self._policies.failures[name] = str(error)
        return name

    def _take_requests(self, now: float) -> None:
        version = self._store.version_of_others()
        if version == self._seen_version:
            return
        self._seen_version = version
        rows = self._store.open_jobs(after=self._seen_job)
        runs = {run: self._store.run(run) for run in {row.run for row in rows}}
        if rows:
            self._knowledge.adopt(self._store.estimates())
            self._knowledge.set_timings(self._store.timings())
        ids: dict[tuple[int, str | None], int] = {(row.run, row.name): row.id for row in rows}
        for row in rows:
            self._take(row, runs[row.run], ids.get((row.run, row.pinned)), now)
            self._seen_job = row.id
        for job in self._store.cancel_requests():
            self._engine.cancel(job, now)

    def _take(self, row: JobRow, run: RunRow, pinned: int | None, now: float) -> None:
        for info in run.devices:
            if info.address not in self._devices:
                self._devices[info.address] = open_device(info, self._store.folder)
                self._engine.add_device(self._devices[info.address])
        task = Task(
            row.id,
            row.name,
            row.workload,
            row.max_slowdown,
            row.steps,
            devices=tuple(info.address for info in run.devices),
            policy=self._policy_name(run),
            submitted_at=row.submitted_at - _clock_offset(),
            dry_run=run.dry_run,
            pinned=pinned,
            apart=row.apart,
        )
        marker = JobFolder.of(self._store.folder, row.id).device
        address = row.status.device or (marker.exists() and marker.read_text())
        if address:  # started by an earlier supervisor
            self._devices[address].adopt(row.id)
            self._histories[row.id] = row.history()
            self._engine.adopt(task, address, row.memo, now)
        else:
            self._engine.submit(task)

    def _record(self, events: list[Event], now: float) -> None:
        if not events and (now < self._saved_at + SAVE_EVERY_S or not self._engine.running):
            return
        self._saved_at, offset = now, _clock_offset()
        with self._store.transaction():
            for job, tracker in self._engine.running.items():
                self._save(job, tracker.status(), tracker.memo())
            for event in events:
                self._store.add_event(event.job, event.at + offset, event.kind, event.detail)
                match event.record:
                    case Profile() as profile:
                        self._store.add_profile(profile)
                    case CoRun() as corun:
                        self._store.add_corun(corun)
                    case Status() as status:
                        folder = JobFolder.of(self._store.folder, event.job)
                        folder.discard_launch()
                        error = status.error and folder.explain(status.error)
                        self._save(event.job, replace(status, error=error))
                        self._histories.pop(event.job, None)

    def _save(self, job: int, status: Status, memo: dict[str, Any] | None = None) -> None:
        self._store.set_status(job, status, memo)
        if status.partners:  # alone, there is nothing to tell
            history = self._histories.setdefault(job, History())
            history.add(status)
            self._store.set_history(job, history)


def _clock_offset() -> float:
    """The engine runs on the monotonic clock, and the store keeps Unix time."""
    return time.time() - time.monotonic()
