"""Learns how many steps jobs take, from their siblings and from the totals of their own progress bars."""

from collections.abc import Collection
from dataclasses import replace

from tensorshare.core.lengths import AGREE_WITHIN
from tensorshare.core.queue import Queue, Task
from tensorshare.scheduling.engine.tracker import Tracker

# A total only bounds a length from above, since the job may stop early. Past this share of it, stopping early
# could cost the job no more than 3% at the default limit, so the total counts as the length.
NEARLY_DONE = 0.9
TOGETHER_S = 60.0  # Jobs count as one sweep if they were submitted within this time.
_DROPPED = "{}, where {:,} were expected from other runs. That length was dropped"


class Lengths:
    """Gives `steps` to the jobs that declared none, once two of their siblings agree on it.

    Siblings that were not submitted together may agree by chance, so it takes three of those. A sibling that
    nears the total of its progress bar counts as two. As soon as any sibling disagrees, the length is taken
    away again from all of them. One that stops short of its own total shows that they may stop anywhere. A
    job that may have resumed from a checkpoint of its own teaches nothing.
    """

    def __init__(self, waiting: Queue, running: Collection[Tracker]) -> None:
        self._waiting, self._running = waiting, running
        # By workload, this has the first lengths that were seen, and when their jobs were submitted.
        self._seen: dict[str, list[tuple[int, float]]] = {}
        self._learned: dict[str, int | None] = {}  # None stands for a workload whose jobs differ in length.

    def applied_to(self, task: Task) -> Task:
        """Return a job with its workload's learned length, or without one that has been dropped."""
        if task.workload not in self._learned or not _learns(task):
            return task
        steps = self._learned[task.workload]
        return replace(task, steps=steps, steps_learned=steps is not None)

    def on_poll(self, tracker: Tracker) -> None:
        """Compare a running job's progress, and the total that it shows, with its learned length."""
        task, total, done = tracker.task, tracker.total_steps, tracker.account.steps
        if not (task.steps_learned or total) or not _learns(task) or tracker.resumed:
            return
        if task.steps and done > AGREE_WITHIN * task.steps:
            self._drop(tracker, f"went on past {done:,} steps")
        elif task.steps and total and not _agree(total, task.steps):
            self._drop(tracker, f"shows a total of {total:,} steps")
        elif total and not task.steps and NEARLY_DONE * total <= done <= total:
            self._see(task, [total, total])
            tracker.set_task(replace(task, steps=total, steps_learned=True))

    def on_done(self, tracker: Tracker) -> None:
        """Learn from a job that has run to its end."""
        task, done = tracker.task, tracker.account.steps
        if not (done and _learns(task)) or tracker.doubt or tracker.resumed:
            return
        if task.steps and not _agree(done, task.steps):
            self._drop(tracker, f"ended after {done:,} steps")
        elif tracker.ended_short:
            self._set(task.workload, None)
        self._see(task, [done])

    def _see(self, task: Task, lengths: list[int]) -> None:
        if (workload := task.workload) in self._learned:
            return
        seen = self._seen.setdefault(workload, [])
        seen += [(steps, task.submitted_at) for steps in lengths]
        counts, times = zip(*seen, strict=True)
        so_far = [other.account.steps for other in self._running if other.task.workload == workload]
        if not _agree(min(counts), max([*counts, *so_far])):
            self._set(workload, None)
        elif len(seen) > (1 if max(times) - min(times) <= TOGETHER_S else 2):
            self._set(workload, min(counts))

    def _drop(self, tracker: Tracker, what_happened: str) -> None:
        tracker.note = _DROPPED.format(what_happened, tracker.task.steps)
        self._set(tracker.task.workload, None)

    def _set(self, workload: str, steps: int | None) -> None:
        self._learned[workload] = steps
        self._seen.pop(workload, None)

        def is_affected(task: Task) -> bool:
            return task.workload == workload and _learns(task) and task.steps != steps

        for task in list(filter(is_affected, self._waiting)):
            self._waiting.update(self.applied_to(task))
        for tracker in (tracker for tracker in self._running if is_affected(tracker.task)):
            tracker.set_task(self.applied_to(tracker.task))


def _learns(task: Task) -> bool:
    return (task.steps is None or task.steps_learned) and not (
        task.dry_run or task.objective or task.stops_early or task.may_resume
    )


def _agree(steps: int, other: int) -> bool:
    return max(steps, other) <= AGREE_WITHIN * min(steps, other)
