"""Times pairs on one device: one job alone, both together, then the other alone.

A job starts once and stays paused between its pairs, since start-up takes longer than a timing.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorshare.budget.ledger import CHECK_STEPS, WARM_UP_STEPS, is_gap
from tensorshare.core.budget import reserved_mib
from tensorshare.core.queue import Task
from tensorshare.core.records import Timing
from tensorshare.core.scheduling import Device, JobSample
from tensorshare.engine.profiler import WARM_UP_S

SECONDS = 2.0  # together, unless the user says otherwise
ALONE_SHARE = 0.4  # of that, for each job's solo speed
SETTLE_S = 0.15  # after a change of company: caches refill, and prefetched batches run out
MOST_ALIVE = 32
TRIES = 3  # of a pair in which a job ends, or stops to validate

Seat = tuple[str, int]  # a workload, and 1 for the second copy of one that is paired with itself


@dataclass(frozen=True)
class Subject:
    """What the meter needs of a workload's profile."""

    step_s: float
    startup_s: float
    memory_mib: float


@dataclass(frozen=True)
class Failure:
    workload: str
    reason: str
    crashed_as: int | None = None  # the task, if it failed and its log may tell why


class _Interrupted(Exception):
    def __init__(self, failure: Failure, final: bool) -> None:
        self.failure, self.final = failure, final


class _Disturbed(Exception):
    pass


class _OutOfTime(Exception):
    pass


def takes_s(a: Subject, b: Subject, seconds: float) -> float:
    """About how long a pair takes to time, once both jobs have started."""
    slowest_s = (CHECK_STEPS + 2) * max(a.step_s, b.step_s)
    return max(seconds, 2 * slowest_s) + 2 * max(ALONE_SHARE * seconds, slowest_s) + 6 * SETTLE_S


class Meter:
    """`prepare` makes a task of a workload. `tick` waits a moment and returns the time."""

    def __init__(
        self,
        device: Device,
        subjects: Mapping[str, Subject],
        prepare: Callable[[str], Task],
        tick: Callable[[], float],
        seconds: float,
        timeout_s: float,
    ) -> None:
        self._device, self._subjects, self._prepare, self._tick = device, subjects, prepare, tick
        self._seconds, self._timeout_s = seconds, timeout_s
        self._alive: dict[Seat, int] = {}
        self._latest: dict[Seat, int] = {}  # alive or not
        self._running: set[int] = set()
        self._samples: dict[int, JobSample] = {}
        self._memory_mib: float | None = None
        self._now, self._deadline, self._disturbed = 0.0, math.inf, False

    def measure(self, pairs: Sequence[tuple[str, str]], budget_s: float) -> Iterator[list[Timing] | Failure]:
        """In the order given, passing over any pair that the rest of the budget would not cover."""
        self._poll()
        self._deadline = self._now + budget_s
        queue = [((a, 0), (b, int(a == b))) for a, b in pairs]
        try:
            while queue:
                seats = queue.pop(0)
                if self._now + self._cost_s(seats) > self._deadline:
                    continue
                outcome = self._attempt(seats, queue)
                if isinstance(outcome, Failure):
                    queue = [pair for pair in queue if outcome.workload not in (pair[0][0], pair[1][0])]
                yield outcome
        except _OutOfTime:
            pass
        except _Disturbed:
            yield Failure(seats[0][0], "was disturbed by another program on the device, so timing stopped")
        finally:
            self._deadline = math.inf
            self._end(list(self._alive))

    def _cost_s(self, seats: tuple[Seat, Seat]) -> float:
        starting = [self._subjects[seat[0]] for seat in seats if seat not in self._alive]
        a, b = (self._subjects[workload] for workload, _ in seats)
        return sum(s.startup_s + WARM_UP_S for s in starting) + takes_s(a, b, self._seconds)

    def _attempt(
        self, seats: tuple[Seat, Seat], later: Sequence[tuple[Seat, Seat]]
    ) -> list[Timing] | Failure:
        for tries_left in reversed(range(TRIES)):
            try:
                self._make_room(seats, later)
                for seat in seats:
                    if seat not in self._alive:
                        self._start(seat)
                return self._time_pair(*seats)
            except _Interrupted as interruption:
                if interruption.final or not tries_left:
                    return interruption.failure
                self._end(seats)  # or the two might take turns at ending
        raise AssertionError

    def _make_room(self, seats: tuple[Seat, Seat], later: Sequence[tuple[Seat, Seat]]) -> None:
        """Paused jobs keep their memory. End those that are done with, then those needed last."""
        next_use = {seat: at for at, pair in reversed(list(enumerate([seats, *later]))) for seat in pair}
        self._end([seat for seat in self._alive if seat not in next_use])
        while spare := [seat for seat in self._alive if seat not in seats]:
            kept = [*seats, *spare]
            needed_mib = reserved_mib(*(self._subjects[workload].memory_mib for workload, _ in kept))
            if len(kept) <= MOST_ALIVE and needed_mib <= (self._memory_mib or 0.0):
                return
            self._end([max(spare, key=next_use.__getitem__)])

    def _start(self, seat: Seat) -> None:
        self._run_only([])
        task = self._prepare(seat[0])
        self._device.start(task, self._now)
        self._alive[seat] = self._latest[seat] = task.id
        self._samples[task.id] = JobSample()
        self._running.add(task.id)
        self._watch([seat], WARM_UP_S, WARM_UP_STEPS)

    def _time_pair(self, a: Seat, b: Seat) -> list[Timing]:
        [a_alone_s] = self._step_s([a], ALONE_SHARE * self._seconds)
        together_s = self._step_s([a, b], self._seconds)
        [b_alone_s] = self._step_s([b], ALONE_SHARE * self._seconds)
        return [
            Timing(self._device.info.kind, job[0], partner[0], max(1.0, shared_s / alone_s), self._seconds)
            for job, partner, shared_s, alone_s in zip(
                (a, b), (b, a), together_s, (a_alone_s, b_alone_s), strict=True
            )
        ]

    def _step_s(self, seats: Sequence[Seat], seconds: float) -> list[float]:
        """Each job's mean step time, with only these running. A stretch with a gap in it is timed again."""
        self._run_only(seats)
        for _ in range(TRIES):
            self._watch(seats, SETTLE_S, 1)
            before = [self._samples[self._latest[seat]] for seat in seats]
            stalled = self._watch(seats, seconds, CHECK_STEPS)
            if stalled is None:
                after = [self._samples[self._latest[seat]] for seat in seats]
                return [
                    ((end.step_at or 0.0) - (start.step_at or 0.0)) / (end.steps - start.steps)
                    for start, end in zip(before, after, strict=True)
                ]
        assert stalled is not None
        raise _Interrupted(Failure(stalled[0], "kept stopping between its steps"), final=True)

    def _watch(self, seats: Sequence[Seat], seconds: float, steps: int) -> Seat | None:
        """Wait until each has stepped for `seconds` and taken `steps`. Returns one that had a gap, if any."""
        jobs = {seat: self._latest[seat] for seat in seats}
        began, stalled = self._now, None
        first = {seat: self._samples[job].steps for seat, job in jobs.items()}
        while True:
            self._poll()
            if self._disturbed:
                raise _Disturbed
            done = True
            for seat, job in jobs.items():
                sample = self._samples[job]
                silent_s = self._now - max(began, sample.step_at or began)
                if sample.doubt:
                    raise _Interrupted(Failure(seat[0], sample.doubt.reason), final=True)
                if sample.exit:
                    if sample.exit.code == 0:
                        raise _Interrupted(Failure(seat[0], "ends too soon to be timed"), final=False)
                    raise _Interrupted(Failure(seat[0], sample.exit.explained, job), final=True)
                if silent_s > self._timeout_s:
                    raise _Interrupted(Failure(seat[0], f"took no step for {silent_s:.0f} s"), final=True)
                if is_gap(silent_s, len(seats) * self._subjects[seat[0]].step_s):
                    stalled = seat
                since = max(began, sample.first_step_at or math.inf)
                done &= sample.steps >= first[seat] + steps and self._now >= since + seconds
            if done:
                return stalled

    def _run_only(self, seats: Sequence[Seat]) -> None:
        wanted = {self._latest[seat] for seat in seats}
        pausing, self._running = self._running - wanted, self._running & wanted
        for job in pausing:
            self._device.set_paused(job, True, self._now)
        while not all(self._samples[job].held or self._samples[job].exit for job in pausing):
            self._poll()
        for job in wanted.intersection(self._alive.values()) - self._running:
            self._device.set_paused(job, False, self._now)
            self._running.add(job)

    def _end(self, seats: Sequence[Seat]) -> None:
        jobs = [self._alive[seat] for seat in seats if seat in self._alive]
        for job in jobs:
            self._device.stop(job, self._now, abruptly=True)
        while not all(self._samples[job].exit for job in jobs):
            self._poll()

    def _poll(self) -> None:
        self._now = self._tick()
        sample = self._device.poll(self._now)
        self._samples |= sample.jobs
        self._memory_mib, self._disturbed = sample.memory_mib, sample.disturbed
        self._alive = {seat: job for seat, job in self._alive.items() if not self._samples[job].exit}
        self._running &= set(self._alive.values())
        if self._now > self._deadline:
            raise _OutOfTime
