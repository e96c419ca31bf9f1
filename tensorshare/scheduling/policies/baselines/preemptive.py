"""The base class of the policies that suspend jobs, and the two simplest such policies."""

import math
from collections import defaultdict
from collections.abc import Iterable

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.baselines.allocation import Allocation
from tensorshare.scheduling.policies.baselines.claims import Claim, claims
from tensorshare.scheduling.policies.placing import Addresses

LEASE_S = 600.0
# A running job keeps its devices against one that is only this factor ahead, or they would swap for ever.
INCUMBENCY = 1.1


class Preemptive:
    """The base class of the policies that rank all jobs, and suspend those that rank too low.

    Ranking every job takes time, so it is done only when something has changed, or at `due_at`.
    """

    def __init__(self) -> None:
        self.due_at = math.inf
        # These three are kept by priority, since each priority is decided by itself.
        self._seen: dict[int, dict[str, object]] = defaultdict(dict)
        self._due: dict[int, float] = defaultdict(float)
        self._promises: dict[int, dict[int, Addresses]] = defaultdict(dict)

    def decide(self, view: ClusterView) -> Plan:
        """Return a new plan if jobs are waiting and a ranking is due, and otherwise an empty one."""
        if not (view.waiting and view.by_address):
            self.due_at = math.inf
            return {}
        line = next(iter(view.waiting)).priority
        state: dict[str, object] = {"": (len(view.waiting), len(view.by_address))}
        for device in view.polled:
            state[device.address] = [
                (j.task.id, not j.remaining, j.move_s is None, j.leaving) for j in device.jobs
            ]
        seen = self._seen[line]
        changed = any(not jobs or seen.get(address) != jobs for address, jobs in state.items())
        if not (changed or view.arrived or view.now >= self._due[line]):
            return {}
        seen |= state
        plan, self.due_at = self._plan(view, claims(view), self._promises[line])
        self._due[line] = self.due_at
        return plan

    def _plan(
        self, view: ClusterView, jobs: list[Claim], promises: dict[int, Addresses]
    ) -> tuple[Plan, float]:
        """Return the plan for these jobs, and the time at which to rank them again."""
        raise NotImplementedError


class ShortestRemaining(Preemptive):
    """Runs the jobs with the least remaining time, whatever that costs and however long others wait."""

    def _plan(
        self, view: ClusterView, jobs: list[Claim], promises: dict[int, Addresses]
    ) -> tuple[Plan, float]:
        jobs.sort(key=lambda job: (job.likely_s, not job.devices, job.task.id))
        return Allocation(view, promises, jobs, lambda *_: True).fill(), outgrown_at(view.now, jobs)


class LeastAttained(Preemptive):
    """Runs the jobs that have had the fewest device-seconds, under the same leases as "themis".

    It does not need to know the jobs' lengths.
    """

    def _plan(
        self, view: ClusterView, jobs: list[Claim], promises: dict[int, Addresses]
    ) -> tuple[Plan, float]:
        free = [job for job in jobs if not job.devices or job.segment_s >= LEASE_S]
        free.sort(key=lambda j: (j.served_s * j.task.workers / (INCUMBENCY if j.devices else 1), j.task.id))
        ends_s = [LEASE_S - job.segment_s for job in jobs if job.devices and job.segment_s < LEASE_S]
        return Allocation(view, promises, free, lambda *_: True).fill(), next_round(view.now, ends_s)


def next_round(now: float, lease_ends_s: Iterable[float]) -> float:
    """Return when the first lease ends, at least a second from now. `lease_ends_s` count from `now`."""
    return now + max(1.0, min(lease_ends_s, default=LEASE_S))


def outgrown_at(now: float, jobs: Iterable[Claim]) -> float:
    """Return when the first running job of unknown length will look twice as long as it does now.

    Such a job looks longer the longer it runs, so the ranking must be made again then.
    """
    unknown = (
        max(job.served_s, 10 * job.move_s) for job in jobs if job.devices and job.move_s and not job.remaining
    )
    return now + min(unknown, default=math.inf)
