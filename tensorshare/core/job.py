"""A job as its user describes it."""

import hashlib
import json
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache, wraps
from pathlib import Path
from signal import Signals
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

from tensorshare.core.arguments import (
    as_list,
    check_count,
    check_flag,
    check_limit,
    check_positive,
    is_number,
)
from tensorshare.core.errors import InputError
from tensorshare.core.functions import Call, Function, is_call, line_of, plain
from tensorshare.core.objective import Objective
from tensorshare.core.patterns import checked_patterns
from tensorshare.core.secrets import masked, masked_data, secrets_among, secrets_of
from tensorshare.core.stages import Stage

Word = str | os.PathLike[str] | int | float
MAX_SLOWDOWN = 1.3
MOST_WORKERS = 4096
SUSPEND_SIGNALS = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP")
# A job that is added to a named run takes these from the run's jobs, unless it is given its own.
RUN_SETTINGS = (
    *("max_slowdown", "metrics", "priority", "alone", "retries", "restartable", "fail_fast"),
    *("time_limit_s", "memory_cap_mib", "device_as_number", "suspend"),
)

_Init = TypeVar("_Init", bound=Callable[..., None])


@runtime_checkable
class Run(Protocol):
    """What a job needs of a run that it comes after."""

    id: int

    def results(self) -> Any:
        """Return the run's results."""


_as_path = lru_cache(maxsize=4)(Path)  # Making a path would take a third of the time of making a job.


def _noting_unset(init: _Init) -> _Init:
    @wraps(init)
    def noting(job: "Job", *args: Any, **kwargs: Any) -> None:
        init(job, *args, **kwargs)
        vars(job)["unset"] = _unset(*kwargs, *["max_slowdown"] * (len(args) > 2))

    return cast(_Init, noting)


@cache  # Thousands of jobs then have one set.
def _unset(*given: str) -> frozenset[str]:
    return frozenset(RUN_SETTINGS).difference(given)


@dataclass(frozen=True, init=False)
class Job:
    r"""A command or a function to run, and how much slower than alone it may be.

    Args:
        cmd: A string, which the shell runs, or a list of words, which no shell sees. It may also be a
            function that needs no arguments, which is pickled at once and runs in a fresh process.
            `{out}` in a command, or at the start of a function's argument, is the job's output folder.
        name: The job's name, which must be unique within a batch. The default is the command. A secret,
            such as the value of `--api-key`, is masked in it.
        max_slowdown: The limit on the time from first step to finish, divided by that time alone. At 1.3 the
            job may take 30% longer.
        steps: How many training steps the job will take. Knowing this allows more pairs. Leave it out if the
            job may stop early.
        workload: A key for the job's profile. Jobs with the same key share one profile.
        cwd: The folder in which the command runs. The default is the current folder.
        env: Variables to add to the environment that the job inherits.
        family: A label that variants of one model share, so that one is never used to test predictions for
            another. The default is `workload`, or else the command, with its numbers left out.
        priority: While a job waits, none of lower priority starts on a device that it could use.
        alone: If True, the job never shares a device.
        after: What must be done first: jobs of the same run, a sweep, or another run, each also by its name.
            `{parent}` in the command is then that job's output folder, and `{best:val_acc}` the best one's.
        retries: How many times to start the job again if it fails.
        restartable: If True, the job may be started again if the machine restarts. `retries` implies this.
        time_limit_s: The job is ended after this long, not counting time lost to sharing.
        memory_cap_mib: The most memory that torch's CUDA allocator may take.
        device_as_number: If True, CUDA_VISIBLE_DEVICES holds a number rather than a UUID, for a script that
            parses it.
        suspend: The signal on which the script saves and exits, such as "SIGTERM"; "slurm" for a script that
            requeues itself on SIGUSR1; or "never". A script that uses `ts.Checkpoint` does not need this.
        owner: Whose job it is. The "themis" policy is fair between owners. By default each job is its own
            owner.
        objective: A limit on latency, which makes the job a service and takes the place of `max_slowdown`.
        workers: How many devices the job takes, all at once. A command with `torchrun` in it is started once
            on each machine. Any other is started once for each device, with the variables that torchrun sets.
        spawns: If True, a multi-worker job is started only once, on one machine, since it starts its own
            ranks.
        fail_fast: If True, the rest of the run is cancelled once this job has failed and has no retry left.
        stops_early: If True, the job may stop at any step, so no length is learned for it from other jobs.
        metrics: By a metric's name, a regular expression whose group finds its values in the job's log.
            It is needed only for an unusual format.
        parameters: The settings that `run.results()` lists for the job, by name. `ts.sweep` fills them in.
        stage: The job's place between the `wait` lines of a list of commands. `ts.read_jobs` fills it in.
        sweep: The command from which the job's sweep was made. `ts.sweep` fills it in.

    Raises:
        InputError: An argument cannot be used.

    Example:
        >>> train = ts.Job("python train.py --lr 0.01", name="train", max_slowdown=1.2, steps=5000)
        >>> test = ts.Job(["python", "test.py"], name="test", after=train)
        >>> scored = ts.Job("python test.py", metrics={"accuracy": r"\bacc=(\S+)"})
    """

    cmd: str | tuple[str, ...]
    name: str
    max_slowdown: float
    steps: int | None
    workload: str | None
    cwd: Path
    env: Mapping[str, str] = field(repr=False, hash=False)  # It is not shown, since it may hold secrets.
    family: str
    priority: int
    alone: bool
    after: tuple[str, ...]
    retries: int
    restartable: bool
    time_limit_s: float | None
    memory_cap_mib: float | None
    device_as_number: bool
    suspend: str | None
    owner: str | None
    objective: Objective | None
    workers: int
    spawns: bool
    # A job that an earlier release has pickled lacks the fields from here on, so each needs a default.
    fail_fast: bool = False
    stops_early: bool = False
    metrics: Mapping[str, str] | None = field(default=None, hash=False)
    parameters: Mapping[str, Any] | None = field(default=None, hash=False)
    stage: Stage | None = None
    sweep: str | None = field(default=None, repr=False)
    steps_learned: bool = field(default=False, init=False, repr=False)  # See `with_learned_steps`.
    # These arguments were left out, so that a named run may fill them in.
    unset: frozenset[str] = field(default=frozenset(), init=False, repr=False, compare=False)

    @_noting_unset
    def __init__(
        self,
        cmd: str | os.PathLike[str] | Sequence[Word] | Callable[..., Any],
        name: str | None = None,
        max_slowdown: float = MAX_SLOWDOWN,
        steps: int | None = None,
        workload: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, Word] | None = None,
        family: str | None = None,
        *,
        priority: int = 0,
        alone: bool = False,
        after: "Job | str | Run | Iterable[Job | str | Run]" = (),
        retries: int = 0,
        restartable: bool = False,
        time_limit_s: float | None = None,
        memory_cap_mib: float | None = None,
        device_as_number: bool = False,
        suspend: str | Signals | None = None,
        owner: str | None = None,
        objective: Objective | None = None,
        workers: int = 1,
        spawns: bool = False,
        fail_fast: bool = False,
        stops_early: bool = False,
        metrics: Mapping[str, str | re.Pattern[str]] | None = None,
        parameters: Mapping[str, Any] | None = None,
        stage: Stage | None = None,
        sweep: str | None = None,
    ) -> None:
        folder = Path(cwd).expanduser().resolve() if cwd else _as_path(os.getcwd())  # noqa: PTH109
        command = _command(cmd, folder)
        line = command if isinstance(command, str) else shlex.join(command)
        if isinstance(command, Call):
            line, parameters = command.label, command.parameters if parameters is None else parameters
        secrets = _secrets(command, parameters if isinstance(parameters, Mapping) else None)
        line = masked(line, secrets)
        name, workload, family, owner = (
            masked(text, secrets) if isinstance(text, str) else text
            for text in (line if name is None else name, workload, family, owner)
        )
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A job's name must be text that is not blank, not {name!r}.")
        for argument, text in (("workload", workload), ("family", family), ("owner", owner)):
            if text is not None and (not isinstance(text, str) or not text.strip()):
                raise InputError(f"Job {name!r}: {argument} must be text that is not blank, not {text!r}.")
        try:
            check_limit(max_slowdown)
            check_count(1, 2**63 - 1, steps=1 if steps is None else steps)
            check_count(-(10**6), 10**6, priority=priority)
            check_count(0, 1000, retries=retries)
            amounts = {"time_limit_s": time_limit_s, "memory_cap_mib": memory_cap_mib}
            check_positive(**{argument: value for argument, value in amounts.items() if value is not None})
            check_flag(alone=alone, restartable=restartable, device_as_number=device_as_number, spawns=spawns)
            check_flag(fail_fast=fail_fast, stops_early=stops_early)
            check_count(1, MOST_WORKERS, workers=workers)
        except InputError as error:
            raise InputError(f"Job {name!r}: {error}") from None
        if objective is not None:
            _check_service(name, objective, max_slowdown, workers)
        vars(self).update(
            cmd=command,
            name=name,
            max_slowdown=math.inf if objective else float(max_slowdown),
            steps=None if steps is None else int(steps),
            workload=workload,
            cwd=folder,
            env=_environment(name, {} if env is None else env),
            family=family or family_of(workload or line),
            priority=int(priority),
            alone=bool(alone),
            after=_names(name, after),
            retries=int(retries),
            restartable=bool(restartable),
            time_limit_s=time_limit_s and float(time_limit_s),
            memory_cap_mib=memory_cap_mib and float(memory_cap_mib),
            device_as_number=bool(device_as_number),
            suspend=_suspend(name, suspend),
            owner=owner,
            objective=objective,
            workers=int(workers),
            spawns=bool(spawns),
            fail_fast=bool(fail_fast),
            stops_early=bool(stops_early),
            stage=None if stage is None else Stage(*stage),
            metrics=checked_patterns(metrics, f"Job {name!r}: "),
            sweep=sweep,
            parameters=masked_data(_parameters(name, parameters), secrets),
        )

    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
        return masked(f"Job({', '.join(shown)})", secrets_of_job(self))

    @property
    def line(self) -> str:
        """The command as a person would write it, with its secrets masked."""
        return masked_line(self.cmd, self.parameters)

    @cached_property
    def profile_key(self) -> str:
        """The key of the job's profile: `workload`, or else a digest of the command, folder and `env`.

        Each number of workers has a key of its own.
        """
        if self.workload is not None:
            return on_workers(self.workload, self.workers)
        return on_workers(self.digest, self.workers)

    @cached_property
    def digest(self) -> str:
        """A digest of the command, folder and `env`. It can be stored, though `env` may be secret."""
        return digest_of([self.cmd, str(self.cwd), sorted(self.env.items())])


def changed(job: Job, **changes: Any) -> Job:
    """Return a copy of a job with other arguments. Unlike `replace`, it still knows which were left out."""
    vars(copy := replace(job, **changes))["unset"] = job.unset.difference(changes)
    return copy


def with_learned_steps(job: Job, steps: int) -> Job:
    """Return a copy of a job, with `steps` that are marked as learned from earlier runs and not declared."""
    learned = replace(job, steps=steps)
    vars(learned)["steps_learned"] = True
    return learned


def secrets_of_job(job: Job) -> set[str]:
    """Return the secrets in a job's command, or in its function's arguments."""
    return _secrets(job.cmd, job.parameters)


def masked_line(cmd: str | Sequence[str], parameters: Mapping[str, Any] | None) -> str:
    """Return the `Job.line` of a command that has these parameters."""
    return masked(line_of(cmd), _secrets(cmd, parameters))


def _secrets(cmd: str | Sequence[str], parameters: Mapping[str, Any] | None) -> set[str]:
    if is_call(cmd):  # Its words hold no secret, and one that comes from the store has no arguments.
        return {*getattr(cmd, "secrets", ()), *secrets_among(parameters or {})}
    return secrets_of(cmd, parameters)


def digest_of(value: object) -> str:
    """Return a short digest of some JSON data."""
    return "sha256:" + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def on_workers(workload: str, workers: int) -> str:
    """Return a workload's key for this number of workers, as in "bert on 4 workers". One adds no suffix."""
    suffix = f" on {workers} workers" if workers > 1 else ""
    return workload.removesuffix(suffix) + suffix


def family_of(text: str) -> str:
    """Return a name or command with "#" for each number, so that a sweep's jobs count as one model."""
    return re.sub(r"\d+(?:\.\d+)?(?:e-?\d+)?", "#", text)


def as_batch(jobs: Job | Iterable[Job]) -> list[Job]:
    """Return one job or several as a list. Raise `InputError` unless they are jobs with distinct names."""
    batch = as_list(jobs, "jobs")
    for job in batch:
        if not isinstance(job, Job):
            raise InputError(f"Expected jobs made with ts.Job(command), got {job!r}.")
    repeated = [name for name, count in Counter(job.name for job in batch).items() if count > 1]
    if repeated:
        raise InputError(f"Duplicate job names: {', '.join(map(repr, repeated))}. Give each its own name=.")
    return batch


def as_batch_or_pairs(
    given: Iterable[Job] | Iterable[tuple[Job, Job]],
) -> tuple[list[Job], list[tuple[Job, Job]] | None]:
    """Return the distinct jobs that were given, and their pairs, or None if they were not given in pairs."""
    items = as_list(given, "jobs")
    if not any(isinstance(item, tuple | list) for item in items):
        return as_batch(items), None
    for item in items:
        if not (isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(j, Job) for j in item)):
            raise InputError(f"Expected pairs of jobs, such as [(a, b), (a, c)], got {item!r}.")
    return as_batch(dict.fromkeys(job for pair in items for job in pair)), [(a, b) for a, b in items]


def options_of(job: Job) -> dict[str, Any]:
    """Return a job's keyword-only arguments, less those that are at their defaults."""
    defaults = vars(Job)["__init__"].__wrapped__.__kwdefaults__
    return {name: value for name, default in defaults.items() if (value := getattr(job, name)) != default}


def _check_service(name: str, objective: object, max_slowdown: float, workers: int) -> None:
    if workers > 1:
        raise InputError(f"Job {name!r}: a service has one worker, not {workers}.")
    if not isinstance(objective, Objective):
        raise InputError(f"Job {name!r}: objective takes ts.Objective(latency_s=...), not {objective!r}.")
    if max_slowdown not in (MAX_SLOWDOWN, math.inf):
        raise InputError(f"Job {name!r}: a service has an objective in place of max_slowdown. Give only one.")


def _suspend(name: str, given: object) -> str | None:
    how, choices = given.name if isinstance(given, Signals) else given, (*SUSPEND_SIGNALS, "slurm", "never")
    if how is not None and how not in choices:
        raise InputError(f"Job {name!r}: suspend must be one of {', '.join(choices)}, not {given!r}.")
    return how and str(how)


def _names(name: str, after: object) -> tuple[str, ...]:
    given = as_list(after)
    if not all(isinstance(each, Job | str | Run) for each in given):
        raise InputError(f"Job {name!r}: after takes jobs, runs or their names, not {after!r:.200}.")
    names = (
        each.name if isinstance(each, Job) else masked(each) if isinstance(each, str) else f"run {each.id}"
        for each in given
    )
    return tuple(dict.fromkeys(names))


def _word(value: object, where: str) -> str:
    if not isinstance(value, str | os.PathLike) and not is_number(value):
        raise InputError(f"{where} takes text, paths and numbers, not {type(value).__name__}.")
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if "\0" in text:
        raise InputError(f"{where} cannot hold a NUL character.")
    return text


def _parameters(name: str, parameters: object) -> dict[str, Any] | None:
    if parameters is None:
        return None
    if not isinstance(parameters, Mapping) or not all(isinstance(key, str) for key in parameters):
        raise InputError(f"Job {name!r}: parameters must map names to values, such as {{'lr': 0.1}}.")
    return {key: plain(value) for key, value in parameters.items()} or None


def _command(cmd: object, cwd: Path) -> str | tuple[str, ...]:
    if isinstance(cmd, Call):
        return cmd
    if callable(cmd):
        (function := Function(cmd, cwd)).check({})
        return function.call((), {})
    words = cmd if isinstance(cmd, Sequence) and not isinstance(cmd, str | bytes) else [cmd]
    texts = tuple(_word(word, "A job's command") for word in words)
    if not texts or not texts[0].strip():
        raise InputError("A job's command is empty.")
    return cmd if isinstance(cmd, str) else texts


def _environment(name: str, env: object) -> dict[str, str]:
    where = f"Job {name!r}: env"
    if not isinstance(env, Mapping):
        raise InputError(f"{where} must map names to values, such as {{'SEED': '1'}}.")
    variables = {_word(key, where): _word(value, where) for key, value in env.items()}
    for key in variables:
        if not key or "=" in key:
            raise InputError(f"{where} has {key!r}, which cannot name a variable.")
    return variables
