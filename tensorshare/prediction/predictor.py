"""The predictor, which answers for a pair with a measurement, else a learned estimate, else the prior."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tensorshare.core.budget import BASELINE_ERROR
from tensorshare.core.records import CoRun, Estimate, GroupRun, OomPair, Peak, Profile, Timing
from tensorshare.prediction.groups import GroupPredictor, Partners
from tensorshare.prediction.prior import contention_prior

PairKey = tuple[str, str, str]  # It holds the device kind, the workload and the partner's workload.
TRUSTED_AFTER_S = 1.0  # A pair's timings count once they add up to this long together.
PROFILE_WEIGHT_S = 8.0  # A profile's step time weighs as much as a later timing of this length.
IMPORTED = "imported"
MOST_CORUNS = 32  # Only the longest so many co-runs are kept for each ordered pair.
TABLE_MARGIN = 1 + BASELINE_ERROR  # The bound treats a pair in a table as one long co-run.


class SlowdownPredictor:
    """The profiles, measurements and learned estimates of workloads, from which slowdowns are predicted.

    Attributes:
        oom_pairs: The pairs in which a job ran out of memory, each in both orders.
    """

    def __init__(
        self,
        profiles: Iterable[Profile] = (),
        coruns: Iterable[CoRun] = (),
        timings: Iterable[Timing] = (),
        stand_ins: Mapping[str, str] | None = None,
    ) -> None:
        """Start from these records.

        Args:
            stand_ins: For some workloads, another whose measurements and learned estimates are used in pairs
                that have none of their own.
        """
        self._stand_ins = stand_ins or {}
        self._summaries: dict[PairKey, Estimate | None] = {}  # This caches each pair's measured estimate.
        self._timings: dict[PairKey, list[Timing]] = {}
        self._profiles: dict[tuple[str, str], Profile] = {}
        self._coruns: dict[PairKey, dict[tuple[int, int], CoRun]] = defaultdict(dict)
        self._learned: dict[PairKey, Estimate] = {}
        self._groups = GroupPredictor(self.profile, self.predict)
        self._timed_in_pairs: set[tuple[str, str]] = set()
        self.oom_pairs: set[PairKey] = set()
        for profile in profiles:
            self.add(profile)
        for corun in coruns:
            self.add(corun)
        self.set_timings(timings)

    def set_timings(self, timings: Iterable[Timing]) -> None:
        """Replace all timings, which are the slowdowns that were measured on purpose or imported."""
        self._timings, self._summaries = {}, {}
        self._groups.forget_answers()
        for t in timings:
            self._timings.setdefault((t.device_kind, t.workload, t.partner_workload), []).append(t)

    def add(self, record: Profile | CoRun | Peak | OomPair) -> None:
        """Take in one record. A workload's second profile discards all that was known of its pairs."""
        self._groups.forget_answers()
        if isinstance(record, OomPair):
            pair = (record.workload, record.partner_workload)
            self.oom_pairs |= {(record.device_kind, a, b) for a, b in (pair, pair[::-1])}
            return
        if isinstance(record, Peak):
            profiled = (record.device_kind, record.workload)
            self._profiles[profiled] = replace(self._profiles[profiled], peak_memory_mib=record.memory_mib)
            return
        if isinstance(record, CoRun):
            key = (record.device_kind, record.workload, record.partner_workload)
            runs = self._coruns[key]
            runs[record.job, record.partner] = record
            if len(runs) > MOST_CORUNS:
                shortest = min(runs.values(), key=lambda run: run.seconds if run.slowdown else 0.0)
                del runs[shortest.job, shortest.partner]
            self._summaries.pop(key, None)
            if record.slowdown:
                self._timed_in_pairs.add(key[:2])
            return
        kind, workload = record.device_kind, record.workload
        if (kind, workload) in self._profiles:  # A new profile voids what was learned of the workload.
            for table in (self._coruns, self._timings, self._summaries, self._learned):
                for stale in [key for key in table if key[0] == kind and workload in key[1:]]:
                    del table[stale]
            self.oom_pairs = {key for key in self.oom_pairs if key[0] != kind or workload not in key[1:]}
            self._groups.forget_workload(kind, workload)
            self._timed_in_pairs.discard((kind, workload))
        self._profiles[kind, workload] = record

    def add_group_run(self, run: GroupRun) -> GroupRun:
        """Take in one timing in a group, and return all that is now known of that group as one record."""
        return self._groups.add(run)

    def retime(self, device_kind: str, workload: str, step_s: float, seconds: float) -> None:
        """Move a profile's step time towards `step_s`, which was timed over `seconds` of running alone.

        Otherwise the profile's error would recur in every run.
        """
        profile = self._profiles.get((device_kind, workload))
        if profile and profile.step_s:
            change_s = (step_s - profile.step_s) * seconds / (seconds + PROFILE_WEIGHT_S)
            self._profiles[device_kind, workload] = replace(profile, step_s=profile.step_s + change_s)

    def adopt(self, learned: Mapping[PairKey, Estimate]) -> None:
        """Use these estimates in place of the prior, for pairs that have no measurement."""
        self._learned.update(learned)
        self._groups.forget_answers()

    @property
    def pairs_met(self) -> int:
        """The number of ordered pairs that have any co-run or timing."""
        return len(self._coruns.keys() | self._timings.keys())

    def profile(self, device_kind: str, workload: str) -> Profile | None:
        """Return a workload's profile on a kind of device, or None if it has none."""
        return self._profiles.get((device_kind, workload))

    def measured(self, device_kind: str) -> dict[tuple[str, str], Estimate]:
        """Return the estimates that rest on measurements, keyed by (workload, partner's workload)."""
        keys = [key for key in (*self._coruns, *self._timings) if key[0] == device_kind]
        estimates = {key[1:]: self._measured(key) for key in keys}
        return {pair: estimate for pair, estimate in estimates.items() if estimate}

    def predict(self, device_kind: str, pairs: Sequence[tuple[str, str]]) -> list[Estimate]:
        """Estimate, for each pair of workloads, how much the first slows beside the second."""
        return [
            self._summaries.get((device_kind, job, partner))
            or self._measured((device_kind, job, partner))
            or self._learned.get((device_kind, job, partner))
            or (self._stand_in_estimate(device_kind, job, partner) if self._stand_ins else None)
            or contention_prior(self.profile(device_kind, job), self.profile(device_kind, partner))
            for job, partner in pairs
        ]

    def predict_group(self, device_kind: str, workload: str, partners: Partners) -> Estimate:
        """Estimate how much a workload slows beside all of `partners`, which are in sorted order."""
        return self._groups.estimate(device_kind, workload, partners)

    def timed_size(self, device_kind: str, workload: str) -> int:
        """Return the size of the largest group in which a workload has been timed. Alone counts as 1."""
        in_pair = (device_kind, workload) in self._timed_in_pairs
        return max(1 + in_pair, self._groups.timed_size(device_kind, workload))

    def ran_out(self, device_kind: str, workloads: Sequence[str]) -> bool:
        """Tell whether a job has run out of memory in a group of three or more of these workloads."""
        return self._groups.ran_out(device_kind, workloads)

    def _stand_in_estimate(self, device_kind: str, job: str, partner: str) -> Estimate | None:
        key = (device_kind, self._stand_ins.get(job, job), self._stand_ins.get(partner, partner))
        return self._measured(key) or self._learned.get(key)

    def _measured(self, key: PairKey) -> Estimate | None:
        if key not in self._summaries:
            if key not in self._coruns and key not in self._timings:
                return None
            self._summaries[key] = self._summarise(key)
        return self._summaries[key]

    def _summarise(self, key: PairKey) -> Estimate | None:
        """Average a pair's measurements by duration. If they are too short, use an import or return None."""
        timings = self._timings.get(key, [])
        records: list[CoRun | Timing] = [*self._coruns.get(key, {}).values(), *timings]
        runs = [(run.slowdown, run.seconds) for run in records if run.slowdown and run.seconds]
        total_s = sum(seconds for _, seconds in runs)
        if total_s < TRUSTED_AFTER_S:
            imported = [max(1.0, timing.slowdown) for timing in timings if timing.seconds is None]
            return (
                Estimate(imported[-1], imported[-1] * TABLE_MARGIN, "measured", IMPORTED)
                if imported
                else None
            )
        mean = sum(slowdown * seconds for slowdown, seconds in runs) / total_s
        spread = math.sqrt(sum((slowdown - mean) ** 2 * seconds for slowdown, seconds in runs) / total_s)
        # The co-runs are worth this many of equal length.
        effective = total_s**2 / sum(seconds**2 for _, seconds in runs)
        # The bound allows for error in the solo step times, for a short timing, and for co-runs that differ.
        upper = mean * (1 + BASELINE_ERROR / math.sqrt(effective) + 0.15 / math.sqrt(total_s)) + 2 * spread
        return Estimate(mean, upper, "measured", f"{total_s:,.0f} s together")
