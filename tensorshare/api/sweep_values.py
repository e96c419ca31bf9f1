"""Writes one value of a sweep as the text that a script's parser reads back as that value."""

import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.hook._tensorshare_files import OUT_MARK

OUT = "{out}"
_OUT = re.compile(r"(?<!\$)\{out\}")
_NEGATIVE = re.compile(r"-\d*\.?\d+(e[-+]?\d{1,3})?", re.IGNORECASE)
# Hydra reads a plain word or an interpolation as it is, unless it looks like a value of another type.
_HYDRA_WORD = re.compile(r"([\w/:+.$%*@?|-]|\$\{[^{}]*\})+", re.ASCII)
_HYDRA_TYPED = re.compile(r"[-+]?(inf|nan|[\d_.]+(e[-+]?[\d_]+)?)|true|false|null", re.IGNORECASE)


class Typed(str):
    """A value from the command line. It has no type yet, so the script's parser gets it as it was typed."""

    __slots__ = ()


class TypedList(list[str]):
    """A value such as `[64,64]` from the command line. As one word, it stays as it was typed."""

    def __init__(self, text: str, items: list[str]) -> None:
        super().__init__(items)
        self._text = text

    def __str__(self) -> str:
        return self._text


def is_list(value: Any) -> bool:
    """Tell whether a value is a list, or something that stands for one, such as an array."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) >= 1


def truth_of(value: Any) -> bool | None:
    """Return the truth value that a value is or spells, or None if it is neither."""
    return {"true": True, "false": False}.get(str(value).lower())


def text_of(value: Any, as_json: bool = False) -> str:
    """Return a value as one word. A list or dict is written as in Python, or else as in JSON."""
    data = _data(value)
    is_json = as_json and not isinstance(data, str)
    return _OUT.sub(OUT_MARK, json.dumps(data, ensure_ascii=False) if is_json else str(data))


def word_of(value: Any, as_json: bool = False) -> str:
    """Return a value as an argument of its own. argparse takes -1e-05 for an option, but not -0.00001."""
    text = text_of(value, as_json)
    is_number = not isinstance(value, str) or isinstance(value, Typed)
    return f"{Decimal(text):f}" if is_number and "e" in text.lower() and _NEGATIVE.fullmatch(text) else text


def hydra_text(value: Any) -> str:
    """Return a value in the grammar of Hydra's overrides."""
    if isinstance(value, Typed | TypedList | Decimal):
        text = text_of(value)
        is_literal = re.fullmatch(r"\[.*\]|\{.*\}|'.*'|\".*\"", text) or _HYDRA_WORD.fullmatch(text)
        return text if is_literal and OUT_MARK not in text else hydra_text(str(text))
    if is_list(value):
        return f"[{','.join(map(hydra_text, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_hydra_key(key)}:{hydra_text(each)}" for key, each in value.items()) + "}"
    data = value.name if isinstance(value, Enum) and not _has_own_text(value) else _data(value)
    if not isinstance(data, str):
        return "null" if data is None else str(data).lower()
    text = text_of(data)
    if _HYDRA_WORD.fullmatch(text) and not _HYDRA_TYPED.fullmatch(text):
        return text
    # Within quotes, backslashes are doubled only before a quote.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + "\\'" * len(m[2]), text) + "'"


def _hydra_key(key: Any) -> str:
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", text_of(key))


def _has_own_text(member: Enum) -> bool:
    """Tell whether an enum says how its members are written, as one that is meant for a parser does."""
    return str(member) != f"{type(member).__name__}.{member.name}"


def _data(value: Any) -> Any:
    """Return a value in Python's own plain types, whose text any parser knows."""
    if isinstance(value, Enum) and not _has_own_text(value):
        return value.value if isinstance(value.value, str) else value.name
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {_data(key): _data(each) for key, each in value.items()}
    if is_list(value) and not isinstance(value, TypedList):
        return (tuple if isinstance(value, tuple) else list)(map(_data, value))
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        item = value.item()
        # NumPy prints a float32 with only the digits that it has, which `item` would add to.
        return float(str(value)) if isinstance(item, float) and "(" not in str(value) else item
    if re.fullmatch(r"<(class '.*'|.* at 0x[0-9a-f]+)>", text := str(value)):
        raise InputError(f"A command cannot be given {text}. Sweep over names, or sweep a function.")
    return value if isinstance(value, int | float) and not isinstance(value, Enum) else text


def stored(value: Any) -> Any:
    """Return a value as JSON data, from which `restored` makes one that is written as the same text."""
    if isinstance(value, TypedList):
        return ["typed list", str(value), list(map(stored, value))]
    if isinstance(value, Typed | Decimal):
        return ["typed", str(value)]
    if isinstance(data := _data(value), dict):
        return ["dict", [[stored(key), stored(each)] for key, each in data.items()]]
    return [type(data).__name__, list(map(stored, data))] if isinstance(data, list | tuple) else data


def restored(data: Any) -> Any:
    """Return the value that `stored` was given, or its like."""
    match data:
        case ["typed list", text, items]:
            return TypedList(text, list(map(restored, items)))
        case ["typed", text]:
            return Typed(text)
        case ["dict", items]:
            return {restored(key): restored(each) for key, each in items}
        case [kind, items]:
            return (tuple if kind == "tuple" else list)(map(restored, items))
    return data
