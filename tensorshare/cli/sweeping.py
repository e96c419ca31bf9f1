"""Turns the flags that describe a sweep into the arguments of `ts.sweep`."""

import math
import re
import shlex
from argparse import Namespace
from contextlib import suppress
from itertools import product
from typing import Any

import tensorshare as ts
from tensorshare.api.sweep_commands import HYDRA, JOINED, SPACED
from tensorshare.core.batch_checks import check_queue_size

STYLES = {"space": SPACED, "equals": JOINED, "hydra": HYDRA}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[\]]*\])")


class _TypedList(list[str]):
    """A value such as `[64,64]`. It stays as it was typed wherever it is passed as one word."""

    def __init__(self, text: str) -> None:
        super().__init__(filter(None, map(str.strip, text[1:-1].split(","))))
        self._text = text

    def __str__(self) -> str:
        return self._text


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
    return ts.sweep(
        command,
        configurations,
        profile_by=args.profile_by,
        style=STYLES.get(args.style),
        flags=_names(args.flags),
        lists=_names(args.lists),
        **options,
    )


def _grid(axes: list[str]) -> dict[str, list[str]]:
    grid = {name: _COMMA_OUTSIDE_BRACKETS.split(text) for name, _, text in (a.partition("=") for a in axes)}
    if len(grid) < len(axes) or "" in grid or not all(map(all, grid.values())):
        raise ts.InputError("Give each --grid once, with its values, as in --grid lr=0.1,0.01.")
    return grid


def _configuration(text: str) -> dict[str, str]:
    with suppress(ValueError):  # A quote is not closed.
        settings = [word.partition("=") for word in shlex.split(text)]
        if all(name and equals for name, equals, _ in settings):
            return {name: value for name, _, value in settings}
    raise ts.InputError(f'A --configuration looks like "lr=0.1 model=vit", not {text!r}.')


def _typed(texts: list[str]) -> list[Any]:
    """Return a parameter's values as numbers or lists, where the script would still get them as typed."""
    with suppress(ValueError):
        numbers = [int(text) if text.lstrip("-").isdigit() else float(text) for text in texts]
        if list(map(str, numbers)) == texts:
            return numbers
    return [_TypedList(text) if re.fullmatch(r"\[[^\[\]]*\]", text) else text for text in texts]


def _names(given: list[str] | None) -> list[str] | None:
    return None if given is None else [name for text in given for name in text.split(",") if name]
