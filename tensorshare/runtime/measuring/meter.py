"""Times pairs on one device: one job alone, both together, then the other alone.

A job starts once and stays paused between its pairs, since start-up takes longer than a timing. The meter
is the policy of an engine of its own, in whose one group all but one or two jobs are paused.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorshare.core.device import Device, JobSample
from tensorshare.core.memory import Memory, check_memory
from tensorshare.core.queue import DryRun, Task
from tensorshare.core.records import Timing
from tensorshare.core.scheduling import ClusterView, Placement, Plan
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.scheduling.budget.checks import CHECK_STEPS
from tensorshare.scheduling.budget.ledger import WARM_UP_STEPS
from tensorshare.scheduling.budget.step_time import StepTime, is_gap
from tensorshare.scheduling.engine import Engine
from tensorshare.scheduling.engine.profiler import WARM_UP_S
from tensorshare.scheduling.engine.tracker import Tracker

SECONDS = 2.0  # A pair is timed together for this long, unless the user says otherwise.
ALONE_SHARE = 0.4  # Each job is timed alone for this share of the pair's time together.
# Timing waits this long after the running jobs change, while caches refill and prefetched batches run out.
SETTLE_S = 0.15
MOST_ALIVE = 32
TRIES = 3  # A pair gets this many tries if one of its jobs ends, or stops to validate.

# A copy is a workload and a number, which is 1 for the second job of a workload that is paired with itself,
# and otherwise 0.
Copy = tuple[str, int]


@dataclass(frozen=True)
class Subject:
    """What the meter needs of a workload's profile."""

    step_s: float
    startup_s: float
    memory_mib: float
    host_memory_mib: float | None = None

    @property
    def memory(self) -> Memory:
        """The workload's peak memory."""
        return Memory(self.memory_mib, self.host_memory_mib)


@dataclass(frozen=True)
class Failure:
    """Why a workload could not be timed.

    Attributes:
        reason: The words that follow the job's name in a sentence.
        crashed_as: The id of the workload's job if that failed, in which case its log may tell why.
    """

    workload: str
    reason: str
    crashed_as: int | None = None


class _Interrupted(Exception):
    """A job has cut the timing of a pair short. Unless that is `final`, the pair may be tried again."""

    def __init__(self, failure: Failure, final: bool) -> None:
        self.failure, self.final = failure, final


class _Disturbed(Exception):
    """Another program is using the device, so timings would mean nothing."""


class _OutOfTime(Exception):
    """The series has used up its budget of time."""


def takes_s(a: Subject, b: Subject, seconds: float) -> float:
    """Estimate the seconds that it takes to time a pair, once both jobs have started."""
    slowest_s = (CHECK_STEPS + 2) * max(a.step_s, b.step_s)
    return max(seconds, 2 * slowest_s) + 2 * max(ALONE_SHARE * seconds, slowest_s) + 6 * SETTLE_S


class Meter:
    """Times a series of pairs.

    Args:
        prepare: Makes the folder for a new job of a workload, and returns that job's id.
        tick: Waits a moment, and returns the time.
    """

    def __init__(
        self,
        device: Device,
        subjects: Mapping[str, Subject],
        prepare: Callable[[str], int],
        tick: Callable[[], float],
        seconds: float,
        timeout_s: float,
    ) -> None:
        self._info, self._subjects, self._prepare, self._tick = device.info, subjects, prepare, tick
        self._seconds, self._timeout_s = seconds, timeout_s
        self._engine = Engine(self, SlowdownPredictor())
        self._engine.add_device(device)
        self._latest: dict[Copy, int] = {}  # This has the id of each copy's latest job, alive or not.
        self._trackers: dict[int, Tracker] = {}
        self._unpaused: set[int] = set()
        self._now, self._deadline = 0.0, math.inf

    def decide(self, view: ClusterView) -> Plan:
        """Start whatever waits, and pause every job but those that are being timed."""
        jobs = [*view.waiting, *(job.task for device in view.devices for job in device.jobs)]
        plan = {job.id: Placement(self._info.address, paused=job.id not in self._unpaused) for job in jobs}
        return plan if view.devices else {}

    @property
    def _alive(self) -> list[Copy]:
        return [
            copy
            for copy, job in self._latest.items()
            if job in self._engine.running or self._engine.waiting.get(job)
        ]

    def _sample(self, copy: Copy) -> JobSample:
        tracker = self._trackers.get(self._latest[copy])
        return tracker.sample if tracker else JobSample()

    def measure(self, pairs: Sequence[tuple[str, str]], budget_s: float) -> Iterator[list[Timing] | Failure]:
        """Time pairs of workloads in the order given, and yield each pair's two timings or a failure.

        A pair is skipped if the rest of the budget would not cover it, or if one of its workloads has failed.
        """
        self._poll()
        self._deadline = self._now + budget_s
        queue = [((a, 0), (b, int(a == b))) for a, b in pairs]
        try:
            while queue:
                copies = queue.pop(0)
                if self._now + self._cost_s(copies) > self._deadline:
                    continue
                outcome = self._attempt(copies, queue)
                if isinstance(outcome, Failure):
                    queue = [pair for pair in queue if outcome.workload not in (pair[0][0], pair[1][0])]
                yield outcome
        except _OutOfTime:
            pass
        except _Disturbed:
            yield Failure(copies[0][0], "was disturbed by another program on the device, so timing stopped")
        finally:
            self._deadline = math.inf
            self._end(self._alive)

    def _cost_s(self, copies: tuple[Copy, Copy]) -> float:
        starting = [self._subjects[copy[0]] for copy in copies if copy not in self._alive]
        a, b = (self._subjects[workload] for workload, _ in copies)
        return sum(s.startup_s + WARM_UP_S for s in starting) + takes_s(a, b, self._seconds)

    def _attempt(
        self, copies: tuple[Copy, Copy], later: Sequence[tuple[Copy, Copy]]
    ) -> list[Timing] | Failure:
        for tries_left in reversed(range(TRIES)):
            try:
                self._free_memory(copies, later)
                for copy in copies:
                    if copy not in self._alive:
                        self._start(copy)
                return self._time_pair(*copies)
            except _Interrupted as interruption:
                if interruption.final or not tries_left:
                    return interruption.failure
                self._end(copies)  # Both start afresh, or the two might take turns at ending.
        raise AssertionError

    def _free_memory(self, copies: tuple[Copy, Copy], later: Sequence[tuple[Copy, Copy]]) -> None:
        """End paused jobs, which keep their memory, so that this pair fits.

        The jobs that no later pair needs always end. After them, those that are needed last end first.
        """
        next_use = {copy: at for at, pair in reversed(list(enumerate([copies, *later]))) for copy in pair}
        self._end([copy for copy in self._alive if copy not in next_use])
        while spare := [copy for copy in self._alive if copy not in copies]:
            kept = [*copies, *spare]
            needs = [self._subjects[workload].memory for workload, _ in kept]
            if (
                len(kept) <= MOST_ALIVE
                and check_memory(needs, self._engine.polled[self._info.address].free).fits
            ):
                return
            self._end([max(spare, key=next_use.__getitem__)])

    def _start(self, copy: Copy) -> None:
        self._run_only([])
        job = self._latest[copy] = self._prepare(workload := copy[0])
        dry_run = DryRun(self._seconds, self._timeout_s, meter=True)
        self._engine.submit(
            Task(
                job,
                workload,
                workload,
                math.inf,
                None,
                (self._info.address,),
                "",
                dry_run=dry_run,
                max_jobs_per_device=MOST_ALIVE,
            )
        )
        self._unpaused = {job}
        self._watch([copy], WARM_UP_S, WARM_UP_STEPS)

    def _time_pair(self, a: Copy, b: Copy) -> list[Timing]:
        [a_alone_s] = self._step_s([a], ALONE_SHARE * self._seconds)
        together_s = self._step_s([a, b], self._seconds)
        [b_alone_s] = self._step_s([b], ALONE_SHARE * self._seconds)
        return [
            Timing(self._info.kind, job[0], partner[0], max(1.0, shared_s / alone_s), self._seconds)
            for job, partner, shared_s, alone_s in zip(
                (a, b), (b, a), together_s, (a_alone_s, b_alone_s), strict=True
            )
        ]

    def _step_s(self, copies: Sequence[Copy], seconds: float) -> list[float]:
        """Run only these jobs, and return each one's mean step time. A stretch with a gap is timed again."""
        self._run_only(copies)
        for _ in range(TRIES):
            self._watch(copies, SETTLE_S, 1)
            before = [self._sample(copy) for copy in copies]
            stalled = self._watch(copies, seconds, CHECK_STEPS)
            if stalled is None:
                after = [self._sample(copy) for copy in copies]
                return [
                    StepTime(end.steps - start.steps, (end.step_at or 0.0) - (start.step_at or 0.0)).step_s
                    or 0.0
                    for start, end in zip(before, after, strict=True)
                ]
        assert stalled is not None
        raise _Interrupted(Failure(stalled[0], "kept stopping between its steps"), final=True)

    def _watch(self, copies: Sequence[Copy], seconds: float, steps: int) -> Copy | None:
        """Wait until each job has stepped for `seconds` and taken `steps`. Return one with a gap, if any."""
        began, stalled = self._now, None
        first = {copy: self._sample(copy).steps for copy in copies}
        while True:
            self._poll()
            if self._engine.polled[self._info.address].disturbed:
                raise _Disturbed
            done = True
            for copy in copies:
                sample, job = self._sample(copy), self._latest[copy]
                silent_s = self._now - max(began, sample.step_at or began)
                if sample.doubt:
                    raise _Interrupted(Failure(copy[0], sample.doubt.reason), final=True)
                if sample.exit:
                    if sample.exit.code == 0:
                        raise _Interrupted(Failure(copy[0], "ends too soon to be timed"), final=False)
                    raise _Interrupted(Failure(copy[0], sample.exit.explained, job), final=True)
                if silent_s > self._timeout_s:
                    raise _Interrupted(Failure(copy[0], f"took no step for {silent_s:.0f} s"), final=True)
                if is_gap(silent_s, len(copies) * self._subjects[copy[0]].step_s):
                    stalled = copy
                since = max(began, sample.first_step_at or math.inf)
                done &= sample.steps >= first[copy] + steps and self._now >= since + seconds
            if done:
                return stalled

    def _run_only(self, copies: Sequence[Copy]) -> None:
        """Let only these jobs run. They go on once all of the others stand still."""
        wanted = {self._latest[copy] for copy in copies}
        self._unpaused &= wanted
        while not all(
            t.paused and t.sample.standing_still
            for job, t in self._engine.running.items()
            if job not in wanted
        ):
            self._poll()
        self._unpaused = wanted

    def _end(self, copies: Sequence[Copy]) -> None:
        for copy in self._latest.keys() & copies:
            self._engine.cancel(self._latest[copy], self._now)
        while not set(copies).isdisjoint(self._alive):
            self._poll()

    def _poll(self) -> None:
        self._now = self._tick()
        self._engine.step(self._now)
        self._trackers |= self._engine.running
        if self._now > self._deadline:
            raise _OutOfTime
