"""What passes between the engine and a device: the protocol, and the samples that a poll returns."""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from signal import Signals
from typing import Literal, NamedTuple, Protocol

from tensorshare.core.latencies import Throttle, Traffic
from tensorshare.core.queue import Task
from tensorshare.core.records import (
    DeviceInfo,
    SuspendMethod,
)
from tensorshare.core.released import pickled_as

# This is a set of ordered pairs of workloads.
WorkloadPairs = Container[tuple[str, str]]


@dataclass(frozen=True)
class Exit:
    at: float
    code: int | None  # negative for a signal; None if it is not known
    error: str = ""  # set if the fault was not the command's own
    out_of_memory: bool = False
    note: str = ""  # for its profile
    suspended: SuspendMethod = ""  # set if it has only left its device, and can be started again
    lost: bool = False  # with its machine

    @property
    def explained(self) -> str:
        if self.error or self.code is None:
            return self.error
        if self.out_of_memory:
            return "ran out of memory"
        if self.code < 0:
            return f"was killed by {Signals(-self.code).name if -self.code < 32 else f'signal {-self.code}'}"
        return f"exited with code {self.code}"


@dataclass(frozen=True)
class Usage:
    """A job's use of its device since the last such reading."""

    since: float
    until: float
    busy_share: float | None
    host_share: float | None
    memory_mib: float | None
    note: str = ""
    stolen_s: float = 0.0  # taken from the job by a hypervisor, as far as the device can tell
    host_memory_mib: float | None = None  # On a GPU, this is the resident memory of its largest process.


class Doubt(NamedTuple):
    """A reason not to trust what is measured of a job. `reason` follows the job's name in a sentence."""

    kind: Literal["strayed", "uncountable", "hook"]  # The first is for a job that left its booked card.
    reason: str


class RankSample(NamedTuple):
    rank: int
    of: int
    steps: int
    stepping_s: float  # from its first step to its latest
    asleep: bool
    waited_s: float | None  # for other ranks, in all. Only a dry run times that.


class JobSample(NamedTuple):
    steps: int = 0
    first_step_at: float | None = None
    step_at: float | None = None  # when the latest step ended
    standing_still: bool = False  # it is standing still; a pause takes effect at the end of a step
    workers: int = 0
    usage: Usage | None = None  # on some polls only
    step_ends: Sequence[float] = ()  # those not yet reported, for a job polled in detail
    exit: Exit | None = None  # set once all of its processes are gone
    suspend_method: SuspendMethod = ""  # by which it could be suspended now
    steps_before: int | None = None  # that it has kept from earlier starts, if the job itself says
    save_s: float | None = None  # that its latest checkpoint took
    traffic: Traffic | None = None  # of a service
    energy_j: float | None = None  # its part of the device's since the last such reading
    ranks: Sequence[RankSample] = ()  # those that are alive and have stepped, if it has several
    usages: Sequence[Usage | None] = ()  # of each device, if it has several
    doubt: Doubt | None = None
    waits_spin: bool = False  # True under NCCL, where a rank that waits for the others reads as busy.


class DeviceSample(NamedTuple):
    memory_mib: float | None
    jobs: Mapping[int, JobSample]
    fault: str = ""  # This is the error of a device that does not answer. It may pass.
    oom_pairs: WorkloadPairs = ()
    hold: str = ""  # why no job may start on it for now
    disturbed: bool = False  # another program is using it, so timings mean nothing
    others_mib: float | None = None  # These two are as in `DeviceView`.
    host_mib: float | None = None


@pickled_as("tensorshare.core.scheduling", "Seat")
class RankAssignment(NamedTuple):
    """One device's place in a job of several workers."""

    addresses: tuple[DeviceInfo, ...]  # by rank, with each machine's devices together
    rank: int

    @property
    def here(self) -> list[DeviceInfo]:
        return [info for info in self.addresses if info.machine == self.addresses[self.rank].machine]

    @property
    def leads(self) -> bool:
        """The first device on each machine runs the job's processes there. The others only watch them."""
        return self.here[0] is self.addresses[self.rank]


def assign_ranks(addresses: Sequence[DeviceInfo]) -> list[RankAssignment | None]:
    return [
        RankAssignment(tuple(addresses), rank) if len(addresses) > 1 else None
        for rank in range(len(addresses))
    ]


class Device(Protocol):
    """Each device of a job of several workers is told all that concerns that job, in the order of ranks."""

    @property
    def info(self) -> DeviceInfo: ...

    def start(self, task: Task, now: float, assignment: RankAssignment | None = None) -> None: ...

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """A pause lapses by itself unless `poll` keeps being called."""

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """`abruptly` gives the job no chance to save anything on its way out."""

    def suspend(self, job: int, now: float) -> None:
        """Ask a job that has the `suspend_method` to leave. If it then reports none, it has declined."""

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Report on every job. A job's exit is reported once, and then it is forgotten."""


class RankedDevice(Device, Protocol):
    """One that reports ranks."""

    def hold_from(self, job: int, step: int, now: float) -> None:
        """Let each rank of a paused job go on until it has taken so many steps."""


class ServingDevice(Device, Protocol):
    """One that can run services."""

    def steer_trainer(self, throttle: Throttle, thread_pct: int, now: float) -> None:
        """Of the job beside its service. The throttle lapses unless this keeps being called."""
