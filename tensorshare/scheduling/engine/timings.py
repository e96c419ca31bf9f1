"""Learns from running jobs how much they slow each other, and which of them do not fit together."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tensorshare.core.budget import TIMED_S
from tensorshare.core.predictor import LearningPredictor
from tensorshare.core.records import CoRun, GroupRun, OomPair
from tensorshare.core.scheduling import Event
from tensorshare.scheduling.budget.step_time import StepTime, disagree
from tensorshare.scheduling.engine.company import Meeting
from tensorshare.scheduling.engine.groups import Groups
from tensorshare.scheduling.engine.tracker import Tracker


class Timings:
    """Adds each timing of a pair or a group to the predictor, and publishes it as an event for the store."""

    def __init__(
        self, groups: Groups, predictor: LearningPredictor, publish: Callable[[Event], None]
    ) -> None:
        self._groups, self._predictor, self._publish = groups, predictor, publish

    def on_regroup(self, trackers: Iterable[Tracker], now: float) -> None:
        """Record each job's timing in the group that it had, and begin to time it beside its new partners."""
        for tracker in trackers:
            self._report(tracker, now)
            partners, known = self._groups.partners_of(tracker), set(tracker.company.partners)
            tracker.ledger.new_company(len({partner.task.workload for partner in partners}) or 1)
            tracker.company.partners += [each.task.name for each in partners if each.task.name not in known]
            self._meet(tracker, partners)

    def on_renamed(self, renamed: Tracker) -> None:
        """Take note that a job has been given another workload. Its group's timing goes on."""
        group = [renamed, *self._groups.partners_of(renamed)]
        for tracker in group:
            tracker.company.corun, reported = None, tracker.company.meeting.reported
            self._meet(tracker, self._groups.partners_of(tracker))
            tracker.company.meeting.reported = reported

    def _meet(self, tracker: Tracker, partners: Sequence[Tracker]) -> None:
        """Decide what a job's timing beside these partners is a record of: a pair, a group or nothing."""
        task, company = tracker.task, tracker.company
        company.meeting = meeting = Meeting()
        if not partners or task.objective or any(partner.service for partner in partners):
            return
        if len(partners) > 1:
            if all(len(each.addresses) == 1 for each in (tracker, *partners)):
                meeting.workloads = tuple(sorted(partner.task.workload for partner in partners))
            return
        other = partners[0].task
        meeting.partner = other.name
        if company.corun and company.corun.partner == other.id:
            meeting.earlier = (company.corun.slowdown or 1.0, company.corun.seconds)
        else:
            [estimate] = self._predictor.predict(tracker.kind, [(task.workload, other.workload)])
            pair = (task.id, other.id, tracker.kind, task.workload, other.workload)
            company.corun = CoRun(*pair, None, 0.0, estimate.slowdown, estimate.upper)

    def on_poll(self, tracker: Tracker, others: Sequence[Tracker], now: float) -> None:
        """Record what a job's latest sample has brought to light. `others` are all on its devices."""
        reported_s = tracker.company.meeting.reported.seconds
        if tracker.doubt or any(other.doubt and not other.put_back for other in others):
            tracker.company.meeting = Meeting()
        elif tracker.crowded_out:
            self._report_overflow(tracker, others, now)
        elif tracker.sample.exit or tracker.ledger.shared.seconds > 2 * reported_s + TIMED_S:
            self._report(tracker, now)  # A long timing is recorded as it goes, for other devices.

    def _report(self, tracker: Tracker, now: float) -> None:
        """Record a job's pace in its group, or in its pair."""
        ledger, company, job = tracker.ledger, tracker.company, tracker.task.id
        meeting, shared, before = company.meeting, ledger.shared, company.meeting.reported
        if meeting.workloads:
            pace = StepTime(shared.steps - before.steps, shared.seconds - before.seconds)
            if slowdown := ledger.slowdown_at(pace):
                meeting.reported = StepTime(shared.steps, shared.seconds)
                run = GroupRun(tracker.kind, tracker.task.workload, meeting.workloads, slowdown, pace.seconds)
                self._publish(Event(now, job, "measured", record=self._predictor.add_group_run(run)))
        elif meeting.partner and company.corun and (slowdown := ledger.slowdown_at(shared)):
            meeting.reported, (earlier, earlier_s) = StepTime(shared.steps, shared.seconds), meeting.earlier
            # A timing that has been contradicted was disturbed, or is stale.
            earlier_s *= not disagree(earlier, slowdown)
            total_s = earlier_s + shared.seconds
            slowdown = (earlier * earlier_s + slowdown * shared.seconds) / total_s
            company.corun = replace(company.corun, slowdown=slowdown, seconds=total_s)
            self._predictor.add(company.corun)
            self._publish(Event(now, job, "measured", f"beside {meeting.partner}", company.corun))

    def _report_overflow(self, tracker: Tracker, others: Sequence[Tracker], now: float) -> None:
        """Record that a job has run out of memory beside these others, whether they ran or were put back."""
        task, workloads = tracker.task, tuple(sorted(other.task.workload for other in others))
        if len(others) != len(tracker.company.neighbours):
            return  # A job that has left, or one on another device, may have been the cause.
        if len(others) == 1:
            self._predictor.add(pair := OomPair(tracker.kind, task.workload, workloads[0]))
            self._publish(Event(now, task.id, "measured", "the pair does not fit", pair))
        elif task.workers == 1:
            run = self._predictor.add_group_run(GroupRun(tracker.kind, task.workload, workloads, None, 0.0))
            self._publish(Event(now, task.id, "measured", record=run))
