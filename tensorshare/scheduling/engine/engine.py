"""The scheduling loop: poll the devices, build the view, ask the policy, check the plan, and apply it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tensorshare.core.device import Device, Exit, assign_ranks
from tensorshare.core.phases import Phase
from tensorshare.core.predictor import LearningPredictor
from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import Status
from tensorshare.core.scheduling import Event, Placement, Plan, Policy, PutBack, ServicePlacement, check_plan
from tensorshare.scheduling.engine.clock import Clock
from tensorshare.scheduling.engine.controls import Controls
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.lengths import Lengths
from tensorshare.scheduling.engine.polling import Polled, Poller
from tensorshare.scheduling.engine.profiler import Profiler
from tensorshare.scheduling.engine.service_monitor import ServiceMonitor, Trainer
from tensorshare.scheduling.engine.siblings import share_checks
from tensorshare.scheduling.engine.suspended import SuspendedJobs
from tensorshare.scheduling.engine.timings import Timings
from tensorshare.scheduling.engine.tracker import Tracker
from tensorshare.scheduling.engine.views import Views
from tensorshare.scheduling.engine.wakeups import quiet_s
from tensorshare.scheduling.engine.workloads import Workloads

_RUNS_FREELY = Placement("")


class Engine:
    """Runs a queue of jobs on devices, as a policy decides.

    The engine reads no clock and touches no file. Its driver, the supervisor or the simulator, calls `step`
    with the time, and gets back the events that have happened since the last call.

    Attributes:
        waiting: The queue.
        running: The jobs that are on a device, by their ids.
        polled: The devices that were polled in the latest step, by their addresses.
        refusals: By address and by job id, why a waiting job may not join a device, as the policy has said.
        on_start: A function that is called just before a job starts.
        fail_fast: The ids of the jobs whose failure may cancel others. In the step in which one of them
            fails, the policy is not asked, so that nothing starts before the driver has seen the failure.
    """

    def __init__(self, policy: Policy, predictor: LearningPredictor) -> None:
        self._policy, self._events = policy, list[Event]()
        self._groups = groups = Groups()
        self._views = views = Views(groups, predictor)
        self.devices, self.running, self.waiting = groups.devices, groups.running, Queue()
        self.polled, self.refusals, self.drains = views.polled, views.refusals, views.drains
        self.suspended = SuspendedJobs(self.waiting)
        self.on_start: Callable[[Task], object] = lambda task: None
        self.fail_fast: set[int] = set()
        self._lengths = Lengths(self.waiting, self.running.values())
        self._poller = Poller(groups, self._lengths)
        self._workloads = Workloads(predictor, self._events.append)
        self._timings = Timings(groups, predictor, self._events.append)
        self._controls = Controls(groups, views, self._timings, self._events.append)

    @property
    def idle(self) -> bool:
        """Whether there is no job left, and nothing left to report."""
        return not (self.waiting or self.running or self._events or self.suspended.on_hold)

    @property
    def holds(self) -> dict[str, str]:
        """The reason why each device, by address, takes no waiting job for now despite a free slot."""
        refusals = (self._views.hosts.refusals | self._views.capacity.refusals).items()
        return {
            address: why for address, why in refusals if not self._groups.on[address]
        } | self._views.closed

    def has_jobs(self, address: str) -> bool:
        """Tell whether any job has processes on a device."""
        return bool(self._groups.on[address])

    def add_device(self, device: Device) -> None:
        """Make a device available, from the next time that it is polled."""
        self.devices[device.info.address] = device
        self._groups.on[device.info.address] = []

    def submit(self, task: Task) -> None:
        """Put a job at the end of the queue."""
        self.suspended.enqueue(self._lengths.applied_to(task))

    def adopt(self, task: Task, addresses: Sequence[str], tracker: Tracker | None, now: float) -> None:
        """Carry on with a job that these devices are already running, from its stored tracker if any."""
        if tracker is None:
            self._track(task, addresses, None, now)
            return
        if tracker.addresses != tuple(addresses) and tracker.may_enter(Phase.SUSPENDED):
            # It has moved since it was last stored, as it may while the store cannot be written.
            tracker.end_segment(Exit(tracker.polled_at, None, suspended="checkpoint"))
        if tracker.phase is Phase.SUSPENDED:  # It was started again just before the last supervisor ended.
            tracker.begin_segment(addresses, tracker.polled_at)
        self._groups.add(tracker)
        if tracker.put_back:  # Its pause may have lapsed meanwhile.
            self._controls.tell_paused(tracker, now)
        if tracker.stopped_as:
            self._controls.stop(tracker, tracker.stopped_as, tracker.stop_reason, now)
        elif task.dry_run and not task.dry_run.meter:  # Only a finished profile stops it, so begin one again.
            started_at = tracker.polled_at - tracker.clock.run_s
            tracker.profiler = Profiler(task.workload, tracker.kind, started_at, task.dry_run.seconds)

    def adopt_suspended(self, tracker: Tracker) -> None:
        """Queue a job that an earlier supervisor had suspended."""
        self.suspended.add(tracker)

    def cancel(self, job: int, now: float) -> None:
        """End a job, wherever it is. One that has ended already is passed over."""
        if task := self.waiting.get(job) or self.suspended.on_hold.get(job):
            self.drop(task, Status("cancelled"), now)
        elif job in self.running:
            self._controls.stop(self.running[job], "cancelled", "", now)

    def update(self, job: int, max_slowdown: float, priority: int) -> None:
        """Change a job's limit and priority, wherever it is. One that has ended already is passed over."""
        if tracker := self.running.get(job) or self.suspended.trackers.get(job):
            tracker.set_task(tracker.task.updated(max_slowdown, priority))
        if task := self.suspended.on_hold.get(job):
            self.suspended.on_hold[job] = task.updated(max_slowdown, priority)
        elif task := self.waiting.get(job):
            self.waiting.update(task.updated(max_slowdown, priority))
            self.suspended.arrived.append(job)

    def drop(self, task: Task, status: Status, now: float) -> None:
        """End a job that is on no device, with this state and error."""
        if tracker := self.suspended.remove(task):
            tracker.wait_until(now)
            status = replace(tracker.status(), state=status.state, error=status.error, stopped=True)
            tracker.enter(Phase.ENDED)
        else:
            status = replace(status, wait_s=max(0.0, now - task.submitted_at))
        self._events.append(Event(now, task.id, "ended", status.state, status))

    def quiet_s(self, address: str) -> float:
        """Return how long a device that was just polled can go unpolled, unless a job on it changes state."""
        device, refusals = self._views.latest[address], self.refusals.get(address, {})
        group = [self.running[job.task.id] for job in device.jobs]
        return quiet_s(group, device, any(refusal.passing for refusal in refusals.values()))

    def step(self, now: float, due: Iterable[str] | None = None) -> list[Event]:
        """Go once round the loop, and return the events since the last call.

        Args:
            due: The devices to poll, by default all. The policy sees the others as they last were.
        """
        self.polled.clear()
        self._poller.begin_step()
        self._poll(self.devices if due is None else due, now)
        if self.suspended.has_requests:
            self._apply_requests(now)
        if self._views.faults.out_of_service:
            self._drop_stranded(now)
        for tracker in self.drains.to_suspend(self.running.values()):
            self._controls.suspend(tracker, "its device is drained", now)
        if not any(map(self._fails_fast, self._events)):
            self._apply(self._decide(now), now)
        events = self._events.copy()
        self._events.clear()
        return events

    def _fails_fast(self, event: Event) -> bool:
        return (
            event.job in self.fail_fast
            and isinstance(event.record, Status)
            and event.record.state == "failed"
        )

    def _apply_requests(self, now: float) -> None:
        self.suspended.apply_requests(now, self._events.append)
        for tracker in self.running.values():
            if reason := self.suspended.reason_to_suspend(tracker):
                self._controls.suspend(tracker, reason, now)

    def _drop_stranded(self, now: float) -> None:
        """Fail the dry runs that have no device left, since a call is blocked on them. Other jobs wait."""
        errors = self._views.faults.out_of_service
        for task in [task for task in self.waiting if task.dry_run]:
            broken = [address for address in errors if address in task.devices]
            if broken and len(task.devices) - len(broken) < task.workers:
                self.drop(task, Status("failed", error=f"could not start: {errors[broken[0]]}"), now)

    def _poll(self, addresses: Iterable[str], now: float) -> None:
        """Poll each of these devices with those that are linked to it, once in a step."""
        for address in addresses:
            if address not in self.polled:
                linked = self._groups.linked_to(address)
                samples, jobs = self._poller.poll(linked, now)
                self._review(jobs, now)
                self._views.on_poll(linked, samples, now)

    def _review(self, jobs: Sequence[Polled], now: float) -> None:
        """Learn from the latest samples of the jobs on linked devices, and act on them."""
        for tracker in share_checks([tracker for tracker, _ in jobs]) if len(jobs) > 1 else ():
            self._workloads.on_unlike(tracker, now)
            self._timings.on_renamed(tracker)
        left: dict[int, Tracker] = {}  # These are the jobs that have just lost a partner.
        for tracker, others in jobs:
            if tracker.service:
                _monitor(tracker, tracker.service, [other for other in others if not other.sample.exit])
            self._events.extend(self._views.hosts.on_poll(tracker, now))
            outcome = self._workloads.on_poll(tracker, now)
            self._timings.on_poll(tracker, others, now)
            if outcome:
                self._controls.stop(tracker, *outcome, now)
            if end := tracker.sample.exit:
                left |= {partner.task.id: partner for partner in self._groups.partners_of(tracker)}
                self._on_exit(tracker, end, now)
            else:
                self._controls.review(tracker, now)
        self._timings.on_regroup([tracker for tracker in left.values() if not tracker.sample.exit], now)

    def _on_exit(self, tracker: Tracker, end: Exit, now: float) -> None:
        """Queue a job again if it has only been suspended, and otherwise report its end."""
        self._groups.remove(tracker)
        self._views.hosts.on_exit(tracker, now)
        if end.suspended and tracker.may_enter(Phase.SUSPENDED):
            tracker.end_segment(end)
            self.suspended.add(tracker)
            self._events.append(
                Event(now, tracker.task.id, "suspended", f"at step {tracker.account.steps:,}")
            )
            return
        tracker.enter(Phase.ENDED)
        status, device = tracker.status(), self._views.latest.get(tracker.addresses[0])
        if status.state == "done" and (error := self._workloads.cut_short(tracker, now)):
            status = replace(status, state="failed", error=error, cut_short=True)
        elif status.state == "done":
            self._workloads.on_done(tracker, now)
            self._lengths.on_done(tracker)
            status = replace(status, note=tracker.note)
        elif end.out_of_memory and device and not (end.short_of or tracker.crowded_out or tracker.doubt):
            self._views.capacity.ran_out(tracker.task, device)
        self._events.append(Event(now, tracker.task.id, "ended", status.state, status))

    def _decide(self, now: float) -> Plan:
        """Return the policy's plan, less any start on a device that is closed or a machine that is full."""
        arrived = [task for job in self.suspended.arrived if (task := self.waiting.get(job))]
        self.suspended.arrived.clear()
        view = self._views.of_cluster(self.waiting, arrived, now)
        if not (plan := self._policy.decide(view)):
            return plan
        check_plan(plan, view)
        closed = self._views.closed.keys()
        plan = {job: to for job, to in plan.items() if job in self.running or closed.isdisjoint(to.addresses)}
        return self._views.hosts.within_room(plan)

    def _apply(self, plan: Plan, now: float) -> None:
        """Start, pause and suspend jobs as the plan asks. A running job that it leaves out runs freely."""
        for job, placement in plan.items():
            self._poll(self.running[job].addresses if job in self.running else placement.addresses, now)
        for job, placement in plan.items():
            tracker, put_back = self.running.get(job), isinstance(placement, PutBack)
            if isinstance(placement, ServicePlacement):
                self._controls.throttle_beside(self.running[job], placement, now)
            elif placement.suspend:
                if tracker:
                    self._controls.suspend(tracker, placement.reason, now)
            elif task := self.waiting.get(job):
                self._start(task, placement, now)
            elif tracker and tracker.put_back != put_back:
                self._controls.set_put_back(tracker, put_back, placement.reason, now)
        for address in self.polled:
            for tracker in self._groups.on[address]:
                placement = plan.get(tracker.task.id, _RUNS_FREELY)
                if tracker.phase is (Phase.RUNNING if placement.paused else Phase.PAUSED):
                    self._controls.set_paused(tracker, placement.paused, placement.reason, now)

    def _start(self, task: Task, placement: Placement, now: float) -> None:
        suspended = self.suspended.remove(task)
        infos = [self.devices[address].info for address in placement.addresses]
        machines = [info.machine for info in infos]
        infos.sort(key=lambda info: machines.index(info.machine))
        self.on_start(task)
        for info, assignment in zip(infos, assign_ranks(infos), strict=True):
            self.devices[info.address].start(task, now, assignment)
        self._track(task, [info.address for info in infos], suspended, now)
        self._events.append(Event(now, task.id, "restored" if suspended else "started", placement.reason))
        self._views.on_regroup(placement.device)

    def _track(self, task: Task, addresses: Sequence[str], suspended: Tracker | None, now: float) -> None:
        group = self._groups.on_any(addresses)
        tracker = suspended or Tracker(task, tuple(addresses), now, Clock(max(0.0, now - task.submitted_at)))
        if suspended:
            suspended.begin_segment(addresses, now)
        self._groups.add(tracker)
        self._views.hosts.on_start(tracker, now)
        self._workloads.on_start(tracker, group, now)
        if partners := self._groups.partners_of(tracker):
            self._timings.on_regroup((tracker, *partners), now)


def _monitor(service: Tracker, monitor: ServiceMonitor, partners: Sequence[Tracker]) -> None:
    """Tell a service's monitor of its latest traffic, and of the trainer beside it."""
    sample, trainer = service.sample, None
    for partner in partners[:1]:
        trainer = Trainer(
            id=partner.task.id,
            suspensions=partner.account.history.suspensions,
            name=partner.task.name,
            steps=partner.ledger.steps,
            stepping_s=partner.ledger.elapsed_s,
            standing_still=partner.sample.standing_still,
            solo_step_s=partner.ledger.solo.step_s,
        )
    if sample.traffic:
        busy_share = sample.usage.busy_share if sample.usage else None
        at_s = service.clock.queued_s + service.clock.run_s
        monitor.advance(service.task.id, at_s, sample.traffic, busy_share, trainer)
    if sample.exit:
        monitor.finish()
