"""What the engine remembers about one running job."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from tensorshare.budget.ledger import Ledger, Mode, Pace
from tensorshare.core.queue import Task
from tensorshare.core.records import CoRun, State, Status
from tensorshare.core.scheduling import Exit, JobSample, RunningJob
from tensorshare.engine.profiler import Profiler

FIRST_REPORT_S = 3.0  # together, before a co-run is first recorded


@dataclass
class Tracker:
    task: Task
    device: str
    queued_s: float
    held_s: float = 0.0  # before the first step
    run_s: float = 0.0
    paused_s: float = 0.0
    partners: list[str] = field(default_factory=list)
    memory_mib: float | None = None
    stolen_s: float = 0.0  # since the first step
    stopping: State | None = None  # the state that it ends in, if we stopped it
    why: str = ""  # if that was not asked for
    ledger: Ledger = field(default_factory=Ledger)
    corun: CoRun | None = None  # with the present partner
    # The rest starts afresh in a new supervisor.
    polled_at: float = 0.0
    paused: bool = False
    sample: JobSample = field(default_factory=JobSample)
    corun_reported_s: float = 0.0
    profiler: Profiler | None = None

    def __post_init__(self) -> None:
        self.ledger.planned_steps = self.task.steps or 0

    def advance(self, now: float, sample: JobSample, mode: Mode) -> None:
        """Book the time since the last poll."""
        until = min(now, sample.exit.at) if sample.exit else now
        passed_s = max(0.0, until - self.polled_at)
        if sample.held and sample.first_step_at is None:
            self.held_s += passed_s
        else:
            self.run_s += passed_s
            self.paused_s += passed_s if sample.held else 0.0
        if sample.first_step_at is not None and sample.step_at is not None:
            self.ledger.advance(until, mode, sample.steps, sample.first_step_at, sample.step_at)
        if sample.usage and sample.usage.memory_mib is not None:
            self.memory_mib = max(self.memory_mib or 0.0, sample.usage.memory_mib)
        if sample.usage and sample.first_step_at is not None and sample.usage.since >= sample.first_step_at:
            self.stolen_s += sample.usage.stolen_s
        if self.profiler:
            self.profiler.add(sample)
        self.polled_at, self.sample = now, sample

    def view(self) -> RunningJob:
        ledger = self.ledger
        budget = ledger.budget(self.task.max_slowdown, self.task.steps)
        return RunningJob(
            self.task,
            budget._replace(stolen_share=self.stolen_s / ledger.elapsed_s) if self.stolen_s else budget,
            ledger.first_step_at,
            self.paused,
            ledger.check_s,
            self.memory_mib,
            ledger.slowdown_at(ledger.paired_lately, least_s=1.5),  # one bad moment must not part a pair
            ledger.baseline_due,
        )

    def status(self) -> Status:
        end, state, error = self.sample.exit, self.stopping or "done", self.why
        if end is None:
            state, error = "running", ""
        elif self.stopping is None and end.code != 0:
            state, error = "failed", self._failure(end)
        budget = self.ledger.budget(self.task.max_slowdown, self.task.steps)
        # A job that never had company ran at its solo speed, whether or not it showed steps.
        projected = slowdown = self.ledger.slowdown if self.partners else 1.0
        if slowdown and self.partners and not end:
            projected = budget.projected_slowdown
        return Status(
            state,
            self.device,
            end.code if end else None,
            slowdown,
            tuple(self.partners),
            self.ledger.steps,
            self.queued_s + self.held_s,
            self.run_s,
            self.paused_s,
            error,
            self.queued_s,
            projected,
            budget.remaining_s,
            self.stopping is not None,
            self.crowded_out,
        )

    @property
    def crowded_out(self) -> bool:
        return bool(self.corun and self.sample.exit and self.sample.exit.out_of_memory and not self.stopping)

    @property
    def over_time(self) -> bool:
        limit_s = self.task.time_limit_s
        return limit_s is not None and self.run_s - (self.ledger.elapsed_s - self.ledger.done_s) > limit_s

    def _failure(self, end: Exit) -> str:
        return (
            f"{end.explained} beside {self.partners[-1]}" if self.corun and not end.error else end.explained
        )

    def memo(self) -> dict[str, Any]:
        """Plain data from which `restore` carries on."""
        memo = {name: getattr(self, name) for name in _KEPT}
        return memo | {"ledger": asdict(self.ledger), "corun": self.corun and asdict(self.corun)}

    @classmethod
    def restore(cls, task: Task, memo: dict[str, Any]) -> "Tracker":
        paces = {f.name: Pace(**memo["ledger"][f.name]) for f in fields(Ledger) if f.type is Pace}
        return cls(
            task,
            ledger=Ledger(**memo["ledger"] | paces),
            corun=memo["corun"] and CoRun(**memo["corun"]),
            **{name: memo[name] for name in _KEPT},
        )


_KEPT = (
    "device",
    "queued_s",
    "held_s",
    "run_s",
    "paused_s",
    "partners",
    "memory_mib",
    "stolen_s",
    "stopping",
    "why",
    "polled_at",
)
