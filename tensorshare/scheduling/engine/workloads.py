"""Learns from running jobs what their workloads are like alone: their profiles, peak memory and pace."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorshare.core.lengths import LEAST_LENGTH_S, WholeRun
from tensorshare.core.predictor import LearningPredictor
from tensorshare.core.records import Peak, Profile, State
from tensorshare.core.scheduling import Event
from tensorshare.scheduling.engine import profiler
from tensorshare.scheduling.engine.put_backs import CUT_SHORT, Finish
from tensorshare.scheduling.engine.siblings import Siblings
from tensorshare.scheduling.engine.tracker import Tracker

_GROWN = 1.02  # A peak replaces the profile's once it is this many times as high.
_DISTURBED = "was disturbed by another program on the device, so its profile is discarded"


class Workloads:
    """Adds each measurement of a workload to the predictor, and publishes it as an event for the store."""

    def __init__(self, predictor: LearningPredictor, publish: Callable[[Event], None]) -> None:
        self._predictor, self._publish = predictor, publish
        self._siblings = Siblings()
        # By workload, this has the finishes of the latest jobs that were never put back.
        self._finishes: dict[str, deque[Finish]] = defaultdict(lambda: deque(maxlen=8))

    def on_start(self, tracker: Tracker, group: Sequence[Tracker], now: float) -> None:
        """Begin to profile a job that has been launched beside `group`, or else give it a baseline."""
        task = tracker.task
        if task.objective or (task.dry_run and task.dry_run.meter):
            return
        profile = self._profile(tracker)
        if task.dry_run or profile is None or not (profile.step_s or profile.uncountable):
            seconds = task.dry_run.seconds if task.dry_run else profiler.IN_PLACE_S
            tracker.profiler = profiler.Profiler(task.workload, tracker.kind, now, seconds)
        else:
            tracker.ledger.seed(profile.step_s)
            self._siblings.on_start(tracker, group, now)

    def on_unlike(self, tracker: Tracker, now: float) -> None:
        """Single a job out from its siblings, and begin to profile it."""
        tracker.ledger.drop_baseline()
        tracker.single_out()
        launched_at = (tracker.ledger.first_step_at or now) - (tracker.clock.startup_s or 0.0)
        tracker.profiler = profiler.Profiler(
            tracker.task.workload, tracker.kind, launched_at, profiler.IN_PLACE_S
        )
        tracker.profiler.start_over(tracker.sample)
        detail = "its pace differs from its siblings', so it gets a profile of its own"
        self._publish(Event(now, tracker.task.id, "measured", detail))

    def on_poll(self, tracker: Tracker, now: float) -> tuple[State, str] | None:
        """Record what a job's latest sample has brought to light.

        Returns:
            For a dry run that has served its purpose, the state in which to stop it, and why.
        """
        if tracker.doubt and tracker.doubt.kind == "uncountable":
            self._mark_uncountable(tracker, tracker.doubt.reason, now)
        if tracker.profiler and not (tracker.task.dry_run or tracker.ledger.own_baseline):
            self._take_siblings_profile(tracker)
        outcome = self._review_profile(tracker, tracker.profiler, now) if tracker.profiler else None
        if tracker.readings.memory_mib and tracker.sample.usage:
            self._review_peak(tracker, tracker.readings.memory_mib, now)
        return outcome if tracker.task.dry_run and not tracker.sample.exit else None

    def _take_siblings_profile(self, tracker: Tracker) -> None:
        """Stop profiling a job if its workload has meanwhile been profiled elsewhere."""
        profile = self._profile(tracker)
        if profile and profile.step_s:
            tracker.profiler = None
            tracker.ledger.seed(profile.step_s)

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
            profile = watcher.profile() if whole else None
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
            known = None if dry_run else self._predictor.profile(tracker.kind, profile.workload)
            self._add_profile(tracker, replace(profile, own_clock=bool(known and known.own_clock)), now)
            tracker.ledger.take_own_profile(profile.step_s)
        return "done", ""

    def _profile(self, tracker: Tracker) -> Profile | None:
        return self._predictor.profile(tracker.kind, tracker.task.workload)

    def _add_profile(self, tracker: Tracker, profile: Profile, now: float) -> None:
        self._predictor.add(profile)
        self._publish(Event(now, tracker.task.id, "profiled", record=profile))

    def _mark_uncountable(self, tracker: Tracker, reason: str, now: float) -> None:
        """Mark a workload whose steps cannot be counted, so that its later jobs start alone."""
        known = self._profile(tracker)
        if not (known and known.uncountable):
            known = known or Profile(
                tracker.task.workload, tracker.kind, 0, peak_memory_mib=tracker.readings.memory_mib
            )
            marked = replace(known, steps=0, step_s=None, step_std_s=None, note=reason, uncountable=True)
            self._add_profile(tracker, marked, now)

    def _review_peak(self, tracker: Tracker, memory_mib: float, now: float) -> None:
        profile = self._profile(tracker)
        grown = profile and memory_mib > _GROWN * (profile.peak_memory_mib or 0.0)
        strayed = tracker.doubt and tracker.doubt.kind == "strayed"
        # Only its first step tells whether the job's start-up has had cuDNN's trials in it.
        starting = profile and profile.step_s and not tracker.sample.steps
        if grown and not (tracker.task.dry_run or tracker.ledger.disturbed or strayed or starting):
            self._predictor.add(peak := Peak(tracker.kind, tracker.task.workload, memory_mib))
            self._publish(Event(now, tracker.task.id, "grew", f"to {memory_mib:,.0f} MiB", peak))

    def cut_short(self, tracker: Tracker, now: float) -> str:
        """Say how a job that has exited with 0 was cut short by its own wall clock, or return "".

        Its workload is then marked, so that its other jobs run alone.
        """
        ledger, put_backs, workload = tracker.ledger, tracker.put_backs, tracker.given_workload
        finish = Finish(tracker.account.steps, ledger.elapsed_s + ledger.put_back_s)
        if not put_backs.seconds:
            if not (tracker.account.history.suspensions or tracker.resumed or tracker.task.dry_run):
                self._finishes[workload].append(finish)
            return ""
        siblings = () if tracker.task.stops_early or tracker.resumed else self._finishes[workload]
        if not put_backs.cut_short(finish, tracker.task.steps or tracker.total_steps, siblings):
            return ""
        known = self._predictor.profile(tracker.kind, workload) or Profile(workload, tracker.kind, 0)
        self._add_profile(tracker, replace(known, own_clock=True), now)
        return CUT_SHORT.format(steps=finish.steps, seconds=put_backs.seconds)

    def on_done(self, tracker: Tracker, now: float) -> None:
        """Correct a workload's profile from a real run that has finished."""
        solo, known = tracker.ledger.solo, self._profile(tracker)
        if tracker.task.dry_run or tracker.doubt:
            return
        self._siblings.on_done(tracker, now)
        if run := _whole_run(tracker):
            self._publish(Event(now, tracker.task.id, "measured", record=run))
        if known and known.uncountable:  # The script has been mended, so its next run is profiled.
            self._add_profile(tracker, replace(known, note="", uncountable=False), now)
        elif solo.step_s and not tracker.ledger.own_baseline:
            self._predictor.retime(tracker.kind, tracker.task.workload, solo.step_s, solo.seconds)


def _whole_run(tracker: Tracker) -> WholeRun | None:
    """Return the timing of a finished job, if that was its whole command in one go and like its siblings."""
    ledger, task = tracker.ledger, tracker.task
    in_part = tracker.account.history.steps or tracker.resumed or tracker.ended_short
    if in_part or task.objective or ledger.own_baseline or not (ledger.warm and ledger.slowdown):
        return None
    # Steps beside a partner count at the baseline, so they do not show how the machine drifts.
    scored = ledger.done_s >= LEAST_LENGTH_S and not tracker.company.partners
    return WholeRun(
        tracker.kind,
        task.workload,
        step_s=ledger.stepped_s / (ledger.steps - 1),
        tail_s=ledger.done_s - ledger.stepped_s,
        misses=tracker.account.course.misses() if scored else (),
    )
