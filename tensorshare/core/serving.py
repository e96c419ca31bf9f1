"""A service's record: its windows, and what they add up to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tensorshare.core.latencies import Part

MOST_WINDOWS = 256  # Beyond this many windows, neighbouring ones are merged.
# The verdict that an objective cannot be met looks back over `MEMORY` windows, and needs `LEAST_MISSES` of
# them to have been missed.
MEMORY, LEAST_MISSES = 8, 2


class Window(NamedTuple):
    """The outcome of one period over which a service's objective is judged.

    Attributes:
        end_s: When the window ended, in seconds since the job was submitted.
        latency_s: The mean or the percentile, as in the objective. It is None if no request came.
        trainer_share: The trainer's speed as a share of its solo speed, or None if that is unknown.
        alone: True if no trainer ran in the window, or none ran while its slow requests did.
        merged: How many windows this one stands for, by their worst latency and their mean share.
    """

    end_s: float
    requests: int
    latency_s: float | None
    trainer_share: float | None
    alone: bool
    merged: int = 1


@dataclass
class Serving:
    """How well a service has met its objective so far.

    Attributes:
        windows: The number of windows in which a request came.
        met: How many of those windows met the objective.
        missed_alone: How many missed it with no trainer to blame.
        latency_s: The mean of the windows' figures, weighted by their requests.
        evidence: Whether each of the latest windows was met, less those that a trainer may have spoilt.
        thread_pct: Under MPS, the percentage of the GPU's threads with which the next trainer starts.
        recent: The windows in order, with neighbours merged so that there are at most `MOST_WINDOWS`.
        merging: The most windows that one entry of `recent` may stand for.
    """

    windows: int = 0
    met: int = 0
    requests: int = 0
    missed_alone: int = 0
    latency_s: float | None = None
    evidence: list[bool] = field(default_factory=list)
    thread_pct: int = 100
    note: str = ""
    recent: list[Window] = field(default_factory=list)
    merging: int = 1

    def add(self, window: Window, limit_s: float) -> None:
        """Record a window that has ended. It meets the objective if its latency is at most `limit_s`."""
        if window.latency_s is not None:
            met, before_s = window.latency_s <= limit_s, (self.latency_s or 0.0) * self.requests
            self.windows += 1
            self.met += met
            self.missed_alone += window.alone and not met
            self.requests += window.requests
            self.latency_s = (before_s + window.latency_s * window.requests) / self.requests
            if met or window.alone:
                self.evidence = [*self.evidence, met][-MEMORY:]
        self._keep(window)
        if len(self.recent) > MOST_WINDOWS:
            earlier, self.recent, self.merging = self.recent, [], 2 * self.merging
            for each in earlier:
                self._keep(each)

    def _keep(self, window: Window) -> None:
        if self.recent and self.recent[-1].merged + window.merged <= self.merging:
            window = _merged(self.recent.pop(), window)
        self.recent.append(window)

    @property
    def unattainable(self) -> bool:
        """Whether the objective has lately been missed more often than not, with no trainer to blame."""
        missed = self.evidence.count(False)
        return missed >= LEAST_MISSES and 2 * missed > len(self.evidence)


class ServiceView(NamedTuple):
    """What a policy may know of a running service.

    Attributes:
        busy_share: The share of the time in which it has a request in flight. None before its first window.
        alone_s: Its recent latency with no trainer, by the measure of its objective.
        misses_alone: Whether it misses its objective with no trainer to blame.
        marks_requests: Whether it says when a request is in flight, so that a trainer can yield to it.
        has_traffic: Whether a request may have come since the last poll.
        parts: The parts that make up its latest window. `parts_closed` counts all that there have been.
        under_mps: Whether it and its trainer have both attached to MPS.
        thread_pct: Under MPS, the share of the GPU's threads with which the next trainer starts.
    """

    busy_share: float | None
    alone_s: float | None
    misses_alone: bool
    marks_requests: bool
    has_traffic: bool
    parts: tuple[Part, ...]
    parts_closed: int
    under_mps: bool
    thread_pct: int


def _merged(a: Window, b: Window) -> Window:
    both = a.merged + b.merged
    known = [window.latency_s for window in (a, b) if window.latency_s is not None]
    share = None
    if a.trainer_share is not None and b.trainer_share is not None:
        share = (a.trainer_share * a.merged + b.trainer_share * b.merged) / both
    return Window(
        b.end_s, a.requests + b.requests, max(known, default=None), share, a.alone and b.alone, both
    )
