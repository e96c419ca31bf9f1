"""What running jobs teach: their profiles, their peaks, and how much they slow each other."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorshare.core.queue import Task
from tensorshare.core.records import Clash, CoRun, Peak, Profile, State
from tensorshare.core.scheduling import Doubt, Event
from tensorshare.engine import profiler
from tensorshare.engine.tracker import FIRST_REPORT_S, Tracker
from tensorshare.predictors.knowledge import Knowledge

_GROWN = 1.02  # times its profile's peak memory
_DISTURBED = "was disturbed by another program on the device, so its profile is discarded"


class Findings:
    """Each goes into `knowledge`, and out as an event. `kind` is always that of the job's device."""

    def __init__(self, knowledge: Knowledge, publish: Callable[[Event], None]) -> None:
        self._knowledge, self._publish = knowledge, publish

    def begin(self, tracker: Tracker, company: tuple[Tracker, ...], kind: str, now: float) -> None:
        task = tracker.task
        if task.objective or (task.dry_run and task.dry_run.meter):
            return
        profile = self._knowledge.profile(kind, task.workload)
        if task.dry_run or profile is None or not (profile.step_s or profile.uncountable):
            seconds = task.dry_run.seconds if task.dry_run else profiler.SECONDS
            tracker.profiler = profiler.Profiler(task.workload, kind, now, seconds)
        else:
            tracker.ledger.seed(profile.step_s)
        for other in company:
            self._introduce(tracker, other.task, kind)
            self._introduce(other, task, kind)

    def _introduce(self, tracker: Tracker, partner: Task, kind: str) -> None:
        task = tracker.task
        pair = (task.workload, partner.workload)
        [estimate] = self._knowledge.predict(kind, [pair])
        tracker.corun = CoRun(task.id, partner.id, kind, *pair, None, 0.0, estimate.slowdown, estimate.upper)
        tracker.corun_reported_s, tracker.pace_is_mixed = 0.0, False
        tracker.beside_service = bool(task.objective or partner.objective)
        tracker.profiler = None  # a profile is of a job alone
        tracker.partners.append(partner.name)
        profile = self._knowledge.profile(kind, partner.workload)
        tracker.ledger.new_partner(profile.busy_share if profile else None)

    def profile(self, tracker: Tracker, watcher: profiler.Profiler, now: float) -> tuple[State, str] | None:
        """For a dry run that has served its purpose: the state to stop it in, and why."""
        dry_run, end = tracker.task.dry_run, tracker.sample.exit
        if tracker.doubt:
            tracker.profiler = None
            return ("done", "") if dry_run and not end else None
        if tracker.ledger.disturbed:
            tracker.profiler = None
            return ("interrupted", _DISTURBED) if dry_run and not end else None
        if end:
            profile = watcher.profile(end.note) if end.code == 0 and not end.suspended else None
        elif watcher.ready:
            profile = watcher.profile("stopped early: its peak memory may lie ahead")
        elif dry_run and watcher.silent_s(now) > dry_run.timeout_s:
            profile = watcher.profile(f"stopped after {dry_run.timeout_s:g} s without a step (timeout_s)")
        else:
            if watcher.silent_s(now) > profiler.GIVE_UP_S and not dry_run:
                tracker.profiler = None
            return None
        tracker.profiler = None
        if profile:
            self._add_profile(tracker, profile, now)
            tracker.ledger.seed(profile.step_s)
        return ("done", "") if dry_run and not end else None

    def _add_profile(self, tracker: Tracker, profile: Profile, now: float) -> None:
        self._knowledge.add(profile)
        self._publish(Event(now, tracker.task.id, "profiled", record=profile))

    def doubt(self, tracker: Tracker, doubt: Doubt, kind: str, now: float) -> None:
        """Mark a workload whose steps cannot be counted, so that its later jobs start alone."""
        known = self._knowledge.profile(kind, tracker.task.workload)
        if doubt.kind == "uncountable" and not (known and known.uncountable):
            known = known or Profile(tracker.task.workload, kind, 0, peak_memory_mib=tracker.memory_mib)
            marked = replace(
                known, steps=0, step_s=None, step_std_s=None, note=doubt.reason, uncountable=True
            )
            self._add_profile(tracker, marked, now)

    def peak(self, tracker: Tracker, memory_mib: float, kind: str, now: float) -> None:
        profile = self._knowledge.profile(kind, tracker.task.workload)
        grown = profile and memory_mib > _GROWN * (profile.peak_memory_mib or 0.0)
        strayed = tracker.doubt and tracker.doubt.kind == "strayed"
        if grown and not (tracker.task.dry_run or tracker.ledger.disturbed or strayed):
            self._knowledge.add(peak := Peak(kind, tracker.task.workload, memory_mib))
            self._publish(Event(now, tracker.task.id, "grew", f"to {memory_mib:,.0f} MiB", peak))

    def pair(
        self, tracker: Tracker, corun: CoRun, partners: Sequence[Tracker], parting: bool, now: float
    ) -> None:
        if any(each.doubt for each in (tracker, *partners)):
            tracker.pace_is_mixed = True
            return
        job, paired = tracker.task.id, tracker.ledger.paired
        if tracker.crowded_out:
            self._knowledge.add(clash := Clash(corun.device_kind, corun.workload, corun.partner_workload))
            self._publish(Event(now, job, "measured", "the pair does not fit", clash))
        # A long co-run is recorded as it goes, so that other devices can learn from it.
        due = parting or paired.seconds > 2 * tracker.corun_reported_s + FIRST_REPORT_S
        if due and not (tracker.beside_service or tracker.pace_is_mixed):
            corun = replace(corun, slowdown=tracker.ledger.slowdown_at(paired), seconds=paired.seconds)
            tracker.corun_reported_s = paired.seconds
            self._knowledge.add(corun)
            self._publish(Event(now, job, "measured", f"beside {tracker.partners[-1]}", corun))

    def done(self, tracker: Tracker, kind: str, now: float) -> None:
        """Correct a workload's profile from a real run that has finished."""
        solo, known = tracker.ledger.solo, self._knowledge.profile(kind, tracker.task.workload)
        if tracker.task.dry_run or tracker.doubt:
            return
        if known and known.uncountable:  # The script has been mended, so its next run is profiled.
            self._add_profile(tracker, replace(known, note="", uncountable=False), now)
        elif solo.step_s:
            self._knowledge.retime(kind, tracker.task.workload, solo.step_s, solo.seconds)
