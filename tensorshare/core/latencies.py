"""What passes between a service, the control law that guards its objective, and the trainer beside it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# For latencies that are reported one by one, each bucket's edge is this many times the one before.
_BUCKET_RATIO = 1.005
_LEAST_S = 1e-6


@dataclass
class Latencies:
    """The latencies of requests, kept as a histogram so that its size does not grow with the traffic.

    Attributes:
        total_s: The sum of all of the latencies.
        buckets: The number of requests in each bucket, by its lower and upper edge in seconds.
    """

    total_s: float = 0.0
    buckets: Counter[tuple[float, float]] = field(default_factory=Counter)

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Latencies":
        """Build a histogram from the latencies of single requests."""
        values = list(seconds)
        powers = (math.ceil(math.log(min(max(value, _LEAST_S), 1e9), _BUCKET_RATIO)) for value in values)
        return cls(
            sum(values), Counter((_BUCKET_RATIO ** (power - 1), _BUCKET_RATIO**power) for power in powers)
        )

    @classmethod
    def merged(cls, parts: Iterable["Latencies"]) -> "Latencies":
        """Return a new histogram that holds the requests of all of these."""
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    def add(self, other: "Latencies") -> None:
        """Add another histogram's requests to this one."""
        self.total_s += other.total_s
        self.buckets.update(other.buckets)

    @property
    def count(self) -> int:
        """The number of requests."""
        return self.buckets.total()

    def over(self, limit_s: float) -> int:
        """Return how many requests may have taken longer than the limit, going by their buckets' edges."""
        return sum(count for (_, high), count in self.buckets.items() if high > limit_s)

    def figure_s(self, percentile: float | None) -> float | None:
        """Return a percentile of the latencies, or their mean if `percentile` is None.

        A percentile is interpolated within its bucket. The result is None if no request came.
        """
        if not (count := self.count):
            return None
        if percentile is None:
            return self.total_s / count
        rank, accounted_s = percentile * count / 100, 0.0
        for (low, high), inside in sorted((+self.buckets).items()):
            # The last bucket has no upper edge, but the total says how slow its requests were.
            if high == math.inf:
                return max(low * _BUCKET_RATIO, (self.total_s - accounted_s) / inside)
            if rank <= inside:
                break
            rank, accounted_s = rank - inside, accounted_s + inside * (low + high) / 2
        return low + (high - low) * min(1.0, rank / inside)


@dataclass
class Part:
    """What a service and its trainer did during one part of a window.

    Attributes:
        in_flight_s: The time with a request in flight. It is None unless the service marks its requests.
        excused: The number of slow requests that ended while the trainer stood still.
        shared: True if a trainer ran for some of this part.
        step_s: The trainer's step time, once it takes steps.
        trained_s: The trainer's work in solo seconds, or None if that is unknown.
    """

    latencies: Latencies = field(default_factory=Latencies)
    seconds: float = 0.0
    in_flight_s: float | None = None
    excused: int = 0
    shared: bool = False
    step_s: float | None = None
    trained_s: float | None = 0.0


class Traffic(NamedTuple):
    """What a service has done since it was last polled.

    Attributes:
        in_flight_s: The time with a request in flight. It is None unless the service marks its requests.
        fault: Why the service's latencies cannot be read, if they cannot.
        under_mps: The ids of the jobs on the service's device that the MPS daemon knows.
    """

    latencies: Latencies
    in_flight_s: float | None = None
    fault: str = ""
    under_mps: frozenset[int] = frozenset()


class Throttle(NamedTuple):
    """How a trainer is to give way to the service beside it.

    Attributes:
        sleep_s: How long the trainer sleeps after each step.
        share: The share of the time in which it may work, in slices far shorter than a step.
        yields: True if it stands still while a request is in flight.
    """

    sleep_s: float = 0.0
    share: float = 1.0
    yields: bool = False
