"""What the engine remembers about one job, from its first start until it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tensorshare.core.budget import PROFILE_ERROR, TIMED_S, Budget, RemainingTime
from tensorshare.core.device import Doubt, Exit, JobSample
from tensorshare.core.lengths import AGREE_WITHIN
from tensorshare.core.phases import TRANSITIONS, Phase
from tensorshare.core.queue import ResumeState, Task
from tensorshare.core.records import CoRun, Edit, State, Status, SuspendMethod
from tensorshare.core.scheduling import RunningJob
from tensorshare.scheduling.budget.course import Course
from tensorshare.scheduling.budget.ledger import Ledger, Mode, Rivalry
from tensorshare.scheduling.budget.step_time import RunningStepTime
from tensorshare.scheduling.engine.company import Company
from tensorshare.scheduling.engine.multi_worker import Lockstep, Parts
from tensorshare.scheduling.engine.profiler import Profiler
from tensorshare.scheduling.engine.put_backs import PutBacks
from tensorshare.scheduling.engine.service_monitor import ServiceMonitor

UNTIMED_STARTUP_S = 10.0  # This start-up time is assumed of a job that has shown no step.
MOST_SEGMENTS = 100  # Only this many of the latest segments are kept for each worker.
MOST_NOTES = 8


@dataclass
class RunHistory:
    """A job's earlier segments. A segment lasts from a start or a resumption to a suspension or the end.

    Each segment has a ledger of its own, since devices differ in speed.

    Attributes:
        done_s: The work done, in solo seconds.
        lost_s: The time from the job's very first step until the first of this segment, less `done_s`.
        suspended_s: The part of `lost_s` that lay between segments.
        waited_s: The part of `suspended_s` in which the job had no device.
        moving: True while a job that was put back is on its way to another device. It is still waiting.
        moved_s: The time that such moves have taken, which is no part of `lost_s`.
        method: How the job was last suspended.
        segments: For each device of each segment, its address and the times since the job was submitted.
    """

    suspensions: int = 0
    steps: int = 0
    done_s: float = 0.0
    lost_s: float = 0.0
    suspended_s: float = 0.0
    waited_s: float = 0.0
    moving: bool = False
    moved_s: float = 0.0
    step_s: float | None = None
    method: SuspendMethod = ""
    segments: list[tuple[str, float, float]] = field(default_factory=list)

    def add_suspended(self, seconds: float) -> None:
        """Book time that went into a suspension."""
        if self.moving:
            self.moved_s += seconds
            return
        self.lost_s += seconds
        self.suspended_s += seconds


@dataclass
class Tracker:
    """One job's phase, clocks and account. It turns the device's samples into a view and a status.

    Attributes:
        addresses: The devices that the job is on, or was last on, in the order of its ranks.
        stopped_as: The state in which the job ends, if the engine has stopped it.
        stop_reason: Why it was stopped, unless the user asked for that.
        held_s: For how long it was paused before its first step, which counts as waiting.
        segment_s: How long the present segment has lasted.
        startup_s: The time from its latest launch to a step.
        stolen_s: The time that a hypervisor has taken from it since its first step.
        corun: The record of its time in the latest pair that it was in.
        put_backs: The record of the times for which it was put back.
        doubt: Why its measurements cannot be trusted. It then takes no new partner, and teaches nothing.
        note: What its user should know of how it ran.
        notes: More of the same, which its devices have reported.
        company: What is kept while its present group is being timed.
        crowded: The names of the other jobs that held memory on its devices at the latest poll.
        rivalry: How the lab's other jobs held it up before the latest poll.
    """

    task: Task
    addresses: tuple[str, ...]
    queued_s: float
    polled_at: float
    phase: Phase = Phase.RUNNING
    stopped_as: State | None = None
    stop_reason: str = ""
    held_s: float = 0.0
    run_s: float = 0.0
    paused_s: float = 0.0
    segment_s: float = 0.0
    startup_s: float | None = None
    save_s: float | None = None
    stolen_s: float = 0.0
    memory_mib: float | None = None
    energy_j: float | None = None
    partners: list[str] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    step_time: RunningStepTime = field(default_factory=RunningStepTime)
    course: Course = field(default_factory=Course)
    history: RunHistory = field(default_factory=RunHistory)
    corun: CoRun | None = None
    put_backs: PutBacks = field(default_factory=PutBacks)
    doubt: Doubt | None = None
    service: ServiceMonitor | None = None
    note: str = ""
    notes: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    # The rest is not stored, and starts afresh in a new supervisor.
    sample: JobSample = field(default_factory=JobSample)
    company: Company = field(default_factory=Company)
    crowded: Sequence[str] = ()
    rivalry: Rivalry = field(default_factory=Rivalry)
    busy_share: float | None = None
    profiler: Profiler | None = None
    parts: Parts = field(default_factory=Parts)
    lockstep: Lockstep = field(default_factory=Lockstep)

    def __post_init__(self) -> None:
        if self.doubt:
            self._take_doubt(self.doubt)
        if self.ledger.own_baseline:
            self.single_out()
        if self.task.objective and self.service is None:
            self.service = ServiceMonitor(self.task.objective)
        self.ledger.planned_steps = self._segment_steps or 0

    def _take_doubt(self, doubt: Doubt) -> None:
        """Have the job run alone, unless it only lacks steps. The policy knows what that allows."""
        self.doubt = doubt
        if doubt.kind != "uncountable" or self.task.max_slowdown < math.inf:
            self.task = replace(self.task, alone=True)

    @property
    def given_workload(self) -> str:
        """The workload with which the job was submitted."""
        return (
            self.task.workload.removesuffix(f" {self.task.name}")
            if self.ledger.own_baseline
            else self.task.workload
        )

    def single_out(self) -> None:
        """Give the job a workload of its own, since it is unlike its siblings."""
        self.task = replace(self.task, workload=f"{self.task.workload} {self.task.name}")

    def may_enter(self, phase: Phase) -> bool:
        """Tell whether the table of transitions leads from the job's phase to this one."""
        return phase in TRANSITIONS[self.phase]

    def enter(self, phase: Phase) -> None:
        """Move the job to another phase."""
        if not self.may_enter(phase):
            raise AssertionError(f"Job {self.task.name!r} cannot go from {self.phase} to {phase}.")
        self.phase = phase

    @property
    def paused(self) -> bool:
        """Whether the job has been told to stand still, in its group or out of it."""
        return self.phase is Phase.PAUSED or self.phase is Phase.PUT_BACK

    @property
    def put_back(self) -> bool:
        """Whether the job has been put back, and so is in no group."""
        return self.phase is Phase.PUT_BACK

    @property
    def age_s(self) -> float:
        """The time from the job's submission until the latest poll."""
        return self.queued_s + self.held_s + self.put_backs.seconds + self.run_s

    @property
    def steps_done(self) -> int:
        """The steps that the job has taken, in all of its segments."""
        return self.history.steps + self.ledger.steps

    @property
    def done_s(self) -> float:
        """The work that the job has done in all of its segments, in solo seconds."""
        return self.history.done_s + self.ledger.done_s

    @property
    def total_steps(self) -> int | None:
        """The most steps that the job will take, if its progress bar or its trainer says."""
        return self.sample.total_steps and self.history.steps + self.sample.total_steps

    @property
    def resumed(self) -> bool:
        """Whether the job may have skipped or repeated steps by going on from a checkpoint of its own.

        `ts.Checkpoint` says at which step it goes on, so the count of a job that uses it stays whole.
        """
        method = self.history.method
        says_where = self.sample.steps_before is not None and method != "cuda-checkpoint"
        return (self.task.may_resume or method == "signal") and not says_where

    @property
    def ended_short(self) -> bool:
        """Whether the job has ended well before the steps that it declared or showed."""
        stated = self.total_steps or (not self.task.steps_learned and self.task.steps) or 0
        return self.sample.exit is not None and AGREE_WITHIN * self.steps_done < stated

    def set_task(self, task: Task) -> None:
        """Replace the job's description, as when its length has been learned or dropped."""
        self.task = task
        self.ledger.planned_steps = self._segment_steps or 0

    @property
    def _segment_steps(self) -> int | None:
        """The steps that remained when the job last started or resumed."""
        return self.task.steps and self.task.steps - self.history.steps

    def advance(self, now: float, sample: JobSample, mode: Mode, core_wait_s: float = 0.0) -> None:
        """Book the time since the last poll, which the job spent in `mode`.

        Args:
            core_wait_s: For how much of that time the lab's other jobs kept it waiting for a CPU core.
        """
        until = min(now, sample.exit.at) if sample.exit else now
        passed_s = max(0.0, until - self.polled_at)
        self.segment_s += passed_s
        if sample.doubt and sample.doubt != self.doubt:
            self._take_doubt(sample.doubt)
        if sample.notes or sample.edits:
            self.edits = tuple(dict.fromkeys((*self.edits, *sample.edits)))
            self.notes = tuple(dict.fromkeys((*self.notes, *sample.notes)))[-MOST_NOTES:]
        if self.ledger.first_step_at is None:
            self._book_startup(sample, until, passed_s)
        if passed_s:
            self.rivalry = Rivalry(min(1.0, core_wait_s / passed_s), sample.device_use)
        if sample.standing_still and self.put_back:
            asleep_s = max(0.0, min(passed_s, until - (sample.step_at or 0.0)))  # It first ended its step.
            self.run_s += passed_s - asleep_s
            self.put_backs.add(self.age_s, asleep_s, self.history.steps + sample.steps)
            self.ledger.put_back_s += 0.0 if sample.first_step_at is None else asleep_s
        elif sample.standing_still and sample.first_step_at is None and not self.history.suspensions:
            self.held_s += passed_s
        else:
            self.run_s += passed_s
            self.paused_s += passed_s if sample.standing_still else 0.0
        if sample.first_step_at is not None and sample.step_at is not None:
            self.ledger.advance(until, mode, sample.steps, sample.first_step_at, sample.step_at, self.rivalry)
            if sample.steps != self.sample.steps and self.ledger.warm:
                steps, work_s = self.ledger.steps, self.ledger.stepped_s
                self.step_time.observe(steps, work_s)
                self.course.observe(steps, work_s, self._segment_steps or sample.total_steps)
        if sample.save_s is not None:
            self.save_s = sample.save_s
        for usage in sample.usages or (sample.usage,):
            if usage and usage.memory_mib is not None:
                self.memory_mib = max(self.memory_mib or 0.0, usage.memory_mib)
        if sample.usage and sample.usage.busy_share is not None and not sample.standing_still:
            self.busy_share = sample.usage.busy_share
        if sample.usage and sample.first_step_at is not None and sample.usage.since >= sample.first_step_at:
            self.stolen_s += sample.usage.stolen_s
        if sample.energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + sample.energy_j
        if self.profiler and mode == "alone" and not self.ledger.disturbed:
            self.profiler.add(sample, core_wait_s)
        elif self.profiler:
            self.profiler.start_over(sample)
        self.polled_at, self.sample = now, sample

    def _book_startup(self, sample: JobSample, until: float, passed_s: float) -> None:
        """Time a segment's start-up. After a suspension it counts as lost, as do steps that are redone."""
        history, stepping_s = self.history, 0.0
        if sample.first_step_at is not None:
            stepping_s = until - sample.first_step_at
            held_s = 0.0 if history.suspensions else self.held_s + self.put_backs.seconds
            self.startup_s = max(0.0, self.segment_s - stepping_s - held_s)
        if history.suspensions and history.steps:
            history.add_suspended(max(0.0, passed_s - stepping_s))
        history.moving &= sample.first_step_at is None
        if sample.steps_before is not None:
            redone = max(0, history.steps - sample.steps_before)
            redone_s = min(redone * (history.step_s or 0.0), history.done_s)
            history.done_s, history.lost_s = history.done_s - redone_s, history.lost_s + redone_s
            history.steps = sample.steps_before
            self.ledger.planned_steps = self._segment_steps or 0

    def end_segment(self, method: SuspendMethod) -> None:
        """Close the segment that has just ended in a suspension. The time since its last step is lost."""
        history, ledger = self.history, self.ledger
        if ledger.first_step_at is not None:
            # A job that was put back has stood still since its last step, which is booked already.
            asleep_s = min(ledger.put_back_s, ledger.pending.get("paused", 0.0)) * history.moving
            self.save_s = ledger.now - ledger.step_at - asleep_s
            history.add_suspended(self.save_s)
            history.lost_s += max(0.0, ledger.elapsed_s - self.save_s - ledger.stepped_s)
        history.suspensions += 1
        history.steps += ledger.steps
        history.done_s += ledger.stepped_s
        history.step_s = self.step_time.step_s or ledger.solo.step_s or history.step_s
        history.method, history.segments = method, self._segments()
        self.polled_at = min(self.polled_at, self.sample.exit.at if self.sample.exit else self.polled_at)
        self.ledger, self.sample, self.parts = Ledger(own_baseline=ledger.own_baseline), JobSample(), Parts()
        self.corun, self.profiler, self.stolen_s = None, None, 0.0
        self.enter(Phase.SUSPENDED)

    def _segments(self) -> list[tuple[str, float, float]]:
        until_s = self.age_s
        addresses = () if self.phase is Phase.SUSPENDED else self.addresses
        present = [(address, until_s - self.segment_s, until_s) for address in addresses]
        return [*self.history.segments, *present][-MOST_SEGMENTS * len(self.addresses) :]

    def wait_until(self, now: float) -> None:
        """Book the time for which the job has been suspended."""
        passed_s, self.polled_at = max(0.0, now - self.polled_at), now
        self.run_s += passed_s
        self.history.waited_s += passed_s
        self.history.add_suspended(passed_s)

    def begin_segment(self, addresses: Sequence[str], now: float) -> None:
        """Take note that the suspended job has been started again, on these devices."""
        if self.service:
            self.service = ServiceMonitor(self.service.objective, self.service.serving)
        self.wait_until(now)
        self.addresses, self.segment_s, self.step_time = tuple(addresses), 0.0, RunningStepTime()
        self.course = Course()
        self.ledger.planned_steps = self._segment_steps or 0
        self.enter(Phase.RUNNING)

    def resume_state(self) -> ResumeState:
        """Return what a policy may know of the job while it is suspended."""
        budget = self._budget()
        return ResumeState(
            at=self.polled_at,
            steps=self.history.steps,
            budget=budget,
            remaining=self._remaining(budget),
            served_s=self._served_s,
            move_s=self._move_s,
            anchored=self.history.method == "cuda-checkpoint",
        )

    def _budget(self) -> Budget:
        """Return the account of all of the job's segments together."""
        budget, history = self.ledger.budget(self.task.max_slowdown, self._segment_steps), self.history
        if not history.suspensions:
            return budget
        remaining_s, steps = budget.remaining_s, self._segment_steps
        if self.ledger.solo.step_s is None and history.step_s and steps and steps >= self.ledger.steps:
            remaining_s = (steps - self.ledger.steps) * history.step_s
        done_s, lost_s = budget.done_s + history.done_s, budget.lost_s + history.lost_s
        return budget._replace(remaining_s=remaining_s, done_s=done_s, lost_s=lost_s)

    def _remaining(self, budget: Budget) -> RemainingTime | None:
        if budget.remaining_s is None:
            return None
        if self.step_time.step_s is None:
            return RemainingTime(budget.remaining_s, PROFILE_ERROR)
        steps = (self._segment_steps or 0) - self.ledger.steps
        return RemainingTime(steps * self.step_time.step_s, self.step_time.error)

    def _time_left(self, budget: Budget) -> RemainingTime | None:
        """Return the time left that the user is told. No limit rests on it, so a shown total will do."""
        done = self.ledger.steps
        steps = next((n for n in (self._segment_steps, self.sample.total_steps) if n and n >= done), None)
        if not (steps and done):
            return self._remaining(budget)
        step_s = self.ledger.solo.step_s or self.history.step_s
        untimed = RemainingTime((steps - done) * step_s, PROFILE_ERROR) if step_s else None
        return self.course.remaining(steps - done) or untimed

    @property
    def _served_s(self) -> float:
        return self.held_s + self.run_s - self.history.waited_s

    @property
    def _move_s(self) -> float:
        """The cost of a suspension. Until a save has been timed, it is taken to be as long as a start-up."""
        startup_s = UNTIMED_STARTUP_S if self.startup_s is None else self.startup_s
        return startup_s + (startup_s if self.save_s is None else self.save_s)

    def view(self) -> RunningJob:
        """Return what a policy may know of the job while it is on its devices."""
        ledger, budget, method = self.ledger, self._budget(), self.sample.suspend_method
        due = ledger.baseline_due
        return RunningJob(
            task=self.task,
            phase=self.phase,
            budget=budget._replace(stolen_share=self.stolen_s / ledger.elapsed_s)
            if self.stolen_s
            else budget,
            first_step_at=ledger.first_step_at,
            check_s=self._alone_s,
            baseline_due=due,
            memory_mib=self.memory_mib,
            slowdown_now=ledger.slowdown_at(ledger.shared_lately, TIMED_S),
            remaining=self._remaining(budget),
            served_s=self._served_s,
            segment_s=self.segment_s,
            move_s=self._move_s if method and not self.stopped_as else None,
            anchored=method == "cuda-checkpoint",
            resuming=ledger.first_step_at is None and self.history.suspensions > 0,
            service=self.service.view() if self.service else None,
            addresses=self.addresses if len(self.addresses) > 1 else (),
            baseline_overdue=due and ledger.baseline_overdue,
            profiling=self.profiler is not None,
            timed_s=ledger.shared_lately.seconds,
            allowance_s=ledger.allowance_s if self._may_be_put_back else 0.0,
            steady=ledger.steady,
            in_gap=ledger.warm and not ledger.steady,
            busy_share=self.busy_share,
            core_wait=self.rivalry.core_wait,
            suspended_s=self.history.suspended_s,
            put_backs=len(self.put_backs.spans),
        )

    @property
    def _may_be_put_back(self) -> bool:
        """Whether the job's phase and past allow a put back. A resume opens no new allowance."""
        return not self.history.suspensions and (self.paused or self.phase is Phase.RUNNING)

    @property
    def _alone_s(self) -> float:
        """How long the job must run alone for its profile or, if it has one, for a check."""
        ledger = self.ledger
        if self.profiler is None:
            return ledger.check_s
        return self.profiler.needs_s(ledger.solo.step_s or ledger.unsettled.step_s)

    def status(self) -> Status:
        """Return where the job stands, or how it ended, for the store and the report."""
        end, suspended = self.sample.exit, self.phase is Phase.SUSPENDED
        state, error = self.stopped_as or "done", self.stop_reason
        if end is None:
            state, error = "suspended" if suspended else "queued" if self.put_back else "running", ""
        elif self.stopped_as is None and end.code != 0:
            state, error = "interrupted" if end.lost else "failed", self._failure(end)
        budget, history = self._budget(), self.history
        remaining = self._time_left(budget)
        slowdown, projected = self._slowdowns(budget)
        put_back_s = self.put_backs.seconds + history.moved_s
        return Status(
            state=state,
            device=self.addresses[0],
            others=self.addresses[1:],
            exit_code=end.code if end else None,
            error=error,
            stopped=self.stopped_as is not None,
            crowded_out=self.crowded_out,
            doubt=self.doubt.reason if self.doubt else "",
            slowdown=slowdown,
            projected_slowdown=projected,
            partners=tuple(self.partners),
            steps_done=self.steps_done,
            stepping=self.ledger.first_step_at is not None,
            queued_s=self.queued_s,
            wait_s=self.queued_s + self.held_s + put_back_s - self._stepless_pause_s,
            run_s=self.run_s - history.moved_s + self._stepless_pause_s,
            put_back_s=put_back_s,
            put_backs=tuple(self.put_backs.spans),
            paused_s=self.paused_s + self._stepless_pause_s,
            remaining_s=remaining and remaining.seconds,
            remaining_error=remaining and remaining.error,
            suspends_by=history.method if suspended else self.sample.suspend_method,
            suspensions=history.suspensions,
            suspended_s=history.suspended_s,
            segments=self._segments() if history.suspensions else (),
            serving=self.service.serving if self.service else None,
            energy_j=self.energy_j,
            steps=self.task.steps or self.total_steps,
            note=self.note,
            stepless_s=self.ledger.done_s - self.ledger.stepped_s,
            resumed=self.resumed,
            ended_short=self.ended_short,
            notes=self.notes,
            edits=self.edits,
            may_have_finished=bool(end and end.may_have_finished and not self.stopped_as),
            never_began=bool(end and end.never_began and not self.stopped_as),
        )

    @property
    def _stepless_pause_s(self) -> float:
        """The time for which a job that has finished without a step was held. That was no wait, after all."""
        end = self.sample.exit
        return self.held_s if end and end.code == 0 and not self.steps_done else 0.0

    def _lone_slowdown(self) -> float:
        """Return the slowdown of a job that never had company, as far as its pauses caused it."""
        paused_s = self.paused_s + self._stepless_pause_s
        elapsed_s = self.ledger.elapsed_s or self.run_s + self._stepless_pause_s
        return elapsed_s / (elapsed_s - paused_s) if elapsed_s > paused_s else 1.0

    def _slowdowns(self, budget: Budget) -> tuple[float | None, float | None]:
        """Return the job's slowdown so far, and the one that it would end with if left alone from now on."""
        slowed = self.partners or self.history.suspensions
        if self.service or (self.doubt and (slowed or self.doubt.kind == "strayed")):
            return None, None
        slowdown = (
            self.ledger.slowdown if self.partners else max(self._lone_slowdown(), self.ledger.slowdown or 1.0)
        )
        if self.history.suspensions:
            timed = budget.done_s > 0 and (slowdown or self.ledger.first_step_at is None)
            slowdown = 1 + max(0.0, budget.lost_s) / budget.done_s if timed else None
        slowed = bool(slowed or (self.paused_s and self.ledger.solo.step_s))
        return (
            slowdown,
            budget.projected_slowdown if slowdown and slowed and not self.sample.exit else slowdown,
        )

    @property
    def crowded_out(self) -> bool:
        """Whether the job has run out of memory beside a partner."""
        return bool(
            self.crowded and self.sample.exit and self.sample.exit.out_of_memory and not self.stopped_as
        )

    @property
    def over_time(self) -> bool:
        """Whether the job has passed its time limit. The time that sharing has cost it does not count."""
        limit_s = self.task.time_limit_s
        return limit_s is not None and self.run_s - self._budget().lost_s > limit_s

    def _failure(self, end: Exit) -> str:
        if end.error or not self.crowded:
            return end.explained
        others = self.crowded[0] if len(self.crowded) == 1 else f"{len(self.crowded)} other jobs"
        return f"{end.explained} beside {others}"
