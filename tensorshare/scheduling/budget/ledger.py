"""One running job's account: the time that has passed, against the work that has been done."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tensorshare.core.budget import (
    ALLOWANCE_S,
    ALLOWANCE_STEPS,
    BASELINE_ERROR,
    REACTION_S,
    SWITCHING,
    Budget,
)
from tensorshare.scheduling.budget.checks import OVERDUE_CHECKS, PROFILE_WEIGHT_S, Checks, check_s
from tensorshare.scheduling.budget.step_time import StepTime, disagree, is_gap

# Time is "shared" while the job and its partners take steps, and "mixed" in any other company.
Mode = Literal["alone", "shared", "mixed", "paused"]

WARM_UP_S = 0.5
WARM_UP_STEPS = 3
# The solo and the shared step time forget old evidence over this many lengths of a check.
BASELINE_MEMORY, PAIR_MEMORY = 5, 20
# A stretch of many steps is timed even if the first of them began in other company.
MANY_STEPS, NEARLY_ALL = 8, 0.9
# A stretch between two polls is long if it exceeds both of these. Only a simulation leaves that long.
LONG_S, LONG_STEPS = 2.0, 30


class Rivalry(NamedTuple):
    """What was measured, over one stretch of time, of how the lab's other jobs held a job up.

    Attributes:
        core_wait: The share of the time for which they kept it waiting for a CPU core.
        device_use: The share of the time in which the device worked for it, or None if that is unknown.
    """

    core_wait: float = 0.0
    device_use: float | None = None


_UNMEASURED = Rivalry()


@dataclass
class Ledger:
    """The account of one segment of a job: how much time has passed, and how much work has been done.

    Work is measured in solo seconds. Steps beside a partner count at the solo step time, which is called the
    baseline. A check times the baseline again while the partners are paused. Time alone on the device, and
    time without steps, count second for second, less what `Rivalry` shows to have been lost.

    Attributes:
        planned_steps: The steps that were left when the segment began, or None if that is unknown.
        now: The time up to which the account has been booked.
        step_at: The time of the latest step.
        solo: The baseline.
        settled_s: The work whose value can no longer change.
        estimated_s: The part of `settled_s` that rests on the baseline.
        unsettled: The steps beside a partner since the last check. Their value moves with the baseline until
            the next check ends.
        company_s: The time since a partner last came or went.
        disturbed: True while another program uses the device, so that no step is timed.
        pending: The seconds spent in each mode since the latest step.
        pending_lost_s: The part of those, other than pauses, that was measured to be lost.
        put_back_s: The time for which the job was put back. It is booked as a pause, but is not lost.
        warm_up_s: The work that went into the first few steps, which may have compiled the model.
        step_delay: By how much company slowed the job's steps when that was last timed, less 1.
        step_use: The job's `device_use` at that time.
        throttle: Beside a service, the share of the time for which the job may run.
        own_baseline: True if the job's pace differs from its siblings', so that it has a profile of its own.
    """

    planned_steps: int | None = None
    first_step_at: float | None = None
    now: float = 0.0
    steps: int = 0
    step_at: float = 0.0
    solo: StepTime = field(default_factory=StepTime)
    # These are the job's step times in its present group: over all of that time, and lately.
    shared: StepTime = field(default_factory=StepTime)
    shared_lately: StepTime = field(default_factory=StepTime)
    settled_s: float = 0.0
    estimated_s: float = 0.0
    unsettled: StepTime = field(default_factory=StepTime)
    company_s: float = 0.0
    checks: Checks = field(default_factory=Checks)
    disturbed: bool = False
    pending: dict[str, float] = field(default_factory=dict)
    pending_lost_s: float = 0.0
    put_back_s: float = 0.0
    warm_up_s: float = 0.0
    step_delay: float = 0.0
    step_use: float | None = None
    throttle: float = 1.0
    own_baseline: bool = False

    def seed(self, step_s: float | None) -> None:
        """Start an empty baseline from a profile's step time. The profile may be old, so it weighs little."""
        if step_s and not self.solo.steps:
            self.solo = StepTime(PROFILE_WEIGHT_S / step_s, PROFILE_WEIGHT_S)

    def take_own_profile(self, step_s: float | None) -> None:
        """Take note that the job has just been profiled in this very run, which is as good as two checks."""
        self.seed(step_s)
        if self.own_baseline:  # Its pace in company may have differed only because it was still warming up.
            self.shared, self.shared_lately = StepTime(), StepTime()
        if not self.checks.contradicted:
            self.checks.agreed = max(2, self.checks.agreed)

    def advance(
        self,
        now: float,
        mode: Mode,
        steps: int,
        first_step_at: float,
        step_at: float,
        rivalry: Rivalry = _UNMEASURED,
    ) -> None:
        """Book the time up to `now`, all of which was spent in `mode`."""
        checks, lost_share = self.checks, self._lost_share(mode, rivalry)
        if self.first_step_at is None:
            self.first_step_at = self.now = self.step_at = first_step_at
            self.steps = 1
        self.company_s += now - self.now
        if mode == "alone":
            checks.alone_for_s += now - self.now
        else:
            checks.alone_for_s, checks.timed, checks.against_s = 0.0, StepTime(), self.solo.step_s
        if steps > self.steps and step_at > self.step_at:
            # This is how long the job had gone without a step at the last poll, not counting pauses.
            silent_s = self.now - self.step_at - self.pending.get("paused", 0.0)
            self._pass(step_at, mode, lost_share)
            # A job's last steps may be reported late. The time since then is not theirs.
            late = (self.now - step_at) / (self.now - self.step_at) if self.now > step_at else 0.0
            after = {name: seconds * late for name, seconds in self.pending.items() if late}
            self.pending = {name: seconds * (1 - late) for name, seconds in self.pending.items()}
            lost_after_s, self.pending_lost_s = self.pending_lost_s * late, self.pending_lost_s * (1 - late)
            self._book(steps - self.steps, step_at - self.step_at, silent_s, rivalry.device_use)
            self.steps, self.step_at, self.pending, self.pending_lost_s = steps, step_at, after, lost_after_s
            if steps <= WARM_UP_STEPS:
                self.warm_up_s = self._worked_s
        self._pass(now, mode, lost_share)
        if mode != "alone":  # A check that has begun stays due, though its own work lengthens the interval.
            checks.due = self.check_due_in_s <= 0
        checks.just_ended = mode == "alone" and not self.check_ends_in_s
        if checks.just_ended:
            self.solo = checks.end(self.solo)
            self._settle()

    def adopt_baseline(self, sibling: "Ledger", settle: bool) -> None:
        """Take over a sibling's baseline and the time of its next check.

        Args:
            settle: Whether the two are known to be alike, so that the work so far keeps this value for good.
        """
        self.solo = StepTime(sibling.solo.steps, sibling.solo.seconds)
        mine, theirs = self.checks, sibling.checks
        mine.agreed, mine.contradicted = theirs.agreed, theirs.contradicted
        if settle:
            self._settle()
        mine.unchecked_s = theirs.unchecked_s + sibling.unsettled.seconds - self.unsettled.seconds
        mine.due = self.check_due_in_s <= 0

    def drop_baseline(self) -> None:
        """Stop relying on the siblings' baseline. The job's own profile will take its place."""
        self.solo, self.own_baseline = StepTime(), True
        self.checks.agreed, self.checks.contradicted = 0, False

    def _settle(self) -> None:
        worth_s = self._unsettled_s()
        self.settled_s += worth_s
        self.estimated_s += worth_s
        self.unsettled, self.checks.unchecked_s = StepTime(), 0.0

    def _lost_share(self, mode: Mode, rivalry: Rivalry) -> float:
        """Return the share of a stretch that is lost, should it turn out to have no steps to go by.

        Company slows the job as it slowed its steps, in proportion to how much it now uses the device.
        """
        if mode in ("paused", "alone"):
            return rivalry.core_wait * (mode == "alone")
        delay, use = self.step_delay, rivalry.device_use
        if use is not None:
            # No job loses more than its turns on the device, for which `SWITCHING` allows one partner.
            delay = (
                min(delay * use / self.step_use, max(delay, SWITCHING))
                if self.step_use
                else delay * bool(use)
            )
        return max(rivalry.core_wait, delay / (1 + delay), 1 - self.throttle)

    def _pass(self, until: float, mode: Mode, lost_share: float) -> None:
        if until > self.now:
            self.pending[mode] = self.pending.get(mode, 0.0) + until - self.now
            self.pending_lost_s += lost_share * (until - self.now)
            self.now = until

    def _book(self, steps: int, seconds: float, silent_s: float, device_use: float | None) -> None:
        expected_s, awake_s = steps * self._usual_step_s, seconds - self.pending.get("paused", 0.0)
        gap = is_gap(awake_s, expected_s) or is_gap(silent_s, expected_s / steps)
        # With nothing to compare them with, the first steps may be all compilation.
        gap |= expected_s == math.inf and self.steps + steps <= WARM_UP_STEPS
        timed = self.warm and not self.disturbed and not gap
        only, timed_s = self._steady(steps, seconds)
        if only == "alone" or gap or self.pending.get("alone", 0.0) > expected_s:
            self.settled_s += self._pending_s()
        else:
            # A job works for some of a stretch that is booked as paused, in which it woke or fell asleep.
            self.unsettled.add(steps, max(awake_s, min(seconds, expected_s)))
        if timed and only == "alone" and (own_s := timed_s - self.pending_lost_s) > 0:
            self.solo.add(steps, own_s, BASELINE_MEMORY * check_s(self._length_s))
            self.checks.timed.add(steps, own_s)
        if timed and only == "shared":
            self.shared.add(steps, timed_s)
            self.shared_lately.add(steps, timed_s, PAIR_MEMORY * check_s(self._length_s))
            if slowdown := self.slowdown_at(self.shared_lately):
                self.step_delay, self.step_use = slowdown - 1, device_use

    def _steady(self, steps: int, seconds: float) -> tuple[str | None, float]:
        """Return the one mode in which these steps were taken, or None, and how long they took in it."""
        if len(self.pending) == 1:
            return next(iter(self.pending)), seconds
        mode = "alone" if self.pending.get("alone", 0.0) > self.pending.get("shared", 0.0) else "shared"
        stretch_s = self.pending.get(mode, 0.0)
        if stretch_s >= LONG_S:  # Any pause was over before this stretch began.
            seconds -= self.pending.get("paused", 0.0)
        return mode if steps >= MANY_STEPS and stretch_s >= NEARLY_ALL * seconds else None, seconds

    def _pending_s(self) -> float:
        return sum(self.pending.values()) - self.pending.get("paused", 0.0) - self.pending_lost_s

    def _unsettled_s(self) -> float:
        # The value is capped, because company never makes a job faster, whatever a stale baseline says.
        return min(self.unsettled.steps * (self.solo.step_s or 0.0), self.unsettled.seconds)

    def new_company(self, workloads: int = 1) -> None:
        """Begin to time the job in a changed group, whose other jobs have so many different workloads."""
        self.checks.spacing, self.throttle = workloads, 1.0
        self.shared, self.shared_lately, self.company_s = StepTime(), StepTime(), 0.0

    @property
    def _usual_step_s(self) -> float:
        return self.solo.step_s or self.unsettled.step_s or math.inf

    @property
    def _worked_s(self) -> float:
        """The work done so far or, while the job has no baseline, the most that it can be."""
        return self.done_s + (0.0 if self.solo.step_s else self.unsettled.seconds)

    @property
    def allowance_s(self) -> float:
        """The work that is surely left until the job has done too much to be put back."""
        if self.settled_s - self.warm_up_s > ALLOWANCE_S and self.steps >= ALLOWANCE_STEPS:
            return 0.0
        worked_s = self._worked_s
        step_s = self.solo.step_s or worked_s / max(1, self.steps - 1)
        # The job may have done more than its baseline says, and it works on until it hears the order.
        most_s = worked_s + BASELINE_ERROR * (self.estimated_s + self._unsettled_s()) + REACTION_S
        return max(0.0, ALLOWANCE_S + self.warm_up_s - most_s, (ALLOWANCE_STEPS - self.steps) * step_s)

    @property
    def least_allowance_s(self) -> float:
        """The allowance that would be left with no baseline, when all time in company may have been work."""
        return replace(self, solo=StepTime()).allowance_s

    @property
    def steady(self) -> bool:
        """Whether the job is past its warm-up, and not in a gap between steps."""
        silent_s = self.now - self.step_at - self.pending.get("paused", 0.0)
        return self.warm and not is_gap(silent_s, self._usual_step_s)

    @property
    def _length_s(self) -> float:
        """The length by which checks are spaced. It is 0 for a newcomer, which must be checked soon."""
        step_s = self.solo.step_s or 0.0
        return max(self.planned_steps or 0, self.steps) * step_s if self.steps * step_s > ALLOWANCE_S else 0.0

    @property
    def check_s(self) -> float:
        """How long the job must run alone to have its solo speed timed."""
        return check_s(self._length_s, self.solo.step_s or 0.0)

    @property
    def check_due_in_s(self) -> float:
        """How much longer the job can share before its next check is due. It is negative if that is late."""
        changed = disagree(self.shared_lately.step_s, self.shared.step_s)
        every_s = self.checks.interval_s(self._length_s, self.solo.step_s or 0.0, self.settled_s, changed)
        return every_s - self.unsettled.seconds - self.checks.unchecked_s

    @property
    def check_ends_in_s(self) -> float:
        """How much longer the job must run alone to finish a check, or infinity if it needs none."""
        if not (self.unsettled.steps and self.solo.step_s):
            return math.inf
        return self.checks.ends_in_s(self._length_s, self.solo.step_s)

    @property
    def baseline_due(self) -> bool:
        """Whether the job has shared for so long that its solo speed must be timed again."""
        return self.unsettled.steps > 0 and self.checks.due

    @property
    def baseline_overdue(self) -> bool:
        """Whether a check has been due for so long that the group must make room for one."""
        return self.baseline_due and self.check_due_in_s < -OVERDUE_CHECKS * self.check_s

    @property
    def elapsed_s(self) -> float:
        """The time since the first step, less that for which the job was put back."""
        return 0.0 if self.first_step_at is None else self.now - self.first_step_at - self.put_back_s

    @property
    def done_s(self) -> float:
        """The work done so far, in solo seconds, including the time since the latest step."""
        return self.settled_s + self._unsettled_s() + self._pending_s()

    @property
    def stepped_s(self) -> float:
        """The work done up to the latest step, in solo seconds."""
        return self.settled_s + self._unsettled_s()

    @property
    def warm(self) -> bool:
        """Whether the job is past its warm-up, so that its steps are worth timing."""
        return self.steps >= WARM_UP_STEPS and self.step_at - (self.first_step_at or 0.0) >= WARM_UP_S

    @property
    def slowdown(self) -> float | None:
        """The slowdown so far. It is None before the first step, or after sharing with no baseline."""
        if self.first_step_at is None or (self.unsettled.steps and not self.solo.steps):
            return None
        return max(1.0, self.elapsed_s / self.done_s) if self.done_s > 0 else 1.0

    def slowdown_at(self, pace: StepTime, least_s: float = 0.7) -> float | None:
        """Return `pace` over the baseline, or None if either is unknown or `pace` spans under `least_s`."""
        if pace.step_s is None or self.solo.step_s is None or pace.seconds < least_s:
            return None
        return max(1.0, pace.step_s / self.solo.step_s)

    def budget(self, limit: float) -> Budget:
        """Return the job's budget under a slowdown limit."""
        planned, step_s, remaining_s = self.planned_steps, self.solo.step_s, None
        # A job that runs past its stated length has an unknown one.
        if planned is not None and self.steps <= planned and step_s is not None:
            remaining_s = (planned - self.steps) * step_s
        unsettled_s = self._unsettled_s()
        done_s = self.settled_s + unsettled_s + self._pending_s()
        return Budget(limit, remaining_s, done_s, self.elapsed_s - done_s, self.estimated_s + unsettled_s)
