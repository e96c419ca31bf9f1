"""Estimates a job's slowdown in a group, from its pairs, the queueing model and the groups already timed."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorshare.core.records import PRIOR, Estimate, GroupRun, Profile
from tensorshare.prediction import prior
from tensorshare.prediction.queueing import MEDIAN_RATIO, PARTNER_SPREAD, crowding, error_weight
from tensorshare.scheduling.budget.step_time import disagree

TRUSTED_AFTER_S = 1.0  # A group's timings count once they add up to this long.
MEMORY_S = 120.0  # A group's earlier timings never weigh more than this many seconds, or five times the new.
MOST_GROUPS = 16  # Only so many of the latest groups are kept for each workload.
# A pair that measures this near the prior takes the prior's figure, or a group would multiply its noise.
PAIR_NOISE = 0.05
# Every job of a group must stay within its bound, and none can wait the rest out, so the bound is at 99%.
DEVIATIONS = 2.33
SMALL_DELAY = 0.03  # This is added to both sides of a ratio of delays, so that tiny ones say little.

Partners = tuple[str, ...]  # These are the workloads of a job's partners, in sorted order.


class _Delay(NamedTuple):
    """The time that a job loses in a group as a share of its time alone, and how much more it could be.

    Attributes:
        margin: What the pairs' own errors could add.
        spread: The standard deviation that each partner adds to the slowdown's logarithm, beyond its pair.
    """

    likely: float
    margin: float
    spread: float

    def high_ratio(self, partners: int) -> float:
        """Return the factor by which so many untimed partners could raise the slowdown."""
        return math.exp(DEVIATIONS * self.spread * math.sqrt(partners))


class GroupPredictor:
    """Answers for a group with its own timing, else from the nearest timed group, else from its pairs.

    A workload that has no profile is taken to be fully busy.

    Args:
        profile: A function that returns a workload's profile on a kind of device.
        predict: A function that returns the estimates of ordered pairs on a kind of device.
    """

    def __init__(
        self,
        profile: Callable[[str, str], Profile | None],
        predict: Callable[[str, Sequence[tuple[str, str]]], list[Estimate]],
    ) -> None:
        self._profile, self._predict = profile, predict
        self._runs: dict[tuple[str, str], dict[Partners, GroupRun]] = {}
        self._answers: dict[tuple[str, str, Partners], Estimate] = {}

    def add(self, run: GroupRun) -> GroupRun:
        """Take in one timing, and return all that is now known of its group as one record."""
        runs = self._runs.setdefault((run.device_kind, run.workload), {})
        earlier = runs.pop(run.partner_workloads, None)
        if earlier and earlier.slowdown is None:
            run = earlier
        elif earlier and earlier.slowdown and run.slowdown and not _contradicts(run, earlier):
            earlier_s = min(earlier.seconds, max(MEMORY_S, 5 * run.seconds))
            total_s = earlier_s + run.seconds
            mean = (earlier.slowdown * earlier_s + run.slowdown * run.seconds) / total_s
            run = replace(run, slowdown=mean, seconds=total_s)
        # No job is slower for having fewer partners, so such a timing was disturbed or is stale.
        for part in [
            each for each in runs.values() if _within(each.partner_workloads, run.partner_workloads)
        ]:
            if _contradicts(run, part) and (part.slowdown or 0.0) > (run.slowdown or 0.0):
                del runs[part.partner_workloads]
        runs[run.partner_workloads] = run
        if len(runs) > MOST_GROUPS:
            del runs[next(iter(runs))]
        self.forget_answers()
        return run

    def forget_answers(self) -> None:
        """Drop the cached estimates, since something that they rest on has changed."""
        self._answers.clear()

    def forget_workload(self, kind: str, workload: str) -> None:
        """Drop every timing of a group that has this workload in it."""
        self._runs.pop((kind, workload), None)
        for runs in (runs for key, runs in self._runs.items() if key[0] == kind):
            for partners in [partners for partners in runs if workload in partners]:
                del runs[partners]

    def timed_size(self, kind: str, workload: str) -> int:
        """Return the size of the largest group of three or more in which a workload was timed, or 0."""
        runs = self._runs.get((kind, workload), {}).values()
        return max((1 + len(r.partner_workloads) for r in runs if r.seconds >= TRUSTED_AFTER_S), default=0)

    def ran_out(self, kind: str, workloads: Sequence[str]) -> bool:
        """Tell whether a job has run out of memory in a group of these workloads, or of only some of them."""
        ordered = tuple(sorted(workloads))
        return any(
            run.slowdown is None and _within(tuple(sorted((workload, *run.partner_workloads))), ordered)
            for workload in set(ordered)
            for run in self._runs.get((kind, workload), {}).values()
        )

    def estimate(self, kind: str, workload: str, partners: Partners) -> Estimate:
        """Return the slowdown of a job of `workload` while all of its partners run."""
        key = (kind, workload, partners)
        return self._answers.get(key) or self._answers.setdefault(key, self._estimate(*key))

    def _estimate(self, kind: str, workload: str, partners: Partners) -> Estimate:
        if len(partners) == 1 and self._profile(kind, workload) and self._profile(kind, partners[0]):
            return self._predict(kind, [(workload, partners[0])])[0]
        runs = self._runs.get((kind, workload), {}).values()
        parts = [run for run in runs if _within(run.partner_workloads, partners)]
        if any(run.slowdown is None for run in parts):
            return Estimate(None, None, "unknown", "memory: a job has run out of it in such a group")
        parts = [run for run in parts if run.seconds >= TRUSTED_AFTER_S]
        wholes = (r for r in runs if r.seconds >= TRUSTED_AFTER_S and _within(partners, r.partner_workloads))
        nearest = min(
            (*parts, *wholes), key=lambda run: abs(len(run.partner_workloads) - len(partners)), default=None
        )
        estimate = (nearest and self._from_timed(nearest, partners)) or self._untimed(
            kind, workload, partners
        )
        # A job is never faster than with only some of these partners, whatever a noisy timing says.
        least = max((run.slowdown or 1.0 for run in parts), default=1.0)
        if estimate.slowdown and estimate.upper and estimate.slowdown < least:
            return replace(estimate, slowdown=least, upper=estimate.upper + least - estimate.slowdown)
        return estimate

    def _untimed(self, kind: str, workload: str, partners: Partners) -> Estimate:
        if (delay := self._from_pairs(kind, workload, partners)) is None:
            return Estimate(None, None, "unknown", "one of its pairs is unknown")
        upper = (1 + delay.likely + max(delay.margin, prior.LEAST_MARGIN)) * delay.high_ratio(len(partners))
        return Estimate(1 + delay.likely, upper, "predicted", "its pairs, and the queueing model")

    def _from_timed(self, run: GroupRun, partners: Partners) -> Estimate | None:
        """Estimate a group from the timing of one that has the same jobs, or some more or fewer."""
        timed, size = run.slowdown or 1.0, len(run.partner_workloads)
        noise = timed * (0.01 + 0.05 / math.sqrt(run.seconds))
        if run.partner_workloads == partners:
            return Estimate(timed, timed + noise, "measured", f"{run.seconds:,.0f} s in this group")
        delay, base = (
            self._from_pairs(run.device_kind, run.workload, p) for p in (partners, run.partner_workloads)
        )
        if delay is None or base is None:
            return None
        scale = (timed - 1 + SMALL_DELAY) / (base.likely + SMALL_DELAY)
        slowdown = 1 + max(0.0, scale * (delay.likely + SMALL_DELAY) - SMALL_DELAY)
        if set(partners) == {run.workload} and not delay.spread:
            # Jobs that step evenly hardly meet until the device is full, and then each needs its turn.
            profile = self._profile(run.device_kind, run.workload)
            slowdown = max(slowdown, (1 + len(partners)) * _busy_share(profile))
        # Only the step beyond the timed group is in doubt.
        upper = slowdown + noise + max(1.0, scale) * max(0.0, delay.margin - base.margin)
        upper *= delay.high_ratio(abs(len(partners) - size))
        return Estimate(slowdown, upper, "predicted", f"a timed group of {1 + size}")

    def _from_pairs(self, kind: str, workload: str, partners: Partners) -> _Delay | None:
        """Add up the delays of a job's pairs, and raise the sum as the queueing model does for a crowd."""
        own, counts = self._profile(kind, workload), Counter(partners)
        profiles = {partner: self._profile(kind, partner) for partner in counts}
        by_prior = derived = variance = 0.0
        explained = True  # This holds while the busy shares account for every pair.
        pairs = self._predict(kind, [(workload, partner) for partner in counts])
        for (partner, count), pair in zip(counts.items(), pairs, strict=True):
            other = profiles[partner]
            expected = prior.device_delay(_busy_share(own), _busy_share(other))
            if own is None or other is None:  # Being fully busy is margin enough, without switching too.
                by_prior += count * _busy_share(own) * _busy_share(other)
            elif pair.basis == PRIOR:
                by_prior += count * expected
            elif pair.slowdown is None or pair.upper is None:
                return None
            elif abs(pair.slowdown - 1 - expected) <= PAIR_NOISE:
                by_prior += count * expected
            else:
                explained, derived = False, derived + count * max(0.0, pair.slowdown - 1)
                variance += count * (pair.upper - pair.slowdown) ** 2
        shares = tuple(_busy_share(profiles[partner]) for partner in partners)
        likely = (factor := crowding(shares)) * (by_prior + derived)
        margin = factor * prior.MARGIN * by_prior + math.sqrt(variance)
        spread = 0.0
        if not explained:
            weight = error_weight([_busy_share(own), *shares])
            likely = (1 + likely) * MEDIAN_RATIO ** (weight * (len(partners) - 1)) - 1
            spread = weight * PARTNER_SPREAD
        on_host = sum((p.host_share or 0.0) for p in (own, *map(profiles.get, partners)) if p) - 1
        return _Delay(max(likely, on_host), max(margin, prior.MARGIN * on_host), spread)


def _contradicts(run: GroupRun, earlier: GroupRun) -> bool:
    """Tell whether a timing is long enough, and far enough from an earlier one, to replace it."""
    return run.seconds >= TRUSTED_AFTER_S and disagree(run.slowdown, earlier.slowdown)


def _within(some: Partners, others: Partners) -> bool:
    """Tell whether `others` has each of these workloads, at least as often."""
    rest = iter(others)
    return all(workload in rest for workload in some)  # Both are sorted, so one pass is enough.


def _busy_share(profile: Profile | None) -> float:
    return 1.0 if profile is None or profile.busy_share is None else profile.busy_share
