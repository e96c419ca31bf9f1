"""Brings the user's own modules, as a job has imported them, to the state that they have in the notebook.

`core/own_modules.py` describes that state. A path is a module's name, followed by attributes and keys.
Holders are changed in place, so that all that refers to one, such as a default argument, sees the change.
"""

from __future__ import annotations

import importlib
import io
import sys
from contextlib import suppress
from types import FunctionType

from ._tensorshare_changes import checksum
from ._tensorshare_remarks import NOTE, remark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Path = tuple[Any, ...]

HOLDER = "holder"  # This is a dict, a list or a plain object, whose parts are sent one by one.
FIXED = "fixed"  # This is a class, a function, or the globals of a module.
UNSENT = "unsent"  # This cannot be sent, so the job's import must have made the like of it.
CACHED = "cached"  # This cannot be sent either, but the module's own code may make it later.
_MISSING = object()


def parts_of(holder: Any) -> dict[Any, Any]:
    """Return the items of a dict or a list, the defaults of a function, or else the attributes."""
    if function := _function_in(holder):
        return _positional_defaults(function) | (function.__kwdefaults__ or {})
    if isinstance(holder, list):
        return dict(enumerate(holder))
    return dict(holder if isinstance(holder, dict) else getattr(holder, "__dict__", {}))


def _function_in(holder: Any) -> Any:
    """Return the function that a method or a decorator wraps, or None for anything else."""
    while isinstance(holder, (FunctionType, staticmethod, classmethod)):
        if (inner := getattr(holder, "__wrapped__", None)) is None:
            return holder
        holder = inner
    return None


def _positional_defaults(function: Any) -> dict[str, Any]:
    defaults, code = function.__defaults__ or (), function.__code__
    return dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))


def name_of(path: Path) -> str:
    """Return a path as an error shows it, such as "settings.CONFIG.lr"."""
    return ".".join(map(str, path))


def kind_of(value: Any) -> str:
    """Return the name of a value's class. All files have one name, since a notebook has its own `stdout`."""
    return "file" if isinstance(value, io.IOBase) else type(value).__name__


def _find(found: Any, keys: Path) -> Any:
    for key in keys:
        found = (found if isinstance(found, dict) else parts_of(found)).get(key, _MISSING)
    return found


class Modules:
    """The objects of the user's modules in this job.

    Args:
        places: The path, role and description of each object to which the pickles refer by number.

    Attributes:
        objects: The job's own object for each of those numbers.
    """

    def __init__(self, places: list[tuple[Path, str, Any]]) -> None:
        self.objects: list[Any] = []
        self._replaced: dict[tuple[int, Any], Any] = {}
        taken = set()
        for path, role, description in places:
            found = _MISSING
            with suppress(ImportError):  # If the function needs the module, its own import will say so.
                found = _find(vars(importlib.import_module(path[0])), path[1:])
            if role == HOLDER and (type(found) is not description or id(found) in taken):
                found = description.__new__(description)
            is_made = found is not None and found is not _MISSING
            if description and (role == UNSENT or (role == CACHED and is_made)):
                _check(path, found, *description)
            taken.add(id(found))
            self.objects.append(found)

    def fill(self, contents: list[tuple[int, list[Any] | None, dict[Any, Any]]]) -> None:
        """Give holders their parts. Each comes as its number, its keys, and the values that are sent."""
        for number, keys, sent in contents:
            if (holder := self.objects[number]) is _MISSING:
                continue
            own = parts_of(holder)
            sent = {key: value for key, value in sent.items() if value is not _MISSING}
            self._replaced.update({(number, key): own[key] for key in sent if key in own})
            if keys is not None:  # Only a dict or a list loses what the notebook's lacks.
                merged = own | sent
                sent = {key: merged[key] for key in keys if key in merged}
                holder.clear()
            if isinstance(holder, list):
                holder += sent.values()
            else:
                for key, value in sent.items():
                    _put(holder, key, value)

    def settle(self, copies: list[tuple[int, Any, bool]], pickled: Callable[[Any], bytes]) -> None:
        """Put back the job's own object where a copy is just the same, since a pickle may lose something.

        Args:
            copies: The holder and key of each copy, and whether anything else that was sent refers to it.
                Each gets the next number, by which the call's arguments refer to it.
        """
        for number, key, is_shared in copies:
            value = _find(holder := self.objects[number], (key,))
            own = self._replaced.get((number, key), value)
            with suppress(Exception):
                if not is_shared and own is not value and pickled(own) == pickled(value):
                    _put(holder, key, value := own)
            self.objects.append(value)
        self._replaced.clear()


def _put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, type):
        setattr(holder, key, value)
    elif function := _function_in(holder):
        if key in (defaults := _positional_defaults(function)):
            function.__defaults__ = tuple((defaults | {key: value}).values())
        elif key in (function.__kwdefaults__ or ()):
            function.__kwdefaults__[key] = value
    else:
        (holder if isinstance(holder, (dict, list)) else vars(holder))[key] = value


def _check(path: Path, found: Any, kind: str, expected: int | None) -> None:
    """Raise an error if the notebook has changed an object that could not be sent."""
    if found is not _MISSING and kind_of(found) == kind:
        if expected is None or expected == (own := checksum(found)):
            return
        module = sys.modules[path[0]]
        again = {key: value for key, value in vars(module).items() if key.startswith("__")}
        exec(module.__loader__.get_code(path[0]), again)  # type: ignore[union-attr]
        if checksum(_find(again, path[1:])) != own:  # Each import makes other data, so nothing can be told.
            remark(NOTE, f"made its own {name_of(path)}, since the notebook's is too large to send")
            return
    raise RuntimeError(
        f"The notebook has changed {name_of(path)}, which is too large to send to a job, or cannot be "
        "pickled. Make that change inside the function."
    )
