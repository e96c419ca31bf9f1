"""Lets the siblings in a group share one baseline, so that one check serves them all.

Siblings are jobs of one workload, as in a sweep. A check pauses every other job on the device, so a large
group could not afford one for each job. A sibling whose pace differs from the others' is singled out: it gets
a workload and a profile of its own.
"""

import math
import statistics
from collections.abc import Sequence

from tensorshare.core.budget import LAST_CALL_S, TIMED_S
from tensorshare.scheduling.engine.tracker import Tracker

# Paces are compared after this long, so that an unlike sibling is found before its group counts as measured.
LEAST_S = 0.8 * TIMED_S
FRESH_S = 5.0  # The baseline of a job that has ended is handed on for this long.
ALIKE_WITHIN, DEVIATIONS = 0.05, 3.0  # Paces may differ by this share, plus so many standard errors.


class Siblings:
    """Hands a baseline, and the time of its next check, from a device's jobs to the next sibling there."""

    def __init__(self) -> None:
        # By address, this has the latest job to end, and when.
        self._last: dict[str, tuple[float, Tracker]] = {}

    def on_done(self, tracker: Tracker, now: float) -> None:
        """Keep the baseline of a job that has ended, in case it was the last sibling on its device."""
        self._last[tracker.addresses[0]] = (now, tracker)

    def on_start(self, tracker: Tracker, group: Sequence[Tracker], now: float) -> None:
        """Give a job that has just joined `group` the baseline of a sibling there, or of one just gone."""
        ended_at, last = self._last.get(tracker.addresses[0], (-math.inf, tracker))
        for other in (*group, last) if now <= ended_at + FRESH_S else group:
            ledger = other.ledger
            if other.task.workload == tracker.task.workload and ledger.solo.step_s:
                tracker.ledger.adopt_baseline(ledger, settle=False)
                return


def share_checks(group: Sequence[Tracker]) -> list[Tracker]:
    """Pass a check that has just ended on to the job's siblings. Return the newcomers that are unlike them.

    A job that could not be put back once it had lost its baseline keeps that, and is checked by itself.
    """
    by_workload: dict[str, list[Tracker]] = {}
    for tracker in group:
        if tracker.ledger.solo.step_s and not (tracker.doubt or tracker.put_back):
            by_workload.setdefault(tracker.task.workload, []).append(tracker)
    found = []
    for siblings in (siblings for siblings in by_workload.values() if len(siblings) > 1):
        timed = [tracker for tracker in siblings if tracker.ledger.shared.seconds >= LEAST_S]
        unlike = _unlike(timed)
        found += [tracker for tracker in unlike if tracker.ledger.least_allowance_s > LAST_CALL_S]
        compared = {tracker.task.id for tracker in timed}
        alike = [tracker for tracker in siblings if not any(tracker is each for each in unlike)]
        for checked in (tracker for tracker in alike if tracker.ledger.checks.just_ended):
            for tracker in (each for each in alike if each is not checked):
                settle = compared >= {tracker.task.id, checked.task.id}
                if settle or checked.ledger.checks.agreed:
                    tracker.ledger.adopt_baseline(checked.ledger, settle)
    return found


def _unlike(timed: Sequence[Tracker]) -> list[Tracker]:
    """Return the jobs whose pace differs from the usual one. The jobs that were there first set that."""
    paces = [tracker.ledger.shared.step_s or 0.0 for tracker in timed]
    if len(paces) < 2 or max(paces) <= (1 + ALIKE_WITHIN) * min(paces):
        return []
    older = [pace_s for each, pace_s in zip(timed, paces, strict=True) if not each.ledger.allowance_s]
    usual_s = paces[0] if len(paces) == 2 else statistics.median_low(older or paces)
    errors = DEVIATIONS * math.sqrt(1 + 1 / (len(paces) - 1))
    return [
        tracker
        for tracker, pace_s in zip(timed, paces, strict=True)
        if abs(math.log(pace_s / usual_s)) > ALIKE_WITHIN + errors * tracker.ledger.shared.noise
    ]
