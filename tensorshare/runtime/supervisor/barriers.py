"""Holds jobs at the barriers of their list of commands, without comparing every pair of jobs."""

from collections import Counter
from heapq import heappop, heappush

from tensorshare.core.stages import Stage


class Barriers:
    """The open jobs of one list of commands in one run, and those of them that have yet to pass a barrier."""

    def __init__(self) -> None:
        self._until: dict[str, int] = {}  # By name, this has `Stage.until` of each open job that has one.
        self._open = Counter[int]()  # This counts those jobs by that number.
        self._closed: list[int] = []  # This is a heap of the counter's keys.
        self._held: list[tuple[int, int]] = []  # This is a heap of each held job's number and id.

    def add(self, name: str, stage: Stage) -> None:
        """Count a job as open. A retry carries on in the place of its earlier attempt."""
        if stage.until is not None and name not in self._until:
            if stage.until not in self._open:
                heappush(self._closed, stage.until)
            self._until[name] = stage.until
            self._open[stage.until] += 1

    def hold(self, job: int, stage: Stage) -> bool:
        """Hold a job if it must wait, and tell whether it must."""
        if must_wait := self._is_closed(stage.number):
            heappush(self._held, (stage.number, job))
        return must_wait

    def end(self, name: str) -> list[int]:
        """Count a job as ended, and return the ids of the jobs that need wait no longer."""
        if name in self._until:
            self._open[self._until.pop(name)] -= 1
        while self._closed and not self._open[self._closed[0]]:
            del self._open[heappop(self._closed)]
        released = []
        while self._held and not self._is_closed(self._held[0][0]):
            released.append(heappop(self._held)[1])
        return released

    def _is_closed(self, number: int) -> bool:
        return bool(self._closed) and self._closed[0] <= number
