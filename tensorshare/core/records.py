"""What is known about devices and workloads. A figure that is missing is `None`, never 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tensorshare.core.serving import Serving

Source = Literal["measured", "predicted", "unknown"]
State = Literal["queued", "running", "suspended", "done", "failed", "cancelled", "interrupted"]
# How a job can be suspended. By the last it stays in host memory, and can resume only where it was.
SuspendMethod = Literal["", "checkpoint", "signal", "cuda-checkpoint"]
ENDED: tuple[State, ...] = ("done", "failed", "cancelled", "interrupted")
UNFINISHED: tuple[State, ...] = ENDED[1:]


@dataclass(frozen=True)
class DeviceInfo:
    name: str  # "cuda:0" or "cpu:0", counted among the devices that the user can see
    address: str  # the same for every process: a GPU's UUID, or "CPU-<core>"
    kind: str  # figures carry over only between devices of one kind
    note: str = ""
    exclusive: bool = False  # the driver lets only one process use it
    driver: str = ""
    index: int | None = None  # as nvidia-smi counts
    beside_others: bool = False  # jobs may start though other people's are on it
    machine: str = ""  # the devices of one job are on as few of these as can be
    cluster: str = ""  # the address of the Ray cluster that it is in. Its own then ends in "@<machine>".
    shared: str = ""  # a folder that all of that cluster's machines have

    @property
    def local_address(self) -> str:
        return self.address.partition("@")[0]

    @property
    def core(self) -> int | None:
        """The CPU core that stands in for a GPU, if this is one."""
        return int(self.local_address[4:]) if self.address.startswith("CPU-") else None


@dataclass(frozen=True)
class JobOnDevice:
    """A job that is running."""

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
    """One worker's part of a profile."""

    busy_share: float | None
    comm_share: float | None  # of its time, it communicates or waits for other ranks
    peak_memory_mib: float | None


@dataclass(frozen=True)
class Profile:
    """A workload running alone, warm-up left out. Of several workers, the busiest and the largest count."""

    workload: str
    device_kind: str
    steps: int  # how many the figures rest on
    step_s: float | None = None
    step_std_s: float | None = None
    busy_share: float | None = None  # of the time, the device works for this job
    host_share: float | None = None  # of the machine's CPU cores; None where a core is the device
    peak_memory_mib: float | None = None
    workers: int | None = None
    startup_s: float | None = None
    utilisation: tuple[tuple[float, float], ...] = ()  # (seconds since launch, busy share)
    note: str = ""
    ranks: tuple[Rank, ...] = ()  # of a job of several workers
    host_memory_mib: float | None = None  # On a GPU, this is the resident memory of its largest process.
    gap_share: float = 0.0  # This share of its time went into long gaps, which `step_s` leaves out.
    uncountable: bool = False  # True if its steps cannot be counted, in which case `step_s` is None.

    @property
    def comm_share(self) -> float | None:
        """That of the rank which waits least. It sets the pace, so the others also wait for it."""
        return min((rank.comm_share for rank in self.ranks if rank.comm_share is not None), default=None)


@dataclass(frozen=True)
class Estimate:
    """How much one workload slows down beside another, while both run freely. Directional."""

    slowdown: float | None
    upper: float | None
    source: Source
    basis: str  # the model or the measurement behind it, or why there is none


@dataclass(frozen=True)
class CoRun:
    """One job's measured slowdown beside one partner, over the time that both ran freely."""

    job: int
    partner: int
    device_kind: str
    workload: str
    partner_workload: str
    slowdown: float | None  # None if the overlap was too short to time, or the solo speed unknown
    seconds: float
    predicted: float | None  # the estimate when the two met
    upper: float | None


@dataclass(frozen=True)
class Peak:
    """A real run has used more memory than its workload's profile said."""

    device_kind: str
    workload: str
    memory_mib: float


@dataclass(frozen=True)
class OomPair:
    """One of two workloads ran out of memory beside the other."""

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
    seconds: float | None  # together; None if imported


@dataclass(frozen=True)
class Status:
    """Where a job stands, or how it ended."""

    state: State = "queued"
    device: str | None = None  # address
    exit_code: int | None = None
    slowdown: float | None = None
    partners: tuple[str, ...] = ()
    steps_done: int = 0
    wait_s: float | None = None  # in the queue, or held before the first step
    run_s: float | None = None
    paused_s: float = 0.0
    error: str = ""
    queued_s: float | None = None  # until its launch
    projected_slowdown: float | None = None  # that it would end with, were it alone from now on
    remaining_s: float | None = None  # of work, alone
    stopped: bool = False  # we ended it
    crowded_out: bool = False  # it ran out of memory beside a partner
    remaining_error: float | None = None  # of `remaining_s`, relative
    stepping: bool = False  # it has taken a step since it was last started
    suspends_by: SuspendMethod = ""
    suspensions: int = 0
    suspended_s: float = 0.0  # from each last step before to the first after. It is part of `run_s`.
    segments: Sequence[tuple[str, float, float]] = ()  # once it has had more than one: where, from and until
    serving: Serving | None = None  # of a service
    energy_j: float | None = None  # the device's own count, split evenly while it was shared
    others: tuple[str, ...] = ()  # the further devices of a job of several workers
    doubt: str = ""  # This says why the job's measurements cannot be trusted, if they cannot.

    @property
    def addresses(self) -> tuple[str, ...]:
        return (self.device, *self.others) if self.device else ()
