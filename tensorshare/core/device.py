"""What passes between the engine and a device: the protocol, and the samples that a poll returns."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from signal import Signals
from typing import Literal, NamedTuple, Protocol

from tensorshare.core.latencies import Throttle, Traffic
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo, SuspendMethod

# This is a set of ordered pairs of workloads.
WorkloadPairs = Container[tuple[str, str]]


@dataclass(frozen=True)
class Exit:
    """How a job's processes ended, or how they freed their device.

    Attributes:
        code: The exit code. It is negative for a signal, and None if it is not known.
        error: What went wrong, if the fault was not the command's own.
        suspended: The suspend method, if the job has only freed its device and can be started again.
        lost: True if the job was interrupted through no fault of its own, as when its machine was lost.
        may_have_finished: True if a lost job may have done all of its work, so that it must not restart.
        never_began: True if a lost job's command was never run, so that any job may start again.
        short_of: What ran out, if that was the machine's memory and not the device's.
    """

    at: float
    code: int | None
    error: str = ""
    out_of_memory: bool = False
    suspended: SuspendMethod = ""
    lost: bool = False
    may_have_finished: bool = False
    never_began: bool = False
    short_of: Literal["", "host memory", "shared memory"] = ""

    @property
    def explained(self) -> str:
        """How the job ended, in words that follow its name in a sentence."""
        if self.error or self.code is None:
            return self.error
        if self.out_of_memory:
            return f"ran out of {self.short_of or 'memory'}"
        if self.code < 0:
            return f"was killed by {Signals(-self.code).name if -self.code < 32 else f'signal {-self.code}'}"
        if self.code - 128 in (Signals.SIGABRT, Signals.SIGSEGV, 9):  # Windows has no name for SIGKILL.
            return f"exited with code {self.code}, which a shell gives for {Signals(self.code - 128).name}"
        return f"exited with code {self.code}"


@dataclass(frozen=True)
class Usage:
    """A job's use of its device since the last such reading.

    Attributes:
        busy_share: The share of the time in which the device worked for the job.
        host_share: The share of the machine's CPU cores that the job used.
        stolen_s: The time that a hypervisor took from the job, as far as the device can tell.
        host_memory_mib: On a GPU, the host memory of all of the job's processes.
        shm_mib: What they hold in /dev/shm.
    """

    since: float
    until: float
    busy_share: float | None
    host_share: float | None
    memory_mib: float | None
    note: str = ""
    stolen_s: float = 0.0
    host_memory_mib: float | None = None
    shm_mib: float | None = None


class Doubt(NamedTuple):
    """A reason not to trust what is measured of a job. `reason` follows the job's name in a sentence."""

    # A job has "strayed" if it left its booked card, and is "unattached" if it runs without the lab's MPS.
    kind: Literal["strayed", "uncountable", "hook", "unattached"]
    reason: str


class CoreUse(NamedTuple):
    """A job's share of the CPU cores on which it may run, and how long it has waited for one.

    Attributes:
        waited_s: The total time for which the job's busiest thread was ready to run, and had no core.
        cores: How many cores the job has lately kept busy.
        own_rivals: The part of `cores` that its other threads took. They delay it when it is alone too.
        all_cores: How many of those cores were busy in all.
    """

    waited_s: float
    cores: float
    own_rivals: float
    all_cores: float


class RankSample(NamedTuple):
    """The progress of one rank of a multi-worker job.

    Attributes:
        of: How many ranks the job has.
        stepping_s: The time from the rank's first step to its latest.
        asleep: Whether the rank is standing still.
        waited_s: The total time that it has waited for other ranks. Only a dry run times that.
    """

    rank: int
    of: int
    steps: int
    stepping_s: float
    asleep: bool
    waited_s: float | None


class JobSample(NamedTuple):
    """What one poll of a device shows of one job.

    Attributes:
        step_at: When the latest step ended.
        standing_still: Whether the job has stopped stepping. A pause takes effect only at the end of a step.
        usage: The job's use of the device, which only some polls read.
        step_ends: For a job that is polled in detail, when each step that was not yet reported ended.
        exit: How the job ended, once all of its processes are gone.
        suspend_method: How the job could be suspended now. It is empty if the job could not be.
        steps_before: The steps that the job has kept from earlier segments, if the job itself says.
        save_s: How long the job's latest checkpoint took.
        traffic: For a service, the requests since the last poll.
        energy_j: The job's part of the energy that the device has used since the last such reading.
        ranks: For a multi-worker job, the ranks that are alive and have taken a step.
        usages: For a multi-worker job, its use of each of its devices.
        waits_spin: True under NCCL, where a rank that waits for the others reads as busy.
        uses_ddp: True in a dry run that has wrapped a model in `DistributedDataParallel`.
        total_steps: The most that `steps` will reach, if the job's progress bar or framework tells. It may be
            revised, and is None again once the job has gone past it.
        notes: All that its user should know of this segment so far, each in words that follow its name.
        core_use: The job's use of the host's cores, if the kernel counts it.
        device_use: The share of the latest moments in which the device worked for this job, whoever else was
            on it, or None if that is unknown. It is 0 on a CPU core, where `core_use` tells all.
        benchmarks: True from the first step under `cudnn.benchmark`. Earlier readings of memory then mean
            nothing, since cuDNN tries its algorithms in whatever memory is free.
    """

    steps: int = 0
    first_step_at: float | None = None
    step_at: float | None = None
    standing_still: bool = False
    workers: int = 0
    usage: Usage | None = None
    step_ends: Sequence[float] = ()
    exit: Exit | None = None
    suspend_method: SuspendMethod = ""
    steps_before: int | None = None
    save_s: float | None = None
    traffic: Traffic | None = None
    energy_j: float | None = None
    ranks: Sequence[RankSample] = ()
    usages: Sequence[Usage | None] = ()
    doubt: Doubt | None = None
    waits_spin: bool = False
    total_steps: int | None = None
    notes: tuple[str, ...] = ()
    uses_ddp: bool = False
    core_use: CoreUse | None = None
    device_use: float | None = None
    benchmarks: bool = False


class DeviceSample(NamedTuple):
    """What one poll shows of a device and of the jobs on it.

    Attributes:
        memory_mib: The memory that other programs leave available for our jobs.
        jobs: A sample of each job, by its id.
        fault: The error of a device that does not answer. It may be temporary.
        oom_pairs: The pairs of workloads that are known to run out of memory together on this device.
        hold: Why no job may start on the device for now.
        disturbed: True while another program uses the device, so that timings mean nothing.
        others_mib: How much of a GPU's memory other programs hold.
        host_mib: How much host memory a GPU's jobs can have.
        shm_mib: How much of /dev/shm the device's jobs can have.
    """

    memory_mib: float | None
    jobs: Mapping[int, JobSample]
    fault: str = ""
    oom_pairs: WorkloadPairs = ()
    hold: str = ""
    disturbed: bool = False
    others_mib: float | None = None
    host_mib: float | None = None
    shm_mib: float | None = None


class RankAssignment(NamedTuple):
    """One device's place in a multi-worker job.

    Attributes:
        devices: All of the job's devices in the order of ranks, with each machine's devices together.
        rank: This device's position in `devices`.
    """

    devices: tuple[DeviceInfo, ...]
    rank: int

    @property
    def here(self) -> list[DeviceInfo]:
        """The job's devices on the same machine as this one, itself included."""
        return [info for info in self.devices if info.machine == self.devices[self.rank].machine]

    @property
    def leads(self) -> bool:
        """Whether this device is its machine's first, and so runs the processes. The others only watch."""
        return self.here[0] is self.devices[self.rank]


def assign_ranks(devices: Sequence[DeviceInfo]) -> list[RankAssignment | None]:
    """Return the rank assignment of each of a job's devices, or `[None]` if it has only one."""
    return [
        RankAssignment(tuple(devices), rank) if len(devices) > 1 else None for rank in range(len(devices))
    ]


class Device(Protocol):
    """What the engine asks of a device, whether it is local, in a cluster or simulated.

    Each device of a multi-worker job is told all that concerns that job, in the order of ranks.
    """

    @property
    def info(self) -> DeviceInfo:
        """The device's name, address and kind."""

    def start(self, task: Task, now: float, assignment: RankAssignment | None = None) -> None:
        """Launch a job. For a multi-worker job, `assignment` says which rank this device has."""

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """Pause a job, or let it go on. A pause lapses by itself unless `poll` keeps being called."""

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """Tell a job to end. `abruptly` gives it no chance to save anything first."""

    def suspend(self, job: int, now: float) -> None:
        """Ask a job to save its state and free the device.

        The job must have reported a `suspend_method`. If it then reports none, it has declined.
        """

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Report on every job. A job's exit is reported once, and then it is forgotten."""


class RankedDevice(Device, Protocol):
    """A device that reports the ranks of a multi-worker job."""

    def hold_from(self, job: int, step: int, now: float) -> None:
        """Let each rank of a paused job go on until it has taken `step` steps."""


class ServingDevice(Device, Protocol):
    """A device that can run services."""

    def steer_trainer(self, throttle: Throttle, thread_pct: int, now: float) -> None:
        """Throttle the trainer beside the device's service, for as long as this keeps being called."""
