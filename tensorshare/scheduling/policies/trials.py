"""Decides which untimed pairs and groups the "tensorshare" policy tries, and keeps each to one device."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorshare.core.budget import BASELINE_ERROR, NEAR_MISS, Budget
from tensorshare.core.memory import Memory
from tensorshare.core.queue import PAIR, Task
from tensorshare.core.records import CORE_KIND, PRIOR, Estimate
from tensorshare.core.scheduling import ClusterView, DeviceView
from tensorshare.scheduling.selection import WORTHWHILE, Candidate, Verdict, judge, likely_throughput

LONGEST_S = 600.0  # A trial that has measured nothing after this long no longer holds other devices back.


def pair_estimates(view: ClusterView, device: DeviceView, a: Task, b: Task) -> tuple[Estimate, Estimate]:
    """Return the slowdowns of two jobs beside each other. They are unknown where the prior is in doubt.

    A GPU counts as busy while any kernel runs, however little of the card that uses. So where the prior says
    that two such jobs do not pay, only its upper bound is believed. A core's busy share needs no such doubt.
    """
    a_by_b, b_by_a = estimates = view.estimates(device, a, b)
    believed = a_by_b.basis != PRIOR or device.info.kind.startswith(CORE_KIND)
    if believed or likely_throughput(*estimates) >= WORTHWHILE:
        return estimates
    profiles = (view.predictor.profile(device.info.kind, task.workload) for task in (a, b))
    if sum(profile.host_share or 0.0 for profile in profiles if profile) > 1:
        return estimates
    return replace(a_by_b, slowdown=None), replace(b_by_a, slowdown=None)


def outlasts_most_jobs(view: ClusterView, budget: Budget) -> bool:
    """Tell whether a running job has the slack to stand still for as long as nearly any job has taken."""
    return view.usual_length_s is not None and budget.slack_s() >= view.usual_length_s


def judge_trial(
    view: ClusterView, a: Candidate, b: Candidate, a_by_b: Estimate, b_by_a: Estimate, free: Memory
) -> Verdict | None:
    """Return a verdict that allows an untimed pair which `judge` has refused, or None if it is too risky.

    The newcomer `b` cannot be put back once it has taken a step. So either the worst case must be a near
    miss, or the pair must be expected to keep its limits and `a` be able to wait most jobs out.
    """
    if a_by_b.source == b_by_a.source == "measured" or b.budget.remaining_s is not None or a.workers > 1:
        return None
    sides = ((a, a_by_b), (b, b_by_a))
    if all((e.upper or math.inf) <= NEAR_MISS * job.budget.limit for job, e in sides):
        likely = [replace(e, upper=(e.slowdown or math.inf) + BASELINE_ERROR) for _, e in sides]
        if (verdict := judge(a, b, likely[0], likely[1], free)).allowed:
            return verdict._replace(reason="a trial, which would at worst be a near miss")
    hopeful = all((e.slowdown or 1.0) <= job.budget.limit for job, e in sides)
    if hopeful and a.stepping and outlasts_most_jobs(view, a.budget):
        unlimited = [job._replace(budget=Budget(math.inf, None)) for job in (a, b)]
        if (verdict := judge(unlimited[0], unlimited[1], a_by_b, b_by_a, free)).allowed:
            reason = f"a trial, since {a.name} can afford to wait for most jobs"
            return verdict._replace(reason=reason, gain=WORTHWHILE - 1)
    return None


class _Trial(NamedTuple):
    """A group that is being timed for the first time. The last of `tasks` is the newcomer."""

    tasks: Sequence[Task]
    kind: str
    began_at: float
    risky: bool


class Trials:
    """The trials under way. What is new runs on one device until it is timed, and the others then learn.

    A trial is *risky* if the upper bounds alone would not allow it. A lab has one such trial at a time.
    """

    def __init__(self) -> None:
        self._open: dict[str, _Trial] = {}  # This is keyed by address.
        self._deferred: set[str] = set()  # These devices were refused because of a trial elsewhere.

    def review(self, view: ClusterView) -> set[str]:
        """Close the trials that are over, and return the devices that were waiting for that."""
        over = [d.address for d in view.polled if d.address in self._open and self._is_over(view, d)]
        if not over:
            return set()
        for address in over:
            del self._open[address]
        deferred, self._deferred = self._deferred, set()
        return deferred

    def _is_over(self, view: ClusterView, device: DeviceView) -> bool:
        tasks, present = self._open[device.address].tasks, {job.task.id for job in device.jobs}
        return not all(task.id in present for task in tasks) or not is_new(view, device, tasks)

    def may_begin(self, view: ClusterView, device: DeviceView, tasks: Sequence[Task], risky: bool) -> bool:
        """Tell whether these jobs may meet now. If not, `review` names the device once they might."""
        workloads = {task.workload for task in tasks}
        for address, trial in self._open.items():
            same = trial.kind == device.info.kind and workloads == {task.workload for task in trial.tasks}
            elsewhere = address != device.address and view.now < trial.began_at + LONGEST_S
            if elsewhere and ((risky and trial.risky) or (same and is_new(view, device, tasks))):
                self._deferred.add(device.address)
                return False
        return True

    def begin(self, view: ClusterView, device: DeviceView, tasks: Sequence[Task], risky: bool) -> None:
        """Take note that these jobs are about to meet, which is a trial if they have never been timed."""
        if is_new(view, device, tasks):
            self._open[device.address] = _Trial(tuple(tasks), device.info.kind, view.now, risky)

    def is_risked(self, address: str) -> bool:
        """Tell whether a device has a risky trial, whose newcomer the guard must let start."""
        return address in self._open and self._open[address].risky


def is_new(view: ClusterView, device: DeviceView, tasks: Sequence[Task]) -> bool:
    """Tell whether a pair has never been timed, or a larger group is the largest yet for all of its jobs."""
    if len(tasks) == PAIR:
        return any(estimate.source != "measured" for estimate in view.estimates(device, *tasks))
    return len(tasks) > timed_size(view, device, tasks)


def timed_size(view: ClusterView, device: DeviceView, tasks: Sequence[Task]) -> int:
    """Return the size of the largest group in which any of these jobs' workloads has been timed."""
    return max(view.predictor.timed_size(device.info.kind, key) for key in {task.workload for task in tasks})
