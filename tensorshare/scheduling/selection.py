"""Decides, before a batch runs, which of its jobs may share a device and which pairs save the most time."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import rustworkx

from tensorshare.core.budget import Budget
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.predictor import Predictor
from tensorshare.core.records import DeviceInfo, Estimate, Profile, bound_text
from tensorshare.scheduling.budget.feasibility import (
    Side,
    can_share_throughout,
    feasible,
    shared_s,
    throughput,
)

WORTHWHILE = 1.05  # A pair is worth its risk only if its throughput is at least this.
# This is assumed of an unknown pair. It is low enough to try the pair, and high enough to rank it last.
UNTRIED_SLOWDOWN = 2 / (WORTHWHILE + 0.01)


class Candidate(NamedTuple):
    """A job that is being considered for a pair. `memory` is what it needs."""

    name: str
    workload: str
    profile: Profile | None
    budget: Budget
    memory: Memory
    workers: int = 1

    @classmethod
    def fresh(
        cls,
        name: str,
        workload: str,
        profile: Profile | None,
        limit: float,
        steps: int | None,
        workers: int = 1,
    ) -> "Candidate":
        """Make a candidate of a job that has not started. `limit` is its `max_slowdown`."""
        length_s = steps * profile.step_s if steps and profile and profile.step_s else None
        return cls(
            name, workload, profile, Budget(limit, length_s), Memory.needed_by(profile), workers=workers
        )


class Verdict(NamedTuple):
    """Whether two jobs may share a device, why, and what sharing would gain.

    Attributes:
        throughput: The solo seconds of work done in a second of sharing, or None if that is not known.
        saved_s: The time that sharing saves. It is None if the pair is refused, if a slowdown is unknown, or
            if both lengths are.
    """

    allowed: bool
    reason: str
    throughput: float | None = None
    saved_s: float | None = None


def judge(a: Candidate, b: Candidate, a_by_b: Estimate, b_by_a: Estimate, free: Memory) -> Verdict:
    """Decide whether two jobs may share a device, and estimate the time that this would save.

    The pair is admitted on the upper bounds of its slowdowns, and valued on the point estimates.

    Args:
        a_by_b: The slowdown of `a` beside `b`.
        b_by_a: The slowdown of `b` beside `a`.
        free: The memory that is available on the device for both jobs.
    """
    for job in (a, b):
        if job.profile is None:
            return Verdict(False, f"{job.name} has no profile")
        if job.profile.step_s is None:
            return Verdict(False, f"{job.name} shows no steps, so its limit cannot be held")
        if job.memory.device_mib is None:
            return Verdict(False, f"{job.name}'s peak memory is unknown")
    assert a.profile and b.profile  # noqa: PT018
    singles = a.workers == b.workers == 1  # Either may still run several processes on its one device.
    counts = (a.profile.workers, b.profile.workers) if singles else (a.workers, b.workers)
    if counts[0] != counts[1] and (singles or 1 not in counts):
        return Verdict(False, f"worker counts differ: {counts[0]} and {counts[1]}")
    if not (fit := check_memory([a.memory, b.memory], free)).fits:
        return Verdict(False, fit.reason)

    s_a, s_b = a_by_b.slowdown or UNTRIED_SLOWDOWN, b_by_a.slowdown or UNTRIED_SLOWDOWN
    rate = throughput(s_a, s_b) if a.workers == b.workers else _beside_larger((a, s_a), (b, s_b))
    known = a_by_b.slowdown is not None and b_by_a.slowdown is not None
    cores = (a.profile.host_share or 0.0) + (b.profile.host_share or 0.0)
    cause = f"; the CPU is the bottleneck, since they want {cores:.0%} of its cores" if cores > 1 else ""
    if rate < WORTHWHILE:
        return Verdict(
            False, f"sharing does not pay here: slowdowns of {s_a:.2f}x and {s_b:.2f}x{cause}", rate
        )

    for job in (a, b):
        if job.budget.slack_s() < 0:
            return Verdict(False, f"{job.name} has no slack to spend", rate if known else None)
    side_a, side_b = Side(a.budget, a_by_b.upper or math.inf), Side(b.budget, b_by_a.upper or math.inf)
    if not feasible(side_a, side_b):
        name, side = (b.name, side_b) if can_share_throughout(side_a) else (a.name, side_a)
        return Verdict(False, _over_limit(name, side) + cause, rate if known else None)

    likely = (Side(a.budget, s_a), Side(b.budget, s_b))
    together_s = [shared_s(f, g) for f, g in (likely, likely[::-1]) if f.budget.remaining_s is not None]
    saved_s = (rate - 1) * min(together_s) if known and together_s else None
    if can_share_throughout(side_a) and can_share_throughout(side_b):
        reason = "both stay within their limits, even at the upper bounds"
    else:
        reason = "one job can afford to pause until the other ends"
    return Verdict(True, reason, rate if known else None, saved_s)


def _beside_larger(*jobs: tuple[Candidate, float]) -> float:
    """Return the throughput of a device that a single-worker job shares with a multi-worker job.

    The device is charged with what all of the ranks lose, since the slowest rank sets their pace.
    """
    (_, s_small), (large, s_large) = sorted(jobs, key=lambda job: job[0].workers)
    return 1 + 1 / s_small - large.workers * max(0.0, 1 - 1 / s_large)


def _over_limit(name: str, side: Side) -> str:
    limit = side.budget.limit
    if math.isinf(side.slowdown):
        return f"{name}'s slowdown is unknown, and neither job can afford to wait for the other"
    could = f"{name} could slow by {bound_text(side.slowdown)}x"
    if side.slowdown <= limit:
        return f"{could}, too near its limit of {limit:g} to allow for noise"
    return f"{could}, over its limit of {limit:g}"


def judge_pairs(
    jobs: Sequence[Candidate],
    pairs: Sequence[tuple[int, int]],
    predictor: Predictor,
    device: DeviceInfo,
    free: Memory,
) -> dict[tuple[int, int], Verdict]:
    """Return the verdict on each of `pairs`, which are pairs of positions in `jobs`."""
    if device.exclusive:
        return dict.fromkeys(pairs, Verdict(False, f"{device.name} is in exclusive compute mode"))
    forward = predictor.predict(device.kind, [(jobs[i].workload, jobs[j].workload) for i, j in pairs])
    backward = predictor.predict(device.kind, [(jobs[j].workload, jobs[i].workload) for i, j in pairs])
    return {
        (i, j): Verdict(False, "memory: one has run out of it beside the other")
        if (device.kind, jobs[i].workload, jobs[j].workload) in predictor.oom_pairs
        else judge(jobs[i], jobs[j], a_by_b, b_by_a, free)
        for (i, j), a_by_b, b_by_a in zip(pairs, forward, backward, strict=True)
    }


def best_pairs(verdicts: Mapping[tuple[int, int], Verdict]) -> list[tuple[int, int]]:
    """Return the disjoint allowed pairs that save the most time, by maximum-weight matching."""
    allowed = {pair: verdict for pair, verdict in verdicts.items() if verdict.allowed}
    savings = [v.saved_s for v in allowed.values() if v.saved_s]
    # Two jobs of unknown length are taken to overlap for as long as it takes to save a typical amount.
    typical_s = statistics.median(savings) if savings else 60.0
    graph: rustworkx.PyGraph[None, int] = rustworkx.PyGraph()
    for (i, j), verdict in allowed.items():
        saved_s = verdict.saved_s
        if saved_s is None:
            saved_s = typical_s * 2 * ((verdict.throughput or WORTHWHILE) - 1)
        # The solver takes only whole numbers as weights.
        graph.extend_from_weighted_edge_list([(i, j, 1 + round(1000 * saved_s))])
    matched = rustworkx.max_weight_matching(graph, weight_fn=int)
    return sorted((i, j) if (i, j) in allowed else (j, i) for i, j in matched)
