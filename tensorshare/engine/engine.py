"""Poll, build the view, ask the policy, check the plan, apply the difference."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import State, Status
from tensorshare.core.scheduling import (
    ClusterView,
    Device,
    DeviceSample,
    DeviceView,
    Event,
    JobSample,
    Placement,
    Plan,
    Policy,
    RankedDevice,
    check_plan,
    seats,
)
from tensorshare.engine import profiler
from tensorshare.engine.absences import Absences
from tensorshare.engine.capacity import Capacity
from tensorshare.engine.faults import Faults
from tensorshare.engine.findings import Findings
from tensorshare.engine.gangs import all_asleep
from tensorshare.engine.modes import mode_of
from tensorshare.engine.outlook import quiet_s
from tensorshare.engine.tending import tend
from tensorshare.engine.tracker import Tracker
from tensorshare.predictors.knowledge import Knowledge

_RUNS_FREELY = Placement("")
_TOO_MANY = "ran {} ranks on {} devices. Set workers= to match, or spawns=True if it starts its own"


class Engine:
    def __init__(self, policy: Policy, knowledge: Knowledge) -> None:
        self.devices: dict[str, Device] = {}
        self.running: dict[int, Tracker] = {}
        self.waiting = Queue()
        self.absences = Absences(self.waiting)
        self.polled: dict[str, DeviceView] = {}  # in the latest step
        self.holds: dict[str, str] = {}  # why no job may start on a device for now
        self._tenants: dict[str, list[Tracker]] = {}
        # The devices of each job of several workers, by any of their addresses. They are polled together.
        self._rooms: dict[str, tuple[str, ...]] = {}
        self._views: dict[str, DeviceView] = {}
        self._faults = Faults()
        self._capacity = Capacity(knowledge)
        self._has_gpus = False  # True once a device has said how much memory other programs hold.
        self._arrived: list[Task] = []
        self._policy, self._knowledge = policy, knowledge
        self._events: list[Event] = []
        self._findings = Findings(knowledge, self._events.append)

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._events or self.absences.held)

    @property
    def refusals(self) -> dict[str, str]:
        """By address, why an idle device does not take a job that waits for one."""
        return {
            address: why for address, why in self._capacity.refusals.items() if not self._tenants[address]
        }

    def add_device(self, device: Device) -> None:
        self.devices[device.info.address] = device
        self._tenants[device.info.address] = []

    def submit(self, task: Task) -> None:
        self.waiting.add(task)
        self._arrived.append(task)

    def adopt(self, task: Task, room: Sequence[str], memo: dict[str, Any] | None, now: float) -> None:
        """Carry on with a job that these devices are already running."""
        if memo is None:
            self._track(task, room, now)
            return
        tracker = Tracker.restore(task, memo)
        if tracker.away:  # it was started again just before the last supervisor ended
            tracker.come_back(room, tracker.polled_at)
        self._move_in(tracker)
        if tracker.stopping:
            self._stop(tracker, tracker.stopping, now, tracker.why)
        elif task.dry_run and not task.dry_run.meter:  # only a profile stops it, so start that again
            kind, started_at = self.devices[room[0]].info.kind, tracker.polled_at - tracker.run_s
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
        for device in self._running_on(tracker):
            device.stop(tracker.task.id, now, abruptly=tracker.task.dry_run is not None)

    def _running_on(self, tracker: Tracker) -> list[Device]:
        return [self.devices[address] for address in tracker.room if not tracker.parts.has_ended(address)]

    def step(self, now: float, due: Iterable[str] | None = None) -> list[Event]:
        """Poll the devices that are `due`, by default all. The policy sees the rest as they last were."""
        self.polled = {}
        for address in self.devices if due is None else due:
            if address not in self.polled:
                self._poll(address, now)
        if self.absences.wished:
            self._grant_wishes(now)
        views, fresh = self._views, self.polled
        if self._faults.out_of_service:
            self._drop_stranded(now)
        if closed := set(self.holds):
            views, fresh = (
                {a: v for a, v in some.items() if v.jobs or a not in closed} for some in (views, fresh)
            )

        arrived, self._arrived = [task for task in self._arrived if self.waiting.get(task.id)], []
        view = ClusterView(now, views, tuple(fresh.values()), self.waiting, arrived, self._knowledge)
        if self._has_gpus:
            self._capacity.look(self._views, closed, now)
            view = view._replace(too_small=self._capacity.too_small)
        plan = self._policy.decide(view)
        if plan:
            check_plan(plan, view)
            plan = {job: to for job, to in plan.items() if job in self.running or closed.isdisjoint(to.room)}
        self._apply(plan, now)
        events = self._events.copy()
        self._events.clear()
        return events

    def _drop_stranded(self, now: float) -> None:
        """Fail the dry runs that have no device left, since a call is blocked on them. Other jobs wait."""
        errors = self._faults.out_of_service
        for task in [task for task in self.waiting if task.dry_run]:
            broken = [address for address in errors if address in task.devices]
            if broken and len(task.devices) - len(broken) < task.workers:
                self.drop(task, Status("failed", error=f"could not start: {errors[broken[0]]}"), now)

    def _grant_wishes(self, now: float) -> None:
        self._arrived += self.absences.sort_out(now, self._events.append)
        for tracker in self.running.values():
            if why := self.absences.why_leave(tracker):
                self._suspend(tracker, why, now)

    def _suspend(self, tracker: Tracker, why: str, now: float) -> None:
        if tracker.sample.means and not (tracker.leaving or tracker.stopping):
            tracker.leaving, tracker.paused = True, False
            for device in self._running_on(tracker):
                device.suspend(tracker.task.id, now)
            self._events.append(Event(now, tracker.task.id, "leaving", why))
            self._show(tracker.device)

    def _show(self, address: str) -> None:
        """Bring the policy's view of a device up to date, without polling it."""
        room = self._rooms.get(address, (address,))
        views = {tracker.task.id: tracker.view() for tracker in self._in(room)}
        for each in room:
            jobs = tuple([views[tracker.task.id] for tracker in self._tenants[each]])
            self._views[each] = self._views[each]._replace(jobs=jobs)
            if each in self.polled:
                self.polled[each] = self._views[each]

    def quiet_s(self, address: str) -> float:
        """How long a device that has just been polled can go unpolled, unless a job on it changes state."""
        return quiet_s(self._tenants[address], self._views[address].jobs)

    def _in(self, room: Sequence[str]) -> tuple[Tracker, ...]:
        if len(room) == 1:
            return tuple(self._tenants[room[0]])
        return tuple({t.task.id: t for address in room for t in self._tenants[address]}.values())

    def _poll(self, address: str, now: float) -> None:
        room = self._rooms.get(address) or (address,)
        tenants = self._in(room)
        detailed = [tracker.task.id for tracker in tenants if tracker.profiler]
        samples = [self.devices[each].poll(now, detailed) for each in room]
        jobs, disturbed = samples[0].jobs, samples[0].disturbed
        if len(room) > 1:
            jobs, disturbed = _gathered(tenants, room, samples), any(s.disturbed for s in samples)
        for tracker in tenants:
            if jobs[tracker.task.id].ranks:
                jobs = {**jobs, tracker.task.id: self._keep_in_step(tracker, jobs[tracker.task.id], now)}
        company = [
            [t for t in tenants if t is not me and (t.others or me.others or len(room) == 1)]
            for me in tenants
        ]
        modes = [
            mode_of(tracker, partners, jobs, now) for tracker, partners in zip(tenants, company, strict=True)
        ]
        for tracker, mode in zip(tenants, modes, strict=True):
            tracker.ledger.disturbed = disturbed
            tracker.advance(now, jobs[tracker.task.id], mode)
        for tracker, partners in zip(tenants, company, strict=True):
            self._review(tracker, partners, [t for t in partners if not jobs[t.task.id].exit], now)
        views = {t.task.id: t.view() for t in tenants if not jobs[t.task.id].exit}
        for each, sample in zip(room, samples, strict=True):
            if hold := self._faults.hold(each, sample.fault, now) or sample.hold:
                self.holds[each] = hold
            else:
                self.holds.pop(each, None)
            self._has_gpus |= sample.others_mib is not None
            here = tuple([views[tracker.task.id] for tracker in self._tenants[each]])
            self._views[each] = self.polled[each] = DeviceView(
                self.devices[each].info,
                sample.memory_mib,
                here,
                now,
                sample.clashes,
                sample.others_mib,
                sample.host_mib,
            )

    def _keep_in_step(self, tracker: Tracker, sample: JobSample, now: float) -> JobSample:
        if tracker.paused:
            step = tracker.lockstep.hold_from(sample, now)
            for device in self._running_on(tracker) if not sample.exit else ():
                cast(RankedDevice, device).hold_from(tracker.task.id, step, now)
        return sample._replace(held=sample.held and all_asleep(sample))

    def _review_ranks(self, tracker: Tracker, now: float) -> None:
        if tracker.sample.exit or tracker.stopping or tracker.failing:
            return
        if tracker.parts.failure:
            tracker.failing = True
            for device in self._running_on(tracker):
                device.stop(tracker.task.id, now)
        elif len(tracker.sample.ranks) > tracker.task.workers:
            self._stop(
                tracker, "failed", now, _TOO_MANY.format(len(tracker.sample.ranks), tracker.task.workers)
            )

    def _review(self, tracker: Tracker, partners: list[Tracker], staying: list[Tracker], now: float) -> None:
        """Publish what a job's latest sample has brought to light."""
        parting = tracker.sample.exit is not None or len(staying) < len(partners)
        if tracker.others:
            tracker.pace_is_mixed = tracker.pace_is_mixed or len(partners) > 1
            self._review_ranks(tracker, now)
        if tracker.watch:
            tend(tracker, tracker.watch, self._tenants[tracker.device], self.devices[tracker.device], now)
        if tracker.doubt:
            self._findings.doubt(tracker, tracker.doubt, self.devices[tracker.device].info.kind, now)
        if tracker.profiler and (served := self._findings.profile(tracker, tracker.profiler, now)):
            self._stop(tracker, served[0], now, served[1])
        if tracker.memory_mib and tracker.sample.usage:
            self._findings.peak(tracker, tracker.memory_mib, self.devices[tracker.device].info.kind, now)
        if tracker.over_time and not (tracker.stopping or tracker.sample.exit):
            self._stop(tracker, "failed", now, f"reached its time limit of {tracker.task.time_limit_s:g} s")
        if tracker.corun:
            self._findings.pair(tracker, tracker.corun, partners, parting, now)
        if tracker.leaving and not (tracker.sample.means or tracker.sample.exit):
            tracker.leaving = False
            self._events.append(Event(now, tracker.task.id, "resumed", "it could not be suspended"))
        if end := tracker.sample.exit:
            self._move_out(tracker)
            if end.suspended and not tracker.stopping:
                tracker.leave(end.suspended)
                self._arrived.append(self.absences.add(tracker))
                self._events.append(
                    Event(now, tracker.task.id, "suspended", f"at step {tracker.earlier.steps:,}")
                )
                return
            if (status := tracker.status()).state == "done":
                self._findings.done(tracker, self.devices[tracker.device].info.kind, now)
            elif end.out_of_memory and not (tracker.corun or tracker.doubt) and tracker.device in self._views:
                self._capacity.ran_out(tracker.task, self._views[tracker.device])
            self._events.append(Event(now, tracker.task.id, "ended", status.state, status))
        elif parting and staying:
            tracker.ledger.new_partner(None)
        elif parting:
            tracker.corun = None

    def _move_in(self, tracker: Tracker) -> None:
        self.running[tracker.task.id] = tracker
        for address in tracker.room:
            self._tenants[address].append(tracker)
            if tracker.others:
                self._rooms.setdefault(address, tracker.room)

    def _move_out(self, tracker: Tracker) -> None:
        del self.running[tracker.task.id]
        for address in tracker.room:
            self._tenants[address] = left = [t for t in self._tenants[address] if t is not tracker]
            if tracker.others and not any(t.others for t in left):
                del self._rooms[address]

    def _apply(self, plan: Plan, now: float) -> None:
        for job, placement in plan.items():
            for address in self.running[job].room if job in self.running else placement.room:
                if address not in self.polled:
                    self._poll(address, now)
        changed: set[str] = set()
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
                    for device in self._running_on(tracker):
                        device.set_paused(job, placement.paused, now)
                    self._events.append(
                        Event(now, job, "paused" if tracker.paused else "resumed", placement.reason)
                    )
                    changed.update(tracker.room)
        for address in changed:
            view = self._views[address]
            jobs = [job._replace(paused=self.running[job.task.id].paused) for job in view.jobs]
            self._views[address] = view._replace(jobs=tuple(jobs))

    def _start(self, task: Task, to: Placement, now: float) -> None:
        known = self.absences.remove(task)
        infos = [self.devices[address].info for address in to.room]
        machines = [info.machine for info in infos]
        infos.sort(key=lambda info: machines.index(info.machine))
        for info, seat in zip(infos, seats(infos), strict=True):
            self.devices[info.address].start(task, now, seat)
        self._track(task, [info.address for info in infos], now, known)
        self._events.append(Event(now, task.id, "restored" if known else "started", to.reason))
        self._show(to.device)

    def _track(self, task: Task, room: Sequence[str], now: float, known: Tracker | None = None) -> None:
        kind, company = self.devices[room[0]].info.kind, self._in(room)
        queued_s = max(0.0, now - task.submitted_at)
        tracker = known or Tracker(task, room[0], queued_s, others=tuple(room[1:]), polled_at=now)
        if known:
            known.come_back(room, now)
        self._move_in(tracker)
        self._findings.begin(tracker, company, kind, now)


def _gathered(
    tenants: Sequence[Tracker], room: Sequence[str], samples: Sequence[DeviceSample]
) -> Mapping[int, JobSample]:
    jobs = {job: part for sample in samples for job, part in sample.jobs.items()}
    for tracker in tenants:
        if tracker.others:
            job = tracker.task.id
            fresh = {
                a: sample.jobs[job] for a, sample in zip(room, samples, strict=True) if job in sample.jobs
            }
            jobs[job] = tracker.parts.merged(tracker.room, fresh)
    return jobs
