"""Keeps jobs that share well from holding a device for ever, while an older job waits for it."""

from tensorshare.core.queue import Task
from tensorshare.core.scheduling import ClusterView, Plan

# A newcomer that outlasts its group keeps the device from the oldest job, which may share with nothing.
# So it must itself have waited this share of that job's wait, give or take a little.
OVERTAKE_SHARE, OVERTAKE_FREE_S = 0.25, 60.0
# Once the oldest job has been overtaken this many times per device, no newcomer may outlast its group. The
# same holds while the oldest job is a suspended job or a multi-worker job.
MOST_OVERTAKES = 16


class Overtaking:
    """Counts how often the job at the head of the queue has been passed, and says who may still pass it."""

    def __init__(self) -> None:
        self._head: Task | None = None
        self._count = 0

    def look(self, view: ClusterView, plan: Plan) -> None:
        """Find the oldest job that `plan` leaves waiting. There must be one."""
        head = next(task for task in view.waiting if task.id not in plan)
        self._count *= self._head is not None and self._head.id == head.id
        self._head = head

    def add(self, jobs: int) -> None:
        """Take note that so many jobs have been started beside others."""
        self._count += jobs

    def may_outlast(self, view: ClusterView, address: str, task: Task) -> bool:
        """Tell whether a waiting job may join a device, though it may run on after the jobs there."""
        head = self._head
        if head is None or task.id == head.id:
            return True
        starving = (
            head.resume_state or head.workers > 1 or self._count >= MOST_OVERTAKES * len(view.by_address)
        )
        least_wait_s = OVERTAKE_SHARE * (view.now - head.submitted_at) - OVERTAKE_FREE_S
        return not (starving and address in head.devices) and view.now - task.submitted_at >= least_wait_s
