"""The supervisor's loop, which steps the engine on the real clock and is the only writer of run state."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from tensorshare.core.errors import TensorShareError
from tensorshare.core.files import try_lock
from tensorshare.core.queue import PAIR
from tensorshare.core.records import Status
from tensorshare.core.scheduling import TICK_S, DeviceView
from tensorshare.runtime import cancels, cleaning, protocol
from tensorshare.runtime.agents import Agents
from tensorshare.runtime.control import LOCK, revive
from tensorshare.runtime.finisher import Finishers
from tensorshare.runtime.heartbeat import Heartbeat
from tensorshare.runtime.isolation.claims import Claims
from tensorshare.runtime.store import Store
from tensorshare.runtime.supervisor.backlog import Backlog
from tensorshare.runtime.supervisor.deadlines import Deadlines
from tensorshare.runtime.supervisor.intake import Intake
from tensorshare.runtime.supervisor.recorder import Recorder
from tensorshare.scheduling.scheduler import Scheduler

# A tick is this long while nothing happens, and every job that shares runs freely with this much slack.
CALM_TICK_S, CALM_SLACK_S = 0.2, 1.0
IDLE_EXIT_S = 1.0


def serve(lab: Path, held: int, heartbeat: Heartbeat) -> None:
    """Supervise a lab until it has no job left. `held` is the descriptor of the lab's lock, already taken."""
    _sign(held)
    try:
        store = Store(lab)
    except TensorShareError as error:
        sys.exit(str(error))
    cancels.prepare(lab)
    deadlines, finishers, agents = Deadlines(lab, heartbeat), Finishers(store), Agents(store)
    while True:
        with store.db.impatient(TICK_S):  # The slowdown guard cannot wait for a client's long write.
            Supervisor(store, heartbeat, deadlines, finishers, agents).run_until_idle()
        # A client that is writing may yet queue jobs, or leave files to clear away.
        while store.db.is_locked(1.0) and not store.open_count():
            heartbeat.beat()
        with suppress(TensorShareError), store.db.impatient(1.0), store.transaction():  # This can be put off.
            store.forget_ended_policies()
            cleaning.discard_unstored(store)
            if not store.open_count():  # No job can start while this process holds the lab's lock.
                Claims(lab).clear()
        os.close(held)
        if protocol.is_superseded():
            revive(lab)
            return
        finishers.start_due()
        agents.start_needed()
        # A client may have queued a job just now, seen the lock held, and trusted us with it.
        if not store.open_count() or (lock := try_lock(lab / LOCK)) is None:
            return
        _sign(held := lock)


def _sign(lock: int) -> None:
    with suppress(OSError):  # Whoever reads the process id checks that it is still a supervisor's.
        os.ftruncate(lock, 0)
        os.pwrite(lock, str(os.getpid()).encode(), 0)


class Supervisor:
    """Takes jobs from the store, steps the engine and records its events, once per tick."""

    def __init__(
        self, store: Store, heartbeat: Heartbeat, deadlines: Deadlines, finishers: Finishers, agents: Agents
    ) -> None:
        self._heartbeat, self._finishers, self._agents = heartbeat, finishers, agents
        scheduler = Scheduler(predictor := store.measurements.predictor())
        self._policies, self._engine = scheduler.by_run, scheduler.engine
        self._intake = Intake(store, scheduler, predictor, deadlines)
        self._recorder, self._backlog = Recorder(store, scheduler, self._intake), Backlog(store.folder)

    def run_until_idle(self) -> None:
        """Tick until the engine has been idle for `IDLE_EXIT_S` and every event has been stored.

        After an upgrade the devices take no job, and it is enough that the running ones have ended.
        """
        busy_at, engine, inventory = time.monotonic(), self._engine, self._intake.inventory
        while (now := time.monotonic()) < busy_at + IDLE_EXIT_S or not engine.idle or self._recorder.pending:
            self._heartbeat.beat()
            events = self._intake.take(now)
            inventory.tick(now)
            events += engine.step(time.monotonic())
            self._recorder.record(events, now)
            self._backlog.tell(self._recorder.error, self._recorder.unstored)
            if not (engine.running or self._recorder.pending) and protocol.is_superseded():
                return
            self._fail_unplanned(now)
            self._finishers.tick(now)
            if self._agents.tick(now):
                self._intake.look_again()
            inventory.release_idle()
            if events or not engine.idle or self._intake.pending or self._has_errands():
                busy_at = time.monotonic()
            time.sleep(CALM_TICK_S if not events and all(map(_is_calm, engine.polled.values())) else TICK_S)
        inventory.close()

    def _has_errands(self) -> bool:
        """Tell whether a finisher or an agent has yet to get going, which nobody else might see to."""
        return self._finishers.are_due or self._agents.are_held_up

    def _fail_unplanned(self, now: float) -> None:
        """Fail the waiting jobs whose policy has failed. Jobs that have already started run on freely."""
        failures = self._policies.failures
        # After an upgrade, a policy may have failed only because it imported the new version's modules.
        if not failures or protocol.installed() != protocol.PROTOCOL:
            return
        for task in [task for task in self._engine.waiting if task.policy in failures]:
            self._engine.drop(task, Status("failed", error=f"never started. {failures[task.policy]}"), now)


def _is_calm(device: DeviceView) -> bool:
    return len(device.jobs) < PAIR or all(
        job.first_step_at and not (job.paused or job.service) and job.budget.slack_s() > CALM_SLACK_S
        for job in device.jobs
    )
