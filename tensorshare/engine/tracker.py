"""What the engine remembers about one running job."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from tensorshare.budget.ledger import Ledger, Mode, Pace
from tensorshare.budget.sampling import Sampling
from tensorshare.core.budget import PROFILE_ERROR, Budget, Left
from tensorshare.core.queue import Past, Task
from tensorshare.core.records import CoRun, Means, State, Status
from tensorshare.core.scheduling import Doubt, Exit, JobSample, RunningJob
from tensorshare.core.serving import Serving
from tensorshare.engine.gangs import Lockstep, Parts
from tensorshare.engine.profiler import Profiler
from tensorshare.engine.services import Watch

FIRST_REPORT_S = 3.0  # together, before a co-run is first recorded
UNTIMED_START_S = 10.0  # assumed of a job that has shown no step
MOST_STAYS = 100  # that are kept


@dataclass
class Earlier:
    """A job's stays before this one. Each stay has a ledger of its own, since devices differ in speed."""

    count: int = 0
    steps: int = 0
    done_s: float = 0.0
    lost_s: float = 0.0  # from its very first step until the first of this stay, less `done_s`
    suspended_s: float = 0.0  # the part of `lost_s` between stays
    away_s: float = 0.0  # the part of that with no device
    step_s: float | None = None
    means: Means = ""  # by which it last left
    stays: list[tuple[str, float, float]] = field(default_factory=list)  # where, and from when until when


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
    sampling: Sampling = field(default_factory=Sampling)
    earlier: Earlier = field(default_factory=Earlier)
    away: bool = False  # it is suspended
    stay_s: float = 0.0
    start_s: float | None = None  # from its latest launch to a step
    save_s: float | None = None
    leaving: bool = False
    others: tuple[str, ...] = ()  # its further devices
    beside_service: bool = False  # or is one. Such a co-run is throttled, and says nothing of the pair.
    energy_j: float | None = None
    watch: Watch | None = None  # of a service. Only its record outlives the supervisor.
    doubt: Doubt | None = None  # A job in doubt takes no new partner, and nothing is learned from it.
    # The rest starts afresh in a new supervisor.
    polled_at: float = 0.0
    paused: bool = False
    sample: JobSample = field(default_factory=JobSample)
    corun_reported_s: float = 0.0
    profiler: Profiler | None = None
    parts: Parts = field(default_factory=Parts)
    lockstep: Lockstep = field(default_factory=Lockstep)
    failing: bool = False  # one machine's ranks have failed, and the others have been told to end
    # True if its pace says nothing of one pair: it has had several partners at once, or one is in doubt.
    pace_is_mixed: bool = False

    @property
    def room(self) -> tuple[str, ...]:
        return (self.device, *self.others)

    def __post_init__(self) -> None:
        self.others = tuple(self.others)  # JSON makes a list of it
        if self.doubt:
            self._distrust(Doubt(*self.doubt))
        if self.task.objective and self.watch is None:
            self.watch = Watch(self.task.objective, self.task.policy, Serving())
        self.ledger.planned_steps = self._steps_to_take or 0

    def _distrust(self, doubt: Doubt) -> None:
        self.doubt, self.task = doubt, replace(self.task, alone=True)

    @property
    def _steps_to_take(self) -> int | None:
        """In this stay."""
        return self.task.steps and self.task.steps - self.earlier.steps

    def advance(self, now: float, sample: JobSample, mode: Mode) -> None:
        """Book the time since the last poll."""
        until = min(now, sample.exit.at) if sample.exit else now
        passed_s = max(0.0, until - self.polled_at)
        self.stay_s += passed_s
        if sample.doubt and sample.doubt != self.doubt:
            self._distrust(sample.doubt)
        if self.ledger.first_step_at is None:
            self._before_first_step(sample, until, passed_s)
        if sample.held and sample.first_step_at is None and not self.earlier.count:
            self.held_s += passed_s
        else:
            self.run_s += passed_s
            self.paused_s += passed_s if sample.held else 0.0
        if sample.first_step_at is not None and sample.step_at is not None:
            self.ledger.advance(until, mode, sample.steps, sample.first_step_at, sample.step_at)
            if sample.steps != self.sample.steps and self.ledger.warm:
                self.sampling.add(self.ledger.steps, self.ledger.stepped_s)
        if sample.save_s is not None:
            self.save_s = sample.save_s
        for usage in sample.usages or (sample.usage,):
            if usage and usage.memory_mib is not None:
                self.memory_mib = max(self.memory_mib or 0.0, usage.memory_mib)
        if sample.usage and sample.first_step_at is not None and sample.usage.since >= sample.first_step_at:
            self.stolen_s += sample.usage.stolen_s
        if sample.energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + sample.energy_j
        if self.profiler:
            self.profiler.add(sample)
        self.polled_at, self.sample = now, sample

    def _before_first_step(self, sample: JobSample, until: float, passed_s: float) -> None:
        earlier, stepping_s = self.earlier, 0.0
        if sample.first_step_at is not None:
            stepping_s = until - sample.first_step_at
            self.start_s = max(0.0, self.stay_s - stepping_s - (0.0 if earlier.count else self.held_s))
        if earlier.count and earlier.steps:
            self._lose(max(0.0, passed_s - stepping_s))
        if sample.steps_before is not None:
            redone_s = min(
                max(0, earlier.steps - sample.steps_before) * (earlier.step_s or 0.0), earlier.done_s
            )
            earlier.done_s, earlier.lost_s = earlier.done_s - redone_s, earlier.lost_s + redone_s
            earlier.steps = sample.steps_before
            self.ledger.planned_steps = self._steps_to_take or 0

    def _lose(self, seconds: float) -> None:
        self.earlier.lost_s += seconds
        self.earlier.suspended_s += seconds

    def leave(self, means: Means) -> None:
        """Close the stay that has just ended in a suspension. All since its last step is lost."""
        earlier, ledger = self.earlier, self.ledger
        if ledger.first_step_at is not None:
            self.save_s = ledger.now - ledger.step_at
            self._lose(self.save_s)
            earlier.lost_s += max(0.0, ledger.step_at - ledger.first_step_at - ledger.stepped_s)
        earlier.count, earlier.steps, earlier.means = earlier.count + 1, earlier.steps + ledger.steps, means
        earlier.done_s += ledger.stepped_s
        earlier.step_s = self.sampling.step_s or ledger.solo.step_s or earlier.step_s
        self.polled_at = min(self.polled_at, self.sample.exit.at if self.sample.exit else self.polled_at)
        earlier.stays = self._stays()
        self.ledger, self.sample, self.corun, self.profiler = Ledger(), JobSample(), None, None
        self.away, self.leaving, self.paused, self.stolen_s, self.parts = True, False, False, 0.0, Parts()

    def _stays(self) -> list[tuple[str, float, float]]:
        until_s = self.queued_s + self.held_s + self.run_s  # since it was submitted
        present = [] if self.away else [(address, until_s - self.stay_s, until_s) for address in self.room]
        return [*self.earlier.stays, *present][-MOST_STAYS * len(self.room) :]

    def wait_until(self, now: float) -> None:
        """Book the time for which it has been suspended."""
        passed_s, self.polled_at = max(0.0, now - self.polled_at), now
        self.run_s += passed_s
        self.earlier.away_s += passed_s
        self._lose(passed_s)

    def come_back(self, room: Sequence[str], now: float) -> None:
        if self.watch:
            self.watch = Watch(self.watch.objective, self.task.policy, self.watch.serving)
        self.wait_until(now)
        self.device, self.others = room[0], tuple(room[1:])
        self.away, self.stay_s, self.sampling = False, 0.0, Sampling()
        self.ledger.planned_steps = self._steps_to_take or 0

    def past(self) -> Past:
        budget = self._budget()
        return Past(
            self.polled_at,
            self.earlier.steps,
            budget,
            self._left(budget),
            self._served_s,
            self._move_s,
            self.earlier.means == "cuda-checkpoint",
        )

    def _budget(self) -> Budget:
        budget, earlier = self.ledger.budget(self.task.max_slowdown, self._steps_to_take), self.earlier
        if not earlier.count:
            return budget
        remaining_s, steps = budget.remaining_s, self._steps_to_take
        if self.ledger.solo.step_s is None and earlier.step_s and steps and steps >= self.ledger.steps:
            remaining_s = (steps - self.ledger.steps) * earlier.step_s
        done_s, lost_s = budget.done_s + earlier.done_s, budget.lost_s + earlier.lost_s
        return budget._replace(remaining_s=remaining_s, done_s=done_s, lost_s=lost_s)

    def _left(self, budget: Budget) -> Left | None:
        if budget.remaining_s is None:
            return None
        if self.sampling.step_s is None:
            return Left(budget.remaining_s, PROFILE_ERROR)
        steps = (self._steps_to_take or 0) - self.ledger.steps
        return Left(steps * self.sampling.step_s, self.sampling.error)

    @property
    def _served_s(self) -> float:
        return self.held_s + self.run_s - self.earlier.away_s

    @property
    def _move_s(self) -> float:
        """Until a save has been timed, it is taken to last as long as a start."""
        start_s = UNTIMED_START_S if self.start_s is None else self.start_s
        return start_s + (start_s if self.save_s is None else self.save_s)

    def view(self) -> RunningJob:
        ledger, budget, means = self.ledger, self._budget(), self.sample.means
        return RunningJob(
            self.task,
            budget._replace(stolen_share=self.stolen_s / ledger.elapsed_s) if self.stolen_s else budget,
            ledger.first_step_at,
            self.paused,
            ledger.check_s,
            self.memory_mib,
            ledger.slowdown_at(ledger.paired_lately, least_s=1.5),  # one bad moment must not part a pair
            ledger.baseline_due,
            self._left(budget),
            self._served_s,
            self.stay_s,
            self._move_s if means and not self.stopping else None,
            means == "cuda-checkpoint",
            self.leaving,
            ledger.first_step_at is None and self.earlier.count > 0,
            self.watch.view() if self.watch else None,
            self.room if self.others else (),
        )

    def status(self) -> Status:
        end, state, error = self.sample.exit, self.stopping or "done", self.why
        if end is None:
            state, error = "suspended" if self.away else "running", ""
        elif self.stopping is None and end.code != 0:
            state, error = "interrupted" if end.lost else "failed", self._failure(end)
        budget, earlier = self._budget(), self.earlier
        left = self._left(budget)
        # A job that never had company ran at its solo speed, whether or not it showed steps.
        projected = slowdown = self.ledger.slowdown if self.partners else 1.0
        if earlier.count:
            timed = budget.done_s > 0 and (slowdown or self.ledger.first_step_at is None)
            projected = slowdown = 1 + max(0.0, budget.lost_s) / budget.done_s if timed else None
        if slowdown and (self.partners or earlier.count) and not end:
            projected = budget.projected_slowdown
        if self.watch or (self.doubt and (self.doubt.kind == "strayed" or self.partners or earlier.count)):
            projected = slowdown = None
        return Status(
            state,
            self.device,
            end.code if end else None,
            slowdown,
            tuple(self.partners),
            earlier.steps + self.ledger.steps,
            self.queued_s + self.held_s,
            self.run_s,
            self.paused_s,
            error,
            self.queued_s,
            projected,
            left and left.seconds,
            self.stopping is not None,
            self.crowded_out,
            left and left.error,
            self.ledger.first_step_at is not None,
            earlier.means if self.away else self.sample.means,
            earlier.count,
            earlier.suspended_s,
            self._stays() if earlier.count else (),
            serving=self.watch.serving if self.watch else None,
            energy_j=self.energy_j,
            others=self.others,
            doubt=self.doubt.reason if self.doubt else "",
        )

    @property
    def crowded_out(self) -> bool:
        return bool(self.corun and self.sample.exit and self.sample.exit.out_of_memory and not self.stopping)

    @property
    def over_time(self) -> bool:
        limit_s = self.task.time_limit_s
        return limit_s is not None and self.run_s - self._budget().lost_s > limit_s

    def _failure(self, end: Exit) -> str:
        return (
            f"{end.explained} beside {self.partners[-1]}" if self.corun and not end.error else end.explained
        )

    def memo(self) -> dict[str, Any]:
        """Plain data from which `restore` carries on."""
        memo = {name: getattr(self, name) for name in _KEPT}
        parts = {name: asdict(getattr(self, name)) for name in ("ledger", "sampling", "earlier")}
        if self.watch:
            parts["serving"] = asdict(self.watch.serving)
        return memo | parts | {"corun": self.corun and asdict(self.corun)}

    @classmethod
    def restore(cls, task: Task, memo: dict[str, Any]) -> "Tracker":
        paces = {f.name: Pace(**memo["ledger"][f.name]) for f in fields(Ledger) if f.type is Pace}
        return cls(
            task,
            ledger=Ledger(**memo["ledger"] | paces),
            corun=memo["corun"] and CoRun(**memo["corun"]),
            sampling=Sampling(**memo["sampling"]),
            earlier=Earlier(**memo["earlier"]),
            watch=Watch(task.objective, task.policy, Serving(**memo["serving"])) if task.objective else None,
            **{name: memo[name] for name in _KEPT if name in memo},  # Store version 1 has no doubt.
        )


_KEPT = (
    "energy_j",
    "beside_service",
    "device",
    "others",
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
    "away",
    "stay_s",
    "start_s",
    "save_s",
    "leaving",
    "doubt",
)
