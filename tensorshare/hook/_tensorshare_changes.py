"""Notices that a value has changed, and which of the notebook's variables a job has changed in its copy."""

from __future__ import annotations

import sys
import types
import zlib
from collections import deque
from contextlib import suppress
from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

_MOST_ITEMS = 1000  # About this many items of a collection are looked at, evenly spaced.
_MOST_OBJECTS = 20_000  # What lies deeper than this many objects is not looked at.
_MOST_ELEMENTS = 2**25  # Of a larger array, only some rows are looked at.
_MOST_NAMED = 4


def checksum(value: Any) -> int:
    """Return a number that follows a value's contents, and is the same in every process.

    A pickle would not serve: it has addresses, caches and the order of sets, and copies all of a data set.
    """
    total, found, seen = 0, [value], set()
    for each in found:
        if each is None or isinstance(each, (int, float, str, bytes)):
            text = hex(each) if isinstance(each, int) else ascii(each)
            total = zlib.crc32(text.encode(), total)
        elif id(each) not in seen and len(found) < _MOST_OBJECTS:
            seen.add(id(each))
            found.append(type(each).__name__)
            with suppress(Exception):  # An object that cannot be read is known by its class alone.
                found += _contents(each)
    return total


def _contents(value: Any) -> Iterable[Any]:
    """Return what an object holds. Private attributes are left out, since they are often caches."""
    library = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    if library & {"logging", "random"}:  # These change as they are used.
        return []
    if isinstance(value, (list, tuple, deque, dict)):
        items = value.items() if isinstance(value, dict) else value
        return [len(value), *islice(items, 0, None, len(value) // _MOST_ITEMS + 1)]
    if isinstance(value, (set, frozenset)):
        return [len(value), sum(checksum(each) for each in value) if len(value) <= _MOST_ITEMS else 0]
    if "torch" in library and hasattr(value, "detach"):
        rows = _rows(value.detach(), value.numel()).cpu().contiguous().reshape(-1)
        return [str(value.shape), zlib.crc32(rows.view(sys.modules["torch"].uint8).numpy())]
    if "torch" in library and hasattr(value, "named_parameters"):
        return list(value.state_dict().values())
    if "numpy" in library and hasattr(value, "dtype"):
        rows = _rows(value, value.size)
        return [str(value.shape), rows.tolist() if value.dtype.hasobject else zlib.crc32(rows.tobytes())]
    if "pandas" in library and hasattr(value, "to_numpy"):
        return list(value.items()) if value.ndim == 2 else [value.to_numpy()]
    if isinstance(value, types.ModuleType) or (isinstance(value, type) and value.__module__ != "__main__"):
        return [value.__name__]
    return [each for each in getattr(value, "__dict__", {}).items() if not each[0].startswith("_")]


def _rows(array: Any, size: int) -> Any:
    return array[:: size // _MOST_ELEMENTS + 1] if size > _MOST_ELEMENTS else array


class Variables:
    """The globals and closures of the functions that came from the notebook, as they are before the call."""

    def __init__(self, loaded: Iterable[Any]) -> None:
        functions = [each for each in loaded if isinstance(each, types.FunctionType)]
        # A function that was imported has the globals of a module, with its spec. A copy has only a few.
        self._copies = [each for each in functions if "__spec__" not in each.__globals__]
        self._scopes = list({id(each.__globals__): each.__globals__ for each in self._copies}.values())
        self._before = self._checksums()

    def _checksums(self) -> dict[tuple[str, int], int]:
        values = {(name, id(scope)): value for scope in self._scopes for name, value in scope.items()}
        for function in self._copies:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # The variable has no value yet.
                    values[name, id(cell)] = cell.cell_contents
        return {key: checksum(value) for key, value in values.items() if not key[0].startswith("_")}

    def note(self) -> str:
        """Return what to tell the user about the variables that have changed, or "" if none has."""
        names = sorted({key[0] for key, now in self._checksums().items() if now != self._before.get(key)})
        if not names:
            return ""
        return (
            f"changed only its own copy of {', '.join(map(repr, names[:_MOST_NAMED]))}. To keep a value, "
            f"return it, as in `return {{'loss': loss, {names[0]!r}: {names[0]}}}`, and read "
            "`run.result(name)`. In a trial, use `trial.set_user_attr`"
        )
