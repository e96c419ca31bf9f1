"""Lets the siblings in a group share one baseline, so that one check serves them all.

Siblings are jobs of one workload, as in a sweep. A check pauses every other job on the device, so a large
group could not afford one for each job. A sibling whose pace differs from the others' is checked by itself.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from tensorshare.core.queue import Queue
from tensorshare.scheduling.budget.ledger import Ledger
from tensorshare.scheduling.engine.tracker import Tracker

LEAST_S = 1.5  # A job's pace in its group is compared only once it has been timed for this long.
FRESH_S = 5.0  # The baseline of a job that has ended is handed on for this long.
ALIKE_WITHIN, DEVIATIONS = 0.05, 3.0  # Paces may differ by this share, plus so many standard errors.
UNLIKE_RATIO = 1.25  # A sibling whose solo step time differs by this factor shows that the sweep is uneven.
_UNLIKE = (
    "takes {:.2f} times as long for a step as its siblings, so the rest of them are profiled one by one. "
    "To share more, name the parameter that changes their speed in profile_by"
)


class Siblings:
    """Hands a baseline, and the time of its next check, from a device's jobs to the next sibling there."""

    def __init__(self) -> None:
        self._last: dict[
            str, tuple[float, Tracker]
        ] = {}  # By address, this has the latest job to end, and when.

    def on_done(self, tracker: Tracker, now: float) -> None:
        """Keep the baseline of a job that has ended, in case it was the last sibling on its device."""
        self._last[tracker.addresses[0]] = (now, tracker)

    def on_start(self, tracker: Tracker, group: Sequence[Tracker], now: float) -> None:
        """Give a job that has just joined `group` the baseline of a sibling there, or of one just gone."""
        ended_at, last = self._last.get(tracker.addresses[0], (-math.inf, tracker))
        for other in (*group, last) if now <= ended_at + FRESH_S else group:
            ledger = other.ledger
            if (
                other.task.workload == tracker.task.workload
                and ledger.solo.step_s
                and not ledger.own_baseline
            ):
                tracker.ledger.adopt_baseline(ledger, settle=False)
                return


def share_checks(group: Sequence[Tracker], waiting: Queue) -> None:
    """Pass a check that has just ended on to the job's siblings, and single out those that differ."""
    by_workload: dict[str, list[Tracker]] = {}
    for tracker in group:
        if tracker.ledger.solo.step_s and not tracker.doubt:
            by_workload.setdefault(tracker.task.workload, []).append(tracker)
    for siblings in (siblings for siblings in by_workload.values() if len(siblings) > 1):
        alike = [tracker.ledger for tracker in siblings if not tracker.ledger.own_baseline]
        timed = [ledger for ledger in alike if ledger.shared.seconds >= LEAST_S]
        _single_out(timed)
        for tracker in (tracker for tracker in siblings if tracker.ledger.just_checked):
            checked = tracker.ledger
            if checked.own_baseline:
                _review(tracker, waiting)
                continue
            for ledger in (each for each in alike if each is not checked and not each.own_baseline):
                compared = any(ledger is each for each in timed) and any(checked is each for each in timed)
                if compared or checked.agreed_checks:
                    ledger.adopt_baseline(checked, settle=compared)


def _single_out(timed: Sequence[Ledger]) -> None:
    """Have each job whose pace differs from its siblings' timed alone as soon as may be."""
    paces = [ledger.shared.step_s or 0.0 for ledger in timed]
    if len(paces) < 2 or max(paces) <= (1 + ALIKE_WITHIN) * min(paces):
        return
    for at, ledger in enumerate(timed):
        usual_s = statistics.median(paces[:at] + paces[at + 1 :] if len(paces) == 2 else paces)
        noise = ledger.shared.noise * math.sqrt(1 + 1 / (len(paces) - 1))
        if abs(math.log(paces[at] / usual_s)) > ALIKE_WITHIN + DEVIATIONS * noise:
            ledger.doubt_baseline()


def _review(tracker: Tracker, waiting: Queue) -> None:
    """Take a singled-out job back among its siblings if its check agreed, and otherwise tell its user.

    If it differs by much, so may the siblings that still wait. Each then gets a profile of its own.
    """
    ledger = tracker.ledger
    if not (ledger.check.step_s and ledger.checked_against_s):
        return
    ratio = ledger.check.step_s / ledger.checked_against_s
    if abs(math.log(ratio)) > math.log(UNLIKE_RATIO) and not tracker.note:
        tracker.note = _UNLIKE.format(ratio)
        for task in [task for task in waiting if task.workload == tracker.task.workload]:
            if not task.resume_state:
                waiting.update(replace(task, workload=f"{task.workload} {task.name}"))
    elif ledger.agreed_checks == 1 and not ledger.contradicted and abs(math.log(ratio)) <= ALIKE_WITHIN:
        ledger.own_baseline = False
