"""Turns the flags that describe a sweep or a search into the arguments of `ts.sweep` or `lab.search`."""

import math
import re
import shlex
from argparse import Namespace
from contextlib import suppress
from itertools import product
from typing import Any

import tensorshare as ts
from tensorshare.api.sweep_commands import HYDRA, JOINED, SPACED
from tensorshare.api.sweep_values import Typed, TypedList
from tensorshare.api.tuning.searching import NewSearch
from tensorshare.api.tuning.space import WHOLE_NUMBERS, is_distribution, is_range
from tensorshare.core.batch_checks import check_queue_size

STYLES = {"space": SPACED, "equals": JOINED, "hydra": HYDRA}
# A quote counts only around a whole value, so that an apostrophe needs no partner.
_PIECE = re.compile(r"""(?<![^,\[({:\s])('[^']*'|"[^"]*")(?![^,\])}:\s])|.""", re.DOTALL)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


def is_sweep(args: Namespace) -> bool:
    """Tell whether the flags ask for a sweep. A flag that only a sweep takes is refused without one."""
    if args.grid or args.configuration:
        return True
    for name in (name for name in ("style", "flags", "lists") if getattr(args, name) is not None):
        raise ts.InputError(f"--{name} is for a sweep, so it needs --grid or --configuration.")
    return False


def sweep(args: Namespace, command: str | list[str], options: dict[str, Any]) -> list[ts.Job]:
    """Return a job for each `--configuration` with each combination of the `--grid` values."""
    listed, grid = list(map(_configuration, args.configuration or [""])), _grid(args.grid or [])
    for name in (name for configuration in listed for name in configuration if name in grid):
        raise ts.InputError(f"{name} is both in a --grid and in a --configuration.")
    check_queue_size(len(listed) * math.prod(map(len, grid.values())))
    configurations: list[dict[str, Any]] = [
        {**own, **dict(zip(grid, values, strict=True))}
        for own in listed
        for values in product(*grid.values())
    ]
    for name in {name for configuration in configurations for name in configuration}:
        having = [configuration for configuration in configurations if name in configuration]
        for configuration, value in zip(having, _typed([each[name] for each in having]), strict=True):
            configuration[name] = value
    return ts.sweep(command, configurations, **_writing(args), **options)


def is_search(args: Namespace) -> bool:
    """Tell whether the flags ask for a search. A flag that only a search takes is refused without one."""
    if not getattr(args, "sample", None):
        for name in (
            n for n in ("trials", "prune", "seed", "mode", "at") if getattr(args, n, None) is not None
        ):
            raise ts.InputError(
                f"--{name} is for a search, so it needs --sample. A flag of the script's goes after its name."
            )
        return False
    if args.grid or args.configuration:
        raise ts.InputError(
            "A search takes no --grid or --configuration. Give choices as --sample model=a,b."
        )
    return True


def search(args: Namespace, command: str | list[str], options: dict[str, Any]) -> NewSearch:
    """Return the search that `--sample` and its like describe."""
    if "name" in options:
        raise ts.InputError("A search names its jobs itself. To name the run, write --to.")
    space = {
        name: texts[0] if len(texts) == 1 and is_range(texts[0]) else _typed(texts)
        for name, texts in _axes("--sample", args.sample).items()
    }
    goal = (args.metric, args.mode, args.at or "last")
    return NewSearch(command, space, goal, bool(args.prune), args.seed, options | _writing(args))


def trials(args: Namespace) -> int:
    """Return how many trials a search is to have."""
    return 30 if args.trials is None else int(args.trials)


def _writing(args: Namespace) -> dict[str, Any]:
    """Return the arguments that say how values are written into the command, and which get a profile."""
    names = {"flags": _names(args.flags), "lists": _names(args.lists)}
    return {"profile_by": args.profile_by, "style": STYLES.get(args.style), **names}


def _grid(axes: list[str]) -> dict[str, list[str]]:
    """Return each `--grid`'s values, with those that 0..2 stands for written out."""
    grid: dict[str, list[str]] = {}
    for name, texts in _axes("--grid", axes).items():
        grid[name] = []
        for text in texts:
            if is_distribution(text):
                raise ts.InputError(
                    f"--grid takes values, and {text} is a distribution. To sample it, write "
                    f"--sample '{name}={text}' --trials 30 --metric val_loss."
                )
            if ends := WHOLE_NUMBERS.fullmatch(text):
                low, high = map(int, ends.groups())
                check_queue_size(abs(high - low) + 1)
                grid[name] += map(str, range(low, high + 1) if low <= high else range(low, high - 1, -1))
            else:
                grid[name].append(text)
    return grid


def _axes(flag: str, axes: list[str]) -> dict[str, list[str]]:
    found = {name: _split(text) for name, _, text in (axis.partition("=") for axis in axes)}
    if len(found) < len(axes) or "" in found or not all(map(all, found.values())):
        raise ts.InputError(f"Give each {flag} once, with its values, as in {flag} lr=0.1,0.01.")
    return found


def _split(text: str) -> list[str]:
    """Split text at the commas that are outside quotes and brackets. A bracket that stays open is text."""
    values, depth = [""], 0
    for piece in (found[0] for found in _PIECE.finditer(text)):
        depth = max(0, depth + (piece in "[({") - (piece in "])}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [*values[:-1], *values[-1].split(",")] if depth else values


def _configuration(text: str) -> dict[str, str]:
    with suppress(ValueError):  # A quote is not closed.
        settings = [word.partition("=") for word in shlex.split(text)]
        if all(name and equals for name, equals, _ in settings):
            return {name: value for name, _, value in settings}
    raise ts.InputError(f'A --configuration looks like "lr=0.1 model=vit", not {text!r}.')


def _typed(texts: list[str]) -> list[Any]:
    """Return a parameter's values. They are numbers only if the script would still get each as typed."""
    with suppress(ValueError):
        numbers = [None if t == "None" else int(t) if t.lstrip("-").isdigit() else float(t) for t in texts]
        if list(map(str, numbers)) == texts:
            return numbers
    return list(map(_value, texts))


def _value(text: str) -> Any:
    """Return None for the word None, text for what is in quotes, and a list for what is in brackets."""
    if _QUOTED.fullmatch(text):
        return text[1:-1]
    if text[:1] + text[-1:] == "[]":
        return TypedList(text, [_value(item.strip()) for item in _split(text[1:-1]) if item.strip()])
    return None if text == "None" else Typed(text)


def _names(given: list[str] | None) -> list[str] | None:
    return None if given is None else [name for text in given for name in text.split(",") if name]
