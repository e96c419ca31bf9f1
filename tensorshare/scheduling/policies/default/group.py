"""What the controller observes of a group: each job's account, and its slowdown as measured or predicted."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from tensorshare.core.budget import BASELINE_ERROR
from tensorshare.core.phases import Phase
from tensorshare.core.queue import Task
from tensorshare.core.records import CORE_KIND
from tensorshare.core.scheduling import ClusterView, DeviceView
from tensorshare.scheduling.budget.step_time import disagree
from tensorshare.scheduling.policies.default.delays import DEFAULT_DELAY, Delays
from tensorshare.scheduling.policies.default.forecast import ForecastEntry, best_plan
from tensorshare.scheduling.policies.default.member import DEFAULT_BUSY_SHARE, Member, profile_of

WORST_DELAY = 50.0  # A job that cannot be predicted is taken to add at most this to a slowdown.
TIMING_ERROR = 0.15  # One second's timing of a slowdown may be too low by this share.
EARLIER_WEIGHT_S = 4.0  # Earlier timings that agree with the present one weigh as much as this much of it.

Figure = Literal["low", "likely", "high"]


class Slowdown(NamedTuple):
    """One job's slowdown while its whole group runs.

    Attributes:
        low: The figure by which a job is tried, and kept for as long as it can still be put back.
        high: The figure by which it is admitted for good.
        guess: True if nothing that can be trusted speaks for `likely`, so that only a trial can tell.
    """

    low: float
    likely: float
    high: float
    measured: bool = False
    guess: bool = False

    @classmethod
    def within(cls, likely: float, upper: float, measured: bool) -> "Slowdown":
        """Make the figures from an estimate and its bound. Each budget's reserve covers a part of that."""
        high = max(likely, upper - BASELINE_ERROR * likely)
        return cls(max(1.0, likely * likely / high), likely, high, measured)


class Group:
    """The jobs that slow each other: those on one device, or on all devices of a multi-worker job.

    Attributes:
        members: The jobs, in the order in which they joined.
        put_back: The jobs that wait on these devices.
        offered: Those of `put_back` that may be let go on in this decision.
    """

    def __init__(
        self,
        view: ClusterView,
        devices: Sequence[DeviceView],
        members: Sequence[Member] = (),
        put_back: Sequence[Member] = (),
        smaller: "Group | None" = None,
    ) -> None:
        self.view, self.devices, self.members, self.put_back = view, devices, members, put_back
        self.offered, self._smaller = put_back, smaller
        self.addresses, self.kind = tuple([device.address for device in devices]), devices[0].info.kind

    @classmethod
    def on(cls, view: ClusterView, device: DeviceView) -> "Group":
        """Return the group that a device is part of, as it stands now."""
        linked = next((job.addresses for job in device.all_jobs if job.addresses), ())
        devices = [view.by_address[address] for address in linked if address in view.by_address] or [device]
        members: dict[int, Member] = {}
        put_back: dict[int, Member] = {}
        for each in devices:
            for job in each.all_jobs:
                member = Member.running(view, each, job, profile_of(view, devices[0], job.task))
                (put_back if job.phase is Phase.PUT_BACK else members)[job.task.id] = member
        return cls(view, devices, list(members.values()), list(put_back.values()))

    def candidate(self, task: Task, addresses: tuple[str, ...]) -> Member:
        """Describe a waiting job as it would be on these devices."""
        return Member.waiting(self.view, self.devices[0], task, addresses)

    def joined_by(self, newcomer: Member) -> "Group":
        """Return the group as it would be with one more job, which may be one that is put back."""
        rest = [member for member in self.put_back if member is not newcomer]
        group = Group(self.view, self.devices, [*self.members, newcomer], rest, self)
        group.offered = [member for member in self.offered if member is not newcomer]
        return group

    def of(self, members: Sequence[Member]) -> "Group":
        """Return the group as it would be with only these of its jobs. Their present timings are dropped."""
        if len(members) == len(self.members):
            return self
        untimed = [m._replace(job=m.job._replace(slowdown_now=None)) if m.job else m for m in members]
        return Group(self.view, self.devices, untimed, self.put_back)

    def without_offers(self) -> "Group":
        """Return the same group, with its put-back jobs left as they are."""
        self.offered = ()
        return self

    def doubted(self) -> "Group":
        """Return the same group with its earlier timings in doubt, so that it can be timed again."""
        group = Group(self.view, self.devices, self.members, self.put_back, self._smaller)
        group.offered = self.offered
        group.slowdowns = [
            each._replace(low=min(each.low, self._floor(at)), measured=False, guess=True)
            for at, each in enumerate(self.slowdowns)
        ]
        return group

    def entries(self, figure: Figure) -> list[ForecastEntry]:
        """Return the input of a forecast, with each slowdown at this figure."""
        delays, figures = self._delays, [getattr(slowdown, figure) for slowdown in self.slowdowns]
        in_pairs = delays.worst_in_pairs(figures) if figure == "high" else delays.in_pairs
        rows = zip(self.members, figures, delays.causes, in_pairs, delays.without_one, strict=False)
        return [
            ForecastEntry(m.budget, m.left_s, slowdown, causes, pairs, m.task.workers, rest, m.least_length_s)
            for m, slowdown, causes, pairs, rest in rows
        ]

    def rate(self, figure: Figure) -> float:
        """Return the solo seconds of work done in a second, with each slowdown at this figure."""
        pairs = zip(self.members, self.slowdowns, strict=True)
        return sum([member.task.workers / getattr(slowdown, figure) for member, slowdown in pairs])

    @cached_property
    def on_trial(self) -> bool:
        """Whether any newcomer of the group can still be put back."""
        return any(member.reversible for member in self.members[1:])

    @cached_property
    def fits(self) -> bool:
        """Whether the group as it is can be expected to keep its limits."""
        return best_plan(self.entries("likely")).keeps()

    @cached_property
    def timed(self) -> bool:
        """Whether the group has been timed as it is now, as far as its jobs are taking steps."""
        jobs = [member.job for member in self.members]
        return all(
            job and job.first_step_at is not None and (job.slowdown_now or job.in_gap) for job in jobs
        ) and any(job and job.slowdown_now for job in jobs)

    @cached_property
    def slowdowns(self) -> list[Slowdown]:
        """Each job's slowdown while all run. A timing of these very jobs overrules the predictor."""
        if self._smaller:
            return [self._after_joining(at, self._smaller) for at in range(len(self.members))]
        sums: dict[str, tuple[float, float]] = {}  # Siblings' timings are pooled.
        for job in (member.job for member in self.members):
            if job and job.slowdown_now:
                seconds, weighted = sums.get(job.task.workload, (0.0, 0.0))
                sums[job.task.workload] = (seconds + job.timed_s, weighted + job.timed_s * job.slowdown_now)
        found = []
        for member, predicted in zip(self.members, self._predicted, strict=True):
            seconds, weighted = sums.get(member.task.workload, (0.0, 0.0))
            if seconds and predicted.measured and not disagree(predicted.likely, weighted / seconds):
                seconds, weighted = seconds + EARLIER_WEIGHT_S, weighted + EARLIER_WEIGHT_S * predicted.likely
            upper = seconds and weighted / seconds * (1 + TIMING_ERROR / math.sqrt(seconds))
            found.append(Slowdown.within(weighted / seconds, upper, True) if seconds else predicted)
        return found

    def _after_joining(self, at: int, smaller: "Group") -> Slowdown:
        """Return a job's predicted slowdown, corrected by the predictor's error on the smaller group."""
        low, likely, high, measured, guess = self._predicted[at]
        if at < len(smaller.members) > 1:
            off = smaller.slowdowns[at].likely - smaller._predicted[at].likely
            low, likely, high = (
                max(1.0, each + (max(0.0, off) if measured else off)) for each in (low, likely, high)
            )
        known = self._delays.in_pairs[at]  # At best only the pairs that have been measured delay it.
        least = min(likely, self._floor(at) + (known[-1] if at < len(smaller.members) else sum(known)))
        return Slowdown(
            least if guess else low if measured else max(low, least), likely, high, measured, guess
        )

    def _floor(self, at: int) -> float:
        """Return a job's slowdown before the newest one joined, as far as that is known."""
        before = self._smaller.slowdowns[at] if self._smaller and at < len(self._smaller.members) else None
        return 1.0 if before is None else before.low if before.guess else before.likely

    @cached_property
    def _predicted(self) -> list[Slowdown]:
        # Nothing can be timed without steps, but the device has only so much time.
        if any(member.stepless for member in self.members):
            load = (
                max(1.0, sum(member.busy_share for member in self.members)) if len(self.members) > 1 else 1.0
            )
            return [Slowdown(load, load, load)] * len(self.members)
        found: dict[tuple[str, tuple[str, ...]], Slowdown] = {}
        return [
            found.get(key) or found.setdefault(key, self._predict(member))
            for member in self.members
            for key in [(member.task.workload, member.addresses)]
        ]

    def _predict(self, member: Member) -> Slowdown:
        """Ask the predictor about one job. The delays that a multi-worker job has on its devices add up."""
        others = [other for other in self.members if other is not member]
        parts: dict[tuple[int, ...], Slowdown] = {}
        for address in member.addresses:
            partners = [other for other in others if address in other.addresses]
            if partners and (key := tuple([other.task.id for other in partners])) not in parts:
                parts[key] = self._beside(member, partners)
        if len(parts) == 1:
            return next(iter(parts.values()))
        low, likely, high = (1 + sum(part[at] - 1 for part in parts.values()) for at in range(3))
        return Slowdown(
            low, likely, high, all(p.measured for p in parts.values()), any(p.guess for p in parts.values())
        )

    def _beside(self, member: Member, partners: Sequence[Member]) -> Slowdown:
        workloads = tuple(sorted([partner.task.workload for partner in partners]))
        estimate = self.view.predictor.predict_group(self.kind, member.task.workload, workloads)
        if estimate.slowdown is None or estimate.upper is None:
            return Slowdown(1.0, 1 + DEFAULT_DELAY * len(partners), 1 + WORST_DELAY, guess=True)
        figures = Slowdown.within(estimate.slowdown, estimate.upper, estimate.source == "measured")
        if figures.measured or self._predictable:
            return figures
        # A job with no profile is estimated as fully busy, which is the worst case and not the usual one.
        share = 1.0 if all(each.profile for each in self.members) else DEFAULT_BUSY_SHARE
        return Slowdown(1.0, 1 + share * (figures.likely - 1), figures.high, guess=True)

    @cached_property
    def _predictable(self) -> bool:
        """Whether a prediction may rule the group out. It takes measurements to do that on a GPU.

        A GPU counts as busy while any kernel runs, however little of the card that uses.
        """
        if not all(member.profile for member in self.members):
            return False
        predictor, newest = self.view.predictor, self.members[-1].task.workload
        workloads = {member.task.workload for member in self.members[:-1]}
        if self.kind.startswith(CORE_KIND) or (
            workloads == {newest} and predictor.timed_size(self.kind, newest) > 1
        ):
            return True
        return all(
            e.source == "measured" for e in predictor.predict(self.kind, [(newest, w) for w in workloads])
        )

    @cached_property
    def _delays(self) -> Delays:
        return Delays(self.view.predictor, self.kind, self.members, len(self.devices) == 1)


def groups_on(view: ClusterView, devices: Iterable[DeviceView]) -> Iterator[Group]:
    """Yield, once each, the groups of those of these devices that have any job."""
    seen: set[str] = set()
    for device in devices:
        if device.all_jobs and device.address not in seen:
            seen.update((group := Group.on(view, device)).addresses)
            yield group
