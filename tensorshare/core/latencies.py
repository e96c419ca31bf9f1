"""What passes between a service, the law that guards it, and its trainer."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

_STEP = 1.005  # from one bucket to the next, for latencies that are reported one by one
_LEAST_S = 1e-6


@dataclass
class Latencies:
    """A histogram, so that its size does not grow with the traffic."""

    total_s: float = 0.0
    buckets: Counter[tuple[float, float]] = field(default_factory=Counter)  # by lower and upper edge

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Latencies":
        values = list(seconds)
        powers = (math.ceil(math.log(min(max(value, _LEAST_S), 1e9), _STEP)) for value in values)
        return cls(sum(values), Counter((_STEP ** (power - 1), _STEP**power) for power in powers))

    @classmethod
    def merged(cls, parts: Iterable["Latencies"]) -> "Latencies":
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Latencies") -> None:
        self.total_s += other.total_s
        self.buckets.update(other.buckets)

    @property
    def count(self) -> int:
        return self.buckets.total()

    def over(self, limit_s: float) -> int:
        """How many may have taken longer."""
        return sum(count for (_, high), count in self.buckets.items() if high > limit_s)

    def figure_s(self, percentile: float | None) -> float | None:
        """The mean, or a percentile, which is interpolated within its bucket. None if no request came."""
        if not (count := self.count):
            return None
        if percentile is None:
            return self.total_s / count
        rank, accounted_s = percentile * count / 100, 0.0
        for (low, high), inside in sorted((+self.buckets).items()):
            if high == math.inf:  # the last has no upper edge, but the total says how slow they were
                return max(low * _STEP, (self.total_s - accounted_s) / inside)
            if rank <= inside:
                break
            rank, accounted_s = rank - inside, accounted_s + inside * (low + high) / 2
        return low + (high - low) * min(1.0, rank / inside)


@dataclass
class Part:
    """A part of a window."""

    latencies: Latencies = field(default_factory=Latencies)
    seconds: float = 0.0
    in_flight_s: float | None = None  # None unless the service marks its requests
    excused: int = 0  # slow requests that ended while the trainer stood still
    shared: bool = False  # a trainer ran for some of it
    step_s: float | None = None  # the trainer's, once it takes steps
    trained_s: float | None = 0.0  # the trainer's work, in solo seconds. None if that is unknown.


class Traffic(NamedTuple):
    """What a service has done since it was last asked."""

    latencies: Latencies
    in_flight_s: float | None = None  # None unless it marks its requests
    fault: str = ""  # why its latencies cannot be read
    under_mps: frozenset[int] = frozenset()  # the jobs on its device that the MPS daemon knows


class Throttle(NamedTuple):
    """How a trainer is to give way."""

    sleep_s: float = 0.0  # after each step
    share: float = 1.0  # of the time, in slices far shorter than a step
    yields: bool = False  # it stands still while a request is in flight
