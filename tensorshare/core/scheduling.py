"""What passes between the engine, the policy and the devices."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from signal import Signals
from typing import Literal, Protocol

from tensorshare.core.budget import Budget
from tensorshare.core.records import CoRun, DeviceInfo, Estimate, Profile, Status

SLOTS = 2  # jobs on one device


@dataclass(frozen=True)
class DryRun:
    """A run that only measures. Its job is stopped as soon as it is profiled."""

    seconds: float  # how long to measure
    timeout_s: float  # how long to wait for a step
    meter: bool = False  # the job times others, so it is not profiled, and ends by itself


@dataclass(frozen=True)
class Task:
    """A job in the queue. Its command is the device's business."""

    id: int
    name: str
    workload: str
    max_slowdown: float
    steps: int | None
    devices: tuple[str, ...]  # the addresses that it may run on
    policy: str
    submitted_at: float = 0.0
    dry_run: DryRun | None = None


@dataclass(frozen=True)
class RunningJob:
    task: Task
    budget: Budget
    first_step_at: float | None  # None while it starts up
    paused: bool
    check_s: float  # how long it must run alone to have its solo speed timed
    memory_mib: float | None  # the most that it has been seen to use
    slowdown_now: float | None  # beside its present partner, once that has been timed
    baseline_due: bool  # it has shared for so long that its solo speed needs timing again


@dataclass(frozen=True)
class DeviceView:
    info: DeviceInfo
    memory_mib: float | None  # what other programs leave for our jobs
    jobs: tuple[RunningJob, ...]


class Predictor(Protocol):
    def profile(self, device_kind: str, workload: str) -> Profile | None: ...

    def predict(self, device_kind: str, pairs: Sequence[tuple[str, str]]) -> list[Estimate]:
        """For each (workload, partner), the slowdown of the first."""


@dataclass(frozen=True)
class ClusterView:
    """All that a policy may know."""

    now: float
    devices: tuple[DeviceView, ...]
    waiting: Sequence[Task]  # oldest first
    predictor: Predictor


@dataclass(frozen=True)
class Placement:
    device: str  # address
    paused: bool = False
    reason: str = ""


# By task id. A waiting job that is left out keeps waiting; a running one runs freely.
Plan = dict[int, Placement]


class Policy(Protocol):
    def decide(self, view: ClusterView) -> Plan: ...


@dataclass(frozen=True)
class Exit:
    at: float
    code: int | None  # negative for a signal; None if it is not known
    error: str = ""  # set if the fault was not the command's own

    @property
    def explained(self) -> str:
        if self.error or self.code is None:
            return self.error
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


@dataclass(frozen=True)
class JobSample:
    steps: int = 0
    first_step_at: float | None = None
    step_at: float | None = None  # when the latest step ended
    held: bool = False  # it is standing still; a pause takes effect at the end of a step
    workers: int = 0
    usage: Usage | None = None  # on some polls only
    step_ends: Sequence[float] = ()  # those not yet reported, for a job polled in detail
    exit: Exit | None = None  # set once all of its processes are gone


@dataclass(frozen=True)
class DeviceSample:
    memory_mib: float | None
    jobs: Mapping[int, JobSample] = field(default_factory=dict)
    fault: str = ""


class Device(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    def start(self, task: Task, now: float) -> None: ...

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """A pause lapses by itself unless `poll` keeps being called."""

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """`abruptly` gives the job no chance to save anything on its way out."""

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Report on every job. A job's exit is reported once, and then it is forgotten."""


@dataclass(frozen=True)
class Event:
    """The engine's only output."""

    at: float
    job: int
    kind: Literal["started", "paused", "resumed", "profiled", "measured", "ended"]
    detail: str = ""
    record: Profile | CoRun | Status | None = None
