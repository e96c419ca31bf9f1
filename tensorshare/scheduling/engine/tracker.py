"""What the engine remembers about one job, from its first start until it ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tensorshare.core.budget import Budget
from tensorshare.core.device import Doubt, Exit, JobSample
from tensorshare.core.lengths import AGREE_WITHIN
from tensorshare.core.phases import TRANSITIONS, Phase
from tensorshare.core.queue import Task
from tensorshare.core.records import State, Status
from tensorshare.scheduling.budget.account import Account
from tensorshare.scheduling.budget.ledger import Ledger, Mode, Rivalry
from tensorshare.scheduling.engine.clock import Clock
from tensorshare.scheduling.engine.company import Company
from tensorshare.scheduling.engine.multi_worker import Ranks
from tensorshare.scheduling.engine.profiler import Profiler
from tensorshare.scheduling.engine.put_backs import PutBacks
from tensorshare.scheduling.engine.readings import Readings
from tensorshare.scheduling.engine.service_monitor import ServiceMonitor

MOST_SEGMENTS = 100  # Only this many of the latest segments are kept for each worker.


@dataclass
class Tracker:
    """One job's phase and records. It passes each sample on to them, and makes a status of them.

    Attributes:
        addresses: The devices that the job is on, or was last on, in the order of its ranks.
        stopped_as: The state in which the job ends, if the engine has stopped it.
        stop_reason: Why it was stopped, unless the user asked for that.
        doubt: Why its measurements cannot be trusted. It then takes no new partner, and teaches nothing.
        note: What its user should know of its length.
        kind: The kind of its devices.
    """

    task: Task
    addresses: tuple[str, ...]
    polled_at: float
    clock: Clock
    account: Account = field(default_factory=Account)
    readings: Readings = field(default_factory=Readings)
    company: Company = field(default_factory=Company)
    phase: Phase = Phase.RUNNING
    stopped_as: State | None = None
    stop_reason: str = ""
    doubt: Doubt | None = None
    note: str = ""
    service: ServiceMonitor | None = None
    # The rest is not stored, and starts afresh in a new supervisor.
    kind: str = ""
    sample: JobSample = field(default_factory=JobSample)
    profiler: Profiler | None = None
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        if self.doubt:
            self._take_doubt(self.doubt)
        if self.ledger.own_baseline:
            self.single_out()
        if self.task.objective and self.service is None:
            self.service = ServiceMonitor(self.task.objective)
        self.account.expect(self.task.steps)

    @property
    def ledger(self) -> Ledger:
        """The account of the job's present segment."""
        return self.account.ledger

    @property
    def put_backs(self) -> PutBacks:
        """The record of the times for which the job was put back."""
        return self.clock.put_backs

    def set_task(self, task: Task) -> None:
        """Replace the job's description, as when its length has been learned or dropped."""
        self.task = task
        self.account.expect(task.steps)

    def _take_doubt(self, doubt: Doubt) -> None:
        """Have the job run alone, unless it only lacks steps. The policy knows what that allows."""
        self.doubt = doubt
        if doubt.kind != "uncountable" or self.task.max_slowdown < math.inf:
            self.task = replace(self.task, alone=True)

    @property
    def given_workload(self) -> str:
        """The workload with which the job was submitted."""
        workload = self.task.workload
        return workload.removesuffix(f" {self.task.name}") if self.ledger.own_baseline else workload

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
    def can_suspend(self) -> bool:
        """Whether the job can be asked to leave now."""
        return bool(self.sample.suspend_method) and self.may_enter(Phase.SUSPENDING)

    @property
    def total_steps(self) -> int | None:
        """The most steps that the job will take, if its progress bar or its trainer says."""
        return self.sample.total_steps and self.account.history.steps + self.sample.total_steps

    @property
    def resumed(self) -> bool:
        """Whether the job may have skipped or repeated steps by going on from a checkpoint of its own.

        `ts.Checkpoint` says at which step it goes on, so the count of a job that uses it stays whole.
        """
        method = self.account.history.method
        says_where = self.sample.steps_before is not None and method != "cuda-checkpoint"
        return (self.task.may_resume or method == "signal") and not says_where

    @property
    def ended_short(self) -> bool:
        """Whether the job has ended well before the steps that it declared or showed."""
        stated = self.total_steps or (not self.task.steps_learned and self.task.steps) or 0
        return self.sample.exit is not None and AGREE_WITHIN * self.account.steps < stated

    @property
    def crowded_out(self) -> bool:
        """Whether the job has run out of memory beside other jobs."""
        end = self.sample.exit
        return bool(end and end.out_of_memory and self.company.neighbours and not self.stopped_as)

    @property
    def over_time(self) -> bool:
        """Whether the job has passed its time limit. The time that sharing has cost it does not count."""
        limit_s = self.task.time_limit_s
        return limit_s is not None and self.clock.run_s - self.budget.lost_s > limit_s

    def advance(self, now: float, sample: JobSample, mode: Mode, core_wait_s: float = 0.0) -> None:
        """Book the time since the last poll, which the job spent in `mode`.

        Args:
            core_wait_s: For how much of that time the lab's other jobs kept it waiting for a CPU core.
        """
        until = min(now, sample.exit.at) if sample.exit else now
        passed_s, ledger, company = max(0.0, until - self.polled_at), self.ledger, self.company
        if sample.doubt and sample.doubt != self.doubt:
            self._take_doubt(sample.doubt)
        if sample.benchmarks and not self.sample.benchmarks:
            self.readings.memory_mib = None
        self.readings.add(sample)
        self._book_time(sample, until, passed_s)
        if passed_s:
            company.rivalry = Rivalry(min(1.0, core_wait_s / passed_s), sample.device_use)
        if sample.first_step_at is not None and sample.step_at is not None:
            ledger.advance(until, mode, sample.steps, sample.first_step_at, sample.step_at, company.rivalry)
            if sample.steps != self.sample.steps:
                self.account.observe_steps(sample.total_steps)
        if self.profiler and mode == "alone" and not ledger.disturbed:
            self.profiler.add(sample, core_wait_s)
        elif self.profiler:
            self.profiler.start_over(sample)
        self.polled_at, self.sample = now, sample

    def _book_time(self, sample: JobSample, until: float, passed_s: float) -> None:
        """Time the job's start-up and its saves, and book a stretch as put back, held or running."""
        clock, account, first_at = self.clock, self.account, sample.first_step_at
        clock.segment_s += passed_s
        if account.ledger.first_step_at is None:
            stepping_s = 0.0 if first_at is None else until - first_at
            if first_at is not None:
                held_s = 0.0 if account.history.suspensions else clock.held_s + clock.put_backs.seconds
                clock.startup_s = max(0.0, clock.segment_s - stepping_s - held_s)
            account.book_startup(sample, max(0.0, passed_s - stepping_s))
        if sample.save_s is not None:
            clock.save_s = sample.save_s
        if sample.standing_still and self.put_back:
            asleep_s = max(0.0, min(passed_s, until - (sample.step_at or 0.0)))  # It first ended its step.
            clock.run_s += passed_s - asleep_s
            clock.put_backs.add(clock.age_s, asleep_s, account.history.steps + sample.steps)
            account.ledger.put_back_s += 0.0 if first_at is None else asleep_s
        elif sample.standing_still and first_at is None and not account.history.suspensions:
            clock.held_s += passed_s
        else:
            clock.run_s += passed_s
            clock.paused_s += passed_s if sample.standing_still else 0.0

    def end_segment(self, end: Exit) -> None:
        """Close the segment that has just ended in a suspension."""
        if (save_s := self.account.end_segment(end.suspended)) is not None:
            self.clock.save_s = save_s
        self.account.history.segments = self._segments()
        self.polled_at = min(self.polled_at, end.at)
        self.sample, self.ranks, self.profiler = JobSample(), Ranks(), None
        self.company.corun, self.readings.stolen_s = None, 0.0
        self.enter(Phase.SUSPENDED)

    def _segments(self) -> list[tuple[str, float, float]]:
        until_s = self.clock.age_s
        addresses = () if self.phase is Phase.SUSPENDED else self.addresses
        present = [(address, until_s - self.clock.segment_s, until_s) for address in addresses]
        return [*self.account.history.segments, *present][-MOST_SEGMENTS * len(self.addresses) :]

    def wait_until(self, now: float) -> None:
        """Book the time for which the job has been suspended."""
        passed_s, self.polled_at = max(0.0, now - self.polled_at), now
        self.clock.run_s += passed_s
        self.account.history.waited_s += passed_s
        self.account.history.add_suspended(passed_s)

    def begin_segment(self, addresses: Sequence[str], now: float) -> None:
        """Take note that the suspended job has been started again, on these devices."""
        if self.service:
            self.service = ServiceMonitor(self.service.objective, self.service.serving)
        self.wait_until(now)
        self.addresses, self.clock.segment_s = tuple(addresses), 0.0
        self.account.begin_segment()
        self.enter(Phase.RUNNING)

    @property
    def budget(self) -> Budget:
        """The job's budget under its limit."""
        return self.account.budget(self.task.max_slowdown)

    @property
    def served_s(self) -> float:
        """The total time for which the job has had devices."""
        return self.clock.held_s + self.clock.run_s - self.account.history.waited_s

    def status(self) -> Status:
        """Return where the job stands, or how it ended, for the store and the report."""
        end, suspended = self.sample.exit, self.phase is Phase.SUSPENDED
        state, error = self.stopped_as or "done", self.stop_reason
        if end is None:
            state, error = "suspended" if suspended else "queued" if self.put_back else "running", ""
        elif self.stopped_as is None and end.code != 0:
            state, error = "interrupted" if end.lost else "failed", _failure(end, self.company.neighbours)
        budget, clock, history = self.budget, self.clock, self.account.history
        remaining = self.account.time_left(budget, self.sample.total_steps)
        # For a job that has finished without a step, the time held was no wait after all, but a pause.
        held_s = clock.held_s if end and end.code == 0 and not self.account.steps else 0.0
        slowdown, projected = self._slowdowns(budget, held_s)
        put_back_s = clock.put_backs.seconds + history.moved_s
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
            partners=tuple(self.company.partners),
            steps_done=self.account.steps,
            stepping=self.ledger.first_step_at is not None,
            queued_s=clock.queued_s,
            wait_s=clock.queued_s + clock.held_s + put_back_s - held_s,
            run_s=clock.run_s - history.moved_s + held_s,
            put_back_s=put_back_s,
            put_backs=tuple(clock.put_backs.spans),
            paused_s=clock.paused_s + held_s,
            remaining_s=remaining and remaining.seconds,
            remaining_error=remaining and remaining.error,
            suspends_by=history.method if suspended else self.sample.suspend_method,
            suspensions=history.suspensions,
            suspended_s=history.suspended_s,
            segments=self._segments() if history.suspensions else (),
            serving=self.service.serving if self.service else None,
            energy_j=self.readings.energy_j,
            steps=self.task.steps or self.total_steps,
            note=self.note,
            stepless_s=self.ledger.done_s - self.ledger.stepped_s,
            resumed=self.resumed,
            ended_short=self.ended_short,
            notes=self.readings.notes,
            edits=self.readings.edits,
            may_have_finished=bool(end and end.may_have_finished and not self.stopped_as),
            never_began=bool(end and end.never_began and not self.stopped_as),
        )

    def _slowdowns(self, budget: Budget, held_s: float) -> tuple[float | None, float | None]:
        """Return the job's slowdown so far, and the one that it would end with if left alone from now on."""
        ledger, partners, suspensions = self.ledger, self.company.partners, self.account.history.suspensions
        if self.service or (self.doubt and (partners or suspensions or self.doubt.kind == "strayed")):
            return None, None
        slowdown = ledger.slowdown
        if not partners:  # Its pauses tell its slowdown, even if it has no steps or no baseline.
            paused_s, elapsed_s = self.clock.paused_s + held_s, ledger.elapsed_s or self.clock.run_s + held_s
            slowdown = max(
                elapsed_s / (elapsed_s - paused_s) if elapsed_s > paused_s else 1.0, slowdown or 1.0
            )
        if suspensions:
            timed = budget.done_s > 0 and (slowdown or ledger.first_step_at is None)
            slowdown = 1 + max(0.0, budget.lost_s) / budget.done_s if timed else None
        slowed = partners or suspensions or (self.clock.paused_s and ledger.solo.step_s)
        return (
            slowdown,
            budget.projected_slowdown if slowdown and slowed and not self.sample.exit else slowdown,
        )


def _failure(end: Exit, neighbours: Sequence[str]) -> str:
    if end.error or not neighbours:
        return end.explained
    others = neighbours[0] if len(neighbours) == 1 else f"{len(neighbours)} other jobs"
    return f"{end.explained} beside {others}"
