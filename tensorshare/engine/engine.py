"""Poll, build the view, ask the policy, check the plan, apply the difference."""

from collections import Counter
from dataclasses import replace
from typing import Any

from tensorshare.budget.ledger import Mode
from tensorshare.core.errors import TensorShareError
from tensorshare.core.records import CoRun, State, Status
from tensorshare.core.scheduling import (
    SLOTS,
    ClusterView,
    Device,
    DeviceView,
    Event,
    JobSample,
    Placement,
    Plan,
    Policy,
    Task,
)
from tensorshare.engine import profiler
from tensorshare.engine.tracker import Tracker
from tensorshare.predictors.knowledge import Knowledge


class Engine:
    def __init__(self, policy: Policy, knowledge: Knowledge) -> None:
        self.devices: dict[str, Device] = {}
        self.running: dict[int, Tracker] = {}
        self._waiting: dict[int, Task] = {}
        self._policy, self._knowledge = policy, knowledge
        self._events: list[Event] = []

    @property
    def idle(self) -> bool:
        return not (self._waiting or self.running or self._events)

    def add_device(self, device: Device) -> None:
        self.devices[device.info.address] = device

    def submit(self, task: Task) -> None:
        self._waiting[task.id] = task

    def adopt(self, task: Task, address: str, memo: dict[str, Any] | None, now: float) -> None:
        """Carry on with a job that the device is already running."""
        if memo is None:
            self._track(task, address, now)
            return
        self.running[task.id] = tracker = Tracker.restore(task, memo)
        if task.dry_run and tracker.stopping:
            self._stop(tracker, tracker.stopping, now)
        elif task.dry_run and not task.dry_run.meter:  # only a profile stops it, so start that again
            kind, started_at = self.devices[address].info.kind, tracker.polled_at - tracker.run_s
            tracker.profiler = profiler.Profiler(task.workload, kind, started_at, task.dry_run.seconds)

    def cancel(self, job: int, now: float) -> None:
        if job in self._waiting:
            self._drop(self._waiting[job], Status("cancelled"), now)
        elif job in self.running:
            self._stop(self.running[job], "cancelled", now)

    def _stop(self, tracker: Tracker, state: State, now: float) -> None:
        tracker.stopping, tracker.profiler = state, None
        self.devices[tracker.device].stop(tracker.task.id, now, abruptly=tracker.task.dry_run is not None)

    def step(self, now: float) -> list[Event]:
        views, faults = [], {}
        for address, device in self.devices.items():
            tenants = self._tenants(address)
            sample = device.poll(now, [tracker.task.id for tracker in tenants if tracker.profiler])
            modes = [_mode(tracker, tenants, dict(sample.jobs), now) for tracker in tenants]
            for tracker, mode in zip(tenants, modes, strict=True):
                tracker.advance(now, sample.jobs[tracker.task.id], mode)
            for tracker in tenants:
                self._review(tracker, any(t.sample.exit for t in tenants), now)
            if sample.fault:
                faults[address] = sample.fault
            jobs = tuple(tracker.view() for tracker in self._tenants(address))
            if jobs or not sample.fault:
                views.append(DeviceView(device.info, sample.memory_mib, jobs))
        for task in list(self._waiting.values()) if faults else ():
            if all(address in faults for address in task.devices):
                self._drop(task, Status("failed", error=f"could not start: {faults[task.devices[0]]}"), now)

        plan = self._policy.decide(
            ClusterView(now, tuple(views), list(self._waiting.values()), self._knowledge)
        )
        plan = {
            job: place for job, place in plan.items() if job in self.running or place.device not in faults
        }
        self._check(plan)
        self._apply(plan, now)
        events, self._events = self._events, []
        return events

    def _tenants(self, address: str) -> list[Tracker]:
        return [tracker for tracker in self.running.values() if tracker.device == address]

    def _drop(self, task: Task, status: Status, now: float) -> None:
        del self._waiting[task.id]
        status = replace(status, wait_s=max(0.0, now - task.submitted_at))
        self._events.append(Event(now, task.id, "ended", status.state, status))

    def _review(self, tracker: Tracker, parting: bool, now: float) -> None:
        """Publish what a job's latest sample has brought to light."""
        self._review_profile(tracker, now)
        paired = tracker.ledger.paired
        # A long co-run is recorded as it goes, so that other devices can learn from it.
        if tracker.corun and (parting or paired.seconds > 2 * tracker.corun_reported_s + 3):
            corun = replace(
                tracker.corun, slowdown=tracker.ledger.slowdown_at(paired), seconds=paired.seconds
            )
            tracker.corun_reported_s = paired.seconds
            self._knowledge.add(corun)
            self._events.append(
                Event(now, tracker.task.id, "measured", f"beside {tracker.partners[-1]}", corun)
            )
        if tracker.sample.exit:
            status = tracker.status()
            del self.running[tracker.task.id]
            self._events.append(Event(now, tracker.task.id, "ended", status.state, status))
        elif parting:
            tracker.corun = None

    def _review_profile(self, tracker: Tracker, now: float) -> None:
        watcher, dry_run, end = tracker.profiler, tracker.task.dry_run, tracker.sample.exit
        if watcher is None:
            return
        if end:
            profile = watcher.profile() if end.code == 0 else None
        elif watcher.ready:
            profile = watcher.profile("stopped early: its peak memory may lie ahead")
        elif dry_run and watcher.silent_s(now) > dry_run.timeout_s:
            profile = watcher.profile(f"stopped after {dry_run.timeout_s:g} s without a step (timeout_s)")
        else:
            if watcher.silent_s(now) > profiler.GIVE_UP_S and not dry_run:
                tracker.profiler = None
            return
        tracker.profiler = None
        if profile:
            self._knowledge.add(profile)
            tracker.ledger.seed(profile.step_s)
            self._events.append(Event(now, tracker.task.id, "profiled", record=profile))
        if dry_run and not end:
            self._stop(tracker, "done", now)

    def _check(self, plan: Plan) -> None:
        load = Counter(tracker.device for tracker in self.running.values())
        for job, placement in plan.items():
            if job in self.running:
                valid = placement.device == self.running[job].device
            else:
                load[placement.device] += 1
                task = self._waiting.get(job)
                valid = (
                    task is not None and placement.device in task.devices and load[placement.device] <= SLOTS
                )
            if not valid:
                raise TensorShareError(f"The policy placed job {job} where it cannot go: {placement}.")

    def _apply(self, plan: Plan, now: float) -> None:
        for job, placement in plan.items():
            if job in self._waiting:
                task = self._waiting.pop(job)
                self.devices[placement.device].start(task, now)
                self._track(task, placement.device, now)
                self._events.append(Event(now, job, "started", placement.reason))
        for job, tracker in self.running.items():
            placement = plan.get(job) or Placement(tracker.device)
            if placement.paused != tracker.paused and not tracker.stopping:
                tracker.paused = placement.paused
                self.devices[tracker.device].set_paused(job, placement.paused, now)
                self._events.append(
                    Event(now, job, "paused" if placement.paused else "resumed", placement.reason)
                )

    def _track(self, task: Task, address: str, now: float) -> None:
        kind, company = self.devices[address].info.kind, self._tenants(address)
        tracker = Tracker(task, address, wait_s=max(0.0, now - task.submitted_at), polled_at=now)
        self.running[task.id] = tracker
        profile = self._knowledge.profile(kind, task.workload)
        if task.dry_run and task.dry_run.meter:
            return
        if task.dry_run or profile is None or profile.step_s is None:
            seconds = task.dry_run.seconds if task.dry_run else profiler.SECONDS
            tracker.profiler = profiler.Profiler(task.workload, kind, now, seconds)
        else:
            tracker.ledger.seed(profile.step_s)
        for other in company:
            self._introduce(tracker, other.task, kind)
            self._introduce(other, task, kind)

    def _introduce(self, tracker: Tracker, partner: Task, kind: str) -> None:
        task = tracker.task
        [estimate] = self._knowledge.predict(kind, [(task.workload, partner.workload)])
        tracker.corun = CoRun(
            task.id,
            partner.id,
            kind,
            task.workload,
            partner.workload,
            None,
            0.0,
            estimate.slowdown,
            estimate.upper,
        )
        tracker.corun_reported_s = 0.0
        tracker.profiler = None  # a profile is of a job alone
        tracker.partners.append(partner.name)
        profile = self._knowledge.profile(kind, partner.workload)
        tracker.ledger.new_partner(profile.busy_share if profile else None)


def _mode(tracker: Tracker, tenants: list[Tracker], samples: dict[int, JobSample], now: float) -> Mode:
    """How a job spent the time since the last poll."""
    mine = samples[tracker.task.id]
    if tracker.sample.held or mine.held:
        return "paused"
    partner = next((other for other in tenants if other is not tracker), None)
    if partner is None:
        return "alone"
    before, after = partner.sample, samples[partner.task.id]
    if partner.paused and before.held and after.held and before.steps == after.steps:
        return "alone"
    if before.held or after.held or after.exit or before.step_at is None or after.step_at is None:
        return "mixed"
    # A partner that is validating, saving or shutting down is not the partner that was profiled.
    stepping = now - after.step_at < 0.2 + 10 * (partner.ledger.solo.step_s or 1.0)
    return "paired" if stepping else "mixed"
