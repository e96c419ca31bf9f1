"""Keeps the jobs that are on no device, and carries out users' requests to hold or move a job."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from tensorshare.core.queue import Queue, ResumeState, Task
from tensorshare.core.scheduling import Event
from tensorshare.scheduling.engine.tracker import Tracker


class SuspendedJobs:
    """Moves jobs that are on no device into and out of the queue.

    Attributes:
        trackers: The jobs that have run and been suspended. Each is in the queue, or on hold.
        on_hold: The jobs that a user keeps out of the queue, whether or not they have ever started.
        arrived: The ids of the jobs that are new to the queue, or changed, since the policy last looked.
    """

    def __init__(self, waiting: Queue) -> None:
        self.trackers: dict[int, Tracker] = {}
        self.on_hold: dict[int, Task] = {}
        self.arrived: list[int] = []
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

    def enqueue(self, task: Task) -> None:
        """Put a job in the queue."""
        self._waiting.add(task)
        self.arrived.append(task.id)

    def add(self, tracker: Tracker) -> None:
        """Queue a job that has just been suspended."""
        task, account, budget = tracker.task, tracker.account, tracker.budget
        state = ResumeState(
            at=tracker.polled_at,
            steps=account.steps,
            budget=budget,
            remaining=account.remaining(budget),
            served_s=tracker.served_s,
            move_s=tracker.clock.move_s,
            anchored=account.history.method == "cuda-checkpoint",
        )
        devices = tracker.addresses if state.anchored else task.devices
        self.trackers[task.id] = tracker
        self.enqueue(replace(task, resume_state=state, devices=devices, pinned=None))

    def remove(self, task: Task) -> Tracker | None:
        """Take out a job that starts or ends. Return its tracker, if it has run before."""
        if self.on_hold.pop(task.id, None) is None:
            self._waiting.remove(task)
        return self.trackers.pop(task.id, None)

    def apply_requests(self, now: float, publish: Callable[[Event], None]) -> None:
        """Hold, release and redirect waiting jobs as asked."""
        for job in [job for job in self.on_hold if job not in self._to_hold]:
            self.enqueue(self.on_hold.pop(job))
            publish(Event(now, job, "released"))
        for job in self._to_hold:
            if waiting := self._waiting.get(job):
                self._waiting.remove(waiting)
                self.on_hold[job] = waiting
                publish(Event(now, job, "held", "until it is resumed"))
        for job, address in self._to_move.items():
            if (waiting := self._waiting.get(job)) and waiting.devices != (address,):
                self._waiting.remove(waiting)
                self.enqueue(replace(waiting, devices=(address,)))

    def reason_to_suspend(self, tracker: Tracker) -> str:
        """Say why a running job must be suspended at its user's request, or return "" if it need not."""
        if tracker.task.id in self._to_hold:
            return "as asked"
        if self._to_move.get(tracker.task.id, tracker.addresses[0]) == tracker.addresses[0]:
            self._to_move.pop(tracker.task.id, None)
            return ""
        return "to move, as asked"
