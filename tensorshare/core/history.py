"""A job's figures over time, in a fixed space however long it runs."""

from dataclasses import dataclass, field

from tensorshare.core.records import Status

MOST_POINTS = 128


@dataclass
class History:
    """A job's projected slowdown over time, with one point for each interval of `width_s`.

    When there are too many points, the intervals double. A point holds three figures: when its interval was
    last sampled, the highest slowdown in it, and the time paused by then.
    """

    width_s: float = 0.5
    points: list[list[float]] = field(default_factory=list)

    def add(self, status: Status) -> None:
        """Record a job's present status, unless it has no projected slowdown."""
        if status.projected_slowdown is None:
            return
        at_s = (status.wait_s or 0.0) + (status.run_s or 0.0)  # This is the time since the job was submitted.
        self._append([round(at_s, 2), round(status.projected_slowdown, 4), round(status.paused_s, 2)])
        while len(self.points) > MOST_POINTS:
            earlier, self.points, self.width_s = self.points, [], 2 * self.width_s
            for point in earlier:
                self._append(point)

    def _append(self, point: list[float]) -> None:
        # The first point stays as it is, since it says when the history begins.
        if len(self.points) > 1 and self.points[-1][0] // self.width_s == point[0] // self.width_s:
            point = list(map(max, self.points.pop(), point))
        self.points.append(point)
