"""Feeding the engine's queue from the store: new jobs, adopted jobs, dependencies and users' requests."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tensorshare.core.errors import PolicyError
from tensorshare.core.phases import Phase
from tensorshare.core.queue import Pool, Task, size_limit
from tensorshare.core.records import ENDED, Status
from tensorshare.core.scheduling import Event
from tensorshare.core.stages import Stage
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.runtime import cancels
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.orphans import VANISHED
from tensorshare.runtime.keeper.process import has_finished
from tensorshare.runtime.store import JobRow, RunRow, Store
from tensorshare.runtime.store.agents import TRIAL
from tensorshare.runtime.store.codec import decode_tracker
from tensorshare.runtime.supervisor.barriers import Barriers
from tensorshare.runtime.supervisor.deadlines import Deadlines
from tensorshare.runtime.supervisor.inventory import Inventory
from tensorshare.scheduling.scheduler import Scheduler

# A job that is held at a barrier, or until its run's agent releases it, waits for a name that no job has.
_BARRIER, _AGENT = "", " "


class Intake:
    """Hands the engine the jobs and requests that clients have written to the store.

    A job that comes `after` others is blocked here, out of the queue, until they are done. So is one at a
    barrier of its list of commands, until the jobs before that have ended in any way. So is one that is
    pending, until its run's agent releases it. The agent then also sees to what the job comes after.

    Attributes:
        inventory: The devices that have been opened for the runs seen so far.
        pending: By its id, why each job waits that its agent has yet to release.
        cancelled: The ids of the jobs that have been cancelled past the store. See runtime/cancels.py.
    """

    def __init__(
        self, store: Store, scheduler: Scheduler, predictor: SlowdownPredictor, deadlines: Deadlines
    ) -> None:
        self._store, self._engine, self._deadlines = store, scheduler.engine, deadlines
        self._policies, self._predictor = scheduler.by_run, predictor
        self.inventory = Inventory(store, scheduler.engine)
        # By id, this has each blocked job and the names of the jobs that it still waits for.
        self._blocked: dict[int, tuple[Task, set[str]]] = {}
        # By a job's run and name, this has the ids of the jobs that come after it.
        self._dependents: dict[tuple[int, str], list[int]] = defaultdict(list)
        self._barriers = defaultdict[tuple[int, str], Barriers](Barriers)  # The key is a run and a list.
        self._blocked_on_hold: set[int] = set()
        self.pending: dict[int, str] = {}
        self.cancelled: set[int] = set()
        self._updates: dict[int, tuple[float, int]] = {}  # The engine has been told of these.
        self._seen_version = self._seen_job = -1

    def take(self, now: float) -> list[Event]:
        """Pass on to the engine whatever clients have written since the last call.

        Returns:
            The events of jobs that the engine never sees: those that vanished under an earlier supervisor,
            and those that are put on hold or released while they are blocked.
        """
        requested = cancels.requested(self._store.folder)  # All of their jobs are stored by now.
        events = self._take_stored(now)
        for path, (run, jobs) in requested.items():
            if not (still_open := self._store.open_ids(run).intersection(jobs)):
                path.unlink(missing_ok=True)
            for job in still_open - self.cancelled:
                self.cancelled.add(job)
                self._cancel(job, now)
        return events

    def _cancel(self, job: int, now: float) -> None:
        if job in self._blocked:
            self._drop(job, Status("cancelled"), now)
        if not (job in self._engine.running and has_finished(JobFolder.of(self._store.folder, job))):
            self._engine.cancel(job, now)

    def _take_stored(self, now: float) -> list[Event]:
        version = self._store.db.version_of_others()
        if version == self._seen_version:
            return []
        self._seen_version = version
        rows = self._store.open_jobs(after=self._seen_job)
        runs = {run: self._store.run(run) for run in {row.run for row in rows}}
        if rows:
            self._predictor.adopt(self._store.measurements.estimates())
            self._predictor.set_timings(self._store.measurements.timings())
        oldest_first = sorted(runs.values(), key=lambda run: run.submitted_at)
        devices = {run.id: self.inventory.open_for(run) for run in oldest_first}
        ids: dict[tuple[int, str | None], int] = {(row.run, row.name): row.id for row in rows}
        events, may_resume = [], self._store.past.may_resume(after=self._seen_job) if rows else set()
        for row in rows:  # These are counted first, since a retry has a later id than those that wait for it.
            if stage := _stage(row):
                self._barriers[row.run, stage.source].add(row.name, stage)
        for row in rows:
            task = self._task(row, runs[row.run], devices[row.run], ids.get((row.run, row.pinned)))
            if row.id in may_resume:  # A learned length is the whole command's, and may be far too long.
                steps = None if task.steps_learned else task.steps
                task = replace(task, steps=steps, steps_learned=False, may_resume=True)
            if _fails_fast(row, runs[row.run]):
                self._engine.fail_fast.add(row.id)
            events += self._take(row, task, now)
            self._seen_job = row.id
        for job in self._store.requests.cancels():
            self._cancel(job, now)
        self._take_released(now)
        self._pass_on_updates()
        self._engine.drains.replace_all(self._store.requests.drains())
        hold, move = self._store.requests.places()
        self._engine.suspended.set_requests(hold, move)
        return events + self._hold_blocked(hold, now)

    def _take_released(self, now: float) -> None:
        """Queue the jobs that agents have released, and fail those that they have refused."""
        still = self._store.agents.pending() if self.pending else {}
        for job in [job for job in self.pending if job not in still or still[job]]:
            del self.pending[job]
            if job in self._blocked and job in still:
                self._drop(job, Status("failed", error=f"never started: {still[job]}"), now)
            elif job in self._blocked:
                task, awaited = self._blocked[job]
                self._blocked[job] = (replace(task, workload=self._store.job_with_id(job).workload), awaited)
                self._release(job, _AGENT)

    def _pass_on_updates(self) -> None:
        updates = self._store.requests.updates()
        for job, values in updates.items() - self._updates.items():
            if job in self._blocked:
                task, awaited = self._blocked[job]
                self._blocked[job] = (task.updated(*values), awaited)
            self._engine.update(job, *values)
        self._updates = updates

    def _hold_blocked(self, hold: set[int], now: float) -> list[Event]:
        """Put blocked jobs on hold or release them, as the engine does with those in its queue."""
        before = {job for job in self._blocked_on_hold if job in self._blocked}
        self._blocked_on_hold = held = {job for job in hold if job in self._blocked}
        return [
            *(Event(now, job, "held", "until it is resumed") for job in held - before),
            *(Event(now, job, "released") for job in before - held),
        ]

    def reasons(self) -> dict[int, str]:
        """Say by id which job each blocked job is waiting for."""
        return {
            job: "it waits for earlier lines of its list to end"
            if _BARRIER in awaited
            else self.pending[job]
            if _AGENT in awaited
            else _comes_after(awaited)
            for job, (_, awaited) in self._blocked.items()
        }

    def look_again(self) -> None:
        """Make the next `take` read the store, which does not tell a connection of its own writes."""
        self._seen_version = -1

    def on_end(self, row: JobRow, now: float) -> None:
        """Queue or fail the jobs that come after a job which has ended and will not be tried again."""
        if stage := _stage(row):
            for job in self._barriers[row.run, stage.source].end(row.name):
                self._release(job, _BARRIER)
        for job in self._dependents.pop((row.run, row.name), ()):
            if row.status.state == "done":
                self._release(job, row.name)
            elif job in self._blocked:
                error = f"never started: it comes after {row.name}, which ended as {row.status.state}"
                self._drop(job, Status("failed", error=error), now)

    def _release(self, job: int, name: str) -> None:
        """Let a blocked job stop waiting for this name, and queue it if that was the last."""
        if job not in self._blocked:
            return
        task, awaited = self._blocked[job]
        awaited.discard(name)
        if not awaited:
            del self._blocked[job]
            if job in self._blocked_on_hold:
                self._engine.suspended.on_hold[job] = task
            else:
                self._engine.submit(task)

    def _drop(self, job: int, status: Status, now: float) -> None:
        task, _ = self._blocked.pop(job)
        self._engine.submit(task)
        self._engine.drop(task, status, now)

    def _task(self, row: JobRow, run: RunRow, devices: tuple[str, ...] | Pool, pinned: int | None) -> Task:
        return Task(
            row.id,
            row.name,
            row.workload,
            row.max_slowdown,
            row.steps,
            devices=devices,
            policy=self._policy_name(run),
            submitted_at=row.submitted_at - clock_offset(),
            dry_run=run.dry_run,
            pinned=pinned,
            apart=row.apart,
            steps_learned=bool(row.steps_learned),
            stops_early=row.options.get("stops_early", False),
            max_jobs_per_device=size_limit(run.policy, run.max_jobs_per_device),
            **{
                name: row.options[name]
                for name in ("alone", "priority", "time_limit_s", "objective", "owner", "workers", "spawns")
                if name in row.options
            },
        )

    def _take(self, row: JobRow, task: Task, now: float) -> list[Event]:
        """Queue, block or adopt one job. Return its end event instead if it has vanished."""
        folder = JobFolder.of(self._store.folder, row.id)
        addresses = (folder.device.exists() and folder.device.read_text().split()) or row.status.addresses
        # A job has addresses only if an earlier supervisor has started it.
        condition = self.inventory.condition_of(row.id, addresses) if addresses else "unstarted"
        tracker = decode_tracker(task, row.memo) if row.memo else None
        if tracker and tracker.phase is Phase.SUSPENDED and condition in ("suspended", "unstarted"):
            # The monotonic clock may have been set back by a restart.
            polled_at = row.submitted_at + (row.status.wait_s or 0.0) + (row.status.run_s or 0.0)
            tracker.polled_at = polled_at - clock_offset()
            self._engine.adopt_suspended(tracker)
        elif condition in ("traceable", "suspended"):
            self.inventory.adopt(task, addresses)
            self._engine.adopt(task, addresses, tracker, now)
        elif condition == "vanished":
            status = replace(
                row.status,
                state="interrupted",
                device=addresses[0],
                others=tuple(addresses[1:]),
                error=VANISHED,
            )
            return [Event(now, row.id, "ended", status.state, status)]
        elif awaited := self._awaited(row, task):
            self._blocked[row.id] = (task, awaited)
            if row.status.state == "suspended":
                self._blocked_on_hold.add(row.id)
            if row.is_pending:
                self.pending[row.id] = _reason_of_pending(row)
            for name in _parents(row):
                self._dependents[row.run, name].append(row.id)
                if (parent := self._store.job(row.run, name)) and parent.status.state in ENDED:
                    self.on_end(parent, now)
        else:
            self._engine.submit(task)
        return []

    def _awaited(self, row: JobRow, task: Task) -> set[str]:
        """Return the names that a new job waits for. A dry run waits at no barrier."""
        stage = None if task.dry_run else _stage(row)
        is_held = bool(stage and self._barriers[row.run, stage.source].hold(row.id, stage))
        return {*_parents(row), *[_BARRIER] * is_held, *[_AGENT] * row.is_pending}

    def _policy_name(self, run: RunRow) -> str:
        if run.own_policy is None:
            return run.policy
        name = f"run {run.id}"
        if name not in self._policies.policies and name not in self._policies.failures:
            try:
                self._policies.policies[name] = self._deadlines.load(run.id, run.own_policy)
            except PolicyError as error:
                self._policies.failures[name] = error
        return name


def _parents(row: JobRow) -> Sequence[str]:
    """Return the names of the jobs that a job comes after, unless its run's agent sees to that."""
    return row.options.get("after", ()) if row.pending is None else ()


def _reason_of_pending(row: JobRow) -> str:
    reasons = [_comes_after(row.options["after"])] if "after" in row.options else []
    return ", and ".join(reasons + ["its values are sampled when its turn comes"] * (row.pending == TRIAL))


def _comes_after(names: Collection[str]) -> str:
    return f"it comes after {min(names)}" + f" and {len(names) - 1:,} more" * (len(names) > 1)


def _stage(row: JobRow) -> Stage | None:
    return Stage(*row.options["stage"]) if "stage" in row.options else None


def _fails_fast(row: JobRow, run: RunRow) -> bool:
    """Tell whether the rest of a run is to be cancelled should this job fail."""
    return bool(run.fail_fast or row.options.get("fail_fast")) and run.dry_run is None


def clock_offset() -> float:
    """Return the seconds to add to the engine's monotonic time to get the store's Unix time."""
    return time.time() - time.monotonic()
