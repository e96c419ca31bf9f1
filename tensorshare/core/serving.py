"""A service's record: its windows, and what they add up to."""

from dataclasses import dataclass, field
from typing import NamedTuple

MOST_WINDOWS = 256  # that are kept one by one
ALONE_MEMORY, ALONE_LEAST = 8, 2  # windows


class Window(NamedTuple):
    end_s: float  # since the job was submitted
    requests: int
    latency_s: float | None  # the mean or the percentile, as in the objective. None if no request came.
    trainer_share: float | None  # of its solo speed. None if that is unknown.
    alone: bool  # no trainer ran in it
    merged: int = 1  # how many windows this stands for, by the worst latency and the mean share


@dataclass
class Serving:
    windows: int = 0  # in which a request came
    met: int = 0
    requests: int = 0
    latency_s: float | None = None  # over all of them
    alone_s: list[float] = field(default_factory=list)  # in the latest windows without a trainer
    refusal: str = ""  # why the next trainer is not let in
    note: str = ""
    recent: list[Window] = field(default_factory=list)
    merging: int = 1

    def __post_init__(self) -> None:
        self.recent = [Window(*window) for window in self.recent]  # JSON makes lists of them

    def add(self, window: Window, limit_s: float) -> None:
        if window.latency_s is not None:
            self.windows += 1
            self.met += window.latency_s <= limit_s
            self.requests += window.requests
            if window.alone:
                self.alone_s = [*self.alone_s, window.latency_s][-ALONE_MEMORY:]
        self._keep(window)
        if len(self.recent) > MOST_WINDOWS:
            earlier, self.recent, self.merging = self.recent, [], 2 * self.merging
            for each in earlier:
                self._keep(each)

    def _keep(self, window: Window) -> None:
        if self.recent and self.recent[-1].merged + window.merged <= self.merging:
            window = _merged(self.recent.pop(), window)
        self.recent.append(window)

    def unattainable(self, limit_s: float) -> bool:
        """Whether the objective was missed in most of the latest windows that the service had to itself."""
        missed = sum(latency_s > limit_s for latency_s in self.alone_s)
        return missed >= ALONE_LEAST and 2 * missed > len(self.alone_s)


def _merged(a: Window, b: Window) -> Window:
    both = a.merged + b.merged
    known = [window.latency_s for window in (a, b) if window.latency_s is not None]
    share = None
    if a.trainer_share is not None and b.trainer_share is not None:
        share = (a.trainer_share * a.merged + b.trainer_share * b.merged) / both
    return Window(
        b.end_s, a.requests + b.requests, max(known, default=None), share, a.alone and b.alone, both
    )
