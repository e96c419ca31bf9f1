"""The "fine-grained" policy: the job with the least work left goes first where that pays, and none starves.

It follows the abstract of Chung, Tong and Chen (2025). The rules are this project's.
"""

import math

from tensorshare.core.scheduling import ClusterView, Plan
from tensorshare.scheduling.policies.baselines.allocation import Allocation
from tensorshare.scheduling.policies.baselines.claims import Claim
from tensorshare.scheduling.policies.baselines.preemptive import Preemptive, outgrown_at
from tensorshare.scheduling.policies.placing import Addresses

# A job is overdue once it has waited this many times the longest wait that first come, first served would
# have caused so far.
PATIENCE = 1.5
BLIND_PATIENCE_S = 3600.0  # While any job's length is unknown, no job is overdue before this long.


class FineGrained(Preemptive):
    """Ranks overdue jobs first and the rest by work left, and suspends a job only where that pays."""

    def __init__(self) -> None:
        super().__init__()
        self._first_come = FirstCome()

    def _plan(
        self, view: ClusterView, jobs: list[Claim], promises: dict[int, Addresses]
    ) -> tuple[Plan, float]:
        now = view.now
        patience_s = PATIENCE * self._first_come.longest_wait_s(jobs, len(view.by_address))
        if not all(job.remaining for job in jobs):
            patience_s = max(patience_s, BLIND_PATIENCE_S)
        spare_s = {job.task.id: patience_s - job.waited_s(now) for job in jobs}
        overdue = {job for job, seconds in spare_s.items() if seconds <= 0}
        jobs.sort(key=lambda j: (-1 if j.task.id in overdue else j.likely_s * j.task.workers, j.task.id))
        soonest_end_s = min(
            (job.remaining.seconds for job in jobs if job.devices and job.remaining), default=math.inf
        )

        def pays(holder: Claim, claim: Claim) -> bool:
            move_s = holder.move_s or 0.0
            if claim.task.id in overdue:
                return holder.remaining is None or holder.remaining.seconds > move_s
            if claim.task.workers == 1 and soonest_end_s <= move_s:
                return False
            # Even if both estimates are as wrong as they may be, the swap must gain more than it costs.
            least_s = holder.likely_s * (1 - (holder.remaining.error if holder.remaining else 0.5))
            most_s = claim.likely_s * (1 + (claim.remaining.error if claim.remaining else 1.0))
            return (least_s - 2 * move_s) * holder.task.workers > most_s * claim.task.workers

        plan = Allocation(view, promises, jobs, pays).fill(overdue, compact=True)
        waits_s = [spare_s[job.task.id] for job in jobs if not job.devices and job.task.id not in overdue]
        return plan, min(now + 1.0 + min(waits_s, default=math.inf), outgrown_at(now, jobs))


class FirstCome:
    """A simulation of first come, first served on the estimated lengths.

    Each job enters it when its length is first known.
    """

    def __init__(self) -> None:
        self._played: set[int] = set()
        self._free_at: list[float] = []
        self._started_at, self._longest_s = -math.inf, 0.0

    def longest_wait_s(self, jobs: list[Claim], devices: int) -> float:
        """Add the jobs that are new to the simulation, and return the longest wait in it so far."""
        self._free_at[:0] = [-math.inf] * (devices - len(self._free_at))
        new = [job for job in jobs if job.remaining and job.task.id not in self._played]
        for job in sorted(new, key=lambda job: job.task.id):
            task, workers = job.task, min(job.task.workers, len(self._free_at))
            self._played.add(task.id)
            self._started_at = max(self._started_at, task.submitted_at, self._free_at[workers - 1])
            self._longest_s = max(self._longest_s, self._started_at - task.submitted_at)
            self._free_at[:workers] = [self._started_at + job.served_s + job.likely_s] * workers
            self._free_at.sort()
        return self._longest_s
