"""Jobs that have left their devices, and those that their user wants held or moved."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from tensorshare.core.queue import Queue, Task
from tensorshare.core.scheduling import Event
from tensorshare.engine.tracker import Tracker


class Absences:
    def __init__(self, waiting: Queue) -> None:
        self.suspended: dict[int, Tracker] = {}  # each is in the queue, or held
        self.held: dict[int, Task] = {}  # kept out of the queue, whether or not they have ever started
        self._waiting = waiting
        self._to_hold: Collection[int] = ()
        self._to_move: dict[int, str] = {}

    def wish(self, hold: Collection[int], move: Mapping[int, str]) -> None:
        """All that users want for now: which jobs are to be held, and which are to be on which device."""
        self._to_hold, self._to_move = hold, dict(move)

    @property
    def wished(self) -> bool:
        return bool(self._to_hold or self._to_move or self.held)

    def add(self, tracker: Tracker) -> Task:
        """Queue a job that has just been suspended."""
        task = tracker.task
        devices = (tracker.device,) if tracker.earlier.means == "cuda-checkpoint" else task.devices
        self.suspended[task.id] = tracker
        self._waiting.add(again := replace(task, past=tracker.past(), devices=devices, pinned=None))
        return again

    def remove(self, task: Task) -> Tracker | None:
        """It starts or ends. Returns what is known of it, if it has run before."""
        if self.held.pop(task.id, None) is None:
            self._waiting.remove(task)
        return self.suspended.pop(task.id, None)

    def sort_out(self, now: float, tell: Callable[[Event], None]) -> list[Task]:
        """Move jobs between the queue and the held ones. Returns those that are new to the queue."""
        queued = [self.held.pop(job) for job in list(self.held) if job not in self._to_hold]
        for task in queued:
            self._waiting.add(task)
            tell(Event(now, task.id, "released"))
        for job in self._to_hold:
            if waiting := self._waiting.get(job):
                self._waiting.remove(waiting)
                self.held[job] = waiting
                tell(Event(now, job, "held", "until it is resumed"))
        for job, address in self._to_move.items():
            if (waiting := self._waiting.get(job)) and waiting.devices != (address,):
                self._waiting.remove(waiting)
                self._waiting.add(replace(waiting, devices=(address,)))
                queued.append(waiting)
        return [new for old in queued if (new := self._waiting.get(old.id))]

    def why_leave(self, tracker: Tracker) -> str:
        """Of a running job, if its user wants it off its device."""
        if tracker.task.id in self._to_hold:
            return "as asked"
        if self._to_move.get(tracker.task.id, tracker.device) == tracker.device:
            self._to_move.pop(tracker.task.id, None)
            return ""
        return "to move, as asked"
