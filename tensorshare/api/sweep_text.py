"""Reads a grid or a search space that was typed as text, in the shell or in a panel."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from tensorshare.api.sweep_values import Typed, TypedList
from tensorshare.api.tuning.space import WHOLE_NUMBERS, is_range
from tensorshare.core.batch_checks import check_queue_size
from tensorshare.core.errors import InputError

# A quote counts only around a whole value, so that an apostrophe needs no partner.
_PIECE = re.compile(r"""(?<![^,\[({:\s])('[^']*'|"[^"]*")(?![^,\])}:\s])|.""", re.DOTALL)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_AXIS = re.compile(r"-*(?P<name>[\w+.@/][\w+.@/-]*)(\s*[=:]\s*|\s+(?![\s=:]))(?P<values>\S.*)")
_NEXT_AXIS = re.compile(r"(?<=[^,\s])\s+(?=[A-Za-z][\w.-]*=)")
_NUMBERS = re.compile(r"[-+.\deE\s]+")

Axes = Mapping[str, list[str]]  # These are the texts of each parameter's values, by its name.


def read_axes(text: str) -> Axes:
    """Read a parameter from each line, as in `lr = 0.1, 0.01` or `--seed 0 1 2`."""
    axes = {}
    for line in filter(None, map(str.strip, text.splitlines())):
        for part in [line] if _QUOTED.search(line) else _NEXT_AXIS.split(line):
            axis = _AXIS.fullmatch(part)
            if not axis or not (values := _values_in(axis["values"])):
                raise InputError(f"Write a name and then its values, as in 'lr = 0.1, 0.01', not {part!r}.")
            if axis["name"] in axes:
                raise InputError(f"{axis['name']} is there twice. Put all of its values on one line.")
            axes[axis["name"]] = values
    return axes


def _values_in(text: str) -> list[str]:
    values = text.split() if _NUMBERS.fullmatch(text) else split_values(text)
    if len(values) == 1 and text[0] + text[-1] == "[]":  # One list varies nothing, so its items are meant.
        values = split_values(text[1:-1])
    return list(filter(None, map(str.strip, values)))


def is_space(axes: Axes) -> bool:
    """Tell whether any parameter has a distribution, so that the values are to be searched."""
    return any(is_range(t) and not WHOLE_NUMBERS.fullmatch(t) for texts in axes.values() for t in texts)


def space_of(axes: Axes) -> dict[str, Any]:
    """Return the `space` of `Lab.search`."""
    return {name: t[0] if len(t) == 1 and is_range(t[0]) else _typed(t) for name, t in axes.items()}


def configurations_of(axes: Axes, listed: Sequence[Mapping[str, str]] = ({},)) -> list[dict[str, Any]]:
    """Return each listed configuration with each combination of a grid's values."""
    grid = {name: [each for text in texts for each in _written_out(text)] for name, texts in axes.items()}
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
    return configurations


def _written_out(text: str) -> list[str]:
    """Return the numbers that a text such as 0..2 stands for, or else the text itself."""
    if not (ends := WHOLE_NUMBERS.fullmatch(text)):
        return [text]
    low, high = map(int, ends.groups())
    check_queue_size(abs(high - low) + 1)
    return list(map(str, range(low, high + 1) if low <= high else range(low, high - 1, -1)))


def split_values(text: str) -> list[str]:
    """Split text at the commas that are outside quotes and brackets. A bracket that stays open is text."""
    values, depth = [""], 0
    for piece in (found[0] for found in _PIECE.finditer(text)):
        depth = max(0, depth + (piece in "[({") - (piece in "])}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [*values[:-1], *values[-1].split(",")] if depth else values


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
        return TypedList(text, [_value(item.strip()) for item in split_values(text[1:-1]) if item.strip()])
    return None if text == "None" else Typed(text)
