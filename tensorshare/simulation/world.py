"""The truth of a simulation: how fast jobs really are, and how far its devices are from ideal."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from tensorshare.core.arguments import is_number
from tensorshare.core.errors import InputError
from tensorshare.core.power import Power
from tensorshare.core.queue import Task

WARM_UP_SLOWER = 3.0
DRIFT_LASTS_S = 10.0  # Drift in a job's speed averages out over times longer than this.


@dataclass(frozen=True)
class Imperfections:
    """How simulated devices differ from ideal ones.

    Arguments that end in `_s` are in seconds, and the others are from 0 to 1. Each spread is a relative
    standard deviation. From `warm_up_s` on they are off by default.

    Args:
        step_noise: The spread of one step's time.
        drift: The spread of a job's speed over ten seconds or less. It averages out over longer times.
        profile_error: The spread of a workload's profiled step time.
        pair_noise: The spread of a slowdown around the table's, drawn each time that two jobs meet.
        startup_s: The time from a launch to the first step. Start-up wants the whole device.
        pause_s: The time that a job loses whenever a pause ends.
        save_s: The time for which a suspending job still keeps its devices.
        restore_s: The time that is added to a suspended job's next start-up.
        warm_up_s: For how long a job's first steps take three times as long as the rest.
        gap_s: The length of a phase without steps, such as validation. These add to a job's length.
        gap_every_s: The time for which a job takes steps between two such phases.
        gap_load: How much a job uses the device in such a phase, as a share of what its steps do.
        host_share: The share of its machine's CPU cores that each job needs. Jobs on all devices compete.
        utilisation_error: The spread of the utilisation that a workload shows, around the table's.

    Raises:
        InputError: A value is not a number, or is out of range.

    Example:
        >>> slow_start = ts.Imperfections(startup_s=60, step_noise=0.1)
        >>> ts.simulate(ts.synthetic_trace(20), ts.datasets.gavel("v100"), imperfect=slow_start)
    """

    step_noise: float = 0.05
    drift: float = 0.02
    profile_error: float = 0.03
    pair_noise: float = 0.02
    startup_s: float = 5.0
    pause_s: float = 0.05
    save_s: float = 15.0
    restore_s: float = 10.0
    warm_up_s: float = 0.0
    gap_s: float = 0.0
    gap_every_s: float = 0.0
    gap_load: float = 0.0
    host_share: float = 0.0
    utilisation_error: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = 1e6 if name.endswith("_s") else 1
            if not is_number(value) or not 0 <= value <= most:
                raise InputError(f"{name} must be a number from 0 to {most:g}, not {value!r}.")
            object.__setattr__(self, name, float(value))  # A NumPy number would spread to every decision.
        if self.gap_s and not self.gap_every_s:
            raise InputError("gap_s needs gap_every_s, which is the time between two gaps.")


def imperfections_of(imperfect: object) -> Imperfections:
    """Turn the argument `imperfect` into `Imperfections`. True gives the defaults, and False all zeros."""
    if isinstance(imperfect, Imperfections):
        return imperfect
    if not isinstance(imperfect, bool):
        raise InputError(f"imperfect must be True, False or ts.Imperfections(...), not {imperfect!r}.")
    return Imperfections() if imperfect else Imperfections(*[0.0] * len(fields(Imperfections)))


class Workload(NamedTuple):
    """How one workload really runs when it is alone. `busy_share` is None if it was not measured.

    The device reports `shown_ratio` times that share.
    """

    step_s: float
    busy_share: float | None
    startup_s: float
    memory_mib: float = 0.0
    shown_ratio: float = 1.0

    @property
    def shown_share(self) -> float | None:
        """The busy share that the device reports."""
        return self.busy_share and min(1.0, self.busy_share * self.shown_ratio)


@dataclass(frozen=True)
class World:
    """Everything that is true of the workloads and devices in one simulation.

    Attributes:
        slowdowns: For each ordered pair of workloads, the slowdown of the first beside the second.
        per_machine: The number of devices in a machine.
        overflow: A function that tells whether some workloads together need more memory than a device has.
            Such meetings are only counted, and the jobs carry on.
        controlled: Whether a job beside a service sleeps as GPUColo would make it.
        ranks: For each multi-worker workload, the workload that each of its ranks runs.
        unfit: The OOM pairs. When such a pair meets, the later job runs out of memory.
        memory_mib: The memory of one device.
        host_mib: The host memory that one device's jobs can have, if that is known.
        in_group: A function that gives a workload's slowdown beside several others, which are in sorted
            order. Without it, that slowdown is derived from the pairs.
    """

    device_kind: str
    workloads: Mapping[str, Workload]
    slowdowns: Mapping[tuple[str, str], float]
    imperfections: Imperfections
    per_machine: int = 8
    power: Power = field(default_factory=Power)
    overflow: Callable[[Sequence[str]], bool] | None = None
    controlled: bool = False
    ranks: Mapping[str, str] = field(default_factory=dict)
    unfit: frozenset[tuple[str, str]] = frozenset()
    memory_mib: float = math.inf
    host_mib: float | None = None
    in_group: Callable[[str, tuple[str, ...]], float] | None = None

    def true_workload(self, name: str) -> str:
        """Return the workload behind a name, which is longer if the engine has singled its job out."""
        if name in self.workloads:
            return name
        return max((each for each in self.workloads if name.startswith(f"{each} ")), key=len, default=name)


class Unplayable:
    """The pairs of which the truth says nothing. They cannot be simulated, so no policy may try them."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._playable = {pair for pair in world.slowdowns if pair[::-1] in world.slowdowns} | world.unfit

    def __contains__(self, pair: object) -> bool:
        if pair in self._playable:
            return False
        return (
            not isinstance(pair, tuple) or tuple(map(self._world.true_workload, pair)) not in self._playable
        )


class SimulatedJob(NamedTuple):
    """One job to simulate.

    Attributes:
        task: The job with its true `steps`. It arrives at `submitted_at`, and `pinned` is a place in the
            order of arrival. Its `id`, `devices` and `policy` are set when it is played.
        service: True for a service. It lasts as long whatever is beside it, and `max_slowdown` limits its
            latency.
    """

    task: Task
    suspendable: bool = False
    service: bool = False
