"""The scheduling loop: poll the devices, build the view, ask the policy, check the plan, and apply it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from tensorshare.core.device import Device, DeviceSample, JobSample, RankedDevice, ServingDevice, assign_ranks
from tensorshare.core.phases import Phase
from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import Refusal, State, Status
from tensorshare.core.scheduling import (
    ClusterView,
    DeviceView,
    Event,
    LearningPredictor,
    Placement,
    Plan,
    Policy,
    PutBack,
    RunningJob,
    ServicePlacement,
    check_plan,
)
from tensorshare.scheduling.budget.latency_laws import LEAST_SHARE
from tensorshare.scheduling.engine.capacity import Capacity
from tensorshare.scheduling.engine.drains import Drains
from tensorshare.scheduling.engine.faults import Faults
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.host_cores import HostCores
from tensorshare.scheduling.engine.lengths import Lengths
from tensorshare.scheduling.engine.measurements import MeasurementRecorder
from tensorshare.scheduling.engine.modes import mode_of
from tensorshare.scheduling.engine.multi_worker import all_asleep
from tensorshare.scheduling.engine.profiler import Profiler
from tensorshare.scheduling.engine.service_monitor import ServiceMonitor, Trainer
from tensorshare.scheduling.engine.siblings import share_checks
from tensorshare.scheduling.engine.suspended import SuspendedJobs
from tensorshare.scheduling.engine.tracker import Tracker
from tensorshare.scheduling.engine.wakeups import quiet_s

_RUNS_FREELY = Placement("")
_TOO_MANY = "ran {} ranks on {} devices. Set workers= to match, or spawns=True if it starts its own"


class Engine:
    """Runs a queue of jobs on devices, as a policy decides.

    The engine reads no clock and touches no file. Its driver, the supervisor or the simulator, calls `step`
    with the time, and gets back the events that have happened since the last call.

    Attributes:
        waiting: The queue.
        running: The jobs that are on a device, by their ids.
        polled: The devices that were polled in the latest step, by their addresses.
        refusals: By address and by job id, why a waiting job may not join a device, as the policy has said.
        on_newcomer: A function that is called just before a job starts beside others.
        fail_fast: The ids of the jobs whose failure may cancel others. In the step in which one of them
            fails, the policy is not asked, so that nothing starts before the driver has seen the failure.
    """

    def __init__(self, policy: Policy, predictor: LearningPredictor) -> None:
        self._policy, self._predictor = policy, predictor
        self._groups, self._faults, self._capacity = Groups(), Faults(), Capacity(predictor)
        self.devices: dict[str, Device] = {}
        self.waiting = Queue()
        self.running = self._groups.running
        self.suspended = SuspendedJobs(self.waiting)
        self._lengths = Lengths(self.waiting, self.running.values())
        self.polled: dict[str, DeviceView] = {}
        self.refusals: dict[str, dict[int, Refusal]] = {}
        self.on_newcomer: Callable[[Task], object] = lambda task: None
        self.drains, self.fail_fast = Drains(), set[int]()
        self._views: dict[str, DeviceView] = {}  # Each device is here as it was last seen.
        self._closed: dict[str, str] = {}  # This says why no job at all may start on a device for now.
        self._has_gpus = False  # True once a device has said how much memory other programs hold.
        self._arrived: list[Task] = []
        self._cores: HostCores | None = None  # This is worked out at most once in a step.
        self._events: list[Event] = []
        self._measurements = MeasurementRecorder(predictor, self._events.append)

    @property
    def idle(self) -> bool:
        """Whether there is no job left, and nothing left to report."""
        return not (self.waiting or self.running or self._events or self.suspended.on_hold)

    @property
    def holds(self) -> dict[str, str]:
        """The reason why each device, by address, takes no waiting job for now despite a free slot."""
        refusals = self._capacity.refusals.items()
        return {address: why for address, why in refusals if not self._groups.on[address]} | self._closed

    def has_jobs(self, address: str) -> bool:
        """Tell whether any job has processes on a device."""
        return bool(self._groups.on[address])

    def add_device(self, device: Device) -> None:
        """Make a device available, from the next time that it is polled."""
        self.devices[device.info.address] = device
        self._groups.on[device.info.address] = []

    def submit(self, task: Task) -> None:
        """Put a job at the end of the queue."""
        self.waiting.add(task := self._lengths.applied_to(task))
        self._arrived.append(task)

    def adopt(self, task: Task, addresses: Sequence[str], tracker: Tracker | None, now: float) -> None:
        """Carry on with a job that these devices are already running, from its stored tracker if any."""
        if tracker is None:
            self._track(task, addresses, None, now)
            return
        if tracker.phase is Phase.SUSPENDED:  # It was started again just before the last supervisor ended.
            tracker.begin_segment(addresses, tracker.polled_at)
        self._groups.add(tracker)
        if tracker.put_back:  # Its pause may have lapsed meanwhile.
            self._tell_paused(tracker, now)
        if tracker.stopped_as:
            self._stop(tracker, tracker.stopped_as, tracker.stop_reason, now)
        elif task.dry_run and not task.dry_run.meter:  # Only a finished profile stops it, so begin one again.
            started_at = tracker.polled_at - tracker.run_s
            tracker.profiler = Profiler(task.workload, self._kind(tracker), started_at, task.dry_run.seconds)

    def adopt_suspended(self, tracker: Tracker) -> None:
        """Queue a job that an earlier supervisor had suspended."""
        self._arrived.append(self.suspended.add(tracker))

    def cancel(self, job: int, now: float) -> None:
        """End a job, wherever it is. One that has ended already is passed over."""
        if task := self.waiting.get(job) or self.suspended.on_hold.get(job):
            self.drop(task, Status("cancelled"), now)
        elif job in self.running:
            self._stop(self.running[job], "cancelled", "", now)

    def update(self, job: int, max_slowdown: float, priority: int) -> None:
        """Change a job's limit and priority, wherever it is. One that has ended already is passed over."""
        if tracker := self.running.get(job) or self.suspended.trackers.get(job):
            tracker.set_task(tracker.task.updated(max_slowdown, priority))
        if task := self.suspended.on_hold.get(job):
            self.suspended.on_hold[job] = task.updated(max_slowdown, priority)
        elif task := self.waiting.get(job):
            self.waiting.update(task := task.updated(max_slowdown, priority))
            self._arrived.append(task)

    def drop(self, task: Task, status: Status, now: float) -> None:
        """End a job that is on no device, with this state and error."""
        if tracker := self.suspended.remove(task):
            tracker.wait_until(now)
            status = replace(tracker.status(), state=status.state, error=status.error, stopped=True)
            tracker.enter(Phase.ENDED)
        else:
            status = replace(status, wait_s=max(0.0, now - task.submitted_at))
        self._events.append(Event(now, task.id, "ended", status.state, status))

    def step(self, now: float, due: Iterable[str] | None = None) -> list[Event]:
        """Go once round the loop, and return the events since the last call.

        Args:
            due: The devices to poll, by default all. The policy sees the others as they last were.
        """
        self.polled, self._cores = {}, None
        self._poll_each(self.devices if due is None else due, now)
        if self.suspended.has_requests:
            self._apply_requests(now)
        if self._faults.out_of_service:
            self._drop_stranded(now)
        for tracker in self.drains.to_suspend(self.running.values()):
            self._suspend(tracker, "its device is drained", now)
        if not (
            self.fail_fast and any(e.job in self.fail_fast and e.detail == "failed" for e in self._events)
        ):
            self._decide(now)
        events = self._events.copy()
        self._events.clear()
        return events

    def _decide(self, now: float) -> None:
        closed = set(self._closed)
        view = self.drains.applied_to(self._view(closed, now))
        if plan := self._policy.decide(view):
            check_plan(plan, view)
            plan = {
                job: to for job, to in plan.items() if job in self.running or closed.isdisjoint(to.addresses)
            }
        self._apply(plan, now)

    def quiet_s(self, address: str) -> float:
        """Return how long a device that was just polled can go unpolled, unless a job on it changes state."""
        device, refusals = self._views[address], self.refusals.get(address, {})
        group = [self.running[job.task.id] for job in device.jobs]
        return quiet_s(group, device, any(refusal.passing for refusal in refusals.values()))

    def _view(self, closed: set[str], now: float) -> ClusterView:
        """Build the policy's view. It leaves out the idle devices that are closed."""
        views, polled = self._views, self.polled
        if closed:
            views, polled = (
                {a: v for a, v in some.items() if v.jobs or v.put_back or a not in closed}
                for some in (views, polled)
            )
        arrived, self._arrived = [task for old in self._arrived if (task := self.waiting.get(old.id))], []
        view = ClusterView(
            now=now,
            by_address=views,
            polled=tuple(polled.values()),
            waiting=self.waiting,
            arrived=arrived,
            predictor=self._predictor,
            refusals=self.refusals,
            closed=self._closed,
        )
        if not self._has_gpus:
            return view
        self._capacity.look(self._views, closed, now)
        return view._replace(too_small=self._capacity.too_small)

    def _apply_requests(self, now: float) -> None:
        self._arrived += self.suspended.apply_requests(now, self._events.append)
        for tracker in self.running.values():
            if reason := self.suspended.reason_to_suspend(tracker):
                self._suspend(tracker, reason, now)

    def _drop_stranded(self, now: float) -> None:
        """Fail the dry runs that have no device left, since a call is blocked on them. Other jobs wait."""
        errors = self._faults.out_of_service
        for task in [task for task in self.waiting if task.dry_run]:
            broken = [address for address in errors if address in task.devices]
            if broken and len(task.devices) - len(broken) < task.workers:
                self.drop(task, Status("failed", error=f"could not start: {errors[broken[0]]}"), now)

    def _poll_each(self, addresses: Iterable[str], now: float) -> None:
        for address in addresses:
            if address not in self.polled:
                self._poll(self._groups.linked_to(address), now)

    def _poll(self, addresses: Sequence[str], now: float) -> None:
        """Poll devices that are linked, book their jobs' time, and bring their views up to date."""
        trackers = self._groups.on_any(addresses)
        detailed = [tracker.task.id for tracker in trackers if tracker.profiler]
        samples = [self.devices[address].poll(now, detailed) for address in addresses]
        jobs, disturbed = (
            self._job_samples(trackers, addresses, samples, now),
            any(s.disturbed for s in samples),
        )
        company = [(tracker, self._groups.beside(tracker)) for tracker in trackers]
        modes = [mode_of(tracker, others, jobs, now) for tracker, others in company]
        waits_s = [self._core_wait_s(tracker, jobs[tracker.task.id]) for tracker in trackers]
        for (tracker, others), mode, wait_s in zip(company, modes, waits_s, strict=True):
            tracker.ledger.disturbed, tracker.crowded = disturbed, [other.task.name for other in others]
            tracker.advance(now, jobs[tracker.task.id], mode, wait_s)
            self._lengths.on_poll(tracker)
        for tracker in share_checks(trackers) if len(trackers) > 1 else ():
            self._measurements.on_unlike(tracker, self._kind(tracker), now)
            for member in (tracker, *self._groups.partners_of(tracker)):
                self._measurements.rename_company(
                    member, self._groups.partners_of(member), self._kind(member)
                )
        left: dict[int, Tracker] = {}  # These are the jobs that have just lost a partner.
        for tracker, others in company:
            if tracker.sample.exit:
                left |= {partner.task.id: partner for partner in self._groups.partners_of(tracker)}
            self._review(tracker, others, now)
        self._regroup([tracker for tracker in left.values() if not tracker.sample.exit], now)
        views = {tracker.task.id: tracker.view() for tracker in trackers if not jobs[tracker.task.id].exit}
        for address, sample in zip(addresses, samples, strict=True):
            fault = self._faults.hold(address, sample.fault, now)
            if reason := self.drains.reasons.get(address) or fault or sample.hold:
                self._closed[address] = reason
            else:
                self._closed.pop(address, None)
            self._has_gpus |= sample.others_mib is not None
            group, put_back = self._split(address, views)
            self._views[address] = self.polled[address] = DeviceView(
                info=self.devices[address].info,
                memory_mib=sample.memory_mib,
                jobs=group,
                polled_at=now,
                oom_pairs=sample.oom_pairs,
                others_mib=sample.others_mib,
                host_mib=sample.host_mib,
                disturbed=sample.disturbed,
                put_back=put_back,
            )

    def _split(
        self, address: str, views: Mapping[int, RunningJob]
    ) -> tuple[tuple[RunningJob, ...], tuple[RunningJob, ...]]:
        """Return the views of a device's group, and those of the jobs that are put back on it."""
        jobs = [views[tracker.task.id] for tracker in self._groups.on[address]]
        put_back = tuple([job for job in jobs if job.phase is Phase.PUT_BACK])
        return tuple([job for job in jobs if job.phase is not Phase.PUT_BACK] if put_back else jobs), put_back

    def _core_wait_s(self, tracker: Tracker, sample: JobSample) -> float:
        if sample.core_use is None:
            return 0.0
        if self._cores is None:
            running = self.running.values()
            self._cores = HostCores((self.devices[each.addresses[0]].info, each.sample) for each in running)
        return self._cores.wait_s(self.devices[tracker.addresses[0]].info, tracker.sample, sample)

    def _regroup(self, trackers: Iterable[Tracker], now: float) -> None:
        """Take note that the partners of each of these jobs have changed."""
        for tracker in trackers:
            self._measurements.on_company(
                tracker, self._groups.partners_of(tracker), self._kind(tracker), now
            )

    def _job_samples(
        self,
        trackers: Sequence[Tracker],
        addresses: Sequence[str],
        samples: Sequence[DeviceSample],
        now: float,
    ) -> Mapping[int, JobSample]:
        """Return one sample for each job, though it may have several devices."""
        jobs = {job: part for sample in samples for job, part in sample.jobs.items()}
        for tracker in trackers:
            job = tracker.task.id
            if len(tracker.addresses) > 1:
                parts = {
                    a: each.jobs[job] for a, each in zip(addresses, samples, strict=True) if job in each.jobs
                }
                jobs[job] = tracker.parts.merged(tracker.addresses, parts)
            if (sample := jobs[job]).ranks:
                if tracker.paused and not sample.exit:
                    step = tracker.lockstep.hold_from(sample, now)
                    for device in self._devices_of(tracker):
                        cast(RankedDevice, device).hold_from(job, step, now)
                jobs[job] = sample._replace(standing_still=sample.standing_still and all_asleep(sample))
        return jobs

    def _review(self, tracker: Tracker, others: list[Tracker], now: float) -> None:
        """Act on a job's latest sample. `others` are all that were on its devices before this poll."""
        end = tracker.sample.exit
        if tracker.service:
            _monitor(tracker, tracker.service, [other for other in others if not other.sample.exit])
        if outcome := self._measurements.on_poll(tracker, others, self._kind(tracker), now):
            self._stop(tracker, *outcome, now)
        if end:
            self._groups.remove(tracker)
            self._on_exit(tracker, now)
            return
        self._check_health(tracker, now)
        if tracker.phase is Phase.SUSPENDING and not tracker.sample.suspend_method:
            self._enter(tracker, Phase.PUT_BACK if tracker.history.moving else Phase.RUNNING, now)
            tracker.history.moving = False
            if tracker.put_back:
                self._tell_paused(tracker, now)
            self._events.append(Event(now, tracker.task.id, "resumed", "it could not be suspended"))

    def _check_health(self, tracker: Tracker, now: float) -> None:
        """Stop a job that has lost a rank, has too many, or has passed its time limit."""
        task, ranks = tracker.task, len(tracker.sample.ranks)
        if not tracker.may_enter(Phase.FAILING):
            return
        if task.workers > 1 and tracker.parts.failure:
            self._enter(tracker, Phase.FAILING, now)
            for device in self._devices_of(tracker):
                device.stop(task.id, now)
        elif ranks > task.workers > 1:
            self._stop(tracker, "failed", _TOO_MANY.format(ranks, task.workers), now)
        elif tracker.over_time:
            self._stop(tracker, "failed", f"reached its time limit of {task.time_limit_s:g} s", now)

    def _on_exit(self, tracker: Tracker, now: float) -> None:
        """Queue a job again if it has only been suspended, and otherwise report its end."""
        end, job = tracker.sample.exit, tracker.task.id
        assert end is not None
        if end.suspended and tracker.may_enter(Phase.SUSPENDED):
            tracker.end_segment(end.suspended)
            self._arrived.append(self.suspended.add(tracker))
            self._events.append(Event(now, job, "suspended", f"at step {tracker.history.steps:,}"))
            return
        tracker.enter(Phase.ENDED)
        status = tracker.status()
        if status.state == "done" and (
            error := self._measurements.cut_short(tracker, self._kind(tracker), now)
        ):
            status = replace(status, state="failed", error=error, cut_short=True)
        elif status.state == "done":
            self._measurements.on_done(tracker, self._kind(tracker), now)
            self._lengths.on_done(tracker)
            status = replace(status, note=tracker.note)
        elif end.out_of_memory and not (tracker.crowded or tracker.doubt) and status.device in self._views:
            self._capacity.ran_out(tracker.task, self._views[tracker.addresses[0]])
        self._events.append(Event(now, job, "ended", status.state, status))

    def _apply(self, plan: Plan, now: float) -> None:
        """Start, pause and suspend jobs as the plan asks. A running job that it leaves out runs freely."""
        for job, placement in plan.items():
            self._poll_each(self.running[job].addresses if job in self.running else placement.addresses, now)
        for job, placement in plan.items():
            if isinstance(placement, ServicePlacement):
                self._throttle_beside(self.running[job], placement, now)
            elif placement.suspend:
                if job in self.running:
                    self._suspend(self.running[job], placement.reason, now)
            elif task := self.waiting.get(job):
                self._start(task, placement, now)
            elif job in self.running and self.running[job].put_back != isinstance(placement, PutBack):
                self._put_back_or_let_go(self.running[job], placement, now)
        for address in self.polled:
            for tracker in self._groups.on[address]:
                placement = plan.get(tracker.task.id, _RUNS_FREELY)
                if tracker.phase is (Phase.RUNNING if placement.paused else Phase.PAUSED):
                    self._set_paused(tracker, placement, now)

    def _start(self, task: Task, placement: Placement, now: float) -> None:
        suspended = self.suspended.remove(task)
        infos = [self.devices[address].info for address in placement.addresses]
        machines = [info.machine for info in infos]
        infos.sort(key=lambda info: machines.index(info.machine))
        if self._groups.on[placement.device]:
            self.on_newcomer(task)
        for info, assignment in zip(infos, assign_ranks(infos), strict=True):
            self.devices[info.address].start(task, now, assignment)
        self._track(task, [info.address for info in infos], suspended, now)
        self._events.append(Event(now, task.id, "restored" if suspended else "started", placement.reason))
        self._refresh_views(placement.device)

    def _track(self, task: Task, addresses: Sequence[str], suspended: Tracker | None, now: float) -> None:
        group = self._groups.on_any(addresses)
        tracker = suspended or Tracker(task, tuple(addresses), max(0.0, now - task.submitted_at), now)
        if suspended:
            suspended.begin_segment(addresses, now)
        self._groups.add(tracker)
        self._measurements.on_start(tracker, group, self._kind(tracker), now)
        partners = self._groups.partners_of(tracker)
        self._regroup((tracker, *partners) if partners else (), now)

    def _enter(self, tracker: Tracker, phase: Phase, now: float) -> None:
        """Move a job to another phase. If it so leaves its group or rejoins it, time the group afresh."""
        was_put_back, partners = tracker.put_back, self._groups.partners_of(tracker)
        tracker.enter(phase)
        if was_put_back:
            self._groups.rejoin(tracker)
        if tracker.put_back != was_put_back:
            self._regroup((tracker, *(partners or self._groups.partners_of(tracker))), now)

    def _put_back_or_let_go(self, tracker: Tracker, placement: Placement, now: float) -> None:
        phase = Phase.RUNNING if tracker.put_back else Phase.PUT_BACK
        if tracker.may_enter(phase):
            self._enter(tracker, phase, now)
            self._tell_paused(tracker, now)
            tracker.put_backs.reason = placement.reason if tracker.put_back else ""
            self._events.append(
                Event(now, tracker.task.id, "put back" if tracker.put_back else "went on", placement.reason)
            )
            self._refresh_views(tracker.addresses[0])

    def _tell_paused(self, tracker: Tracker, now: float) -> None:
        for device in self._devices_of(tracker):
            device.set_paused(tracker.task.id, tracker.paused, now)

    def _set_paused(self, tracker: Tracker, placement: Placement, now: float) -> None:
        tracker.enter(Phase.PAUSED if placement.paused else Phase.RUNNING)
        self._tell_paused(tracker, now)
        self._events.append(
            Event(now, tracker.task.id, "paused" if tracker.paused else "resumed", placement.reason)
        )
        for address in tracker.addresses:
            view = self._views[address]
            jobs = [job._replace(phase=self.running[job.task.id].phase) for job in view.jobs]
            self._views[address] = view._replace(jobs=tuple(jobs))

    def _suspend(self, tracker: Tracker, reason: str, now: float) -> None:
        if tracker.sample.suspend_method and tracker.may_enter(Phase.SUSPENDING):
            tracker.history.moving = tracker.put_back
            self._enter(tracker, Phase.SUSPENDING, now)
            for device in self._devices_of(tracker):
                device.suspend(tracker.task.id, now)
            self._events.append(Event(now, tracker.task.id, "leaving", reason))
            self._refresh_views(tracker.addresses[0])

    def _stop(self, tracker: Tracker, state: State, reason: str, now: float) -> None:
        self._enter(tracker, Phase.STOPPING, now)
        tracker.stopped_as, tracker.stop_reason, tracker.profiler = state, reason, None
        for device in self._devices_of(tracker):
            device.stop(tracker.task.id, now, abruptly=tracker.task.dry_run is not None)

    def _throttle_beside(self, service: Tracker, placement: ServicePlacement, now: float) -> None:
        assert service.service is not None
        service.service.serving.thread_pct = placement.thread_pct
        device = cast(ServingDevice, self.devices[placement.device])
        device.steer_trainer(placement.throttle, placement.thread_pct, now)
        for trainer in self._groups.partners_of(service):
            trainer.ledger.throttle = max(LEAST_SHARE, placement.throttle.share)

    def _refresh_views(self, address: str) -> None:
        """Bring the policy's view of a device's jobs up to date, without polling it."""
        addresses = self._groups.linked_to(address)
        views = {tracker.task.id: tracker.view() for tracker in self._groups.on_any(addresses)}
        for each in addresses:
            jobs, put_back = self._split(each, views)
            self._views[each] = self._views[each]._replace(jobs=jobs, put_back=put_back)
            if each in self.polled:
                self.polled[each] = self._views[each]

    def _devices_of(self, tracker: Tracker) -> list[Device]:
        """List the devices on which a job still has processes."""
        return [
            self.devices[address] for address in tracker.addresses if not tracker.parts.has_ended(address)
        ]

    def _kind(self, tracker: Tracker) -> str:
        return self.devices[tracker.addresses[0]].info.kind


def _monitor(service: Tracker, monitor: ServiceMonitor, partners: Sequence[Tracker]) -> None:
    """Tell a service's monitor of its latest traffic, and of the trainer beside it."""
    sample, trainer = service.sample, None
    for partner in partners[:1]:
        trainer = Trainer(
            id=partner.task.id,
            suspensions=partner.history.suspensions,
            name=partner.task.name,
            steps=partner.ledger.steps,
            stepping_s=partner.ledger.elapsed_s,
            standing_still=partner.sample.standing_still,
            solo_step_s=partner.ledger.solo.step_s,
        )
    if sample.traffic:
        busy_share = sample.usage.busy_share if sample.usage else None
        monitor.advance(
            service.task.id, service.queued_s + service.run_s, sample.traffic, busy_share, trainer
        )
    if sample.exit:
        monitor.finish()
