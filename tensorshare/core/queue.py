"""The jobs that wait."""

import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorshare.core.budget import Budget, RemainingTime
from tensorshare.core.objective import Objective

PROFILING = ""  # in place of a policy's name, for dry runs
SERVING = " serving"  # and for services


@dataclass(frozen=True)
class DryRun:
    """A run that only measures. Its job is stopped as soon as it is profiled."""

    seconds: float  # how long to measure
    timeout_s: float  # how long to wait for a step
    meter: bool = False  # the job times others, so it is not profiled, and ends by itself


class ResumeState(NamedTuple):
    """What a suspended job has behind it, as of `at`."""

    at: float
    steps: int
    budget: Budget
    remaining: RemainingTime | None
    served_s: float  # for which it has held devices
    move_s: float  # what being suspended and resumed costs it
    anchored: bool = False  # its processes are alive, and it can resume only where it was

    def budget_at(self, now: float) -> Budget:
        return self.budget._replace(lost_s=self.budget.lost_s + now - self.at)


class Pool(dict[str, None]):
    """Addresses that come and go while jobs wait for them, as a cluster's do."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


@dataclass(frozen=True, slots=True)
class Task:
    """A job in the queue. Its command is the device's business."""

    id: int  # later jobs have higher ones
    name: str
    workload: str
    max_slowdown: float
    steps: int | None
    devices: tuple[str, ...] | frozenset[str] | Pool  # the addresses that it may run on
    policy: str
    submitted_at: float = 0.0
    dry_run: DryRun | None = None
    pinned: int | None = None  # the job that it is to start beside
    apart: frozenset[str] = frozenset()  # the names of jobs that it may not be beside
    alone: bool = False
    priority: int = 0
    time_limit_s: float | None = None
    owner: str | None = None  # fairness is between owners. None: the job is its own.
    workers: int = 1  # devices, all at once
    spawns: bool = False  # it starts its own ranks, which it can do on one machine only
    resume_state: ResumeState | None = None  # set while it is suspended
    objective: Objective | None = None  # set for a service

    @property
    def steps_left(self) -> int | None:
        if self.resume_state is None or self.steps is None:
            return self.steps
        return self.steps - self.resume_state.steps if self.steps > self.resume_state.steps else None

    @property
    def ruled_by(self) -> str:
        return PROFILING if self.dry_run else SERVING if self.objective else self.policy


@dataclass
class _Kind:
    by_age: OrderedDict[int, Task] = field(default_factory=OrderedDict)
    by_steps: list[tuple[float, int]] = field(default_factory=list)


class Queue:
    """Suspended jobs, and then the oldest first.

    Jobs that differ only in length are indexed together, so that no decision need read them all.
    """

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._tasks = OrderedDict((task.id, task) for task in tasks)
        self._kinds: OrderedDict[Hashable, _Kind] | None = None  # these two are built on first use
        self._lines: dict[tuple[int, str], Queue] | None = None
        self._wants = Counter(task.devices for task in self)

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks.values())

    def get(self, job: int) -> Task | None:
        return self._tasks.get(job)

    def add(self, task: Task) -> None:
        self._tasks[task.id] = task
        if task.resume_state:
            self._tasks.move_to_end(task.id, last=False)
        self._wants[task.devices] += 1
        if self._lines is not None:
            self._lines.setdefault(_line(task), Queue()).add(task)
        if self._kinds is not None:
            _index(self._kinds, task)

    def remove(self, task: Task) -> None:
        del self._tasks[task.id]
        self._wants[task.devices] -= 1
        if self._lines is not None:
            self._lines[_line(task)].remove(task)
            if not self._lines[_line(task)]:
                del self._lines[_line(task)]
        if self._kinds is not None:
            kind = self._kinds[_kind(task)]
            del kind.by_age[task.id], kind.by_steps[bisect_left(kind.by_steps, _size(task))]
            if not kind.by_age:
                del self._kinds[_kind(task)]

    @property
    def addresses(self) -> set[str]:
        """The devices that any of the jobs could use."""
        return {address for devices, count in self._wants.items() if count for address in devices}

    def lines(self) -> list[tuple[str, "Queue"]]:
        """The jobs of each priority under each policy.

        Dry runs go first: someone is waiting. A service goes before its peers, who may then join it.
        """
        if self._lines is None:
            self._lines = {}
            for task in self:
                self._lines.setdefault(_line(task), Queue()).add(task)
        turns = {
            key: (key[1] != PROFILING, -key[0], key[1] != SERVING, next(iter(line)).id)
            for key, line in self._lines.items()
        }
        return [(key[1], self._lines[key]) for key in sorted(turns, key=turns.__getitem__)]

    def count_like(self, task: Task) -> int:
        return len(self._indexed()[_kind(task)].by_age)

    def _indexed(self) -> OrderedDict[Hashable, _Kind]:
        if self._kinds is None:
            self._kinds = OrderedDict()
            for task in self:
                _index(self._kinds, task)
        return self._kinds

    def heads(self, taken: Container[int] = (), like: Task | None = None) -> Iterator[tuple[Task, Task]]:
        """The oldest and the shortest of each kind of job, or of one, passing over those that are `taken`."""
        for kind in [self._indexed()[_kind(like)]] if like else self._indexed().values():
            for oldest in kind.by_age.values():
                if oldest.id not in taken:
                    yield oldest, next(kind.by_age[job] for _, job in kind.by_steps if job not in taken)
                    break


def _line(task: Task) -> tuple[int, str]:
    return task.priority, task.ruled_by


def _kind(task: Task) -> Hashable:
    ruled = task.apart or task.pinned is not None or task.resume_state
    return (
        task.workload,
        task.max_slowdown,
        task.devices,
        task.alone,
        task.workers,
        task.spawns,
        task.id if ruled else None,
    )


def _size(task: Task) -> tuple[float, int]:
    return task.steps or math.inf, task.id


def _index(kinds: OrderedDict[Hashable, _Kind], task: Task) -> None:
    kind = kinds.get(_kind(task)) or kinds.setdefault(_kind(task), _Kind())
    kind.by_age[task.id] = task
    insort(kind.by_steps, _size(task))
