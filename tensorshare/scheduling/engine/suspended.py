"""Keeps the jobs that have been suspended, and carries out users' requests to hold or move a job."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from tensorshare.core.queue import Queue, Task
from tensorshare.core.scheduling import Event
from tensorshare.scheduling.engine.tracker import Tracker


class SuspendedJobs:
    """Moves jobs that are on no device into and out of the queue.

    Attributes:
        trackers: The jobs that have run and been suspended. Each is in the queue, or on hold.
        on_hold: The jobs that a user keeps out of the queue, whether or not they have ever started.
    """

    def __init__(self, waiting: Queue) -> None:
        self.trackers: dict[int, Tracker] = {}
        self.on_hold: dict[int, Task] = {}
        self._waiting = waiting
        self._to_hold: Collection[int] = ()
        self._to_move: dict[int, str] = {}

    def set_requests(self, hold: Collection[int], move: Mapping[int, str]) -> None:
        """Replace all of the users' requests: the jobs to put on hold, and the device for each to move."""
        self._to_hold, self._to_move = hold, dict(move)

    @property
    def has_requests(self) -> bool:
        """Whether `apply_requests` may have anything to do."""
        return bool(self._to_hold or self._to_move or self.on_hold)

    def add(self, tracker: Tracker) -> Task:
        """Queue a job that has just been suspended, and return it as it now waits."""
        task, state = tracker.task, tracker.resume_state()
        devices = tracker.addresses if state.anchored else task.devices
        self.trackers[task.id] = tracker
        self._waiting.add(again := replace(task, resume_state=state, devices=devices, pinned=None))
        return again

    def remove(self, task: Task) -> Tracker | None:
        """Take out a job that starts or ends. Return its tracker, if it has run before."""
        if self.on_hold.pop(task.id, None) is None:
            self._waiting.remove(task)
        return self.trackers.pop(task.id, None)

    def apply_requests(self, now: float, publish: Callable[[Event], None]) -> list[Task]:
        """Hold, release and redirect waiting jobs as asked. Return those that are new to the queue."""
        queued = [self.on_hold.pop(job) for job in list(self.on_hold) if job not in self._to_hold]
        for task in queued:
            self._waiting.add(task)
            publish(Event(now, task.id, "released"))
        for job in self._to_hold:
            if waiting := self._waiting.get(job):
                self._waiting.remove(waiting)
                self.on_hold[job] = waiting
                publish(Event(now, job, "held", "until it is resumed"))
        for job, address in self._to_move.items():
            if (waiting := self._waiting.get(job)) and waiting.devices != (address,):
                self._waiting.remove(waiting)
                self._waiting.add(replace(waiting, devices=(address,)))
                queued.append(waiting)
        return [new for old in queued if (new := self._waiting.get(old.id))]

    def reason_to_suspend(self, tracker: Tracker) -> str:
        """Say why a running job must be suspended at its user's request, or return "" if it need not."""
        if tracker.task.id in self._to_hold:
            return "as asked"
        if self._to_move.get(tracker.task.id, tracker.addresses[0]) == tracker.addresses[0]:
            self._to_move.pop(tracker.task.id, None)
            return ""
        return "to move, as asked"
