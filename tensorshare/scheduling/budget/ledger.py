"""One running job's account: the time that has passed, against the work that has been done."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tensorshare.core.budget import ALLOWANCE_S, ALLOWANCE_STEPS, SWITCHING, Budget
from tensorshare.scheduling.budget.step_time import StepTime, is_gap

# Time is "shared" while the job and its partners take steps, and "mixed" in any other company.
Mode = Literal["alone", "shared", "mixed", "paused"]

WARM_UP_S = 0.5
WARM_UP_STEPS = 3
# Solo speed drifts, so a "check" times the job alone again for CHECK_S. That costs the partner a pause, so
# the interval grows while checks agree with the baseline, and starts over when one does not.
CHECK_S = 0.4
CHECK_STEPS = 4
CHECK_EVERY_S = (1.0, 7.0, 15.0, 30.0)
# Past its allowance, a long job has fewer checks, and longer ones: these shares of its length, if that is
# more. Once a check has disagreed, the short intervals apply until three in a row agree.
CHECK_SHARE, LONGEST_CHECK_S = 0.003, 60.0
CHECK_FIRST_SHARE, CHECK_LATER_SHARE = 0.08, 0.5
AGREES_WITHIN = 0.15
# A profile weighs as much as steps of this length, unless the first check differs from it by over this share.
PROFILE_WEIGHT_S, PROFILE_HOLDS_WITHIN = 2 * CHECK_S, 0.05
OVERDUE_CHECKS = 75  # A check is overdue once it has been due for this many times its own length.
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


def disagree(step_s: float | None, other_s: float | None, within: float = AGREES_WITHIN) -> bool:
    """Tell whether two timings are both known, and too far apart to be of the same thing."""
    return bool(step_s and other_s and abs(math.log(step_s / other_s)) > within)


@dataclass
class Ledger:
    """The account of one segment of a job: how much time has passed, and how much work has been done.

    Work is measured in solo seconds. Steps beside a partner count at the solo step time, which is called the
    baseline. A check times the baseline again while the partners are paused. Time alone on the device, and
    time without steps, count second for second, less what `Rivalry` shows to have been lost.

    Attributes:
        planned_steps: The steps that the job is expected to take. They set how often it is checked.
        now: The time up to which the account has been booked.
        step_at: The time of the latest step.
        solo: The baseline.
        settled_s: The work whose value can no longer change.
        estimated_s: The part of `settled_s` that rests on the baseline.
        unsettled: The steps beside a partner since the last check. Their value moves with the baseline until
            the next check ends.
        alone_for_s: How long the job has run alone without a break.
        company_s: The time since a partner last came or went.
        agreed_checks: How many checks in a row have agreed with the baseline.
        contradicted: True if any check so far has disagreed with the baseline.
        check: The steps that were timed since the job last had company.
        checked_against_s: The baseline as it was before the steps in `check`.
        disturbed: True while another program uses the device, so that no step is timed.
        pending: The seconds spent in each mode since the latest step.
        pending_lost_s: The part of those, other than pauses, that was measured to be lost.
        put_back_s: The time for which the job was put back. It is booked as a pause, but is not lost.
        warm_up_s: The work that went into the first few steps, which may have compiled the model.
        step_delay: By how much company slowed the job's steps when that was last timed, less 1.
        step_use: The job's `device_use` at that time.
        throttle: Beside a service, the share of the time for which the job may run.
        check_spacing: How many times further apart checks are than in a pair, since each pauses more jobs.
        unchecked_s: What to add to the time in `unsettled` to get the age of a baseline from a sibling.
        own_baseline: True if the job's pace differs from its siblings', so that it has a profile of its own.
        just_checked: True if a check ended in the latest call of `advance`.
    """

    planned_steps: int = 0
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
    alone_for_s: float = 0.0
    company_s: float = 0.0
    agreed_checks: int = 0
    contradicted: bool = False
    check: StepTime = field(default_factory=StepTime)
    checked_against_s: float | None = None
    disturbed: bool = False
    pending: dict[str, float] = field(default_factory=dict)
    pending_lost_s: float = 0.0
    put_back_s: float = 0.0
    warm_up_s: float = 0.0
    step_delay: float = 0.0
    step_use: float | None = None
    throttle: float = 1.0
    check_spacing: int = 1
    unchecked_s: float = 0.0
    own_baseline: bool = False
    check_due: bool = False
    just_checked: bool = False

    def seed(self, step_s: float | None) -> None:
        """Start an empty baseline from a profile's step time. The profile may be old, so it weighs little."""
        if step_s and not self.solo.steps:
            self.solo = StepTime(PROFILE_WEIGHT_S / step_s, PROFILE_WEIGHT_S)

    def take_own_profile(self, step_s: float | None) -> None:
        """Take note that the job has just been profiled in this very run, which is as good as two checks."""
        self.seed(step_s)
        if self.own_baseline:  # Its pace in company may have differed only because it was still warming up.
            self.shared, self.shared_lately = StepTime(), StepTime()
        if not self.contradicted:
            self.agreed_checks = max(2, self.agreed_checks)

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
        lost_share = self._lost_share(mode, rivalry)
        if self.first_step_at is None:
            self.first_step_at = self.now = self.step_at = first_step_at
            self.steps = 1
        self.company_s += now - self.now
        if mode == "alone":
            self.alone_for_s += now - self.now
        else:
            self.alone_for_s, self.check, self.checked_against_s = 0.0, StepTime(), self.solo.step_s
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
            self.check_due = not self.check_due_in_s
        self.just_checked = mode == "alone" and not self.check_ends_in_s
        if self.just_checked:
            self._end_check()

    def adopt_baseline(self, sibling: "Ledger", settle: bool) -> None:
        """Take over a sibling's baseline and the time of its next check.

        Args:
            settle: Whether the two are known to be alike, so that the work so far keeps this value for good.
        """
        self.solo = StepTime(sibling.solo.steps, sibling.solo.seconds)
        self.agreed_checks, self.contradicted = sibling.agreed_checks, sibling.contradicted
        if settle:
            self._settle()
        self.unchecked_s = sibling.unchecked_s + sibling.unsettled.seconds - self.unsettled.seconds
        self.check_due = not self.check_due_in_s

    def drop_baseline(self) -> None:
        """Stop relying on the siblings' baseline. The job's own profile will take its place."""
        self.solo, self.own_baseline, self.agreed_checks, self.contradicted = StepTime(), True, 0, False

    def _end_check(self) -> None:
        timed_s, expected_s = self.check.step_s, self.checked_against_s
        # A short job has too few checks to wear down a stale profile, so the first one overrules it.
        stale_profile = (
            not (self.agreed_checks or self.contradicted)
            and self.check.seconds / 2 < self.solo.seconds - self.check.seconds <= PROFILE_WEIGHT_S
            and disagree(timed_s, expected_s, PROFILE_HOLDS_WITHIN)
        )
        contradicts = disagree(timed_s, expected_s)
        if expected_s and (contradicts or stale_profile):
            old_s = self.check.seconds / 2  # The old evidence keeps only half the weight of the new.
            self.solo = StepTime(self.check.steps + old_s / expected_s, self.check.seconds + old_s)
        self.agreed_checks = 0 if contradicts else self.agreed_checks + 1
        self.contradicted |= contradicts
        self._settle()

    def _settle(self) -> None:
        worth_s = self._unsettled_s()
        self.settled_s += worth_s
        self.estimated_s += worth_s
        self.unsettled, self.unchecked_s = StepTime(), 0.0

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
            self.solo.add(steps, own_s, BASELINE_MEMORY * self._check_for_length_s)
            self.check.add(steps, own_s)
        if timed and only == "shared":
            self.shared.add(steps, timed_s)
            self.shared_lately.add(steps, timed_s, PAIR_MEMORY * self._check_for_length_s)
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
        self.check_spacing, self.throttle = workloads, 1.0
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
        """The work that is left until the job has done too much to be put back."""
        if self.settled_s - self.warm_up_s > ALLOWANCE_S and self.steps >= ALLOWANCE_STEPS:
            return 0.0
        worked_s = self._worked_s
        step_s = self.solo.step_s or worked_s / max(1, self.steps - 1)
        return max(0.0, ALLOWANCE_S + self.warm_up_s - worked_s, (ALLOWANCE_STEPS - self.steps) * step_s)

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
        return max(self.planned_steps, self.steps) * step_s if self.steps * step_s > ALLOWANCE_S else 0.0

    @property
    def _check_for_length_s(self) -> float:
        return max(CHECK_S, min(CHECK_SHARE * self._length_s, LONGEST_CHECK_S))

    @property
    def check_s(self) -> float:
        """How long the job must run alone to have its solo speed timed."""
        return max(self._check_for_length_s, CHECK_STEPS * (self.solo.step_s or 0.0))

    @property
    def check_due_in_s(self) -> float:
        """How much longer the job can run beside a partner before its next check is due."""
        return max(0.0, self._check_in_s)

    @property
    def _check_in_s(self) -> float:
        turn = min(self.agreed_checks, len(CHECK_EVERY_S) - 1)
        by_steps = max(1.0, CHECK_STEPS * (self.solo.step_s or 0.0) / CHECK_S)
        every_s = CHECK_EVERY_S[turn] * by_steps * (self.check_spacing if turn else 1)
        if not self.contradicted or turn == len(CHECK_EVERY_S) - 1:
            length_s = self._length_s
            later_s = min(3 * self.settled_s, CHECK_LATER_SHARE * length_s)
            every_s = max(every_s, CHECK_FIRST_SHARE * length_s, later_s)
        # If its pace in the same group has changed, the job itself may have changed.
        if disagree(self.shared_lately.step_s, self.shared.step_s):
            every_s = min(every_s, CHECK_EVERY_S[-1] * self.check_s / CHECK_S)
        return every_s - self.unsettled.seconds - self.unchecked_s

    @property
    def check_ends_in_s(self) -> float:
        """How much longer the job must run alone to finish a check, or infinity if it needs none.

        A check is extended for a while if too few of its steps could be timed.
        """
        if not (self.unsettled.steps and self.solo.step_s):
            return math.inf
        left_s = self.check_s - self.alone_for_s
        if self.check.steps < CHECK_STEPS / 2 and left_s > -2 * self.check_s:
            return max(left_s, CHECK_STEPS * self.solo.step_s)
        return max(0.0, left_s)

    @property
    def baseline_due(self) -> bool:
        """Whether the job has shared for so long that its solo speed must be timed again."""
        return self.unsettled.steps > 0 and self.check_due

    @property
    def baseline_overdue(self) -> bool:
        """Whether a check has been due for so long that the group must make room for one."""
        return self._check_in_s < -OVERDUE_CHECKS * self.check_s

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

    def budget(self, limit: float, total_steps: int | None) -> Budget:
        """Return the job's budget under a slowdown limit. `total_steps` is None if its length is unknown."""
        # A job that runs past its stated length has an unknown one.
        known = total_steps is not None and self.steps <= total_steps and self.solo.step_s is not None
        remaining_s = ((total_steps or 0) - self.steps) * (self.solo.step_s or 0.0) if known else None
        done_s = self.done_s
        return Budget(
            limit, remaining_s, done_s, self.elapsed_s - done_s, self.estimated_s + self._unsettled_s()
        )
