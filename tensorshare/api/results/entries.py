"""What a report knows of each job, and the times that follow from it."""

import heapq
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tensorshare.api.results import time_left
from tensorshare.core.history import History
from tensorshare.core.lengths import Drift, Pace
from tensorshare.core.objective import Objective
from tensorshare.core.records import ENDED, ENDED_EARLY, DeviceInfo, Status
from tensorshare.runtime.store import JobRow, RunRow, Store

_UNLEARNED = Drift()


@dataclass(frozen=True)
class Entry:
    """What a report needs to know about one job.

    Attributes:
        submitted_s: When this attempt was queued, in seconds since the run was submitted.
        pace: How long the job's workload takes alone, if it has a profile.
        history: A function that returns the job's history, which is read only when it is wanted.
        objective: The job's latency objective, if it is a service.
        siblings_steps: The steps that the job's siblings have taken or shown, if any has.
        drift: How far earlier runs on this kind of device have strayed from their own estimates.
        reason: Why the job waits, if it is queued and the scheduler has judged it.
    """

    name: str
    max_slowdown: float
    steps: int | None
    attempt: int
    submitted_s: float
    pace: Pace | None
    status: Status
    history: Callable[[], History]
    objective: Objective | None = None
    workers: int = 1
    workload: str = ""
    siblings_steps: int | None = None
    drift: Drift = _UNLEARNED
    reason: str = ""
    priority: int = 0
    is_pruned: bool = False

    @property
    def expected_steps(self) -> int | None:
        """The job's declared or learned steps or, while it is on its way, the total that it shows."""
        return self.steps if self.status.state in ENDED else self.status.steps or self.steps

    @property
    def left_s(self) -> float | None:
        """The job's remaining time in seconds, or None if that is unknown.

        A queued job's is counted from its launch. Once a job has taken steps, it follows the job's pace
        so far, leaving suspensions out.
        """
        left = self._time_left()
        return left.seconds if left else None

    @property
    def left_error_s(self) -> float | None:
        """The error of `left_s` in either direction, which is meant to hold for nine runs in ten.

        It does not cover a new partner, or a job that stops early.
        """
        left = self._time_left() if self.status.steps_done else None
        return left.error_s if left else None

    def _time_left(self) -> time_left.TimeLeft | None:
        status = self.status
        if status.state in ENDED:
            return time_left.TimeLeft(0.0, None if status.remaining_error is None else 0.0)
        steps = self.expected_steps or self.siblings_steps
        if status.steps_done:
            return time_left.under_way(status, steps, self.pace, self.drift, self.max_slowdown)
        return time_left.before_first_step(status, steps, self.pace)

    def times(self) -> dict[str, float | None]:
        """Return `launch_s` and `end_s`, in seconds since the run was submitted.

        Both are None before the job's launch. For a running job, `end_s` is now.
        """
        status = self.status
        if status.queued_s is None:
            return {"launch_s": None, "end_s": None}
        end_s = self.submitted_s + (status.wait_s or 0.0) + (status.run_s or 0.0)
        return {"launch_s": self.submitted_s + status.queued_s, "end_s": end_s}

    def segments(self) -> Iterator[tuple[str, float, float]]:
        """Yield the address, the start and the end of each of the job's stays on a device."""
        for address, start_s, end_s in stays_of(self.status):
            yield address, self.submitted_s + start_s, self.submitted_s + end_s


def stays_of(status: Status) -> Sequence[tuple[str, float, float]]:
    """Return a job's segments, timed from its submission. Until it is suspended, each device has one."""
    if status.segments or status.queued_s is None:
        return status.segments
    end_s = (status.wait_s or 0.0) + (status.run_s or 0.0)
    return [(address, status.queued_s, end_s) for address in status.addresses]


def entries_of(store: Store, run: RunRow, rows: Sequence[JobRow]) -> list[Entry]:
    """Return an entry for each of a run's jobs."""
    paces, drift = (
        store.measurements.paces(run.devices[0].kind),
        store.measurements.drift(run.devices[0].kind),
    )
    likely_steps, reasons = _likely_steps(rows), store.waits.reasons()
    return [
        Entry(
            job.name,
            job.max_slowdown,
            # The supervisor may have dropped a learned length, so a job that is on its way speaks for it.
            None if job.steps_learned and job.status.on_device else job.steps,
            job.attempt,
            job.submitted_at - run.submitted_at,
            paces.get(job.workload),
            job.status,
            job.shared_history,
            job.options.get("objective"),
            job.options.get("workers", 1),
            job.workload,
            likely_steps.get(job.workload),
            drift,
            reasons.get(job.id, ""),
            job.options.get("priority", 0),
            bool(job.pruned),
        )
        for job in rows
    ]


def _likely_steps(rows: Sequence[JobRow]) -> dict[str, int]:
    """Return by workload the median steps of the jobs that are done, or have shown how many they take."""
    lengths: dict[str, list[int]] = {}
    for row in rows:
        status = row.status
        steps = status.steps_done if status.state == "done" else status.steps
        if steps and not (status.doubt or status.resumed or row.pruned or status.state in ENDED_EARLY):
            lengths.setdefault(row.workload, []).append(steps)
    return {workload: statistics.median_high(steps) for workload, steps in lengths.items()}


def run_left_s(entries: Sequence[Entry], devices: Sequence[DeviceInfo]) -> float | None:
    """Return the seconds until all jobs end, if the waiting ones take the places that come free in turn.

    The result is None if any job's remaining time is unknown.
    """
    busy: dict[str | None, list[float]] = {device.address: [] for device in devices}
    queued = []
    for entry in entries:
        if (left_s := entry.left_s) is None:
            return None
        if entry.status.state in ("queued", "suspended"):
            queued.append((left_s, entry.workers))
        elif entry.status.state == "running":
            for address in entry.status.addresses:
                busy.setdefault(address, []).append(left_s)
    running = [entry for entry in entries if entry.status.state == "running"]
    kinds = {(entry.workload, entry.workers) for entry in entries if entry.status.state not in ENDED}
    if running and kinds == {(running[0].workload, 1)}:  # In a sweep, each job takes a sibling's place.
        pace = statistics.fmean(entry.status.slowdown or 1.0 for entry in running)
        free_at = sorted(left_s for group in busy.values() for left_s in group or [0.0])
    else:
        pace, free_at = 1.0, sorted(max(group, default=0.0) for group in busy.values())
    for length_s, workers in queued:
        taken = [heapq.heappop(free_at) for _ in free_at[:workers]]
        for _ in taken:
            heapq.heappush(free_at, taken[-1] + pace * length_s)
    return max(free_at)


def likely_left_s(entries: Sequence[Entry]) -> float | None:
    """Return the seconds until all jobs end, if each takes as long as the done ones did, as many at once."""
    lengths = [entry.status.run_s or 0.0 for entry in entries if entry.status.state == "done"]
    if not lengths:
        return None
    length_s, statuses = statistics.fmean(lengths), [entry.status for entry in entries]
    free_at = sorted(max(0.0, length_s - (s.run_s or 0.0)) for s in statuses if s.state == "running") or [0.0]
    for status in (status for status in statuses if status.state in ("queued", "suspended")):
        heapq.heapreplace(free_at, free_at[0] + max(0.0, length_s - (status.run_s or 0.0)))
    return max(free_at)
