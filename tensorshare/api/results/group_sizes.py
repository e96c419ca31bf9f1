"""What a run's jobs would get done, and how much they would slow, with each number of them on a device."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tensorshare.api.results.entries import entries_of
from tensorshare.api.results.groups import bounds_size, sizes_of
from tensorshare.core.budget import BASELINE_ERROR
from tensorshare.core.records import ENDED, Estimate
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.runtime.store import JobRow, Store
from tensorshare.scheduling.policies.default.filters import LEAST_GAIN

MOST_SIZES = 24
_SIZES_PAST_FULL = 2  # So many sizes are shown beyond the one at which the device is full.
_NEVER_IN_GROUPS = {"alone", "objective", "workers"}  # Jobs with these options are left out.
_ALONE = Estimate(1.0, 1.0, "measured", "")


class GroupSize(NamedTuple):
    """The estimate for one number of jobs on a device.

    Attributes:
        throughput: The solo seconds of work that the group does in a second.
        least_throughput: The same if every job were at its upper bound.
        slowdown: The slowdown of the job that suffers most.
        upper: The highest upper bound of any job's slowdown.
        measured: True if this very group has been timed.
    """

    jobs: int
    throughput: float
    least_throughput: float
    slowdown: float
    upper: float
    measured: bool


def group_sizes(predictor: SlowdownPredictor, kind: str, workloads: Sequence[str]) -> list[GroupSize]:
    """Return the estimates for the first job, the first two, and so on. Unprofiled jobs are left out."""
    timed = {key for key in set(workloads) if (profile := predictor.profile(kind, key)) and profile.step_s}
    jobs, sizes, past_full = [key for key in workloads if key in timed][:MOST_SIZES], list[GroupSize](), 0
    for count in range(1, len(jobs) + 1):
        group = sorted(jobs[:count])
        estimates = [
            predictor.predict_group(kind, key, (*group[:at], *group[at + 1 :])) if count > 1 else _ALONE
            for at, key in enumerate(group)
        ]
        slowdowns, uppers = (
            [getattr(e, name) or math.inf for e in estimates] for name in ("slowdown", "upper")
        )
        measured = all(estimate.source == "measured" for estimate in estimates)
        if math.inf in uppers or (past_full >= _SIZES_PAST_FULL and not measured):
            break
        rates = (sum(1 / each for each in figures) for figures in (slowdowns, uppers))
        sizes.append(GroupSize(count, next(rates), next(rates), max(slowdowns), max(uppers), measured))
        past_full += count > 1 and sizes[-1].throughput - sizes[-2].throughput < LEAST_GAIN
    return sizes


class GroupOutlook(NamedTuple):
    """A run's group sizes on one kind of device, and what decides among them.

    Attributes:
        limit: The strictest of the jobs' limits.
        held: The most jobs that the run has kept on one device. The scheduler knows more than the
            estimates, such as which jobs are about to end, so no looser limit is said to allow fewer.
        cap: The most jobs that memory, cores or a setting allow, and the reason.
        most: The most jobs that the run has had on one device, as its report says.
    """

    sizes: list[GroupSize]
    kind: str
    limit: float
    held: int
    cap: tuple[int, str] | None
    most: int = 0

    def verdict_at(self, limit: float) -> tuple[GroupSize, str]:
        """Return the size under a limit, and a sentence. At the run's own limit, both are from its record."""
        if self.most and math.isclose(limit, self.limit):
            size = self.sizes[min(self.most, len(self.sizes)) - 1]
            return size, f"At this run's limit of {limit:g}, {_jobs(self.most)} ran at once."
        size, why = self.size_at(limit)
        if size is self.sizes[-1]:
            return size, f"At a limit of {limit:g}, at least {_jobs(size.jobs)} should fit. {why}"
        return size, f"At a limit of {limit:g}, {_jobs(size.jobs)} should fit. For one more, {why}."

    def size_at(self, limit: float) -> tuple[GroupSize, str]:
        """Return the size to which a group grows under a limit, and what stops one more."""
        for size, larger in pairwise(self.sizes):
            if larger.jobs <= self.held and limit >= self.limit:
                continue
            if self.cap and size.jobs >= self.cap[0]:
                return size, self.cap[1]
            # Estimates from two timed groups can meet in a dip, which a larger timed group disproves.
            timed = (each.throughput for each in self.sizes[size.jobs :] if each.measured)
            if max([larger.throughput, *timed]) - size.throughput < LEAST_GAIN:
                return size, "the device is full"
            if larger.slowdown + BASELINE_ERROR > limit:
                how = "over" if larger.slowdown > limit else "too near"
                return size, f"a job would slow by {larger.slowdown:.2f}x, {how} the limit"
        is_all = len(self.sizes) < MOST_SIZES
        return self.sizes[-1], "No further job has a profile." if is_all else "Larger groups are not drawn."


def _jobs(count: int) -> str:
    return f"{count} job{'s' * (count != 1)}"


def outlook_of(store: Store, run: int, rows: Sequence[JobRow]) -> GroupOutlook:
    """Estimate the groups of a run's jobs on its first device. The jobs that are there now come first."""
    about = store.run(run)
    most = max(most for _, most in sizes_of(about.devices, entries_of(store, about, rows)).values())
    device, rows = about.devices[0], [row for row in rows if not row.options.keys() & _NEVER_IN_GROUPS]
    ordered = sorted(rows, key=lambda row: (row.status.state in ENDED, row.status.device != device.address))
    (predictor := store.measurements.predictor()).adopt(store.measurements.estimates())
    sizes = group_sizes(predictor, device.kind, [row.workload for row in ordered])
    caps = [(cap, f"max_jobs_per_device is {cap}") for cap in [about.max_jobs_per_device] if cap]
    refusals = store.waits.refusals(run).get(device.address, ())
    for found in refusals:
        if found.cause in ("memory", "host cores") and not found.passing:
            caps.append((found.jobs, f"it is short of {found.reason}"))
    limit = min((row.max_slowdown for row in rows), default=math.inf)
    now = Counter(row.status.device for row in rows if row.status.state == "running")
    kept = next((found.jobs for found in refusals if bounds_size(found, most)), most)
    return GroupOutlook(sizes, device.kind, limit, max([kept, *now.values()]), min(caps, default=None), most)
