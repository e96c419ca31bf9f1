"""The "reactive" policy, which shares blindly and separates a pair once either job runs over its limit.

The jobs are separated in time, which needs no checkpoint: the one with more left to do waits for the other.
"""

import math

from tensorshare.core.scheduling import ClusterView, Placement, Plan, RunningJob
from tensorshare.scheduling.policies.baselines.pairs import in_pairs


class Reactive:
    """Pairs jobs as "blind" does, and pauses one job of any pair that is seen to break a limit."""

    def decide(self, view: ClusterView) -> Plan:
        """Return the blind plan with those pauses added. A paused job stays so until its partner ends."""
        plan = in_pairs(view)
        for device in view.polled:
            waiting = [job for job in device.jobs if job.paused]
            breached = any((job.slowdown_now or 1) > job.task.max_slowdown for job in device.jobs)
            if len(device.jobs) > 1 and (waiting or breached):
                job = waiting[0] if waiting else max(device.jobs, key=_can_wait)
                plan[job.task.id] = Placement(device.address, True, "the pair ran over a limit")
        return plan


def _can_wait(job: RunningJob) -> tuple[float, int]:
    return math.inf if job.budget.remaining_s is None else job.budget.remaining_s, job.task.id
