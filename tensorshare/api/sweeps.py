"""`ts.sweep`, which turns a grid of parameters, or a list of configurations, into jobs."""

import math
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from tensorshare.api.commands import unused
from tensorshare.api.function_jobs import FunctionJobs, template_of
from tensorshare.api.sweep_commands import CommandWriter, environment
from tensorshare.api.sweep_values import OUT
from tensorshare.api.tuning.space import is_distribution
from tensorshare.core.arguments import as_list, listed
from tensorshare.core.batch_checks import check_queue_size
from tensorshare.core.errors import InputError
from tensorshare.core.functions import Function, may_be_shown, plain
from tensorshare.core.job import Job, Word, as_batch, changed
from tensorshare.hook._tensorshare_files import OUT_MARK

# A parameter with one of these words in its name is taken to change a job's speed, memory or length.
_CHANGES_THE_WORK = frozenset(
    """batch batchsize bs accum accumulation model arch architecture backbone net size width depth layers
    hidden dim heads channels experts seq length len resolution workers precision dtype amp fp16 bf16 compile
    dataset task env config epochs iters iterations""".split()  # noqa: SIM905
)
_GIVES_THE_LENGTH = re.compile(r"(.*\.)?((n|num|max|total|train|training)[-_])*steps")

Configuration = Mapping[str, Any]


def sweep(
    cmd: str | Sequence[Word] | Callable[..., Any],
    grid: Mapping[str, Any] | Iterable[Configuration],
    *,
    profile_by: str | Iterable[str] | None = None,
    style: str | None = None,
    flags: str | Iterable[str] | None = None,
    lists: str | Iterable[str] | None = None,
    **options: Any,
) -> list[Job]:
    """Return a job for each combination of the grid's values. The jobs are siblings, with one owner.

    Args:
        cmd: A function, which gets the values as keyword arguments, or a command. Each `{name}` in a command
            or its `env` takes a value, and any other parameter is added at the command's end. None leaves its
            option out. `{out}` is the job's output folder.
        grid: The values of each parameter, by its name. A list of dicts gives one job for each instead.
        profile_by: Parameters that change speed or memory, such as a batch size. Each value gets a profile.
            The default is those whose names say so, such as `batch_size`, `model` and `num_layers`.
        style: How a parameter is added: "--name value", "--name=value", or Hydra's "name=value". The default
            is the first, or the last for a script that has `@hydra.main`.
        flags: Parameters that are added as a bare `--name` if True, and left out if False.
        lists: Parameters whose values are lists, to be added as `--name 64 64`. By default, flags and lists
            are the options that the script's own argparse calls declare so.
        options: Arguments for every `Job`. A `name` goes before the values in each job's name.

    Raises:
        InputError: If a value could not arrive as it is, as text with quotes cannot through `ssh`.

    Example:
        >>> jobs = ts.sweep("python train.py", {"lr": [0.1, 0.01], "seed": range(3)}, steps=5000)
        >>> jobs[0].name, jobs[0].cmd
        ('lr=0.1 seed=0', 'python train.py --lr 0.1 --seed 0')
        >>> jobs = ts.sweep("python train.py -b {batch} -o {out}", {"batch": [32, 64]}, profile_by="batch")
        >>> jobs = ts.sweep("python train.py", [{"optim.lr": 0.1}, {"model": "vit"}], style="name=value")
        >>> jobs = ts.sweep(lambda lr: {"loss": lr**2}, {"lr": [0.1, 0.01]})
    """
    configurations = _configurations(grid)
    keys = dict.fromkeys(key for configuration in configurations for key in configuration)
    profiled = profiled_among(keys, profile_by)
    if callable(cmd):
        if not (style is flags is lists is None):
            raise InputError(
                "style, flags and lists are for commands. A function gets its values as they are."
            )
        return _function_jobs(cmd, configurations, profiled, options)
    template = Job(cmd, **options)
    switches, several = names_in(keys, "flags", flags), names_in(keys, "lists", lists)
    writer = CommandWriter(template, configurations, style, switches, several)
    given: dict[str, Any] = {**options, "owner": template.owner or template.name, "sweep": template.line}
    jobs = []
    for chosen in configurations:
        words = [options.get("name"), *(f"{key}={value!s}" for key, value in shown_of(chosen).items())]
        given["name"] = " ".join(filter(None, words)) or "defaults"
        jobs.append(Job(**given | arguments_for(template, writer, profiled, chosen)))
    return as_batch(jobs)


def arguments_for(
    template: Job, writer: CommandWriter, profiled: Sequence[str], chosen: Configuration
) -> dict[str, Any]:
    """Return the arguments of `Job` that one configuration gives the command of a sweep or a search."""
    shown = shown_of(chosen)
    return {
        "cmd": writer.command(chosen),
        "workload": " ".join([template.profile_key, *(f"{k}={shown[k]!s}" for k in profiled if k in shown)]),
        "family": template.family,
        "env": template.env and environment(template.env, chosen),
        "parameters": {**(template.parameters or {}), **shown},
    }


def profiled_among(keys: Collection[str], profile_by: str | Iterable[str] | None) -> list[str]:
    """Return the parameters whose values each get a profile: the user's, or else the likely ones."""
    given = names_in(keys, "profile_by", profile_by)
    return profiled_names(keys) if given is None else given


def profiled_names(names: Iterable[str]) -> list[str]:
    """Return the parameters whose names say that they change a job's speed, memory or length."""
    return [
        name
        for name in names
        if _CHANGES_THE_WORK.intersection(re.split(r"[\W_]+", name.lower()))
        or _GIVES_THE_LENGTH.fullmatch(name)
    ]


def _function_jobs(
    given: Callable[..., Any],
    configurations: list[Configuration],
    profiled: list[str],
    options: dict[str, Any],
) -> list[Job]:
    function = Function(given, template_of(options, "ts.sweep").cwd)
    maker, jobs, taken = FunctionJobs(function, options), [], set[str]()
    fixed = {key: value for key, value in function.arguments((), {}).items() if may_be_shown(key, value)}
    line = shlex.join([function.name, *(f"{key}={value}" for key, value in fixed.items())])
    for chosen in configurations:
        function.check(chosen)
        call, shown = function.call((), {key: marked(v) for key, v in chosen.items()}), shown_of(chosen)
        name = " ".join(filter(None, [options.get("name"), *(f"{k}={plain(v)}" for k, v in shown.items())]))
        # A `functools.partial` may have fixed arguments that change the work, too.
        fixed = {key: value for key, value in function.arguments((), {}).items() if key not in chosen}
        work = {key: fixed[key] for key in profiled_names(fixed)}
        work |= {key: chosen[key] for key in profiled if key in chosen}
        job = maker.job(call, unused(name or "defaults", taken), work, shown)
        jobs.append(changed(job, env=environment(job.env, chosen), sweep=line))
    return jobs


def _configurations(grid: object) -> list[Configuration]:
    """Return each combination of a grid's values, or the configurations that were listed."""
    if isinstance(grid, Mapping) and grid and _has_names(grid):
        values = {key: listed(f"The grid's {key}", some) for key, some in grid.items()}
        for key in (key for key, some in values.items() if is_distribution(some[0])):
            raise InputError(
                f"{key} is a distribution, and a grid takes values. To sample it, use lab.search."
            )
        check_queue_size(math.prod(map(len, values.values())))
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    if isinstance(grid, Iterable) and not isinstance(grid, Mapping | str):
        given = as_list(grid, "configurations")
        if given and all(isinstance(each, Mapping) and _has_names(each) for each in given):
            return given
    raise InputError(
        "grid must map names to values, such as {'lr': [0.1, 0.01]}, or list configurations, such as "
        f"[{{'lr': 0.1}}, {{'lr': 0.01}}], not {grid!r:.200}."
    )


def _has_names(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) and key for key in mapping)


def names_in(keys: Collection[str], argument: str, given: str | Iterable[str] | None) -> list[str] | None:
    """Return the parameters that an argument names, if it is given. Each must be one of `keys`."""
    names = None if given is None else as_list(given)
    for name in (name for name in names or () if name not in keys):
        raise InputError(f"{argument} names {name!r}, which is not in the grid.")
    return names


def marked(value: Any) -> Any:
    """Return a function's argument with a mark for the job's output folder in place of `{out}`."""
    return value.replace(OUT, OUT_MARK) if isinstance(value, str) and OUT in value else value


def shown_of(chosen: Configuration) -> dict[str, Any]:
    """Return the values that name a job, which are all but its output folder."""
    return {key: value for key, value in chosen.items() if not (isinstance(value, str) and value == OUT)}
