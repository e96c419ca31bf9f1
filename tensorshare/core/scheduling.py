"""What passes between the engine and a policy: the view, the plan, and the rules that a plan must keep."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from types import MappingProxyType
from typing import Literal, NamedTuple, Protocol

from tensorshare.core.budget import Budget, RemainingTime
from tensorshare.core.device import WorkloadPairs
from tensorshare.core.errors import PolicyError
from tensorshare.core.latencies import Throttle
from tensorshare.core.lengths import WholeRun
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.phases import Phase
from tensorshare.core.predictor import Predictor
from tensorshare.core.queue import PAIR, Queue, Task
from tensorshare.core.records import (
    CoRun,
    DeviceInfo,
    Estimate,
    GroupRun,
    OomPair,
    Peak,
    Profile,
    Refusal,
    Status,
)
from tensorshare.core.serving import ServiceView

TICK_S = 0.1  # The supervisor polls this often while a group needs close watching.


class RunningJob(NamedTuple):
    """What a policy may know of a job that is on a device.

    Attributes:
        first_step_at: When the job took its first step, or None while it starts up.
        check_s: How long the job must run alone to have its solo speed timed.
        memory_mib: The most memory that the job has been seen to use.
        slowdown_now: The job's slowdown in its present group, once that has been timed.
        baseline_due: True if the job has shared for so long that its solo speed needs timing again.
        served_s: The total time for which the job has had devices.
        segment_s: The part of `served_s` since the job last started or resumed.
        move_s: The time that a suspension would cost the job, or None if it cannot be suspended.
        anchored: True if the job could resume only where it is.
        resuming: True if the job has been started again, and has yet to take a step.
        addresses: For a multi-worker job, all of its devices. It is among the `jobs` of each.
        baseline_overdue: True if the job's solo speed has needed timing for a long while.
        profiling: True until the job has its profile, for which it must run alone for `check_s`.
        timed_s: The time over which `slowdown_now` was measured.
        allowance_s: The work that the job can still do before it can no longer be put back.
        steady: True if the job is past its warm-up and is taking steps, so that it can be timed.
        in_gap: True if the job is past its warm-up and has long taken no step, as while it validates.
        busy_share: The job's busy share when that was last read.
        core_wait: The share of its time that the job has lately lost to the lab's other jobs, for a core.
        suspended_s: The time that the job has lost to suspensions.
        put_backs: How many times the job has been put back.
    """

    task: Task
    phase: Phase
    budget: Budget
    first_step_at: float | None
    check_s: float
    memory_mib: float | None
    slowdown_now: float | None
    baseline_due: bool
    remaining: RemainingTime | None = None
    served_s: float = 0.0
    segment_s: float = 0.0
    move_s: float | None = None
    anchored: bool = False
    resuming: bool = False
    service: ServiceView | None = None
    addresses: tuple[str, ...] = ()
    baseline_overdue: bool = False
    profiling: bool = False
    timed_s: float = 0.0
    allowance_s: float = 0.0
    steady: bool = False
    in_gap: bool = False
    busy_share: float | None = None
    core_wait: float = 0.0
    suspended_s: float = 0.0
    put_backs: int = 0

    @property
    def room(self) -> tuple[str, ...]:
        """The name under which users' policies read `addresses`."""
        return self.addresses

    @property
    def paused(self) -> bool:
        """Whether the job has been told to stand still."""
        return self.phase is Phase.PAUSED

    @property
    def leaving(self) -> bool:
        """Whether the job has been told to save its state and free its devices."""
        return self.phase is Phase.SUSPENDING


class DeviceView(NamedTuple):
    """What a policy may know of a device, as of its last poll.

    Attributes:
        memory_mib: The memory that other programs leave available for our jobs.
        jobs: The group of jobs on the device, in the order in which they joined it.
        oom_pairs: The pairs of workloads that are known to run out of memory together on this device.
        others_mib: How much of a GPU's memory other programs hold.
        host_mib: How much host memory a GPU's jobs can have.
        disturbed: True while another program uses the device, so that timings mean nothing.
        put_back: The jobs that have been put back here. They are in no group, but hold their memory.
        shm_mib: How much of /dev/shm the device's jobs can have.
    """

    info: DeviceInfo
    memory_mib: float | None
    jobs: tuple[RunningJob, ...]
    polled_at: float
    oom_pairs: WorkloadPairs
    others_mib: float | None = None
    host_mib: float | None = None
    disturbed: bool = False
    put_back: tuple[RunningJob, ...] = ()
    shm_mib: float | None = None

    @property
    def address(self) -> str:
        """The address by which a `Placement` names this device."""
        return self.info.address

    @property
    def all_jobs(self) -> tuple[RunningJob, ...]:
        """The jobs that have processes on the device: its group, and those that are put back."""
        return self.jobs + self.put_back

    @property
    def free(self) -> Memory:
        """The memory that other programs leave for our jobs."""
        return Memory(self.memory_mib, self.host_mib, self.shm_mib)


def _no_devices(task: Task) -> Container[str]:
    return ()


def _no_lack(task: Task, address: str) -> str:
    return ""


class ClusterView(NamedTuple):
    """All that a policy may know when it makes a plan.

    Attributes:
        by_address: Every device, as it was last seen.
        polled: The devices that were polled just now. Outside a simulation, that is all of them.
        arrived: The waiting jobs that have arrived since the last view.
        too_small: A function that gives, for a waiting job, the addresses of the devices that have too
            little available memory for it even alone, or whose machine has.
        host_lacks: A function that says why the machine of the device at an address has no room for a waiting
            job beside the jobs on all of its devices, or gives "".
        closed: By address, why no job may start on a device for now.
        refusals: By address and by job id, why a waiting job may not join a device. The policy writes these.
    """

    now: float
    by_address: Mapping[str, DeviceView]
    polled: tuple[DeviceView, ...]
    waiting: Queue
    arrived: Sequence[Task]
    predictor: Predictor
    refusals: dict[str, dict[int, Refusal]]
    too_small: Callable[[Task], Container[str]] = _no_devices
    closed: Mapping[str, str] = MappingProxyType({})
    host_lacks: Callable[[Task, str], str] = _no_lack

    @property
    def devices(self) -> list[DeviceView]:
        """Every device, whether or not it was polled just now."""
        return list(self.by_address.values())

    def estimates(self, device: DeviceView, a: Task, b: Task) -> tuple[Estimate, Estimate]:
        """Return the slowdown of `a` beside `b`, and that of `b` beside `a`."""
        pair = (a.workload, b.workload)
        a_by_b, b_by_a = self.predictor.predict(device.info.kind, [pair, pair[::-1]])
        return a_by_b, b_by_a

    def estimate(self, device: DeviceView, task: Task, partners: Sequence[Task]) -> Estimate:
        """Return a job's slowdown beside all of `partners`. A job with no profile counts as fully busy."""
        workloads = tuple(sorted(partner.workload for partner in partners))
        return self.predictor.predict_group(device.info.kind, task.workload, workloads)

    def length_s(self, device: DeviceView, task: Task) -> float | None:
        """Return a waiting job's remaining time alone, or None if its steps or their time are unknown."""
        if task.resume_state and task.resume_state.remaining:
            return task.resume_state.remaining.seconds
        profile, steps = self.predictor.profile(device.info.kind, task.workload), task.steps_left
        return steps * profile.step_s if steps and profile and profile.step_s else None

    def may_take(self, address: str, task: Task) -> bool:
        """Tell whether a job may have this device to itself."""
        return address in task.devices and address not in self.too_small(task)

    def fit(self, device: DeviceView, *tasks: Task) -> bool:
        """Tell whether these jobs may be on the device together. Memory counts as far as profiles show it."""
        for task in tasks:
            if device.info.address not in task.devices or len(tasks) > task.max_jobs_per_device:
                return False
        if len(tasks) == 1 and not device.put_back:
            return self.may_take(device.address, tasks[0])
        if not all(self._may_share(device, a, b) for a, b in combinations(tasks, 2)):
            return False
        holders = list({task.id: task for task in (*tasks, *(job.task for job in device.put_back))}.values())
        if any(self.overflows(device, a, b) for a, b in combinations(holders, 2)):
            return False
        if device.memory_mib == math.inf or len(holders) < PAIR:
            return True
        profiles = [self.predictor.profile(device.info.kind, task.workload) for task in holders]
        return check_memory(list(map(Memory.needed_by, profiles)), device.free).fits is not False

    def overflows(self, device: DeviceView, a: Task, b: Task) -> bool:
        """Tell whether one of two jobs is known to run out of memory beside the other."""
        pair = (a.workload, b.workload)
        return pair in device.oom_pairs or (device.info.kind, *pair) in self.predictor.oom_pairs

    def _may_share(self, device: DeviceView, a: Task, b: Task) -> bool:
        if device.info.exclusive:
            return False
        if a.alone or b.alone or b.name in a.apart or a.name in b.apart:
            return False
        if a.workers != b.workers and a.workers > 1 and b.workers > 1:
            return False
        # A job that is pinned to one that still waits keeps its place for that one.
        if a.pinned is not None and a.pinned != b.id and self.waiting.get(a.pinned):
            return False
        return not (b.pinned is not None and b.pinned != a.id and self.waiting.get(b.pinned))


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a job is to be, in a policy's plan. A plan maps job ids to placements.

    Attributes:
        device: The address of the device.
        paused: True if the job is to stand still there.
        reason: Why the policy decided so. It goes into the run's events.
        suspend: True to have a running job save its state and free its devices. It then waits again, and can
            start anywhere.
        others: The addresses of the further devices of a multi-worker job that is to start.

    Example:
        >>> def one_at_a_time(view):
        ...     device = view.devices[0]
        ...     for job in view.waiting:
        ...         if not device.jobs and view.fit(device, job):
        ...             return {job.id: ts.Placement(device.address, reason="the device is idle")}
        ...     return {}
    """

    device: str
    paused: bool = False
    reason: str = ""
    suspend: bool = False
    others: tuple[str, ...] = ()

    @property
    def addresses(self) -> tuple[str, ...]:
        """The addresses of `device` and of the `others`, in that order."""
        return (self.device, *self.others)


@dataclass(frozen=True, slots=True)
class ServicePlacement(Placement):
    """A running service's place in a plan, with how the trainer beside it is to give way.

    The throttle lapses unless each plan repeats it. Under MPS, the next trainer to start gets `thread_pct`.
    """

    throttle: Throttle = field(default_factory=Throttle)
    thread_pct: int = 100


@dataclass(frozen=True, slots=True)
class PutBack(Placement):
    """The place of a newcomer that is to leave its group and be queued again. A `Placement` lets it go on."""


# A plan is keyed by task id. A job that is left out keeps waiting, stays put back, or runs freely.
Plan = dict[int, Placement]


def check_plan(plan: Mapping[int, Placement], view: ClusterView) -> None:
    """Raise `PolicyError` if any placement in the plan cannot be carried out."""
    starting: dict[str, list[Task]] = {}
    # For each multi-worker job that starts, this maps each of its addresses to all of them.
    device_sets: dict[str, tuple[str, ...]] = {}
    for job, placement in plan.items():
        device, task = view.by_address.get(placement.device), view.waiting.get(job)
        if device is None:
            fault = "there is no such device"
        elif task is None:
            running = next((other for other in device.all_jobs if other.task.id == job), None)
            fault = "" if running else "it is neither waiting nor running there"
            if running and placement.suspend and running.move_s is None:
                fault = "it cannot be suspended"
            if running and isinstance(placement, PutBack) and not running.allowance_s:
                fault = "it has run for too long to be put back"
        else:
            fault = _start_fault(view, task, placement, starting) or _multi_worker_fault(
                view, task, placement, device_sets
            )
        if fault:
            raise PolicyError(f"The policy placed job {job!r} where it cannot go: {placement}; {fault}.")


def _start_fault(view: ClusterView, task: Task, to: Placement, starting: dict[str, list[Task]]) -> str:
    if to.suspend:
        return "it is not running"
    for address in to.addresses:
        if (device := view.by_address.get(address)) is None:
            return "there is no such device"
        starting.setdefault(address, [other.task for other in device.jobs]).append(task)
        # A policy may try a job on an idle GPU that looks too small, since the estimate can be wrong.
        if not (
            address in task.devices if len(starting[address]) == 1 else view.fit(device, *starting[address])
        ):
            return "it does not fit there"
    return ""


def _multi_worker_fault(
    view: ClusterView, task: Task, to: Placement, device_sets: dict[str, tuple[str, ...]]
) -> str:
    if not len(set(to.addresses)) == len(to.addresses) == task.workers:
        return f"it needs {task.workers} devices"
    if task.workers == 1:
        return ""
    devices = [view.by_address[address] for address in to.addresses]
    if len({device.info.kind for device in devices}) > 1:
        return "its devices must be of one kind"
    if task.spawns and len({device.info.machine for device in devices}) > 1:
        return "it spawns its own ranks, so its devices must be on one machine"
    met = {job.addresses for device in devices for job in device.jobs if job.addresses}
    met |= {device_sets.setdefault(address, to.addresses) for address in to.addresses}
    if any(set(addresses) != set(to.addresses) for addresses in met):
        return "two jobs of several workers share all of their devices or none"
    return ""


class Policy(Protocol):
    """An object that decides where jobs run, and which of them are paused or suspended.

    A policy that goes by the clock may have a `due_at`, which is when a simulation is to ask it again.
    """

    def decide(self, view: ClusterView) -> Plan:
        """Return the plan for the cluster as it is now."""


Stage = Literal[
    "started",
    "put back",
    "went on",
    "paused",
    "resumed",
    "leaving",
    "suspended",
    "held",
    "released",
    "restored",
    "ended",
]


class Event(NamedTuple):
    """Something that has happened to a job. Events are the engine's only output.

    Attributes:
        job: The job's id.
        detail: The reason or the particulars, in words for the user.
        record: What was measured, or the final status of a job that has ended.
    """

    at: float
    job: int
    kind: Stage | Literal["profiled", "measured", "grew"]
    detail: str = ""
    record: Profile | CoRun | GroupRun | Peak | OomPair | WholeRun | Status | None = None
