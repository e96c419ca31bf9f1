"""The queue of waiting jobs, and the record by which the scheduler knows a job."""

import math
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorshare.core.arguments import check_count
from tensorshare.core.budget import Budget, RemainingTime
from tensorshare.core.objective import Objective

PROFILING = ""  # Dry runs have this in place of a policy's name.
SERVING = " serving"  # Services have this in place of a policy's name.
PAIR = 2  # Unless a user gives one, this is the size limit under every policy but "tensorshare".
MOST_JOBS_PER_DEVICE = 48  # No group is larger. MPS takes this many clients from Volta on, and 16 before.


def check_size_limit(max_jobs_per_device: object) -> None:
    """Raise `InputError` unless a user's size limit for groups is None or a number that is allowed."""
    if max_jobs_per_device is not None:
        check_count(most=MOST_JOBS_PER_DEVICE, max_jobs_per_device=max_jobs_per_device)


def size_limit(policy: object, max_jobs_per_device: int | None) -> int:
    """Return the size limit of a group under a policy. A user's own gets pairs, unless a number is given."""
    return int(max_jobs_per_device or (MOST_JOBS_PER_DEVICE if policy == "tensorshare" else PAIR))


@dataclass(frozen=True)
class DryRun:
    """The settings of a run that only measures. Its job is stopped as soon as it is profiled.

    Attributes:
        seconds: How long to measure.
        timeout_s: How long to wait for a step.
        meter: True if the job is run to time pairs, so that it is not profiled, and no profile stops it.
    """

    seconds: float
    timeout_s: float
    meter: bool = False


class ResumeState(NamedTuple):
    """A suspended job's progress and account, as of the time `at`.

    Attributes:
        served_s: The total time for which the job has had devices.
        move_s: The time that being suspended and resumed costs the job.
        anchored: True if the job's processes are alive, so that it can resume only where it was.
    """

    at: float
    steps: int
    budget: Budget
    remaining: RemainingTime | None
    served_s: float
    move_s: float
    anchored: bool = False

    def budget_at(self, now: float) -> Budget:
        """Return the job's budget at a later time. All of the wait since `at` counts as lost."""
        return self.budget.after_pause(now - self.at)


class Pool(dict[str, None]):
    """A set of addresses that can change while jobs wait for them, as a cluster's does."""

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


@dataclass(frozen=True, slots=True)
class Task:
    """A job as the scheduler knows it. It has no command, since only the device needs that.

    Attributes:
        id: The job's number. Later jobs have higher ones.
        devices: The addresses of the devices that the job may run on.
        pinned: The id of the job that this one is to start beside.
        apart: The names of the jobs with which it must not share a device.
        owner: Whose job it is, for fairness between owners. None makes the job its own owner.
        workers: How many devices the job takes, all at once.
        spawns: True if the job starts its own ranks, which it can do on one machine only.
        resume_state: The job's progress so far, while it is suspended.
        objective: The latency objective, if the job is a service.
        steps_learned: True if `steps` comes from earlier runs and was not declared, so it may be wrong.
        max_jobs_per_device: The size of the largest group that the job may be in.
        stops_early: True if the job may stop at any step, so that no length is learned for it or from it.
        may_resume: True if the last run of the job's command did not finish, and may have left a checkpoint.
    """

    id: int
    name: str
    workload: str
    max_slowdown: float
    steps: int | None
    devices: tuple[str, ...] | frozenset[str] | Pool
    policy: str
    submitted_at: float = 0.0
    dry_run: DryRun | None = None
    pinned: int | None = None
    apart: frozenset[str] = frozenset()
    alone: bool = False
    priority: int = 0
    time_limit_s: float | None = None
    owner: str | None = None
    workers: int = 1
    spawns: bool = False
    resume_state: ResumeState | None = None
    objective: Objective | None = None
    max_jobs_per_device: int = PAIR
    stops_early: bool = False
    steps_learned: bool = False
    may_resume: bool = False

    @property
    def steps_left(self) -> int | None:
        """The steps still to take, or None if they are unknown or the job has used up its stated `steps`."""
        if self.resume_state is None or self.steps is None:
            return self.steps
        return self.steps - self.resume_state.steps if self.steps > self.resume_state.steps else None

    def updated(self, max_slowdown: float, priority: int) -> "Task":
        """Return the job with the limit and the priority to which its user has changed it."""
        state = self.resume_state
        state = state and state._replace(budget=state.budget._replace(limit=max_slowdown))
        return replace(self, max_slowdown=max_slowdown, priority=priority, resume_state=state)

    @property
    def ruled_by(self) -> str:
        """The name of the policy that places the job. Dry runs and services each have one of their own."""
        return PROFILING if self.dry_run else SERVING if self.objective else self.policy


@dataclass
class _Kind:
    """The waiting jobs that differ only in length, indexed both by age and by their number of steps."""

    by_age: OrderedDict[int, Task] = field(default_factory=OrderedDict)
    by_steps: list[tuple[float, int]] = field(default_factory=list)


class Queue:
    """The waiting jobs in order: suspended jobs first, and then the others from the oldest.

    Jobs that differ only in length are of one kind. They are indexed together, so that no decision need read
    them all.
    """

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._tasks = OrderedDict((task.id, task) for task in tasks)
        self._kinds: OrderedDict[Hashable, _Kind] | None = None  # This and `_lines` are built on first use.
        self._lines: dict[tuple[int, str], Queue] | None = None
        self._device_sets = Counter(task.devices for task in self)

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks.values())

    def get(self, job: int) -> Task | None:
        """Return the job with this id, or None if it is not waiting."""
        return self._tasks.get(job)

    def add(self, task: Task) -> None:
        """Put a job at the end of the queue, or at the front if it is suspended."""
        self._tasks[task.id] = task
        if task.resume_state:
            self._tasks.move_to_end(task.id, last=False)
        self._device_sets[task.devices] += 1
        if self._lines is not None:
            self._lines.setdefault(_line(task), Queue()).add(task)
        if self._kinds is not None:
            _index(self._kinds, task)

    def remove(self, task: Task) -> None:
        """Take a job out of the queue. Raise `KeyError` if it is not there."""
        del self._tasks[task.id]
        self._device_sets[task.devices] -= 1
        if self._lines is not None:
            self._lines[_line(task)].remove(task)
            if not self._lines[_line(task)]:
                del self._lines[_line(task)]
        if self._kinds is not None:
            kind = self._kinds[_kind(task)]
            del kind.by_age[task.id], kind.by_steps[bisect_left(kind.by_steps, _size(task))]
            if not kind.by_age:
                del self._kinds[_kind(task)]

    def update(self, task: Task) -> None:
        """Change a waiting job's length, workload, limit or priority. It keeps its place by age."""
        earlier, self._tasks[task.id] = self._tasks[task.id], task
        if _line(task) != _line(earlier):
            self._lines = None
        if self._lines is not None:
            self._lines[_line(task)].update(task)
        if _kind(task) != _kind(earlier):
            self._kinds = None
        if self._kinds is not None:
            by_steps = self._kinds[_kind(task)].by_steps
            del by_steps[bisect_left(by_steps, _size(earlier))]
            _index(self._kinds, task)

    @property
    def addresses(self) -> set[str]:
        """The devices that any of the jobs could use."""
        return {address for devices, count in self._device_sets.items() if count for address in devices}

    def lines(self) -> list[tuple[str, "Queue"]]:
        """Return a policy's name and a queue for each priority under each policy, in the order of service.

        Dry runs go first, since a user is waiting for them. A service goes before other jobs of its priority,
        which may then join it.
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

    def heads(self, taken: Container[int] = ()) -> Iterator[tuple[Task, Task]]:
        """Yield the oldest and the shortest job of each kind, passing over the ids in `taken`."""
        if self._kinds is None:
            self._kinds = OrderedDict()
            for task in self:
                _index(self._kinds, task)
        for kind in self._kinds.values():
            for oldest in kind.by_age.values():
                if oldest.id not in taken:
                    yield oldest, next(kind.by_age[job] for _, job in kind.by_steps if job not in taken)
                    break


def _line(task: Task) -> tuple[int, str]:
    return task.priority, task.ruled_by


def _kind(task: Task) -> Hashable:
    has_own_rules = task.apart or task.pinned is not None or task.resume_state
    return (
        task.workload,
        task.max_slowdown,
        task.devices,
        task.alone,
        task.workers,
        task.spawns,
        task.max_jobs_per_device,
        task.id if has_own_rules else None,
    )


def _size(task: Task) -> tuple[float, int]:
    return task.steps or math.inf, task.id


def _index(kinds: OrderedDict[Hashable, _Kind], task: Task) -> None:
    kind = kinds.get(_kind(task)) or kinds.setdefault(_kind(task), _Kind())
    kind.by_age[task.id] = task
    insort(kind.by_steps, _size(task))
