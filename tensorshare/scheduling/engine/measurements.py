"""Learns from running jobs: their profiles, their peak memory, and how much they slow each other."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorshare.core.budget import TIMED_S
from tensorshare.core.lengths import LEAST_LENGTH_S, WholeRun
from tensorshare.core.records import CoRun, GroupRun, OomPair, Peak, Profile, State
from tensorshare.core.scheduling import Event, LearningPredictor
from tensorshare.scheduling.budget.ledger import disagree
from tensorshare.scheduling.budget.step_time import StepTime
from tensorshare.scheduling.engine import profiler
from tensorshare.scheduling.engine.company import Company
from tensorshare.scheduling.engine.put_backs import CUT_SHORT, Finish
from tensorshare.scheduling.engine.siblings import Siblings
from tensorshare.scheduling.engine.tracker import Tracker

_GROWN = 1.02  # A peak replaces the profile's once it is this many times as high.
_DISTURBED = "was disturbed by another program on the device, so its profile is discarded"


class MeasurementRecorder:
    """Adds each measurement to the predictor, and publishes it as an event for the store.

    In every method, `kind` is the kind of the job's device.
    """

    def __init__(self, predictor: LearningPredictor, publish: Callable[[Event], None]) -> None:
        self._predictor, self._publish = predictor, publish
        self._siblings = Siblings()
        # By workload, this has the finishes of the latest jobs that were never put back.
        self._finishes: dict[str, deque[Finish]] = defaultdict(lambda: deque(maxlen=8))

    def on_start(self, tracker: Tracker, group: Sequence[Tracker], kind: str, now: float) -> None:
        """Begin to profile a job that has been launched beside `group`, or else give it a baseline."""
        task = tracker.task
        if task.objective or (task.dry_run and task.dry_run.meter):
            return
        profile = self._predictor.profile(kind, task.workload)
        if task.dry_run or profile is None or not (profile.step_s or profile.uncountable):
            seconds = task.dry_run.seconds if task.dry_run else profiler.IN_PLACE_S
            tracker.profiler = profiler.Profiler(task.workload, kind, now, seconds)
        else:
            tracker.ledger.seed(profile.step_s)
            self._siblings.on_start(tracker, group, now)

    def on_company(self, tracker: Tracker, partners: Sequence[Tracker], kind: str, now: float) -> None:
        """Record a job's timing in the group that it had, and begin to time it beside these partners."""
        self._report(tracker, kind, now)
        tracker.ledger.new_company(len({partner.task.workload for partner in partners}) or 1)
        known = set(tracker.partners)
        tracker.partners += [partner.task.name for partner in partners if partner.task.name not in known]
        self._name_company(tracker, partners, kind)

    def on_unlike(self, tracker: Tracker, kind: str, now: float) -> None:
        """Single a job out from its siblings, and begin to profile it. Its group's timing goes on."""
        tracker.ledger.drop_baseline()
        tracker.single_out()
        launched_at = (tracker.ledger.first_step_at or now) - (tracker.startup_s or 0.0)
        tracker.profiler = profiler.Profiler(tracker.task.workload, kind, launched_at, profiler.IN_PLACE_S)
        tracker.profiler.start_over(tracker.sample)
        detail = "its pace differs from its siblings', so it gets a profile of its own"
        self._publish(Event(now, tracker.task.id, "measured", detail))

    def rename_company(self, tracker: Tracker, partners: Sequence[Tracker], kind: str) -> None:
        """Take note that a job or one of its partners has been given another workload."""
        tracker.corun, reported = None, tracker.company.reported
        self._name_company(tracker, partners, kind)
        tracker.company.reported = reported

    def _name_company(self, tracker: Tracker, partners: Sequence[Tracker], kind: str) -> None:
        """Decide what a job's timing beside these partners is a record of: a pair, a group or nothing."""
        task, last, tracker.company = tracker.task, tracker.corun, Company()
        if not partners or task.objective or any(partner.service for partner in partners):
            return
        if len(partners) > 1:
            if all(len(each.addresses) == 1 for each in (tracker, *partners)):
                tracker.company.workloads = tuple(sorted(partner.task.workload for partner in partners))
            return
        other = partners[0].task
        tracker.company.partner = other.name
        if last and last.partner == other.id:
            tracker.company.earlier = (last.slowdown or 1.0, last.seconds)
        else:
            [estimate] = self._predictor.predict(kind, [(task.workload, other.workload)])
            pair = (task.id, other.id, kind, task.workload, other.workload)
            tracker.corun = CoRun(*pair, None, 0.0, estimate.slowdown, estimate.upper)

    def on_poll(
        self, tracker: Tracker, others: Sequence[Tracker], kind: str, now: float
    ) -> tuple[State, str] | None:
        """Record what a job's latest sample has brought to light. `others` are all on its devices.

        Returns:
            For a dry run that has served its purpose, the state in which to stop it, and why.
        """
        if tracker.doubt and tracker.doubt.kind == "uncountable":
            self._mark_uncountable(tracker, tracker.doubt.reason, kind, now)
        if tracker.profiler and not (tracker.task.dry_run or tracker.ledger.own_baseline):
            self._take_siblings_profile(tracker, kind)
        outcome = self._review_profile(tracker, tracker.profiler, now) if tracker.profiler else None
        if tracker.memory_mib and tracker.sample.usage:
            self._review_peak(tracker, tracker.memory_mib, kind, now)
        if tracker.doubt or any(other.doubt and not other.put_back for other in others):
            tracker.company = Company()
        elif tracker.crowded_out:
            self._report_overflow(tracker, others, kind, now)
        elif (
            tracker.sample.exit
            or tracker.ledger.shared.seconds > 2 * tracker.company.reported.seconds + TIMED_S
        ):
            self._report(tracker, kind, now)  # A long timing is recorded as it goes, for other devices.
        return outcome if tracker.task.dry_run and not tracker.sample.exit else None

    def _take_siblings_profile(self, tracker: Tracker, kind: str) -> None:
        """Stop profiling a job if its workload has meanwhile been profiled elsewhere."""
        profile = self._predictor.profile(kind, tracker.task.workload)
        if profile and profile.step_s:
            tracker.profiler = None
            tracker.ledger.seed(profile.step_s)

    def _report(self, tracker: Tracker, kind: str, now: float) -> None:
        """Record a job's pace in its group, or in its pair."""
        ledger, company, job = tracker.ledger, tracker.company, tracker.task.id
        shared, before = ledger.shared, company.reported
        if company.workloads:
            pace = StepTime(shared.steps - before.steps, shared.seconds - before.seconds)
            if slowdown := ledger.slowdown_at(pace):
                company.reported = StepTime(shared.steps, shared.seconds)
                run = GroupRun(kind, tracker.task.workload, company.workloads, slowdown, pace.seconds)
                self._publish(Event(now, job, "measured", record=self._predictor.add_group_run(run)))
        elif company.partner and tracker.corun and (slowdown := ledger.slowdown_at(shared)):
            company.reported, (earlier, earlier_s) = StepTime(shared.steps, shared.seconds), company.earlier
            # A timing that has been contradicted was disturbed, or is stale.
            earlier_s *= not disagree(earlier, slowdown)
            total_s = earlier_s + shared.seconds
            slowdown = (earlier * earlier_s + slowdown * shared.seconds) / total_s
            tracker.corun = replace(tracker.corun, slowdown=slowdown, seconds=total_s)
            self._predictor.add(tracker.corun)
            self._publish(Event(now, job, "measured", f"beside {company.partner}", tracker.corun))

    def _report_overflow(self, tracker: Tracker, others: Sequence[Tracker], kind: str, now: float) -> None:
        """Record that a job has run out of memory beside these others, whether they ran or were put back."""
        task, workloads = tracker.task, tuple(sorted(other.task.workload for other in others))
        if len(others) == 1:
            self._predictor.add(pair := OomPair(kind, task.workload, workloads[0]))
            self._publish(Event(now, task.id, "measured", "the pair does not fit", pair))
        elif task.workers == 1:
            run = self._predictor.add_group_run(GroupRun(kind, task.workload, workloads, None, 0.0))
            self._publish(Event(now, task.id, "measured", record=run))

    def _review_profile(
        self, tracker: Tracker, watcher: profiler.Profiler, now: float
    ) -> tuple[State, str] | None:
        dry_run, end = tracker.task.dry_run, tracker.sample.exit
        if tracker.doubt:
            profile = None
        elif tracker.ledger.disturbed and dry_run:
            tracker.profiler = None
            return "interrupted", _DISTURBED
        elif end:
            whole = end.code == 0 and not (end.suspended or watcher.interrupted)
            profile = watcher.profile(end.note) if whole else None
        elif watcher.ready:
            profile = watcher.profile("stopped early: its peak memory may lie ahead")
        elif watcher.silent_s(now) <= (dry_run.timeout_s if dry_run else profiler.GIVE_UP_S):
            return None
        else:
            note = dry_run and f"stopped after {dry_run.timeout_s:g} s without a step (timeout_s)"
            profile = watcher.profile(note) if note else None
        tracker.profiler = None
        if profile:
            # Only a dry run, as after the script has been edited, clears the mark of a wall clock.
            known = None if dry_run else self._predictor.profile(profile.device_kind, profile.workload)
            self._add_profile(tracker, replace(profile, own_clock=bool(known and known.own_clock)), now)
            tracker.ledger.take_own_profile(profile.step_s)
        return "done", ""

    def _add_profile(self, tracker: Tracker, profile: Profile, now: float) -> None:
        self._predictor.add(profile)
        self._publish(Event(now, tracker.task.id, "profiled", record=profile))

    def _mark_uncountable(self, tracker: Tracker, reason: str, kind: str, now: float) -> None:
        """Mark a workload whose steps cannot be counted, so that its later jobs start alone."""
        known = self._predictor.profile(kind, tracker.task.workload)
        if not (known and known.uncountable):
            known = known or Profile(tracker.task.workload, kind, 0, peak_memory_mib=tracker.memory_mib)
            marked = replace(known, steps=0, step_s=None, step_std_s=None, note=reason, uncountable=True)
            self._add_profile(tracker, marked, now)

    def _review_peak(self, tracker: Tracker, memory_mib: float, kind: str, now: float) -> None:
        profile = self._predictor.profile(kind, tracker.task.workload)
        grown = profile and memory_mib > _GROWN * (profile.peak_memory_mib or 0.0)
        strayed = tracker.doubt and tracker.doubt.kind == "strayed"
        if grown and not (tracker.task.dry_run or tracker.ledger.disturbed or strayed):
            self._predictor.add(peak := Peak(kind, tracker.task.workload, memory_mib))
            self._publish(Event(now, tracker.task.id, "grew", f"to {memory_mib:,.0f} MiB", peak))

    def cut_short(self, tracker: Tracker, kind: str, now: float) -> str:
        """Say how a job that has exited with 0 was cut short by its own wall clock, or return "".

        Its workload is then marked, so that its other jobs run alone.
        """
        ledger, put_backs, workload = tracker.ledger, tracker.put_backs, tracker.given_workload
        finish = Finish(tracker.steps_done, ledger.elapsed_s + ledger.put_back_s)
        if not put_backs.seconds:
            if not (tracker.history.suspensions or tracker.resumed or tracker.task.dry_run):
                self._finishes[workload].append(finish)
            return ""
        siblings = () if tracker.task.stops_early or tracker.resumed else self._finishes[workload]
        if not put_backs.cut_short(finish, tracker.task.steps or tracker.total_steps, siblings):
            return ""
        known = self._predictor.profile(kind, workload) or Profile(workload, kind, 0)
        self._add_profile(tracker, replace(known, own_clock=True), now)
        return CUT_SHORT.format(steps=finish.steps, seconds=put_backs.seconds)

    def on_done(self, tracker: Tracker, kind: str, now: float) -> None:
        """Correct a workload's profile from a real run that has finished."""
        solo, known = tracker.ledger.solo, self._predictor.profile(kind, tracker.task.workload)
        if tracker.task.dry_run or tracker.doubt:
            return
        self._siblings.on_done(tracker, now)
        if run := _whole_run(tracker, kind):
            self._publish(Event(now, tracker.task.id, "measured", record=run))
        if known and known.uncountable:  # The script has been mended, so its next run is profiled.
            self._add_profile(tracker, replace(known, note="", uncountable=False), now)
        elif solo.step_s and not tracker.ledger.own_baseline:
            self._predictor.retime(kind, tracker.task.workload, solo.step_s, solo.seconds)


def _whole_run(tracker: Tracker, kind: str) -> WholeRun | None:
    """Return the timing of a finished job, if that was its whole command in one go and like its siblings."""
    ledger, task = tracker.ledger, tracker.task
    in_part = tracker.history.steps or tracker.resumed or tracker.ended_short
    if in_part or task.objective or ledger.own_baseline or not (ledger.warm and ledger.slowdown):
        return None
    # Steps beside a partner count at the baseline, so they do not show how the machine drifts.
    scored = ledger.done_s >= LEAST_LENGTH_S and not tracker.partners
    return WholeRun(
        kind,
        task.workload,
        step_s=ledger.stepped_s / (ledger.steps - 1),
        tail_s=ledger.done_s - ledger.stepped_s,
        misses=tracker.course.misses() if scored else (),
    )
