"""The "themis" policy (Mahajan et al., NSDI 2020): keep the worst finish-time fairness low.

An owner's `rho` is the time that its jobs take here, over what they would take on an Nth of the devices.
Three rules depart from the paper: a winner's fraction shortens its lease, no more owners bid than can each
start a job, and an owner that runs yields only to one that is worse off by `INCUMBENCY`.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import accumulate

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.baselines.allocation import Allocation
from tensorshare.scheduling.policies.baselines.auction import auction
from tensorshare.scheduling.policies.baselines.claims import Claim
from tensorshare.scheduling.policies.baselines.preemptive import INCUMBENCY, LEASE_S, Preemptive, next_round
from tensorshare.scheduling.policies.placing import Addresses

BIDDING = 0.2  # This share of the owners, the worst off, may bid. It is 1 - f in the paper.
LEAST_S = 10.0  # Every job is taken to have at least this long left, even a new one of unknown length.


@dataclass(slots=True)
class _App:
    """An owner's jobs, from the submission of the first until it has none. The paper calls this an app.

    Attributes:
        since: When the first job was submitted.
        owner_seconds_then: The number of owners, summed over time, as of `since`.
        work: The device-seconds of each job, by its id. Jobs that have ended are included.
        longest_s: The length of the longest job.
        withheld: The start and the end of the time for which the owner sits out, as its payment for a win.
        offered: The jobs that are under no lease, the shortest first.
        running: True if any job in `offered` is running.
        leased: The number of devices that the owner's other jobs hold.
        left_work: The device-seconds that all of the jobs have left.
        left_s: The longest remaining time among the jobs.
        ideal_s: The time that the jobs would take on an Nth of the devices.
    """

    since: float
    owner_seconds_then: float
    work: dict[int, float] = field(default_factory=dict)
    longest_s: float = 0.0
    withheld: tuple[float, float] = (0.0, 0.0)
    # The remaining fields are worked out anew in each round.
    offered: list[Claim] = field(default_factory=list)
    running: bool = False
    leased: int = 0
    left_work: float = 0.0
    left_s: float = 0.0
    ideal_s: float = 0.0

    def rho(self, now: float, devices: int) -> float:
        """Return the owner's `rho` if it had this many devices from now on.

        With no devices, it is taken to wait for one lease, and then to have the fewest that it can use.
        """
        wait_s = 0.0 if devices else LEASE_S
        left_s = max(self.left_s, self.left_work / (devices or self.offered[0].task.workers))
        return (now - self.since + wait_s + left_s) / self.ideal_s

    def need(self, now: float) -> float:
        """Return the `rho` by which owners are ranked. It favours one that runs, and is 0 while withheld."""
        if self.withheld[0] <= now < self.withheld[1]:
            return 0.0
        return self.rho(now, self.leased) * (INCUMBENCY if self.running else 1)


class Themis(Preemptive):
    """Leases devices by an auction among the owners that are worst off, and shares out the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._apps: dict[Hashable, _App] = {}
        # The first is the number of owners, summed over time up to the second.
        self._owner_seconds, self._counted_at = 0.0, 0.0
        # By job id, this has the leases that an auction may have cut short.
        self._leases: dict[int, float] = {}

    def _plan(
        self, view: ClusterView, jobs: list[Claim], promises: dict[int, Addresses]
    ) -> tuple[Plan, float]:
        now, ends_s = view.now, []
        leased_jobs = set()
        for job in jobs:
            if job.devices:
                if (end_s := self._leases.get(job.task.id, LEASE_S) - job.segment_s) > 0:
                    ends_s.append(end_s)
                if end_s > 0 or job.move_s is None:
                    leased_jobs.add(job.task.id)
        offered = len(view.by_address) - sum(job.task.workers for job in jobs if job.task.id in leased_jobs)
        apps = self._update_apps(view, jobs, leased_jobs)

        apps.sort(key=lambda app: app.need(now), reverse=True)
        # A product of values is blind to who is worst off. So no more may bid than can each have something.
        worst = [app for app in apps[: math.ceil(BIDDING * len(self._apps))] if app.need(now)]
        bidders = worst[: bisect_right([*accumulate(app.offered[0].task.workers for app in worst)], offered)]
        sizes = [[0, *accumulate(job.task.workers for job in app.offered[:offered])] for app in bidders]
        bids = [
            {count: 1 / app.rho(now, app.leased + count) for count in counts if count <= offered}
            for app, counts in zip(bidders, sizes, strict=True)
        ]
        won: dict[int, tuple[Claim, _App, float]] = {}
        for app, counts, count, fraction in zip(bidders, sizes, *auction(bids, offered), strict=True):
            won |= {job.task.id: (job, app, fraction) for job in app.offered[: counts.index(count)]}
        # What is left over goes round the other owners, the worst off first.
        rest = [(turn, job) for app in apps for turn, job in enumerate(app.offered) if job.task.id not in won]
        ranked = [job for job, _, _ in won.values()] + [job for _, job in sorted(rest, key=lambda r: r[0])]
        plan = Allocation(view, promises, ranked, lambda *_: True).fill()
        for number in (job for job in (*plan, *promises) if view.waiting.get(job)):
            self._leases.pop(number, None)
            if number in won:
                self._grant(now, number, *won[number][1:])
        return plan, next_round(now, ends_s)

    def _grant(self, now: float, job: int, app: _App, fraction: float) -> None:
        """Give an auction's winner its fraction of a lease, and leave the rest of that lease to others.

        The fraction applies to the lease's length because devices cannot be divided.
        """
        self._leases[job] = fraction * LEASE_S
        app.withheld = (now + fraction * LEASE_S, now + LEASE_S)

    def _update_apps(self, view: ClusterView, jobs: list[Claim], leased_jobs: set[int]) -> list[_App]:
        """Bring each owner's record up to date, and return those that have a job under no lease."""
        now, owned = view.now, defaultdict[Hashable, list[Claim]](list)
        self._owner_seconds += len(self._apps) * (now - self._counted_at)
        self._counted_at = now
        for job in jobs:
            owned[job.task.owner or job.task.id].append(job)
        suspending = {
            job.task.owner or job.task.id for d in view.by_address.values() for job in d.jobs if job.leaving
        }
        self._apps = {
            owner: app for owner, app in self._apps.items() if owner in owned or owner in suspending
        }
        for owner, own in owned.items():
            if (app := self._apps.get(owner)) is None:
                since = min(job.task.submitted_at for job in own)
                app = self._apps[owner] = _App(since, self._owner_seconds - len(owned) * (now - since))
            app.offered, app.running, app.leased, app.left_work, app.left_s = [], False, 0, 0.0, 0.0
            for job in sorted(own, key=lambda job: job.likely_s) if len(own) > 1 else own:
                left_s, workers = max(job.likely_s, LEAST_S), job.task.workers
                app.work[job.task.id] = (job.served_s + left_s) * workers
                app.longest_s, app.left_s = max(app.longest_s, job.served_s + left_s), left_s
                app.left_work += left_s * workers
                if job.task.id in leased_jobs:
                    app.leased += workers
                else:
                    app.offered.append(job)
                    app.running |= bool(job.devices)
            # The number of owners is averaged over this owner's life. The present number stands for the rest
            # of it.
            mean_owners = (self._owner_seconds - app.owner_seconds_then + len(owned) * app.left_s) / (
                now - app.since + app.left_s
            )
            app.ideal_s = max(app.longest_s, sum(app.work.values()) * mean_owners / len(view.by_address))
        return [app for owner in owned if (app := self._apps[owner]).offered]
