"""The control laws that turn a service's latencies into a throttle for its trainer. They read no clock."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from tensorshare.core.budget import SWITCHING
from tensorshare.core.latencies import Latencies, Part, Throttle
from tensorshare.core.objective import Objective

PARTS = 4  # Each window of requests is cut into this many parts, and a law is updated after each.

# These are shares of the objective's latency. Above the first, `Yielding` cuts the trainer's share of the
# time. Below the second, it raises that share.
AIM, GROW_BELOW = 0.9, 0.8
DEEPEST_CUT, GENTLEST_CUT, GROWTH, LEAST_SHARE = 0.5, 0.85, 0.1, 0.05
# The share grows faster for a trainer that yields, which does little harm at any share.
YIELDING_GROWTH = 0.25
EXCUSED = 0.8  # A trainer is not blamed if it stood still for this share of the slow requests.
KEPT = 0.85  # A trainer that keeps being interrupted is taken to make use of this share of its time.

# `GpuColo` sweeps through these sleeps, measured in the trainer's own steps, and never sleeps longer than the
# limit.
SWEEP_STEPS, LONGEST_SLEEP_S = (0, 2, 1, 3), 1.0
LEAST_POINTS, MOST_POINTS, LEAST_T = 12, 48, 2.0
OUTER_WINDOWS, OUTER_ERROR, LEAST_PCT, PCT_STEP = 25, 0.02, 10, 5


def figure_s(parts: Sequence[Part], objective: Objective) -> float | None:
    """Return the latency of these parts in the objective's measure, or None if they had no request."""
    return Latencies.merged(part.latencies for part in parts).figure_s(objective.percentile)


class Law(Protocol):
    """A controller for the trainer beside a service. Its `throttle` says how the trainer must give way."""

    throttle: Throttle

    def update(self, window: Sequence[Part]) -> None:
        """Adjust the throttle at the end of a part. `window` has the latest `PARTS` parts, or fewer."""


class FixedSplit:
    """A law that gives the trainer a constant share of the time."""

    def __init__(self, share: float) -> None:
        self.throttle = Throttle(share=share)

    def update(self, window: Sequence[Part]) -> None:
        """Do nothing, since the share is fixed."""


class Yielding:
    """The law of the "tensorshare" policy, under which the trainer yields to each request.

    The trainer stands still while a request is in flight, so a burst needs no reaction. Feedback on its share
    of the time covers the other cases: a service that marks no requests, and a trainer that is slow to reach
    a gate. A share of 0 lasts until a whole window is within the aim.
    """

    def __init__(self, objective: Objective, share: float) -> None:
        self._objective, self._share = objective, share
        self.throttle = Throttle(share=share, yields=True)

    def update(self, window: Sequence[Part]) -> None:
        """Cut the trainer's share if it makes the latency too high, and raise it if there is a margin."""
        limit_s = self._objective.latency_s
        whole_s, latest_s = figure_s(window, self._objective), figure_s(window[-1:], self._objective)
        if whole_s is None:  # A lull says nothing of the share that the next burst will need.
            self._share = max(self._share, LEAST_SHARE)
        elif latest_s is not None and min(whole_s, latest_s) > AIM * limit_s:
            if not excused(window[-1:], self._objective):
                cut = (AIM * limit_s / min(whole_s, latest_s)) ** 2
                self._share *= min(GENTLEST_CUT, max(DEEPEST_CUT, cut))
                self._share *= self._share >= LEAST_SHARE
        elif whole_s < GROW_BELOW * limit_s or (self._share and excused(window, self._objective)):
            marks = window[-1].in_flight_s is not None
            self._share = min(1.0, self._share + (YIELDING_GROWTH if marks else GROWTH))
        elif whole_s <= AIM * limit_s:
            self._share = max(self._share, LEAST_SHARE)
        self.throttle = Throttle(share=1.0 if whole_s is None else self._share, yields=True)

    def wake(self) -> None:
        """End a lull because a request has come, and put the trainer back on its share."""
        self.throttle = Throttle(share=self._share, yields=True)


def excused(parts: Sequence[Part], objective: Objective) -> bool:
    """Tell whether most slow requests came while the trainer stood still, so that throttling cannot help."""
    slow = sum(part.latencies.over(AIM * objective.latency_s) for part in parts)
    return sum(part.excused for part in parts) >= EXCUSED * slow > 0


def affordable_share(objective: Objective, alone_s: float, busy: float) -> float:
    """Return the trainer's share of the time that a service can bear if it marks no requests.

    The estimate rests on the contention prior. Work that is slowed by `s` takes `s (1 - busy) / (1 - s busy)`
    times as long, with its queueing.

    Args:
        alone_s: The service's latency when it runs alone.
        busy: The share of the time for which the service is busy.
    """
    used = alone_s / (GROW_BELOW * objective.latency_s)
    slowed = 1 / max(1e-9, busy + (1 - busy) * used)
    return min(1.0, max(LEAST_SHARE, (slowed - 1) / SWITCHING))


def trainer_bound(share: float, busy: float, yields: bool) -> float:
    """Return a bound on a trainer's slowdown, for as long as the service stays this busy.

    The bound rests on a stated margin, not on a measurement.
    """
    speed = KEPT * share * (1 - busy if yields else 1 / (1 + SWITCHING * busy))
    return 1 / speed if speed > 0 else float("inf")


class GpuColo:
    """The inner loop of the GPUColo paper, which makes the trainer sleep after each step.

    With a sleep of `s` and a latency of `l`, each window sets `s += (objective - l) / m`. The law first
    sweeps `s` to fit the plant `l = m s + n`, and goes on sweeping while the fit is lost in noise.

    Attributes:
        slope: `m`, once it is known.
        unslept_s: For each window since then, the latency that the plant gives without any sleep.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._parts = objective, 0
        self._points: deque[tuple[float, float]] = deque(maxlen=MOST_POINTS)
        self._sweeping = False
        self.throttle = Throttle()
        self.slope: float | None = None
        self.unslept_s: deque[float] = deque(maxlen=OUTER_WINDOWS)

    def update(self, window: Sequence[Part]) -> None:
        """Go on with the sweep until the slope is known. After that, correct the sleep once a window."""
        sleep_s = self.throttle.sleep_s
        if self.slope is None:
            sleep_s = self._identify(window[-1], sleep_s)
        else:
            self._parts += 1
            if self._parts % PARTS == 0 and (latency_s := figure_s(window, self._objective)) is not None:
                self.unslept_s.append(latency_s - self.slope * sleep_s)
                sleep_s += (self._objective.latency_s - latency_s) / self.slope
        self.throttle = Throttle(sleep_s=min(LONGEST_SLEEP_S, max(0.0, sleep_s)))

    def _identify(self, part: Part, sleep_s: float) -> float:
        latency_s = figure_s([part], self._objective)
        if part.step_s is None or latency_s is None:
            return sleep_s
        if self._sweeping:
            self._points.append((sleep_s, latency_s))
            self._parts += 1
        self._sweeping, turn = True, self._parts % len(SWEEP_STEPS)
        if not turn and (plant := fit_plant(self._points)):
            self.slope, self._parts = plant[0], 0
            return (self._objective.latency_s - plant[1]) / self.slope
        return SWEEP_STEPS[turn] * min(part.step_s, LONGEST_SLEEP_S / max(SWEEP_STEPS))


def fit_plant(points: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """Return the slope and intercept of latency against sleep, or None unless latency clearly falls."""
    sleeps, latencies = [s for s, _ in points], [latency for _, latency in points]
    if len(points) < LEAST_POINTS or len(set(sleeps)) < 2 or len(set(latencies)) < 2:
        return None
    r = statistics.correlation(sleeps, latencies)
    if r >= 0 or r**2 * (len(points) - 2) < LEAST_T**2 * (1 - r**2):
        return None
    return statistics.linear_regression(sleeps, latencies)


def next_thread_pct(pct: int, unslept_s: Sequence[float], objective: Objective) -> int:
    """Return the trainer's next percentage of the GPU's threads. This is GPUColo's outer loop.

    The paper gives the loop's period and dead band but no law, so the law is this project's. A settled inner
    loop leaves no error to see, so this acts on the latency that there would be without the sleep.
    """
    if len(unslept_s) < OUTER_WINDOWS:
        return pct
    ratio = statistics.fmean(unslept_s) / objective.latency_s
    if abs(ratio - 1) <= OUTER_ERROR:
        return pct
    wanted = pct / min(2.0, max(0.5, ratio))
    return min(100, max(LEAST_PCT, PCT_STEP * round(wanted / PCT_STEP)))
