"""`ts.sweep`, which turns a grid of parameters into jobs."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from tensorshare.core.arguments import listed
from tensorshare.core.batch_checks import check_queue_size
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job, Word, as_batch
from tensorshare.runtime.devices.launch import QUOTED

# A parameter with one of these words in its name is taken to change a job's speed, memory or length.
_CHANGES_THE_WORK = frozenset(
    """batch batchsize bs accum accumulation model arch architecture backbone net size width depth layers
    hidden dim heads channels experts seq length len resolution workers precision dtype amp fp16 bf16 compile
    dataset task env config epochs iters iterations""".split()  # noqa: SIM905
)


def sweep(
    cmd: str | Sequence[Word],
    grid: Mapping[str, Any],
    *,
    profile_by: str | Iterable[str] | None = None,
    **options: Any,
) -> list[Job]:
    """Return a job for each combination of the grid's values. The jobs are siblings, with one owner.

    Args:
        cmd: The command. Each `{name}` in it takes a value. Any other parameter is added as `--name value`.
        grid: The values of each parameter, by its name.
        profile_by: Parameters that change speed or memory, such as a batch size. Each value gets a profile.
            The default is those whose names say so, such as `batch_size`, `model` and `num_layers`.
        options: Arguments for every `Job`. A `name` goes before the values in each job's name.

    Example:
        >>> jobs = ts.sweep("python train.py", {"lr": [0.1, 0.01], "seed": range(3)}, steps=5000)
        >>> jobs[0].name, jobs[0].cmd
        ('lr=0.1 seed=0', 'python train.py --lr 0.1 --seed 0')
        >>> jobs = ts.sweep("python train.py -b {batch}", {"batch": [32, 64]}, profile_by="batch")
    """
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(key, str) and key for key in grid):
        raise InputError(f"grid must map names to values, such as {{'lr': [0.1, 0.01]}}, not {grid!r}.")
    if profile_by is None:
        profile_by = [key for key in grid if _CHANGES_THE_WORK.intersection(re.split(r"[\W_]+", key.lower()))]
    profiled_keys = [profile_by] if isinstance(profile_by, str) else list(profile_by)
    if unknown := set(profiled_keys) - grid.keys():
        raise InputError(f"profile_by names {unknown.pop()!r}, which is not in the grid.")
    values = {key: [str(value) for value in listed(f"The grid's {key}", some)] for key, some in grid.items()}
    check_queue_size(math.prod(map(len, values.values())))
    template, jobs = Job(cmd, **options), []
    for combination in product(*values.values()):
        chosen = dict(zip(values, combination, strict=True))
        words = {key: f"{key}={value}" for key, value in chosen.items()}
        given: dict[str, Any] = {
            "name": " ".join(filter(None, [options.get("name"), *words.values()])),
            "workload": " ".join([template.profile_key, *(words[key] for key in profiled_keys)]),
            "family": template.family,
            "owner": template.owner or template.name,
        }
        jobs.append(Job(_filled(template.cmd, chosen), **options | given))
    return as_batch(jobs)


def _filled(cmd: str | tuple[str, ...], values: Mapping[str, str]) -> str | list[str]:
    """Return the command with each `{name}` replaced by its value, and the other values added as flags."""
    slot = rf"(?<!\$)\{{(?P<key>{'|'.join(map(re.escape, values))})\}}"  # ${name} is left to the shell.
    used = set(re.findall(slot, cmd if isinstance(cmd, str) else "\0".join(cmd)))
    flags = [word for key, value in values.items() if key not in used for word in (f"--{key}", value)]
    if not isinstance(cmd, str):
        return [*(re.sub(slot, lambda m: values[m["key"]], word) for word in cmd), *flags]

    def fill(found: re.Match[str]) -> str:
        if found["key"]:
            return shlex.quote(values[found["key"]])
        quote = found[0][0]  # Within quotes, close them, give the value, and open them again.
        return re.sub(slot, lambda m: f"{quote}{shlex.quote(values[m['key']])}{quote}", found[0])

    if flags and re.search(r"[|;&#<>]", re.sub(QUOTED, "", cmd.rpartition("&&")[2])):
        raise InputError(
            f"Write {{{flags[0][2:]}}} where it belongs in the command: its end is not a safe place."
        )
    return " ".join([re.sub(f"{QUOTED}|{slot}", fill, cmd).rstrip(), *map(shlex.quote, flags)])
