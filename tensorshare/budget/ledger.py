"""One running job's account: the time that has passed, against the work that has been done."""

import math
from dataclasses import dataclass, field
from typing import Literal

from tensorshare.core.budget import SWITCHING, Budget

# paired: both jobs take steps. mixed: any other company, or a change of company.
Mode = Literal["alone", "paired", "mixed", "paused"]

WARM_UP_S = 0.5
WARM_UP_STEPS = 3
# Shared time without steps (validation, saving, exit) cannot be counted, so the job is taken to want the
# whole device. Against a partner that may want it all too, that is an even split.
EVEN_SPLIT = 1 + SWITCHING
# Solo speed drifts, so it is timed again for CHECK_S. That costs the partner a pause, so the
# interval grows while checks agree with the baseline, and starts over when one does not.
CHECK_S = 0.4
CHECK_STEPS = 4
CHECK_EVERY_S = (2.5, 7.0, 15.0, 30.0)
AGREES_WITHIN = 0.15
BASELINE_MEMORY_S = 2.0
PAIR_MEMORY_S = 8.0


def is_gap(seconds: float, expected_s: float) -> bool:
    """Whether a stretch is so long that the job must have been doing something other than steps."""
    return seconds > 1.0 + 10 * expected_s


@dataclass
class Pace:
    """Seconds per step, over the last `memory_s` or so of evidence."""

    steps: float = 0.0
    seconds: float = 0.0

    def add(self, steps: int, seconds: float, memory_s: float = math.inf) -> None:
        keep = math.exp(-seconds / max(memory_s, 5 * seconds / steps))
        self.steps = keep * self.steps + steps
        self.seconds = keep * self.seconds + seconds

    @property
    def step_s(self) -> float | None:
        return self.seconds / self.steps if self.steps else None


@dataclass
class Ledger:
    """Time alone counts as work, second for second. Steps in company count at the solo step time."""

    first_step_at: float | None = None
    now: float = 0.0
    steps: int = 0
    step_at: float = 0.0
    solo: Pace = field(default_factory=Pace)
    # With the present partner: all of it, and lately.
    paired: Pace = field(default_factory=Pace)
    paired_lately: Pace = field(default_factory=Pace)
    stepless_slowdown: float = EVEN_SPLIT  # beside the present partner's steps
    settled_s: float = 0.0
    estimated_s: float = 0.0
    # Steps in company since the last check. Their value moves with the baseline until the next one ends.
    unsettled: Pace = field(default_factory=Pace)
    alone_for_s: float = 0.0
    agreed_checks: int = 0  # in a row
    check: Pace = field(default_factory=Pace)  # the steps since it last had company
    checked_against_s: float | None = None  # the baseline before those
    # Seconds in each mode since the latest step.
    pending: dict[str, float] = field(default_factory=dict)

    def seed(self, step_s: float | None) -> None:
        """Start from a profile's step time. It may be old, so it weighs little."""
        if step_s and not self.solo.steps:
            self.solo = Pace(2 * CHECK_S / step_s, 2 * CHECK_S)

    def advance(self, now: float, mode: Mode, steps: int, first_step_at: float, step_at: float) -> None:
        """Book the time up to `now`, all of which was spent in `mode`."""
        if self.first_step_at is None:
            self.first_step_at = self.now = self.step_at = first_step_at
            self.steps = 1
        if mode == "alone":
            self.alone_for_s += now - self.now
        else:
            self.alone_for_s, self.check, self.checked_against_s = 0.0, Pace(), self.solo.step_s
        if steps > self.steps and step_at > self.step_at:
            self._pass(step_at, mode)
            # A job's last steps may be reported late. The time since then is not theirs.
            late = (self.now - step_at) / (self.now - self.step_at) if self.now > step_at else 0.0
            after = {name: seconds * late for name, seconds in self.pending.items() if late}
            self.pending = {name: seconds * (1 - late) for name, seconds in self.pending.items()}
            self._book(steps - self.steps, step_at - self.step_at)
            self.steps, self.step_at, self.pending = steps, step_at, after
        self._pass(now, mode)
        if self.unsettled.steps and self.solo.steps and self.alone_for_s >= self.check_s:
            self._settle()

    def _settle(self) -> None:
        timed_s, expected_s = self.check.step_s, self.checked_against_s
        if timed_s and expected_s and abs(math.log(timed_s / expected_s)) > AGREES_WITHIN:
            self.agreed_checks = 0
            # The old evidence has been contradicted, so it keeps only half the weight of the new.
            old_s = self.check.seconds / 2
            self.solo = Pace(self.check.steps + old_s / expected_s, self.check.seconds + old_s)
        else:
            self.agreed_checks += 1
        worth_s = self._unsettled_s()
        self.settled_s += worth_s
        self.estimated_s += worth_s
        self.unsettled = Pace()

    def _pass(self, until: float, mode: Mode) -> None:
        if until > self.now:
            self.pending[mode] = self.pending.get(mode, 0.0) + until - self.now
            self.now = until

    def _book(self, steps: int, seconds: float) -> None:
        assert self.first_step_at is not None
        expected_s = steps * (self.solo.step_s or math.inf)
        gap = is_gap(seconds - self.pending.get("paused", 0.0), expected_s)
        warm = self.steps >= WARM_UP_STEPS and self.step_at - self.first_step_at >= WARM_UP_S
        only = next(iter(self.pending)) if len(self.pending) == 1 else None
        if only == "alone" or gap or self.pending.get("alone", 0.0) > expected_s:
            self.settled_s += self._pending_s()
        else:
            self.unsettled.add(steps, seconds)
        if warm and not gap and only == "alone":
            self.solo.add(steps, seconds, BASELINE_MEMORY_S)
            self.check.add(steps, seconds)
        if warm and not gap and only == "paired":
            self.paired.add(steps, seconds)
            self.paired_lately.add(steps, seconds, PAIR_MEMORY_S)

    def _pending_s(self) -> float:
        slowdowns = {"alone": 1.0, "paired": self.stepless_slowdown, "mixed": EVEN_SPLIT, "paused": math.inf}
        return sum(seconds / slowdowns[mode] for mode, seconds in self.pending.items())

    def _unsettled_s(self) -> float:
        # Capped, because company never makes a job faster, whatever a stale baseline says.
        return min(self.unsettled.steps * (self.solo.step_s or 0.0), self.unsettled.seconds)

    def new_partner(self, busy_share: float | None) -> None:
        self.stepless_slowdown = EVEN_SPLIT if busy_share is None else 1 + SWITCHING * busy_share
        self.paired, self.paired_lately = Pace(), Pace()

    @property
    def check_s(self) -> float:
        """How long the job must run alone to have its solo speed timed."""
        return max(CHECK_S, CHECK_STEPS * (self.solo.step_s or 0.0))

    @property
    def baseline_due(self) -> bool:
        every_s = CHECK_EVERY_S[min(self.agreed_checks, len(CHECK_EVERY_S) - 1)]
        return self.unsettled.seconds >= every_s * self.check_s / CHECK_S

    @property
    def elapsed_s(self) -> float:
        return 0.0 if self.first_step_at is None else self.now - self.first_step_at

    @property
    def done_s(self) -> float:
        return self.settled_s + self._unsettled_s() + self._pending_s()

    @property
    def slowdown(self) -> float | None:
        """So far. None if the job has had company and its solo speed is unknown."""
        if self.first_step_at is None or (self.unsettled.steps and not self.solo.steps):
            return None
        return max(1.0, self.elapsed_s / self.done_s) if self.done_s > 0 else 1.0

    def slowdown_at(self, pace: Pace, least_s: float = 0.7) -> float | None:
        """A pace in company over the solo pace, once there is `least_s` of it to go by."""
        if pace.step_s is None or self.solo.step_s is None or pace.seconds < least_s:
            return None
        return max(1.0, pace.step_s / self.solo.step_s)

    def budget(self, limit: float, total_steps: int | None) -> Budget:
        # A job that runs past its stated length has an unknown one.
        known = total_steps is not None and self.steps <= total_steps and self.solo.step_s is not None
        remaining_s = ((total_steps or 0) - self.steps) * (self.solo.step_s or 0.0) if known else None
        done_s = self.done_s
        return Budget(
            limit, remaining_s, done_s, self.elapsed_s - done_s, self.estimated_s + self._unsettled_s()
        )
