"""When a job that shares its device is timed alone again, and what such a check does to its baseline.

Solo speed drifts, so a "check" times the job alone again. That costs its partners a pause, so the interval
grows while checks agree with the baseline, and starts over when one does not.

In this file `step_s` is the baseline, or 0 if there is none, and `length_s` is the job's length alone.
"""

from dataclasses import dataclass, field

from tensorshare.scheduling.budget.step_time import StepTime, disagree

CHECK_S, CHECK_STEPS = 0.4, 4  # A check lasts this long, or this many steps if those take longer.
CHECK_EVERY_S = (1.0, 7.0, 15.0, 30.0)
# Past its allowance, a long job has fewer checks, and longer ones: these shares of its length, if that is
# more. Once a check has disagreed, the short intervals apply until three in a row agree.
CHECK_SHARE, LONGEST_CHECK_S = 0.003, 60.0
CHECK_FIRST_SHARE, CHECK_LATER_SHARE = 0.08, 0.5
# A profile weighs as much as steps of this length, unless the first check differs from it by over this share.
PROFILE_WEIGHT_S, PROFILE_HOLDS_WITHIN = 2 * CHECK_S, 0.05
OVERDUE_CHECKS = 75  # A check is overdue once it has been due for this many times its own length.


def check_s(length_s: float, step_s: float = 0.0) -> float:
    """Return how long a check of a job lasts."""
    return max(CHECK_S, min(CHECK_SHARE * length_s, LONGEST_CHECK_S), CHECK_STEPS * step_s)


@dataclass
class Checks:
    """The record of one job's checks, and of the one that may be under way.

    Attributes:
        agreed: How many checks in a row have agreed with the baseline.
        contradicted: True if any check so far has disagreed with the baseline.
        alone_for_s: How long the job has run alone without a break.
        timed: The steps that were timed in that time.
        against_s: The baseline as it was before those steps.
        spacing: How many times further apart checks are than in a pair, since each pauses more jobs.
        unchecked_s: How much older a sibling's baseline is than the job's own unsettled steps.
        due: True from when the interval has passed until the check has ended.
        just_ended: True if a check ended at the latest poll.
    """

    agreed: int = 0
    contradicted: bool = False
    alone_for_s: float = 0.0
    timed: StepTime = field(default_factory=StepTime)
    against_s: float | None = None
    spacing: int = 1
    unchecked_s: float = 0.0
    due: bool = False
    just_ended: bool = False

    def interval_s(self, length_s: float, step_s: float, settled_s: float, pace_changed: bool) -> float:
        """Return for how long a job may share between two checks, once it has done `settled_s` of work."""
        turn = min(self.agreed, len(CHECK_EVERY_S) - 1)
        every_s = (
            CHECK_EVERY_S[turn] * max(1.0, CHECK_STEPS * step_s / CHECK_S) * (self.spacing if turn else 1)
        )
        if not self.contradicted or turn == len(CHECK_EVERY_S) - 1:
            every_s = max(
                every_s, CHECK_FIRST_SHARE * length_s, min(3 * settled_s, CHECK_LATER_SHARE * length_s)
            )
        if pace_changed:  # If its pace in the same group has changed, the job itself may have changed.
            every_s = min(every_s, CHECK_EVERY_S[-1] * check_s(length_s, step_s) / CHECK_S)
        return every_s

    def ends_in_s(self, length_s: float, step_s: float) -> float:
        """Return how much longer the check lasts. It is extended for a while if too few steps were timed."""
        whole_s = check_s(length_s, step_s)
        left_s = whole_s - self.alone_for_s
        if self.timed.steps < CHECK_STEPS / 2 and left_s > -2 * whole_s:
            return max(left_s, CHECK_STEPS * step_s)
        return max(0.0, left_s)

    def end(self, solo: StepTime) -> StepTime:
        """Score the check that has ended. Return the baseline, given `solo`, which has the check's steps."""
        timed, expected_s = self.timed, self.against_s
        # A short job has too few checks to wear down a stale profile, so the first one overrules it.
        stale_profile = (
            not (self.agreed or self.contradicted)
            and timed.seconds / 2 < solo.seconds - timed.seconds <= PROFILE_WEIGHT_S
            and disagree(timed.step_s, expected_s, PROFILE_HOLDS_WITHIN)
        )
        contradicts = disagree(timed.step_s, expected_s)
        self.agreed = 0 if contradicts else self.agreed + 1
        self.contradicted |= contradicts
        if expected_s and (contradicts or stale_profile):
            old_s = timed.seconds / 2  # The old evidence keeps only half the weight of the new.
            return StepTime(timed.steps + old_s / expected_s, timed.seconds + old_s)
        return solo
