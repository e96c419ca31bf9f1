"""What is known about devices and workloads. A figure that is missing is `None`, never 0."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorshare.core.serving import Serving

Source = Literal["measured", "predicted", "unknown"]
State = Literal["queued", "running", "suspended", "done", "failed", "cancelled", "interrupted"]
# These are the ways to suspend a job. By the last it stays in host memory, and can resume only where it was.
SuspendMethod = Literal["", "checkpoint", "signal", "cuda-checkpoint"]
# These are the kinds of refusal. "full" means that one more job would get little more done.
Cause = Literal["limit", "full", "memory", "host cores", "other"]
ENDED: tuple[State, ...] = ("done", "failed", "cancelled", "interrupted")
ENDED_EARLY: tuple[State, ...] = ENDED[1:]
CORE_KIND = "CPU core"  # The kind of a core that stands in for a GPU begins with this.
PRIOR = "contention prior, with a stated margin"  # This is the basis of an estimate from two profiles alone.


@dataclass(frozen=True)
class DeviceInfo:
    """The facts that identify and describe a device.

    Attributes:
        name: A name such as "cuda:0" or "cpu:0", counted among the devices that the user can see.
        address: An identifier that is the same for every process: a GPU's UUID, or "CPU-<core>". In a cluster
            it ends in "@<machine>".
        kind: The type of hardware. Figures carry over only between devices of one kind.
        exclusive: True if the driver lets only one process use the device.
        index: The GPU's number, as nvidia-smi counts.
        beside_others: True if jobs may start even while other people's are on the device.
        machine: The machine that has the device. One job's devices are on as few machines as possible.
        cluster: The address of the Ray cluster that the device is in.
        shared: A folder that all of that cluster's machines have.
        mps: True if every job on the device runs under a private MPS daemon. `kind` then says so too.
    """

    name: str
    address: str
    kind: str
    note: str = ""
    exclusive: bool = False
    driver: str = ""
    index: int | None = None
    beside_others: bool = False
    machine: str = ""
    cluster: str = ""
    shared: str = ""
    mps: bool = False

    @property
    def local_address(self) -> str:
        """The device's address on its own machine, without "@<machine>"."""
        return self.address.partition("@")[0]

    @property
    def core(self) -> int | None:
        """The number of the CPU core that stands in for a GPU, or None if the device is not a core."""
        return int(self.local_address[4:]) if self.address.startswith("CPU-") else None


@dataclass(frozen=True)
class JobOnDevice:
    """A running job, and the address of a device that it is on."""

    id: int
    name: str
    address: str


@dataclass(frozen=True)
class Occupancy:
    """How much of a device is in use, and how much of that by the lab's own jobs."""

    busy_share: float | None = None
    our_busy_share: float | None = None
    memory_mib: float | None = None
    our_memory_mib: float | None = None
    total_memory_mib: float | None = None
    note: str = ""


class Rank(NamedTuple):
    """One worker's part of a multi-worker job's profile.

    Attributes:
        comm_share: The share of its time in which the rank communicates or waits for other ranks.
    """

    busy_share: float | None
    comm_share: float | None
    peak_memory_mib: float | None


@dataclass(frozen=True)
class Profile:
    """The figures of a workload that runs alone, with its warm-up left out.

    For a multi-worker job, the figures are those of the busiest worker and of the largest.

    Attributes:
        steps: How many steps the figures rest on.
        busy_share: The share of the time in which the device works for this job.
        host_share: The job's share of the machine's CPU cores. It is None where a core is the device.
        utilisation: Readings over time, each as the seconds since launch and the busy share.
        ranks: For a multi-worker job, the figures of each rank.
        host_memory_mib: On a GPU, the host memory of all of the job's processes.
        gap_share: The share of the job's time that went into long gaps, which `step_s` leaves out.
        uncountable: True if the job's steps cannot be counted, in which case `step_s` is None.
        uses_ddp: True if a dry run saw the job wrap a model in `DistributedDataParallel`.
        own_clock: True if a job of this workload has been seen to stop by its own wall clock.
        shm_mib: The most that the job's processes have held in /dev/shm, as a loader's workers do.
    """

    workload: str
    device_kind: str
    steps: int
    step_s: float | None = None
    step_std_s: float | None = None
    busy_share: float | None = None
    host_share: float | None = None
    peak_memory_mib: float | None = None
    workers: int | None = None
    startup_s: float | None = None
    utilisation: tuple[tuple[float, float], ...] = ()
    note: str = ""
    ranks: tuple[Rank, ...] = ()
    host_memory_mib: float | None = None
    gap_share: float = 0.0
    uncountable: bool = False
    uses_ddp: bool = False
    own_clock: bool = False
    shm_mib: float | None = None

    @property
    def comm_share(self) -> float | None:
        """The `comm_share` of the rank that waits least. It sets the pace, so the others also wait for it."""
        return min((rank.comm_share for rank in self.ranks if rank.comm_share is not None), default=None)

    @property
    def scheduling_saves(self) -> tuple[float, float] | None:
        """The least and the most of a step that `ts.schedule_gradients` would save a job under DDP.

        A wait can be hidden only behind compute that no transfer overlaps yet. That is at least the forward
        pass, about a third of the compute, and at most all of it. A wait in which a core copies is not idle.
        """
        if not self.uses_ddp or self.comm_share is None:
            return None
        idle, compute = min(self.comm_share, max(0.0, 1 - (self.busy_share or 0.0))), 1 - self.comm_share
        return min(idle, compute / 3), min(idle, compute)


@dataclass(frozen=True)
class Estimate:
    """How much one workload slows down beside another, while both run freely. The reverse may differ.

    Attributes:
        slowdown: The expected slowdown, or None if it is unknown.
        upper: An upper bound on the slowdown, or None if it is unknown.
        basis: The model or the measurement behind the estimate, or why there is none.
    """

    slowdown: float | None
    upper: float | None
    source: Source
    basis: str


def bound_text(bound: float | None) -> str:
    """Write an upper bound rounded up, so that one which is over a limit never reads as within it."""
    if bound is None or not math.isfinite(bound):
        return "unknown"
    return f"{math.ceil(bound * 100 - 1e-6) / 100:.2f}"


@dataclass(frozen=True)
class CoRun:
    """One job's measured slowdown beside one partner, over the time that both ran freely.

    Attributes:
        slowdown: The slowdown, or None if the overlap was too short to time or the solo speed is unknown.
        predicted: The slowdown that was estimated when the two jobs met.
        upper: The upper bound of that estimate.
    """

    job: int
    partner: int
    device_kind: str
    workload: str
    partner_workload: str
    slowdown: float | None
    seconds: float
    predicted: float | None
    upper: float | None


@dataclass(frozen=True)
class GroupRun:
    """One workload's measured slowdown in a group of three or more, over the time that all ran freely.

    Attributes:
        partner_workloads: The workload of each of the other jobs, in sorted order.
        slowdown: The slowdown, or None if the job ran out of memory in this group.
    """

    device_kind: str
    workload: str
    partner_workloads: tuple[str, ...]
    slowdown: float | None
    seconds: float


@dataclass(frozen=True)
class Refusal:
    """Why a waiting job may not join a device, as recorded where that was decided.

    Attributes:
        jobs: How many jobs were running on the device.
        passing: True if the reason lasts only a moment, as while the group is being timed.
        looser_limit: A `max_slowdown` at which the job would be let in, if a limit is the cause.
        looser_gain: The share by which the device would then get more work done.
    """

    jobs: int
    reason: str
    cause: Cause = "other"
    passing: bool = False
    looser_limit: float | None = None
    looser_gain: float | None = None


@dataclass(frozen=True)
class Peak:
    """A record that a real run has used more memory than its workload's profile said."""

    device_kind: str
    workload: str
    memory_mib: float
    host_memory_mib: float | None = None
    shm_mib: float | None = None


@dataclass(frozen=True)
class OomPair:
    """A record that one of two workloads ran out of memory beside the other."""

    device_kind: str
    workload: str
    partner_workload: str


@dataclass(frozen=True)
class Timing:
    """One workload's slowdown beside another, from outside any run: timed on purpose, or imported."""

    device_kind: str
    workload: str
    partner_workload: str
    slowdown: float
    seconds: float | None  # This is how long the two ran together, or None if the timing was imported.


class Edit(NamedTuple):
    """A file of a job's code or settings, and the Unix time at which it changed while the job was queued."""

    path: str
    at: float


@dataclass(frozen=True)
class Status:
    """Where a job stands, or how it ended.

    Attributes:
        device: The address of the job's device, or of its first if it has several.
        wait_s: The time that the job spent in the queue, put back, or paused before its first step.
        queued_s: The time from the job's submission until its launch.
        projected_slowdown: The slowdown that the job would end with, if it were alone from now on.
        remaining_s: The work that is left until the last step, in solo seconds.
        stopped: True if tensorshare ended the job.
        crowded_out: True if the job ran out of memory beside others of the lab's jobs.
        remaining_error: The relative error of `remaining_s`, as far as the job's own steps tell.
        stepless_s: The work since the job's latest step, in solo seconds.
        resumed: True if the job may have gone on from a checkpoint of its own, so that `steps_done` need
            not be the length of its command.
        ended_short: True if the job ended well before the steps that it declared or showed.
        stepping: True if the job has taken a step since it was last started.
        suspends_by: How the job can be suspended or, while it is suspended, how that was done.
        suspended_s: The time from the last step before each suspension to the first step after it. It is part
            of `run_s`.
        segments: The address, start and end of each segment, once the job has been suspended.
        serving: For a service, the record of its windows.
        energy_j: The job's energy by the device's own count, split evenly while the device was shared.
        others: The addresses of a multi-worker job's further devices.
        doubt: Why the job's measurements cannot be trusted, if they cannot.
        steps: The steps that the job is expected to take: declared, learned, or the total that it shows.
        note: What its user should know of how it ran, in words that follow its name.
        notes: More of the same, from its keeper and its hook.
        edits: The files that it ran in a later version than it was queued with, under version 0.2.0.
        may_have_finished: True if it was interrupted, but may have done all of its work.
        never_began: True if it was interrupted before its command was run.
        put_back_s: The part of `wait_s` for which the job was put back.
        put_backs: The start and the end of each of the latest such times, in seconds since its submission.
        cut_short: True if the job ended by its own wall clock, which had run on while it was put back.
    """

    state: State = "queued"
    device: str | None = None
    exit_code: int | None = None
    slowdown: float | None = None
    partners: tuple[str, ...] = ()
    steps_done: int = 0
    wait_s: float | None = None
    run_s: float | None = None
    paused_s: float = 0.0
    error: str = ""
    queued_s: float | None = None
    projected_slowdown: float | None = None
    remaining_s: float | None = None
    stopped: bool = False
    crowded_out: bool = False
    remaining_error: float | None = None
    stepping: bool = False
    suspends_by: SuspendMethod = ""
    suspensions: int = 0
    suspended_s: float = 0.0
    segments: Sequence[tuple[str, float, float]] = ()
    serving: Serving | None = None
    energy_j: float | None = None
    others: tuple[str, ...] = ()
    doubt: str = ""
    steps: int | None = None
    note: str = ""
    stepless_s: float = 0.0
    resumed: bool = False
    ended_short: bool = False
    notes: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    may_have_finished: bool = False
    never_began: bool = False
    put_back_s: float = 0.0
    put_backs: Sequence[tuple[float, float]] = ()
    cut_short: bool = False

    @property
    def on_device(self) -> bool:
        """Whether the job has processes on a device. One that is put back has, though it is queued."""
        return self.state == "running" or (self.state == "queued" and self.device is not None)

    @property
    def addresses(self) -> tuple[str, ...]:
        """The addresses of all of the job's devices. There are none until it has started."""
        return (self.device, *self.others) if self.device else ()
