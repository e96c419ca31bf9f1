"""Learns from running jobs: their profiles, their peak memory, and how much they slow each other."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorshare.core.lengths import LEAST_LENGTH_S, WholeRun
from tensorshare.core.records import CoRun, GroupRun, OomPair, Peak, Profile, State
from tensorshare.core.scheduling import Event, LearningPredictor
from tensorshare.scheduling.budget.step_time import StepTime
from tensorshare.scheduling.engine import profiler
from tensorshare.scheduling.engine.siblings import Siblings
from tensorshare.scheduling.engine.tracker import Tracker

FIRST_REPORT_S = 3.0  # A co-run is first recorded once it has lasted this long.
FIRST_GROUP_REPORT_S = 1.5  # A larger group is recorded sooner, since several jobs time it at once.
_GROWN = 1.02  # A peak replaces the profile's once it is this many times as high.
_DISTURBED = "was disturbed by another program on the device, so its profile is discarded"


class MeasurementRecorder:
    """Adds each measurement to the predictor, and publishes it as an event for the store.

    In every method, `kind` is the kind of the job's device.
    """

    def __init__(self, predictor: LearningPredictor, publish: Callable[[Event], None]) -> None:
        self._predictor, self._publish = predictor, publish
        self._siblings = Siblings()

    def on_start(self, tracker: Tracker, group: Sequence[Tracker], kind: str, now: float) -> None:
        """Begin to measure a job that has joined `group`: its profile if it lacks one, and its co-runs."""
        task = tracker.task
        if task.objective or (task.dry_run and task.dry_run.meter):
            return
        profile = self._predictor.profile(kind, task.workload)
        if task.dry_run or profile is None or not (profile.step_s or profile.uncountable):
            seconds = task.dry_run.seconds if task.dry_run else profiler.SECONDS
            tracker.profiler = profiler.Profiler(task.workload, kind, now, seconds)
        else:
            tracker.ledger.seed(profile.step_s)
            self._siblings.on_start(tracker, group, now)
        for other in group:
            self._begin_corun(tracker, other, kind)
            self._begin_corun(other, tracker, kind)

    def on_company(self, tracker: Tracker, partners: Sequence[Tracker], kind: str, now: float) -> None:
        """Begin to time a job afresh, since a partner has come or gone. It still has at least one."""
        self._report_group(tracker, kind, now)
        crowd = max(([p for p in partners if at in p.addresses] for at in tracker.addresses), key=len)
        workloads = tuple(sorted(partner.task.workload for partner in crowd))
        profiles = [self._predictor.profile(kind, workload) for workload in workloads]
        tracker.ledger.new_company([p.busy_share if p else None for p in profiles], len(set(workloads)))
        plain = all(len(each.addresses) == 1 and not each.service for each in (tracker, *partners))
        tracker.company, tracker.company_reported = workloads if plain and len(crowd) > 1 else (), (0.0, 0.0)

    def _begin_corun(self, tracker: Tracker, partner: Tracker, kind: str) -> None:
        """Introduce a job to a new partner."""
        task, other = tracker.task, partner.task
        [estimate] = self._predictor.predict(kind, [(task.workload, other.workload)])
        tracker.corun = CoRun(
            job=task.id,
            partner=other.id,
            device_kind=kind,
            workload=task.workload,
            partner_workload=other.workload,
            slowdown=None,
            seconds=0.0,
            predicted=estimate.slowdown,
            upper=estimate.upper,
        )
        tracker.corun_reported_s, tracker.corun_unusable = 0.0, bool(task.objective or other.objective)
        tracker.partners.append(other.name)

    def on_poll(
        self, tracker: Tracker, partners: Sequence[Tracker], parting: bool, kind: str, now: float
    ) -> tuple[State, str] | None:
        """Record what a job's latest sample has brought to light.

        Args:
            parting: Whether the job or one of its partners has just left the device.

        Returns:
            For a dry run that has served its purpose, the state in which to stop it, and why.
        """
        if tracker.doubt and tracker.doubt.kind == "uncountable":
            self._mark_uncountable(tracker, tracker.doubt.reason, kind, now)
        if tracker.profiler and partners:
            self._take_siblings_profile(tracker, kind)
        outcome = self._review_profile(tracker, tracker.profiler, now) if tracker.profiler else None
        if tracker.memory_mib and tracker.sample.usage:
            self._review_peak(tracker, tracker.memory_mib, kind, now)
        if tracker.corun:
            self._review_corun(tracker, tracker.corun, partners, parting, now)
        if tracker.company:
            self._review_group(tracker, partners, parting, kind, now)
        return outcome if tracker.task.dry_run and not tracker.sample.exit else None

    def _take_siblings_profile(self, tracker: Tracker, kind: str) -> None:
        """Stop profiling a job that has company, if its workload has meanwhile been profiled elsewhere."""
        profile = self._predictor.profile(kind, tracker.task.workload)
        if profile and profile.step_s:
            tracker.profiler = None
            tracker.ledger.seed(profile.step_s)

    def _review_group(
        self, tracker: Tracker, partners: Sequence[Tracker], parting: bool, kind: str, now: float
    ) -> None:
        reported_s = tracker.company_reported[1]
        if tracker.doubt or any(partner.doubt for partner in partners):
            tracker.company = ()
        elif tracker.crowded_out:
            self._add_group_run(tracker, None, 0.0, kind, now)
        elif parting or tracker.ledger.shared.seconds > 2 * reported_s + FIRST_GROUP_REPORT_S:
            self._report_group(tracker, kind, now)

    def _report_group(self, tracker: Tracker, kind: str, now: float) -> None:
        """Record the job's time in its group since the last such record, unless it is unlike its siblings."""
        ledger, (steps, seconds) = tracker.ledger, tracker.company_reported
        pace = StepTime(ledger.shared.steps - steps, ledger.shared.seconds - seconds)
        if tracker.company and not ledger.own_baseline and (slowdown := ledger.slowdown_at(pace)):
            tracker.company_reported = (ledger.shared.steps, ledger.shared.seconds)
            self._add_group_run(tracker, slowdown, pace.seconds, kind, now)

    def _add_group_run(
        self, tracker: Tracker, slowdown: float | None, seconds: float, kind: str, now: float
    ) -> None:
        run = GroupRun(kind, tracker.task.workload, tracker.company, slowdown, seconds)
        self._publish(Event(now, tracker.task.id, "measured", record=self._predictor.add_group_run(run)))

    def _review_profile(
        self, tracker: Tracker, watcher: profiler.Profiler, now: float
    ) -> tuple[State, str] | None:
        dry_run, end = tracker.task.dry_run, tracker.sample.exit
        if tracker.doubt:
            profile = None
        elif tracker.ledger.disturbed:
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
            self._add_profile(tracker, profile, now)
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

    def _review_corun(
        self, tracker: Tracker, corun: CoRun, partners: Sequence[Tracker], parting: bool, now: float
    ) -> None:
        if len(partners) > 1 or tracker.doubt or (partners and partners[0].doubt):
            tracker.corun_unusable = True
            return
        job, shared = tracker.task.id, tracker.ledger.shared
        if tracker.crowded_out:
            self._predictor.add(
                oom_pair := OomPair(corun.device_kind, corun.workload, corun.partner_workload)
            )
            self._publish(Event(now, job, "measured", "the pair does not fit", oom_pair))
        # A long co-run is recorded as it goes, so that other devices can learn from it.
        if (
            parting or shared.seconds > 2 * tracker.corun_reported_s + FIRST_REPORT_S
        ) and not tracker.corun_unusable:
            corun = replace(corun, slowdown=tracker.ledger.slowdown_at(shared), seconds=shared.seconds)
            tracker.corun_reported_s = shared.seconds
            self._predictor.add(corun)
            self._publish(Event(now, job, "measured", f"beside {tracker.partners[-1]}", corun))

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
