"""What a policy sees: each device and its jobs as they were last polled, and why some take no job."""

from collections.abc import Sequence

from tensorshare.core.budget import TIMED_S
from tensorshare.core.device import DeviceSample
from tensorshare.core.phases import Phase
from tensorshare.core.predictor import Predictor
from tensorshare.core.queue import Queue, Task
from tensorshare.core.records import Refusal
from tensorshare.core.scheduling import ClusterView, DeviceView, RunningJob
from tensorshare.scheduling.engine.capacity import Capacity
from tensorshare.scheduling.engine.drains import Drains
from tensorshare.scheduling.engine.faults import Faults
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.hosts import Hosts
from tensorshare.scheduling.engine.tracker import Tracker

_Jobs = tuple[RunningJob, ...]


class Views:
    """Keeps each device's view up to date, and makes the policy's view of the cluster from them.

    Attributes:
        latest: Each device as it was last seen, by its address.
        polled: Those of them that were polled in the present step.
        closed: By address, why no job at all may start on a device for now.
        refusals: By address and by job id, why a waiting job may not join a device, as the policy has said.
    """

    def __init__(self, groups: Groups, predictor: Predictor) -> None:
        self._groups, self._predictor = groups, predictor
        self.drains, self.faults, self.capacity = Drains(), Faults(), Capacity(predictor)
        self.latest: dict[str, DeviceView] = {}
        self.polled: dict[str, DeviceView] = {}
        self.closed: dict[str, str] = {}
        self.refusals: dict[str, dict[int, Refusal]] = {}
        self.hosts = Hosts(groups, self.latest, predictor)
        self._has_gpus = False  # True once a device has said how much memory other programs hold.
        self._has_hosts = False  # True once a device has said how much memory its machine has.

    def on_poll(self, addresses: Sequence[str], samples: Sequence[DeviceSample], now: float) -> None:
        """Take in the samples of linked devices, once their jobs' time has been booked."""
        for address, sample, (jobs, put_back) in zip(addresses, samples, self._jobs(addresses), strict=True):
            fault = self.faults.hold(address, sample.fault, now)
            if reason := self.drains.reasons.get(address) or fault or sample.hold:
                self.closed[address] = reason
            else:
                self.closed.pop(address, None)
            self._has_gpus |= sample.others_mib is not None
            self._has_hosts |= sample.host_mib is not None or sample.shm_mib is not None
            self.latest[address] = self.polled[address] = DeviceView(
                info=self._groups.devices[address].info,
                memory_mib=sample.memory_mib,
                jobs=jobs,
                polled_at=now,
                oom_pairs=sample.oom_pairs,
                others_mib=sample.others_mib,
                host_mib=sample.host_mib,
                disturbed=sample.disturbed,
                put_back=put_back,
                shm_mib=sample.shm_mib,
            )

    def on_regroup(self, address: str) -> None:
        """Bring the jobs on a device, and on those linked to it, up to date without a poll."""
        addresses = self._groups.linked_to(address)
        for each, (jobs, put_back) in zip(addresses, self._jobs(addresses), strict=True):
            self.latest[each] = self.latest[each]._replace(jobs=jobs, put_back=put_back)
            if each in self.polled:
                self.polled[each] = self.latest[each]

    def on_pause(self, tracker: Tracker) -> None:
        """Show that a job has been paused, or let go on."""
        for address in tracker.addresses:
            view = self.latest[address]
            jobs = [job._replace(phase=self._groups.running[job.task.id].phase) for job in view.jobs]
            self.latest[address] = view._replace(jobs=tuple(jobs))

    def _jobs(self, addresses: Sequence[str]) -> list[tuple[_Jobs, _Jobs]]:
        """List, for each of these devices, the views of its group and of the jobs that are put back on it."""
        views, found = {tracker.task.id: job_view(tracker) for tracker in self._groups.on_any(addresses)}, []
        for address in addresses:
            group: list[RunningJob] = []
            put_back: list[RunningJob] = []
            for tracker in self._groups.on[address]:
                (put_back if tracker.phase is Phase.PUT_BACK else group).append(views[tracker.task.id])
            found.append((tuple(group), tuple(put_back)))
        return found

    def of_cluster(self, waiting: Queue, arrived: Sequence[Task], now: float) -> ClusterView:
        """Return the policy's view. It leaves out the idle devices that are closed."""
        latest, polled, closed = self.latest, self.polled, self.closed
        if closed:
            latest, polled = (
                {address: view for address, view in some.items() if view.all_jobs or address not in closed}
                for some in (latest, polled)
            )
        view = ClusterView(
            now,
            latest,
            tuple(polled.values()),
            waiting,
            arrived,
            self._predictor,
            self.refusals,
            closed=closed,
        )
        if self._has_gpus:
            self.capacity.look(self.latest, closed, now)
        if self._has_hosts:
            self.hosts.look(waiting)
        if self._has_gpus or self._has_hosts:
            view = view._replace(too_small=self._too_small, host_lacks=self.hosts.lacks)
        return self.drains.applied_to(view) if self.drains.reasons else view

    def _too_small(self, task: Task) -> set[str]:
        usable = (address for address in self.latest if address in task.devices)
        found = {address for address in usable if self.hosts.lacks(task, address)}
        return found | self.capacity.too_small(task) if self._has_gpus else found


def job_view(tracker: Tracker) -> RunningJob:
    """Return what a policy may know of a job while it is on its devices."""
    account, clock, readings = tracker.account, tracker.clock, tracker.readings
    ledger, history = account.ledger, account.history
    budget, method, steady = tracker.budget, tracker.sample.suspend_method, ledger.steady
    check_s = ledger.check_s
    if tracker.profiler:
        check_s = tracker.profiler.needs_s(ledger.solo.step_s or ledger.unsettled.step_s)
    if readings.stolen_s:
        budget = budget._replace(stolen_share=readings.stolen_s / ledger.elapsed_s)
    # A resume opens no new allowance.
    reversible = not history.suspensions and (tracker.phase is Phase.RUNNING or tracker.paused)
    return RunningJob(
        task=tracker.task,
        phase=tracker.phase,
        budget=budget,
        first_step_at=ledger.first_step_at,
        check_s=check_s,
        baseline_due=ledger.baseline_due,
        baseline_overdue=ledger.baseline_overdue,
        memory_mib=readings.memory_mib,
        slowdown_now=ledger.slowdown_at(ledger.shared_lately, TIMED_S),
        remaining=account.remaining(budget),
        served_s=tracker.served_s,
        segment_s=clock.segment_s,
        move_s=clock.move_s if method and not tracker.stopped_as else None,
        anchored=method == "cuda-checkpoint",
        resuming=ledger.first_step_at is None and history.suspensions > 0,
        service=tracker.service.view() if tracker.service else None,
        addresses=tracker.addresses if len(tracker.addresses) > 1 else (),
        profiling=tracker.profiler is not None,
        timed_s=ledger.shared_lately.seconds,
        allowance_s=ledger.allowance_s if reversible else 0.0,
        steady=steady,
        in_gap=not steady and ledger.warm,
        busy_share=readings.busy_share,
        core_wait=tracker.company.rivalry.core_wait,
        suspended_s=history.suspended_s,
        put_backs=len(clock.put_backs.spans),
    )
