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
from tensorshare.api.sweep_values import Typed, TypedList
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
    grid = {name: _split(text) for name, _, text in (axis.partition("=") for axis in axes)}
    if len(grid) < len(axes) or "" in grid or not all(map(all, grid.values())):
        raise ts.InputError("Give each --grid once, with its values, as in --grid lr=0.1,0.01.")
    return grid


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
