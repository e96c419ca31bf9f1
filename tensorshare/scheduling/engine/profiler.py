"""Turns the samples of a job that runs alone into its profile."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tensorshare.core.device import JobSample, RankSample, Usage
from tensorshare.core.records import Profile, Rank
from tensorshare.scheduling.budget.ledger import WARM_UP_STEPS
from tensorshare.scheduling.budget.step_time import StepTime, is_gap

SECONDS = 4.0  # A dry run measures this many seconds of steps, unless the user says otherwise.
IN_PLACE_S = 2.0  # A real run is profiled for this long, since other jobs are waiting to join it.
WARM_UP_S = 1.0
# A job that has company warms up in it, and is then profiled while its partners are paused.
IN_COMPANY_S, WARM_UP_IN_COMPANY_S = 1.0, 0.1
MIN_STEPS = 5
LEAST_STEADY_SHARE = 0.95  # Gaps are left out of the step time only if this share of the steps is steady.
LEAST_OWN_SHARE = 0.05  # A wait for cores is never taken to explain more than the rest of a step.
TRACE_POINTS = 400
GIVE_UP_S = 900.0  # After this long without a step, a real run is no longer profiled.
NO_STEPS = (
    "shows no steps. Steps are seen in torch 2 optimizers, Keras batches, backward passes that update "
    "weights and tqdm bars that train, unless Python runs with -I, -E or a PYTHONPATH that drops the "
    "inherited one. In any other loop, call ts.step() after each step"
)
SPINS = "its busy share includes waiting for other ranks under NCCL, which only lab.profile can time"
TOLD_GAP_SHARE = 0.1  # A profile's note mentions gaps that take at least this share of the time.


class Profiler:
    """Collects the samples of one job, until it has `seconds` of steps after the warm-up."""

    def __init__(self, workload: str, device_kind: str, started_at: float, seconds: float) -> None:
        self._workload, self._device_kind = workload, device_kind
        self._started_at, self._seconds = started_at, seconds
        self._warm_up_s = WARM_UP_S
        self._steps_before: int | None = None  # These steps had been taken when it last started over.
        self._ends: list[float] = []
        self._usages: list[list[Usage]] = [[]]  # This has a list of readings for each device.
        self._ranks: dict[int, list[RankSample]] = defaultdict(list)
        self._workers = 0
        self._latest = JobSample()
        # This has, for each sample, when its latest step ended and the time lost to a wait for cores.
        self._core_waits: list[tuple[float, float]] = []

    @property
    def interrupted(self) -> bool:
        """Whether the job has had company or a pause, and too few steps alone since then for a profile."""
        return self._steps_before is not None and len(self._ends) <= MIN_STEPS

    def start_over(self, sample: JobSample) -> None:
        """Drop what has been collected, since the job was not running alone up to this sample."""
        self._latest, self._steps_before = sample, sample.steps
        self._ends, self._usages, self._ranks, self._core_waits = [], [[]], defaultdict(list), []
        self._seconds, self._warm_up_s = min(self._seconds, IN_COMPANY_S), WARM_UP_IN_COMPANY_S

    def needs_s(self, step_s: float | None) -> float:
        """Return how much longer the job must run alone for its profile, if a step takes about `step_s`."""
        needed_s = max(self._warm_up_s + self._seconds, (WARM_UP_STEPS + MIN_STEPS + 1) * (step_s or 0.0))
        return max(step_s or 0.0, needed_s - (self._ends[-1] - self._ends[0] if self._ends else 0.0))

    def add(self, sample: JobSample, core_wait_s: float = 0.0) -> None:
        """Take note of the latest sample of a job that has its device to itself.

        Args:
            core_wait_s: The time since the last sample that jobs on other devices took from this one.
        """
        if sample.benchmarks and not self._latest.benchmarks:
            self._usages = [[replace(usage, memory_mib=None) for usage in each] for each in self._usages]
        self._latest = sample
        if core_wait_s and sample.step_at:
            self._core_waits.append((sample.step_at, core_wait_s))
        self._ends += sample.step_ends
        self._workers = max(self._workers, sample.workers)
        self._usages += [[] for _ in sample.usages[len(self._usages) :]]
        for readings, usage in zip(self._usages, sample.usages or [sample.usage], strict=False):
            readings += [usage] if usage else []
        for rank in sample.ranks:
            self._ranks[rank.rank].append(rank)

    def silent_s(self, now: float) -> float:
        """Return the time since the job's latest step, or since its start if it has taken none."""
        return now - (self._latest.step_at or self._started_at)

    @property
    def ready(self) -> bool:
        """Whether enough steps have been seen after the warm-up to make a profile."""
        if not self._ends or self._latest.step_at is None:
            return False
        warm = max(WARM_UP_STEPS - 1, bisect_left(self._ends, self._ends[0] + self._warm_up_s))
        warm_at = self._ends[min(warm, len(self._ends) - 1)]
        steps = self._latest.steps - (self._steps_before or 0)
        return steps > warm + MIN_STEPS and self._latest.step_at - warm_at >= self._seconds

    def profile(self, note: str = "") -> Profile:
        """Make a profile from the samples so far, and include `note` among its notes."""
        ends = self._ends[_warm_up(self._ends, self._warm_up_s) :]
        durations = [after - before for before, after in pairwise(ends)]
        typical_s = statistics.median(durations) if durations else 0.0
        # A rare gap is validation or a checkpoint. Frequent ones are how it steps, as with a slow loader.
        steady = [seconds for seconds in durations if not is_gap(seconds, typical_s)]
        gap_share = 0.0
        if len(durations) > len(steady) >= LEAST_STEADY_SHARE * len(durations):
            gap_share, durations = _gap_share(self._ends, typical_s), steady
        # Very fast steps outrun the record of step times; the counters are read all the same.
        window = (ends[0], self._latest.step_at or ends[-1]) if durations else (0.0, float("inf"))
        warm_s = ends[0] - self._ends[0] if ends else 0.0
        ranks = [
            Rank(
                _over_time(inside, [usage.busy_share for usage in inside]),
                _comm_share([sample for sample in self._ranks[rank] if sample.stepping_s >= warm_s]),
                max((usage.memory_mib for usage in readings if usage.memory_mib is not None), default=None),
            )
            for rank, readings in enumerate(self._usages)
            for inside in [_within(readings, *window)]
        ]
        spins = self._latest.waits_spin and len(ranks) > 1
        if spins:
            ranks = [_less_waiting(rank) for rank in ranks]
        # The slowest rank sets the pace, and the busiest is the one that company slows most.
        busiest = max(range(len(ranks)), key=lambda rank: _or_worst(ranks[rank].busy_share))
        readings, inside = self._usages[busiest], _within(self._usages[busiest], *window)
        trace = [(u.until - self._started_at, u.busy_share) for u in readings if u.busy_share is not None]
        notes = [note, *(usage.note for usage in readings[-1:])]
        if spins and any(rank.comm_share is None for rank in ranks):
            notes.append(SPINS)
        if gap_share >= TOLD_GAP_SHARE:
            notes.append(
                f"{gap_share:.0%} of its time went into long gaps between steps, which step_s leaves out"
            )
        if not durations:
            notes.insert(0, "took only one step, too few to time" if self._ends else NO_STEPS)
        waited_s = sum(seconds for at, seconds in self._core_waits if window[0] < at <= window[1])
        own_share = max(LEAST_OWN_SHARE, 1 - waited_s / (window[1] - window[0])) if waited_s else 1.0
        step_time = StepTime.of([own_share * each for each in durations])
        host_share = _over_time(inside, [usage.host_share for usage in inside])
        return Profile(
            self._workload,
            self._device_kind,
            steps=len(durations),
            step_s=step_time.step_s,
            step_std_s=step_time.std_s,
            busy_share=ranks[busiest].busy_share,
            host_share=host_share and min(1.0, host_share / own_share),
            peak_memory_mib=max((rank.peak_memory_mib for rank in ranks), key=_or_worst),
            workers=self._workers or None,
            startup_s=(self._latest.first_step_at or self._ends[0]) - self._started_at
            if self._ends
            else None,
            utilisation=tuple(
                (round(at, 2), round(min(busy, 1.0), 3))
                for at, busy in trace[:: 1 + len(trace) // TRACE_POINTS]
            ),
            note="; ".join(filter(None, notes)),
            ranks=tuple(ranks) if len(ranks) > 1 else (),
            host_memory_mib=max((u.host_memory_mib for u in readings if u.host_memory_mib), default=None),
            gap_share=gap_share,
            uses_ddp=self._latest.uses_ddp,
            shm_mib=max((u.shm_mib for u in readings if u.shm_mib is not None), default=None),
        )


def _less_waiting(rank: Rank) -> Rank:
    """Take a rank's waiting out of its busy share.

    Under NCCL a rank waits in a spinning kernel, which the card counts as work.
    """
    if rank.busy_share is None or rank.comm_share is None:
        return rank
    return rank._replace(busy_share=max(0.0, rank.busy_share - rank.comm_share))


def _gap_share(ends: Sequence[float], typical_s: float) -> float:
    """Return the share of time in gaps. If they recur, it is taken over whole cycles, from gap to gap."""
    gaps = [(before, after) for before, after in pairwise(ends) if is_gap(after - before, typical_s)]
    since, until = (gaps[0][1], gaps[-1][1]) if len(gaps) > 1 else (ends[0], ends[-1])
    inside_s = sum(after - before - typical_s for before, after in gaps if before >= since)
    return inside_s / (until - since)


def _or_worst(figure: float | None) -> float:
    return math.inf if figure is None else figure


def _within(readings: Sequence[Usage], since: float, until: float) -> list[Usage]:
    # A short job on a busy machine may have no reading that lies mostly within its steps.
    overlapping = [u for u in readings if u.since < until and u.until > since]
    return [u for u in overlapping if since <= (u.since + u.until) / 2 <= until] or overlapping


def _comm_share(samples: Sequence[RankSample]) -> float | None:
    if not samples or samples[0].waited_s is None or samples[-1].waited_s is None:
        return None
    seconds = samples[-1].stepping_s - samples[0].stepping_s
    return min(1.0, (samples[-1].waited_s - samples[0].waited_s) / seconds) if seconds else None


def _warm_up(ends: Sequence[float], warm_up_s: float) -> int:
    """Return how many steps to leave out: those of the warm-up, and any after it that are clearly slow."""
    half = (len(ends) - 1) // 2
    if half < 1:
        return 0
    skip = min(half, max(WARM_UP_STEPS - 1, bisect_left(ends, ends[0] + warm_up_s)))
    durations = [after - before for before, after in pairwise(ends)]
    slow_s = 1.5 * statistics.fmean(durations[half:])
    while skip < half and durations[skip] > slow_s:
        skip += 1
    return skip


def _over_time(usage: Sequence[Usage], shares: Sequence[float | None]) -> float | None:
    known = [(share, u.until - u.since) for u, share in zip(usage, shares, strict=True) if share is not None]
    if not known:
        return None
    return min(1.0, statistics.fmean([share for share, _ in known], [seconds for _, seconds in known]))
