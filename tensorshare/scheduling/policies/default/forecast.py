"""Plays a group forward in time, and gives the slowdown with which each job would end.

Admitting, guarding and moving all ask this one forecast. A plan names some *helpers*. They run only as long
as the other jobs have slack, and otherwise stand still. With no helpers all jobs run freely, and "one waits
for the other" is the plan whose helper is the one that waits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.budget import ALLOWANCE_S, BASELINE_ERROR, Budget
from tensorshare.core.queue import PAIR

# A job of unknown length may end at any moment, but no plan can mend the present. So it is judged once it
# has done this share more and this many seconds more, and no sooner than at the end of its allowance.
HORIZON_SHARE, HORIZON_S = 0.05, 5.0
BISECTIONS = 7
_TINY = 1e-6

Helpers = frozenset[int]  # These are positions in the group.
NO_HELPERS: Helpers = frozenset()


class ForecastEntry(NamedTuple):
    """What the forecast knows of one job.

    Attributes:
        left_s: The job's time alone until it ends, gaps included. It is infinite if that is unknown.
        slowdown: The job's slowdown while the whole group runs.
        causes: How much of that each job of the group causes, in proportion.
        least: For each job of the group, the delay that it is taken to cause by itself.
        without: For each job of the group, the delay that has been measured with all others, or else 0.
        least_length_s: The work that a job of unknown length is taken to do at least.
    """

    budget: Budget
    left_s: float
    slowdown: float
    causes: Sequence[float]
    least: Sequence[float]
    workers: int = 1
    without: Sequence[float] = ()
    least_length_s: float = 0.0


class Forecast(NamedTuple):
    """How a group would fare under one plan.

    Attributes:
        pressures: Each job's final slowdown, with its reserve for noise, over its limit. Above 1 it misses.
        throughput: The solo seconds of work done in a second, on average until the first job ends.
        paused: The jobs that the plan has stand still now.
    """

    pressures: Sequence[float]
    throughput: float
    helpers: Helpers
    paused: Helpers

    @property
    def worst(self) -> float:
        """The highest of the pressures."""
        return max(self.pressures)

    def keeps(self, tolerance: float = 0.0) -> bool:
        """Tell whether every limit is kept, if a pressure may pass 1 by `tolerance`."""
        return self.worst <= 1 + tolerance + _TINY


def _throughput(entries: Sequence[ForecastEntry]) -> float:
    """Return the solo seconds of work that a group does in a second, while all of its jobs run."""
    return sum([entry.workers / entry.slowdown for entry in entries])


def forecast(
    entries: Sequence[ForecastEntry], helpers: Helpers = NO_HELPERS, stretch: float = 1.0
) -> Forecast:
    """Play a group forward from one change to the next, with no further job joining it.

    Args:
        stretch: The helpers let the others slow to this many times their limits.
    """
    jobs = [_Job(entry, stretch) for entry in entries]
    present, paused, now_s, work_s, mean = list(range(len(jobs))), None, 0.0, 0.0, None
    for _ in range(4 * len(jobs) if len(jobs) > 1 else 0):
        speeds, standing = _speeds(jobs, present, helpers)
        paused = standing if paused is None else paused
        span_s = min(
            [jobs[at].until_change_s(speeds[at], bool(helpers) and at not in helpers) for at in present]
        )
        rate = sum([jobs[at].entry.workers * speeds[at] for at in present])
        for at in present:
            jobs[at].run(span_s, speeds[at])
        if span_s == math.inf:
            mean, present = mean or rate, []
            break
        now_s, work_s = now_s + span_s, work_s + rate * span_s
        staying = [at for at in present if jobs[at].left_s > _TINY]
        if len(staying) < len(present):
            mean, present = mean or (work_s / now_s if now_s else rate), staying
        if len(present) < 2:
            break
    for at in present:
        jobs[at].run_alone()
    return Forecast(
        [stretch * job.pressure for job in jobs],
        mean or _throughput(entries),
        helpers,
        paused or NO_HELPERS,
    )


def best_plan(entries: Sequence[ForecastEntry], tolerance: float = 0.0) -> Forecast:
    """Return the plan that gets most done within every limit or, failing that, the plan of running freely.

    Only a pair may count on pauses. In a larger group a pause costs one job far more than it gains another,
    so pauses are kept for mending what has gone wrong.

    Args:
        tolerance: By how much a pressure may exceed 1.
    """
    free, pays = forecast(entries), _pays(entries)
    if len(entries) != PAIR or (free.keeps(tolerance) and pays):
        return free
    # Where sharing pays, a job that misses its limit as it is would only miss it by more as a helper.
    able = (at for at, pressure in enumerate(free.pressures) if pressure <= 1 + tolerance or not pays)
    plans = (free, *(forecast(entries, frozenset([at])) for at in able))
    return max((plan for plan in plans if plan.keeps(tolerance)), key=_gain, default=free)


def pauses_for(entries: Sequence[ForecastEntry], paused: Helpers, tolerance: float) -> Forecast:
    """Return the plan to follow now, which has the least worst pressure if none keeps every limit.

    Args:
        paused: The jobs that stand still already. They go on only once the others have some slack again.
        tolerance: By how much a pressure may exceed 1 before any job is paused for it.
    """
    if paused:
        entries = [
            entry
            if at in paused
            else entry._replace(budget=entry.budget.after_pause(entry.budget.resume_slack_s))
            for at, entry in enumerate(entries)
        ]
    free = forecast(entries)
    if free.keeps(tolerance) and _pays(entries):
        return free
    plans = [free, *(_balanced(entries, helpers, free.worst) for helpers in _possible_helpers(free))]
    if keeping := [plan for plan in plans if plan.keeps()]:
        # A pause that is in force stays so. Otherwise none begins before it must, if sharing pays.
        pays = _pays(entries)
        return max(
            keeping,
            key=lambda plan: (pays and not plan.paused, bool(paused) and plan.paused == paused, _gain(plan)),
        )
    return min(plans, key=lambda plan: [round(each, 3) for each in sorted(plan.pressures, reverse=True)])


def _gain(plan: Forecast) -> tuple[float, float]:
    return round(plan.throughput, 3), -sum(plan.pressures)


def _pays(entries: Sequence[ForecastEntry]) -> bool:
    return _throughput(entries) >= max([entry.workers for entry in entries])


def _possible_helpers(free: Forecast) -> list[Helpers]:
    """List the helpers worth trying: the best-off job, all with slack, all but the worst-off, or that one."""
    order = sorted(range(len(free.pressures)), key=free.pressures.__getitem__)
    spare = [at for at in order[:-1] if free.pressures[at] < 1]
    return list(dict.fromkeys(frozenset(some) for some in (order[:1], spare, order[:-1], order[-1:]) if some))


def _balanced(entries: Sequence[ForecastEntry], helpers: Helpers, most: float) -> Forecast:
    """Return a plan's forecast. Helpers that would miss their limits help less, to share the miss out."""

    def overdone(plan: Forecast) -> bool:
        helped = (pressure for at, pressure in enumerate(plan.pressures) if at not in helpers)
        return max(plan.pressures[at] for at in helpers) > max(1 + _TINY, *helped)

    best, least = forecast(entries, helpers), 1.0
    for _ in range(BISECTIONS if overdone(best) else 0):
        plan = forecast(entries, helpers, middle := (least + most) / 2)
        least, most = (middle, most) if overdone(plan) else (least, middle)
        best = plan if plan.worst < best.worst else best
    return best


class _Job:
    """One job's account while its group is played forward.

    Attributes:
        earns: The slack that each second of work brings. The job also loses one for each second that passes.
    """

    def __init__(self, entry: ForecastEntry, stretch: float) -> None:
        budget = entry.budget if stretch == 1 else entry.budget._replace(limit=stretch * entry.budget.limit)
        self.entry, self.limit, self.slack_s = entry, budget.limit, budget.slack_s()
        self.known, self.all_causes = budget.remaining_s is not None, sum(entry.causes)
        self.left_s, self.work_s = entry.left_s, budget.done_s
        self.horizon_s = (
            budget.done_s + budget.remaining_s
            if budget.remaining_s is not None
            else max(ALLOWANCE_S, entry.least_length_s, (1 + HORIZON_SHARE) * budget.done_s + HORIZON_S)
        )
        self.earns = 1.0 if self.known or self.limit == math.inf else self.limit - BASELINE_ERROR
        self.pressure = 0.0

    def speed_beside(self, running: Sequence[int]) -> float:
        """Return the job's speed while only these jobs run."""
        entry = self.entry
        if len(running) == len(entry.causes):
            return 1 / entry.slowdown
        share = sum(map(entry.causes.__getitem__, running)) / self.all_causes if self.all_causes else 0.0
        delay = max((entry.slowdown - 1) * share, max(map(entry.least.__getitem__, running)))
        if len(running) == len(entry.without) - 1:
            delay = max(delay, *(each for at, each in enumerate(entry.without) if at not in running))
        return 1 / (1 + delay)

    def until_change_s(self, speed: float, helped: bool) -> float:
        """Return the time until the job ends or, if others help it, until its slack passes through zero."""
        span_s, gain = self.left_s / speed if speed else math.inf, speed * self.earns - 1
        if helped and abs(self.slack_s) > _TINY and self.slack_s * gain < -_TINY * abs(self.slack_s):
            return min(span_s, -self.slack_s / gain)
        return span_s

    def run(self, span_s: float, speed: float) -> None:
        """Let so much time pass at this speed, and judge the job at any moment at which it could end."""
        gain = speed * self.earns - 1
        if self.limit == math.inf:
            self.left_s -= speed * span_s if span_s < math.inf else 0.0
            return
        if not self.known and speed and 0 < self.horizon_s - self.work_s <= speed * span_s:
            self._judge(self.slack_s + gain * (self.horizon_s - self.work_s) / speed, self.horizon_s)
        if span_s == math.inf:
            self._judge(gain, speed)
            return
        self.slack_s += gain * span_s
        self.work_s += speed * span_s
        self.left_s -= speed * span_s
        if self.known or self.work_s >= self.horizon_s:
            self._judge(self.slack_s, self.horizon_s if self.known else self.work_s)

    def run_alone(self) -> None:
        """Judge a job that has no partner left."""
        if self.limit < math.inf:
            ahead_s = 0.0 if self.known else max(0.0, self.horizon_s - self.work_s)
            self._judge(
                self.slack_s + (self.limit - 1) * ahead_s, max(self.horizon_s, self.work_s * (not self.known))
            )

    def _judge(self, slack_s: float, length_s: float) -> None:
        pressure = 1 - slack_s / (self.limit * length_s) if length_s else 1.0 if slack_s >= 0 else math.inf
        if pressure > self.pressure:
            self.pressure = pressure


def _speeds(
    jobs: Sequence[_Job], present: Sequence[int], helpers: Helpers
) -> tuple[dict[int, float], Helpers]:
    """Return each job's mean speed under a plan, and the jobs that stand still first.

    The helpers run for the largest share of the time that leaves no other job short of slack. If sharing does
    not pay, the others stand still meanwhile, so that the jobs take turns.
    """
    speeds = {at: jobs[at].speed_beside(present) for at in present}
    helped = [at for at in present if at not in helpers]
    if not 0 < len(helped) < len(present):
        return speeds, NO_HELPERS
    helping, standing = [at for at in present if at in helpers], NO_HELPERS
    workers = [jobs[at].entry.workers for at in present]
    if sum([count * speeds[at] for at, count in zip(present, workers, strict=True)]) < max(workers):
        speeds = {at: jobs[at].speed_beside(helping) * (at in helpers) for at in present}
        standing = frozenset(helped)
    if all(jobs[at].slack_s > _TINY for at in helped):
        return speeds, standing
    spared, share = {at: jobs[at].speed_beside(helped) for at in helped}, 1.0
    for at in helped:
        job = jobs[at]
        gain, spared_gain = speeds[at] * job.earns - 1, spared[at] * job.earns - 1
        if job.slack_s <= _TINY and spared_gain > gain + _TINY:
            share = min(share, 0.0 if job.slack_s < -_TINY else max(0.0, spared_gain / (spared_gain - gain)))
    mixed = {at: share * speeds[at] + (1 - share) * spared.get(at, 0.0) for at in present}
    return mixed, frozenset(helping) if share < 1 else standing
