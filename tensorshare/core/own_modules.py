"""Describes the state of the user's own modules, for `hook/_tensorshare_modules.py` to restore in a job.

Nobody has seen a module as it was just after its import, and importing it again here would repeat its side
effects. So all of its state is sent, except what its source shows to be unchanged, and what cannot be sent.
The job makes the latter as it imports the module, and checks it against a description.
"""

import abc
import argparse
import inspect
import io
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import SourceFileLoader
from pathlib import PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.core.module_source import Source, imports_of, own_file, source_of
from tensorshare.hook._tensorshare_changes import checksum
from tensorshare.hook._tensorshare_modules import CACHED, FIXED, HOLDER, UNSENT, kind_of, name_of, parts_of

_MOST_PARTS = 5000  # Holders are taken apart until they have given this many parts. Others are sent whole.
_MOST_UNUSED = 1 << 20  # A value that no code mentions is sent only if it has no more bytes than this.
_ATOMS = (type(None), bool, int, float, str, bytes)
_DEFINITIONS = (type, abc.ABCMeta, FunctionType, staticmethod, classmethod)  # These have parts to set.
Path = tuple[Any, ...]


class OwnModules:
    """The modules of the user's own that a function can reach, as they are now.

    Args:
        size_of: It returns the size of a value's pickle, or infinity if that is past a limit, or None if the
            value has no pickle.
        room: The bytes to spend on values that the job's import may well make by itself.

    Attributes:
        places: The path, role and description of each object that the job finds in its own import.
        numbers: By its `id`, the index in `places` of each object that is pickled as just that number.
        contents: For each holder, its number, its keys if it is a dict or a list, and the values to send.
        copies: By its `id`, the holder and key of each object that is sent whole.
        sent: By dotted name, the values to send, for an error to blame.
        unsent: By its `id`, the dotted name of each object that cannot be sent.
    """

    def __init__(self, size_of: Callable[[object, int], float | None], room: int) -> None:
        self.places: list[tuple[Path, str, Any]] = []
        self.numbers: dict[int, int] = {}
        self.contents: list[tuple[int, list[Any] | None, dict[Any, Any]]] = []
        self.copies: dict[int, tuple[int, Any]] = {}
        self.sent: dict[str, Any] = {}
        self.unsent: dict[int, str] = {}
        self.scopes: list[dict[str, Any]] = []  # These are the globals of each module.
        self._size_of, self._room, self._parts = size_of, float(room), 0
        self._held: list[object] = []  # An `id` stands for one object only while that lives.
        self._seen: set[str] = set()
        self._sources: dict[str, Source] = {}
        self._used: set[str] = set()
        self._written: set[str] = set()
        self._computed: set[str] = set()

    def reach(self, modules: Iterable[str], used: Iterable[str]) -> bool:
        """Add these modules and all that they import, and tell whether any was new.

        Args:
            used: The names of the variables and attributes in the code that refers to the modules.
        """
        self._used.update(used)
        waiting, found = list(modules), {}
        for name in waiting:
            if name in self._seen:
                continue
            self._seen.add(name)
            parent = name.rpartition(".")[0]
            waiting += filter(None, [parent])
            if (file := own_file(name)) and (source := source_of(file)):
                found[name], self._sources[name] = file, source
                self._written |= source.written
                self._computed |= source.computed
                for code in source.code:
                    self._used.update(code.co_names if code is not source.code[0] else ())
                    waiting += imports_of(code, name if file.endswith("__init__.py") else parent)
                waiting += (f"{name}.{each}" for each in self._used if f"{name}.{each}" in sys.modules)
        # Importing a module that is still being imported here would submit its jobs again.
        loaded = [
            name
            for name in found
            if name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False)
        ]
        scopes = {name: self._place((name,), FIXED, vars(sys.modules[name])) for name in loaded}
        for name in reversed(loaded):  # An object is best described by the module that makes it.
            self._add_module(name, scopes[name], found[name], self._sources[name])
        return bool(loaded)

    def _is_gone(self, value: object) -> bool:
        """Tell whether a function or class, or an object's class, has been edited out of its file."""
        definition = value if isinstance(value, FunctionType | type) else type(value)
        name, source = definition.__qualname__, self._sources.get(definition.__module__)
        if source is None or source.may_define(name) or is_notebooks(value):
            return False
        return getattr(sys.modules.get(definition.__module__), name, None) is definition

    def _check_code(self, path: Path, value: object) -> None:
        """Refuse a function whose file has other code than the notebook runs, since a job reads the file."""
        function, module = getattr(value, "__func__", value), path[0]
        code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
        spec = sys.modules[module].__spec__
        # Another loader, such as pytest's, may have rewritten the code.
        if not (code and spec and type(spec.loader) is SourceFileLoader and code.co_filename == spec.origin):
            return
        if self._sources[module].has_other(code):
            raise InputError(
                f"{name_of(path)} has been edited since it was imported, so a job would not run the code "
                f"that this process does. Call importlib.reload({module}), or restart the kernel."
            )

    def _place(self, path: Path, role: str, value: object, description: Any = None) -> int:
        self.places.append((path, role, description))
        self._held.append(value)
        if role != CACHED and (role != FIXED or len(path) == 1):
            self.numbers[id(value)] = len(self.places) - 1
        return len(self.places) - 1

    def _add_module(self, name: str, number: int, file: str, source: Source) -> None:
        self.scopes.append(scope := vars(sys.modules[name]))
        initial, sent = source.initial_values(file), {}
        for key, value in list(scope.items()):
            is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{name}.{key}"
            if key.startswith("__") or is_submodule or (key in initial and _is_same(initial[key], value)):
                continue
            is_other_file = key in source.opened and getattr(value, "name", None) != source.opened[key]
            is_known = key in initial or not source.may_define(key) or is_other_file
            placed = initial.get(key) if key in source.placed and key not in self._written else None
            if self._add((name, key), value, number, is_known, placed):
                sent[key] = value
        self.contents.append((number, None, sent))

    def _add(self, path: Path, value: Any, holder: int, is_known: bool, initial: Any = None) -> bool:
        """Take note of one value, and tell whether its holder is to be sent it.

        Args:
            is_known: True if the source shows that an import puts nothing there which could not be sent.
            initial: What an import puts there, if a job is to keep its own where that is unchanged.
        """
        sent: dict[Any, Any]
        if id(value) in self.numbers or id(value) in self.copies:
            return True
        if self._is_gone(value):
            return False
        if _is_defined_at(path, value):
            self._check_code(path, value)
            parts = parts_of(value) if type(value) in _DEFINITIONS else {}
            if isinstance(value, type):
                parts = {key: part for key, part in parts.items() if _is_setting(key, part)}
            else:  # A dataclass knows its mark for a default factory by identity.
                computed = ((key, part) for key, part in parts.items() if key in self._computed)
                parts = {key: part for key, part in computed if type(part).__module__ != "dataclasses"}
            if parts:
                self.contents.append((number := self._place(path, FIXED, value), None, sent := {}))
                sent |= {
                    key: part for key, part in parts.items() if self._add((*path, key), part, number, False)
                }
            return False
        if _is_holder(value) and self._parts + _count(value) <= _MOST_PARTS:
            self._parts += len(parts := parts_of(value))
            number, before = self._place(path, HOLDER, value, type(value)), parts_of(initial)
            self.contents.append((number, list(parts) if type(value) in (dict, list) else None, sent := {}))
            for key, part in parts.items():
                is_same = key in before and _is_same(before[key], part)
                if not is_same and self._add((*path, key), part, number, is_known, before.get(key)):
                    sent[key] = part
            return True
        # A file would be sent as its text, and a sentinel is known by its identity alone.
        is_opaque = isinstance(value, io.IOBase) or type(value) is object
        is_used = path[1] in self._used
        room = self._room if is_used else min(self._room, _MOST_UNUSED)
        size = None if is_opaque else self._size_of(value, int(room))
        if size is None or size > room:
            is_cached = not self._written.isdisjoint(path[1:])
            if is_known and not is_used:
                return False
            if is_cached or not is_known:
                description = (kind_of(value), size and checksum(value)) if is_used else None
                self._place(path, CACHED if is_cached else UNSENT, value, description)
                self.unsent[id(value)] = name_of(path)
                return not is_cached
        else:
            self._room -= size if size > 1024 else 0
        self.sent[name_of(path)] = value
        if not (type(value) in _ATOMS or isinstance(value, ModuleType | type)):
            self.copies[id(value)] = holder, path[-1]
        return True


def is_notebooks(value: object) -> bool:
    """Tell whether a value is a function of the notebook's, whatever `functools.wraps` has named it."""
    return isinstance(value, FunctionType) and value.__globals__.get("__name__") == "__main__"


def _is_same(initial: object, value: object) -> bool:
    """Tell whether a variable is as its import left it. A job then makes its own, such as its own rank."""
    is_plain = isinstance(value, (*_ATOMS, PurePath)) or type(value).__name__ == "device"
    return initial is value or (is_plain and type(initial) is type(value) and initial == value)


def _is_defined_at(path: Path, value: object) -> bool:
    """Tell whether a value is the function or class that the module's source defines at this path."""
    for wrapped in ("__func__", "fget", "func"):
        if (
            isinstance(value, staticmethod | classmethod | property)
            or type(value).__name__ == "cached_property"
        ):
            value = getattr(value, wrapped, value)
    return (
        (callable(value) and not is_notebooks(value))
        and getattr(value, "__qualname__", None) == name_of(path[1:])
        and (len(path) > 2 or getattr(value, "__module__", None) == path[0])
    )


def _is_setting(key: str, value: object) -> bool:
    """Tell whether an attribute of a class is one that a notebook may have set, and not Python's own."""
    if key.startswith(("__", "_abc_")):
        return is_notebooks(value) or (key == "__init__" and isinstance(value, FunctionType))
    return isinstance(value, property) or not inspect.isdatadescriptor(value)


def _count(holder: Any) -> int:
    return len(holder if isinstance(holder, dict | list) else vars(holder))


def _is_holder(value: Any) -> bool:
    """Tell whether an object is nothing but its parts, so that a job can set those one by one."""
    kind: Any = type(value)
    if kind is dict:
        return len(value) <= _MOST_PARTS and all(type(key) in _ATOMS for key in value)
    if kind in (list, SimpleNamespace, argparse.Namespace):
        return True
    special = {"__slots__", "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
    return (
        getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
        and kind.__hash__ in (None, object.__hash__)
        and kind is not object
        and all(
            base is abc.ABC or (own_file(base.__module__) and special.isdisjoint(vars(base)))
            for base in type(value).__mro__[:-1]
        )
    )
