"""The truth of a simulation: how fast jobs really are, and how far its devices are from ideal."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from tensorshare.core.arguments import is_number
from tensorshare.core.errors import InputError
from tensorshare.core.power import Power

DRIFT_LASTS_S = 10.0


@dataclass(frozen=True)
class Imperfections:
    """How simulated devices differ from ideal ones. The first four are relative standard deviations.

    Args:
        step_noise: Of one step's time.
        drift: Of a job's speed over ten seconds or less. It averages out over longer.
        profile_error: Of a workload's profiled step time.
        pair_noise: Of a slowdown around the table's, drawn each time that two jobs meet.
        startup_s: From launch to the first step. Start-up wants the whole device.
        pause_s: Lost by a job each time that a pause ends.
        save_s: For which a job that is being suspended still holds its devices.
        restore_s: Added to its next start-up.
    """

    step_noise: float = 0.05
    drift: float = 0.02
    profile_error: float = 0.03
    pair_noise: float = 0.02
    startup_s: float = 5.0
    pause_s: float = 0.05
    save_s: float = 15.0
    restore_s: float = 10.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            most = 1e6 if name.endswith("_s") else 1
            if not is_number(value) or not 0 <= value <= most:
                raise InputError(f"{name} must be a number from 0 to {most:g}, not {value!r}.")


def imperfections_of(imperfect: object) -> Imperfections:
    if isinstance(imperfect, Imperfections):
        return imperfect
    if not isinstance(imperfect, bool):
        raise InputError(f"imperfect must be True, False or ts.Imperfections(...), not {imperfect!r}.")
    return Imperfections() if imperfect else Imperfections(*[0.0] * len(fields(Imperfections)))


class Workload(NamedTuple):
    step_s: float
    busy_share: float | None
    startup_s: float
    memory_mib: float = 0.0


@dataclass(frozen=True)
class World:
    device_kind: str
    workloads: Mapping[str, Workload]
    slowdowns: Mapping[tuple[str, str], float]
    imperfections: Imperfections
    per_machine: int = 8  # devices
    power: Power = field(default_factory=Power)
    overflow: Callable[[str, str], bool] | None = None  # whether two workloads run out of memory together
    controlled: bool = False  # a job beside a service sleeps as GPUColo would make it
    ranks: Mapping[str, str] = field(default_factory=dict)  # the workload that each rank of a larger one is
    unfit: frozenset[tuple[str, str]] = frozenset()  # Of these pairs, the later job runs out of memory.
    memory_mib: float = math.inf  # A device has this much.


class Unplayable:
    """The pairs of which the truth says nothing. They cannot be simulated, so no policy may try them."""

    def __init__(self, world: World) -> None:
        self._playable = {pair for pair in world.slowdowns if pair[::-1] in world.slowdowns} | world.unfit

    def __contains__(self, pair: object) -> bool:
        return pair not in self._playable


class SimulatedJob(NamedTuple):
    name: str
    workload: str
    steps: int
    arrival_s: float
    max_slowdown: float = math.inf
    pinned: int | None = None  # its partner's place in the order of arrival
    apart: frozenset[str] = frozenset()
    alone: bool = False
    workers: int = 1
    owner: str | None = None
    suspendable: bool = False
    service: bool = False  # it lasts as long whatever is beside it, and `max_slowdown` limits its latency
