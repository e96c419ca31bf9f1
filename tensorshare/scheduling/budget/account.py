"""A job's work and lost time over all of its segments, each of which has a ledger of its own."""

from dataclasses import dataclass, field

from tensorshare.core.budget import PROFILE_ERROR, Budget, RemainingTime
from tensorshare.core.device import JobSample
from tensorshare.core.records import SuspendMethod
from tensorshare.scheduling.budget.course import Course
from tensorshare.scheduling.budget.ledger import Ledger
from tensorshare.scheduling.budget.step_time import RunningStepTime


@dataclass
class RunHistory:
    """A job's earlier segments. A segment lasts from a start or a resumption to a suspension or the end.

    Attributes:
        done_s: The work done, in solo seconds.
        lost_s: The time from the job's very first step until the first of this segment, less `done_s`.
        suspended_s: The part of `lost_s` that lay between segments.
        waited_s: The part of `suspended_s` in which the job had no device.
        moving: True while a job that was put back is on its way to another device. It is still waiting.
        moved_s: The time that such moves have taken, which is no part of `lost_s`.
        method: How the job was last suspended.
        segments: For each device of each segment, its address and the times since the job was submitted.
    """

    suspensions: int = 0
    steps: int = 0
    done_s: float = 0.0
    lost_s: float = 0.0
    suspended_s: float = 0.0
    waited_s: float = 0.0
    moving: bool = False
    moved_s: float = 0.0
    step_s: float | None = None
    method: SuspendMethod = ""
    segments: list[tuple[str, float, float]] = field(default_factory=list)

    def add_suspended(self, seconds: float) -> None:
        """Book time that went into a suspension."""
        if self.moving:
            self.moved_s += seconds
            return
        self.lost_s += seconds
        self.suspended_s += seconds


@dataclass
class Account:
    """A job's present segment, and its earlier ones. Each is timed afresh, as devices differ in speed.

    Attributes:
        step_time: The segment's mean step with its gaps, from which a policy is told the time left.
        course: The segment's steps over time, from which the user is told the time left.
    """

    ledger: Ledger = field(default_factory=Ledger)
    step_time: RunningStepTime = field(default_factory=RunningStepTime)
    course: Course = field(default_factory=Course)
    history: RunHistory = field(default_factory=RunHistory)

    @property
    def steps(self) -> int:
        """The steps that the job has taken, in all of its segments."""
        return self.history.steps + self.ledger.steps

    def expect(self, steps: int | None) -> None:
        """Set the steps that the job is to take in all. None says that they are unknown."""
        self.ledger.planned_steps = steps and steps - self.history.steps

    def book_startup(self, sample: JobSample, seconds: float) -> None:
        """Book a segment's start-up. After a suspension it counts as lost, as do steps that are redone."""
        history = self.history
        if history.suspensions and history.steps:
            history.add_suspended(seconds)
        history.moving &= sample.first_step_at is None
        if sample.steps_before is not None:
            redone = history.steps - sample.steps_before
            redone_s = min(max(0, redone) * (history.step_s or 0.0), history.done_s)
            history.done_s, history.lost_s = history.done_s - redone_s, history.lost_s + redone_s
            self._add_earlier_steps(-redone)

    def _add_earlier_steps(self, steps: int) -> None:
        self.history.steps += steps
        if self.ledger.planned_steps is not None:
            self.ledger.planned_steps -= steps

    def observe_steps(self, shown_total: int | None) -> None:
        """Time the steps that the ledger has just booked. `shown_total` is the job's own figure, if any."""
        ledger = self.ledger
        if ledger.warm:
            steps, work_s = ledger.steps, ledger.stepped_s
            self.step_time.observe(steps, work_s)
            self.course.observe(steps, work_s, ledger.planned_steps or shown_total)

    def end_segment(self, method: SuspendMethod) -> float | None:
        """Close a segment that was suspended. Return the time since its last step, which is lost."""
        history, ledger, save_s = self.history, self.ledger, None
        if ledger.first_step_at is not None:
            # A job that was put back has stood still since its last step, which is booked already.
            asleep_s = min(ledger.put_back_s, ledger.pending.get("paused", 0.0)) * history.moving
            save_s = ledger.now - ledger.step_at - asleep_s
            history.add_suspended(save_s)
            history.lost_s += max(0.0, ledger.elapsed_s - save_s - ledger.stepped_s)
        history.suspensions += 1
        history.done_s += ledger.stepped_s
        history.step_s = self.step_time.step_s or ledger.solo.step_s or history.step_s
        history.method = method
        self.ledger = Ledger(ledger.planned_steps, own_baseline=ledger.own_baseline)
        self._add_earlier_steps(ledger.steps)
        return save_s

    def begin_segment(self) -> None:
        """Drop the last segment's pace, which has told the time left while the job was suspended."""
        self.step_time, self.course = RunningStepTime(), Course()

    def budget(self, limit: float) -> Budget:
        """Return the job's budget under a slowdown limit, over all of its segments."""
        ledger, history = self.ledger, self.history
        budget = ledger.budget(limit)
        if not history.suspensions:
            return budget
        remaining_s, steps = budget.remaining_s, ledger.planned_steps
        if ledger.solo.step_s is None and history.step_s and steps and steps >= ledger.steps:
            remaining_s = (steps - ledger.steps) * history.step_s
        done_s, lost_s = budget.done_s + history.done_s, budget.lost_s + history.lost_s
        return budget._replace(remaining_s=remaining_s, done_s=done_s, lost_s=lost_s)

    def remaining(self, budget: Budget) -> RemainingTime | None:
        """Return the time left that a policy is told, given the job's present budget."""
        if budget.remaining_s is None:
            return None
        if self.step_time.step_s is None:
            return RemainingTime(budget.remaining_s, PROFILE_ERROR)
        steps = (self.ledger.planned_steps or 0) - self.ledger.steps
        return RemainingTime(steps * self.step_time.step_s, self.step_time.error)

    def time_left(self, budget: Budget, shown_total: int | None) -> RemainingTime | None:
        """Return the time left that the user is told. No limit rests on it, so a shown total will do."""
        done = self.ledger.steps
        steps = next((n for n in (self.ledger.planned_steps, shown_total) if n and n >= done), None)
        if not (steps and done):
            return self.remaining(budget)
        step_s = self.ledger.solo.step_s or self.history.step_s
        untimed = RemainingTime((steps - done) * step_s, PROFILE_ERROR) if step_s else None
        return self.course.remaining(steps - done) or untimed
