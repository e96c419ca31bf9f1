"""Poll, build the view, ask the policy, check the plan, apply the difference."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import Clash, CoRun, Peak, State, Status
from tensorshare.core.scheduling import (
    ClusterView,
    Device,
    DeviceView,
    Event,
    Placement,
    Plan,
    Policy,
    check_plan,
)
from tensorshare.engine import profiler
from tensorshare.engine.absences import Absences
from tensorshare.engine.modes import mode_of
from tensorshare.engine.outlook import quiet_s
from tensorshare.engine.tending import tend
from tensorshare.engine.tracker import FIRST_REPORT_S, Tracker
from tensorshare.predictors.knowledge import Knowledge

_RUNS_FREELY = Placement("")
_GROWN = 1.02  # times its profile's peak memory
_DISTURBED = "was disturbed by another program on the device, so its profile is discarded"


class Engine:
    def __init__(self, policy: Policy, knowledge: Knowledge) -> None:
        self.devices: dict[str, Device] = {}
        self.running: dict[int, Tracker] = {}
        self.waiting = Queue()
        self.absences = Absences(self.waiting)
        self.polled: dict[str, DeviceView] = {}  # in the latest step
        self.holds: dict[str, str] = {}  # why no job may start on a device for now
        self._tenants: dict[str, list[Tracker]] = {}
        self._lent: dict[str, Tracker] = {}  # the further devices of jobs of several workers
        self._views: dict[str, DeviceView] = {}
        self._faults: dict[str, str] = {}
        self._arrived: list[Task] = []
        self._policy, self._knowledge = policy, knowledge
        self._events: list[Event] = []

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._events or self.absences.held)

    def add_device(self, device: Device) -> None:
        self.devices[device.info.address] = device
        self._tenants[device.info.address] = []

    def submit(self, task: Task) -> None:
        self.waiting.add(task)
        self._arrived.append(task)

    def adopt(self, task: Task, address: str, memo: dict[str, Any] | None, now: float) -> None:
        """Carry on with a job that the device is already running."""
        if memo is None:
            self._track(task, address, now)
            return
        self.running[task.id] = tracker = Tracker.restore(task, memo)
        if tracker.away:  # it was started again just before the last supervisor ended
            tracker.come_back(address, tracker.polled_at)
        self._tenants[address] = [t for t in self.running.values() if t.device == address]
        if tracker.stopping:
            self._stop(tracker, tracker.stopping, now, tracker.why)
        elif task.dry_run and not task.dry_run.meter:  # only a profile stops it, so start that again
            kind, started_at = self.devices[address].info.kind, tracker.polled_at - tracker.run_s
            tracker.profiler = profiler.Profiler(task.workload, kind, started_at, task.dry_run.seconds)

    def adopt_suspended(self, task: Task, memo: dict[str, Any]) -> None:
        self._arrived.append(self.absences.add(Tracker.restore(task, memo)))

    def cancel(self, job: int, now: float) -> None:
        if task := self.waiting.get(job) or self.absences.held.get(job):
            self.drop(task, Status("cancelled"), now)
        elif job in self.running:
            self._stop(self.running[job], "cancelled", now)

    def drop(self, task: Task, status: Status, now: float) -> None:
        """End a job that is on no device."""
        if tracker := self.absences.remove(task):
            tracker.wait_until(now)
            status = replace(tracker.status(), state=status.state, error=status.error, stopped=True)
        else:
            status = replace(status, wait_s=max(0.0, now - task.submitted_at))
        self._events.append(Event(now, task.id, "ended", status.state, status))

    def _stop(self, tracker: Tracker, state: State, now: float, why: str = "") -> None:
        tracker.stopping, tracker.why, tracker.profiler = state, why, None
        self.devices[tracker.device].stop(tracker.task.id, now, abruptly=tracker.task.dry_run is not None)

    def step(self, now: float, due: Iterable[str] | None = None) -> list[Event]:
        """Poll the devices that are `due`, by default all. The policy sees the rest as they last were."""
        self.polled = {}
        for address in self.devices if due is None else due:
            self._poll(address, now)
        if self.absences.wished:
            self._grant_wishes(now)
        views, fresh, faults = self._views, self.polled, self._faults
        if faults:
            for task in [task for task in self.waiting if all(address in faults for address in task.devices)]:
                error = f"could not start: {faults[next(iter(task.devices))]}"
                self.drop(task, Status("failed", error=error), now)
        if closed := faults.keys() | self.holds.keys():
            views, fresh = (
                {a: v for a, v in some.items() if v.jobs or a not in closed} for some in (views, fresh)
            )

        arrived, self._arrived = [task for task in self._arrived if self.waiting.get(task.id)], []
        view = ClusterView(now, views, tuple(fresh.values()), self.waiting, arrived, self._knowledge)
        plan = self._policy.decide(view)
        if plan:
            check_plan(plan, view)
            plan = {job: to for job, to in plan.items() if job in self.running or to.device not in closed}
        self._apply(plan, now)
        events, self._events = self._events, []
        return events

    def _grant_wishes(self, now: float) -> None:
        self._arrived += self.absences.sort_out(now, self._events.append)
        for tracker in self.running.values():
            if why := self.absences.why_leave(tracker):
                self._suspend(tracker, why, now)

    def _suspend(self, tracker: Tracker, why: str, now: float) -> None:
        if tracker.sample.means and not (tracker.leaving or tracker.stopping):
            tracker.leaving, tracker.paused = True, False
            self.devices[tracker.device].suspend(tracker.task.id, now)
            self._events.append(Event(now, tracker.task.id, "leaving", why))
            self._show(tracker.device)

    def _show(self, address: str) -> None:
        """Bring the policy's view of a device up to date, without polling it."""
        jobs = tuple([tracker.view() for tracker in self._tenants[address]])
        for each in (address, *(self._tenants[address][0].others if jobs else ())):
            self._views[each] = self._views[each]._replace(jobs=jobs)
            if each in self.polled:
                self.polled[each] = self._views[each]

    def quiet_s(self, address: str) -> float:
        """How long a device that has just been polled can go unpolled, unless a job on it changes state."""
        return (
            math.inf if address in self._lent else quiet_s(self._tenants[address], self._views[address].jobs)
        )

    def _poll(self, address: str, now: float) -> None:
        if address in self._lent:  # the job's first device speaks for it
            return
        device, tenants = self.devices[address], tuple(self._tenants[address])
        others = tenants[0].others if tenants else ()
        sample = device.poll(now, [tracker.task.id for tracker in tenants if tracker.profiler])
        modes = [mode_of(tracker, tenants, sample.jobs, now) for tracker in tenants]
        parting = False
        for tracker, mode in zip(tenants, modes, strict=True):
            tracker.ledger.disturbed = sample.disturbed
            tracker.advance(now, sample.jobs[tracker.task.id], mode)
            parting = parting or tracker.sample.exit is not None
        for tracker in tenants:
            self._review(tracker, parting, now)
        for reasons, reason in ((self._faults, sample.fault), (self.holds, sample.hold)):
            if reason:
                reasons[address] = reason
            else:
                reasons.pop(address, None)
        jobs = tuple([tracker.view() for tracker in self._tenants[address]])
        self._views[address] = self.polled[address] = DeviceView(
            device.info, sample.memory_mib, jobs, now, sample.clashes
        )
        for other in others:
            if jobs:
                self._views[other] = self._views[other]._replace(jobs=jobs, polled_at=now)
            else:
                del self._lent[other]
                self._poll(other, now)

    def _review(self, tracker: Tracker, parting: bool, now: float) -> None:
        """Publish what a job's latest sample has brought to light."""
        if tracker.watch:
            tend(tracker, tracker.watch, self._tenants[tracker.device], self.devices[tracker.device], now)
        if tracker.profiler:
            self._review_profile(tracker, tracker.profiler, now)
        if tracker.memory_mib and tracker.sample.usage:
            self._review_peak(tracker, tracker.memory_mib, now)
        if tracker.over_time and not (tracker.stopping or tracker.sample.exit):
            self._stop(tracker, "failed", now, f"reached its time limit of {tracker.task.time_limit_s:g} s")
        if tracker.corun and tracker.crowded_out:
            clash = Clash(tracker.corun.device_kind, tracker.corun.workload, tracker.corun.partner_workload)
            self._knowledge.add(clash)
            self._events.append(Event(now, tracker.task.id, "measured", "the pair does not fit", clash))
        paired = tracker.ledger.paired
        # A long co-run is recorded as it goes, so that other devices can learn from it.
        due = parting or paired.seconds > 2 * tracker.corun_reported_s + FIRST_REPORT_S
        if tracker.corun and due and not tracker.beside_service:
            corun = replace(
                tracker.corun, slowdown=tracker.ledger.slowdown_at(paired), seconds=paired.seconds
            )
            tracker.corun_reported_s = paired.seconds
            self._knowledge.add(corun)
            self._events.append(
                Event(now, tracker.task.id, "measured", f"beside {tracker.partners[-1]}", corun)
            )
        if tracker.leaving and not (tracker.sample.means or tracker.sample.exit):
            tracker.leaving = False
            self._events.append(Event(now, tracker.task.id, "resumed", "it could not be suspended"))
        if end := tracker.sample.exit:
            del self.running[tracker.task.id]
            self._tenants[tracker.device] = [t for t in self._tenants[tracker.device] if t is not tracker]
            if end.suspended and not tracker.stopping:
                tracker.leave(end.suspended)
                self._arrived.append(self.absences.add(tracker))
                self._events.append(
                    Event(now, tracker.task.id, "suspended", f"at step {tracker.earlier.steps:,}")
                )
                return
            status, solo = tracker.status(), tracker.ledger.solo
            if solo.step_s and status.state == "done" and not tracker.task.dry_run:
                kind = self.devices[tracker.device].info.kind
                self._knowledge.retime(kind, tracker.task.workload, solo.step_s, solo.seconds)
            self._events.append(Event(now, tracker.task.id, "ended", status.state, status))
        elif parting:
            tracker.corun = None

    def _review_peak(self, tracker: Tracker, memory_mib: float, now: float) -> None:
        kind, workload = self.devices[tracker.device].info.kind, tracker.task.workload
        profile = self._knowledge.profile(kind, workload)
        grown = profile and memory_mib > _GROWN * (profile.peak_memory_mib or 0.0)
        if grown and not (tracker.task.dry_run or tracker.ledger.disturbed):
            self._knowledge.add(peak := Peak(kind, workload, memory_mib))
            self._events.append(Event(now, tracker.task.id, "grew", f"to {memory_mib:,.0f} MiB", peak))

    def _review_profile(self, tracker: Tracker, watcher: profiler.Profiler, now: float) -> None:
        dry_run, end = tracker.task.dry_run, tracker.sample.exit
        if tracker.ledger.disturbed:
            tracker.profiler = None
            if dry_run and not end:
                self._stop(tracker, "interrupted", now, _DISTURBED)
            return
        if end:
            profile = watcher.profile(end.note) if end.code == 0 and not end.suspended else None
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

    def _apply(self, plan: Plan, now: float) -> None:
        for job, placement in plan.items():
            address = self.running[job].device if job in self.running else placement.device
            if address not in self.polled:
                self._poll(address, now)
        changed = set()
        for job, placement in plan.items():
            if placement.suspend:
                if job in self.running:
                    self._suspend(self.running[job], placement.reason, now)
            elif task := self.waiting.get(job):
                self._start(task, placement, now)
        for address in self.polled:
            for tracker in self._tenants[address]:
                job = tracker.task.id
                placement = plan.get(job, _RUNS_FREELY)
                if placement.paused != tracker.paused and not (tracker.stopping or tracker.leaving):
                    tracker.paused = placement.paused
                    self.devices[address].set_paused(job, placement.paused, now)
                    self._events.append(
                        Event(now, job, "paused" if tracker.paused else "resumed", placement.reason)
                    )
                    changed.add(address)
        for address in changed:
            view = self._views[address]
            jobs = [job._replace(paused=self.running[job.task.id].paused) for job in view.jobs]
            self._views[address] = view._replace(jobs=tuple(jobs))

    def _start(self, task: Task, to: Placement, now: float) -> None:
        known = self.absences.remove(task)
        self.devices[to.device].start(task, now)
        self._track(task, to.device, now, known)
        self._events.append(Event(now, task.id, "restored" if known else "started", to.reason))
        self.running[task.id].others = to.others
        for address in to.others:
            self._lent[address] = self.running[task.id]
            self._views[address] = self._views[address]._replace(polled_at=now)
        self._show(to.device)

    def _track(self, task: Task, address: str, now: float, known: Tracker | None = None) -> None:
        kind, company = self.devices[address].info.kind, tuple(self._tenants[address])
        tracker = known or Tracker(task, address, queued_s=max(0.0, now - task.submitted_at), polled_at=now)
        if known:
            known.come_back(address, now)
        self.running[task.id] = tracker
        self._tenants[address].append(tracker)
        profile = self._knowledge.profile(kind, task.workload)
        if task.objective or (task.dry_run and task.dry_run.meter):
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
        tracker.beside_service = bool(task.objective or partner.objective)
        tracker.profiler = None  # a profile is of a job alone
        tracker.partners.append(partner.name)
        profile = self._knowledge.profile(kind, partner.workload)
        tracker.ledger.new_partner(profile.busy_share if profile else None)
