"""Pickles a user's function and arguments for a job, and names whatever cannot be sent."""

import functools
import hashlib
import inspect
import io
import linecache
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

from tensorshare.core.errors import InputError

MOST_MIB = 128  # This is the size limit of a function's pickle, and of its arguments' pickle.
_MOST_DEPTH = 4  # What cannot be sent is traced through so many functions and attributes.
_INSTALLED = tuple({sys.prefix + "/lib", sys.base_prefix + "/lib"})
_sent_classes: WeakValueDictionary[int, type] = WeakValueDictionary()  # Each is kept under its `id`.


class _TooLarge(Exception):
    """A pickle has passed `MOST_MIB`."""


class _Buffer(io.BytesIO):
    """A buffer that refuses data past the limit, before copying it."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_MIB << 20:
            raise _TooLarge
        return super().write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Reduced:
    """Stands in a pickle for whatever the given result of a `__reduce__` would rebuild."""

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps the file names of code, and collects the notebook's cells, for tracebacks."""

    def __init__(self, file: _Buffer) -> None:
        super().__init__(file)
        self.cells: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            _sent_classes[id(value)] = value
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        if not Path(value.co_filename).is_file():
            self.cells[value.co_filename] = linecache.getlines(value.co_filename)
        # Some releases of cloudpickle give all code one file name.
        code = _Reduced(self.dispatch_table[CodeType](value))
        return methodcaller("replace", co_filename=value.co_filename), (code,)


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is only hashed. It leaves out what changes when the same cell is run again."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        super().__init__(self)

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, ((value.co_code, repr(value.co_names), *value.co_consts),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            # A class that is pickled by value has a random id among its arguments.
            is_class = isinstance(value, type) and len(reduced) > 2
            return (tuple, ((value.__qualname__, value.__bases__),), *reduced[2:]) if is_class else reduced
        if isinstance(value, ModuleType | FunctionType | type):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            self.hash.update(_own_source(getattr(module, "__file__", None) or ""))
        return reduced


def _own_source(file: str) -> bytes:
    """Return the text of a module of the user's own, which a job imports afresh, and none for a library."""
    if file.endswith(".py") and not file.startswith(_INSTALLED) and "site-packages" not in file:
        with suppress(OSError):
            return Path(file).read_bytes()
    return b""


def fingerprint(value: object) -> str:
    """Return a digest that changes with a value, or with a function's code and all that it refers to."""
    (pickler := _Fingerprinter()).dump(value)
    return pickler.hash.hexdigest()[:20]


def packed(value: object, cwd: Path, subject: str, parts: Mapping[str, object] | None = None) -> bytes:
    """Return the file from which a job that runs in `cwd` loads a value.

    Args:
        subject: The words that begin an error message, such as "The function train".
        parts: By name, the parts of the value that an error may blame. By default they are found.

    Raises:
        InputError: The value cannot be pickled, or is over `MOST_MIB`.
    """
    buffer = _Buffer()
    try:
        (pickler := _Pickler(buffer)).dump(value)
    except Exception as error:
        names = _blamed(_parts(value) if parts is None else parts, {id(value)})
        chain = "".join(f"uses {name!r}, which " for name in names)
        fault = (
            f"is over the limit of {MOST_MIB} MiB when pickled. Load large data inside the function."
            if isinstance(error, _TooLarge)
            else f"cannot be pickled ({error}). Make such objects inside the function."
        )
        raise InputError(f"{subject} {chain}{fault}") from error
    return pickle.dumps((_import_path(Path.cwd(), cwd, tuple(sys.path)), pickler.cells)) + buffer.getvalue()


@functools.lru_cache(maxsize=4)
def _import_path(here: Path, cwd: Path, entries: tuple[str, ...]) -> list[str]:
    """Return `sys.path` for a job. Folders within its `cwd` are relative, since a cluster copies that."""
    folders = [here / entry for entry in entries]
    return [str(folder.relative_to(cwd) if folder.is_relative_to(cwd) else folder) for folder in folders]


def _blamed(parts: Mapping[str, object], seen: set[int]) -> list[str]:
    """Return the chain of names that leads to a part which cannot be sent, or none if each part can be."""
    for name, part in parts.items():
        if id(part) in seen:
            continue
        try:
            _Pickler(_Buffer()).dump(part)
        except Exception:
            is_code = isinstance(part, FunctionType | type) and len(seen) < _MOST_DEPTH
            return [name, *(_blamed(_parts(part), seen | {id(part)}) if is_code else ())]
    return []


def _parts(value: object) -> dict[str, object]:
    """Return by name the variables that a function uses, or the attributes of any other object."""
    if inspect.ismethod(value):
        return _parts(value.__self__) | _parts(value.__func__)
    if not isinstance(value, FunctionType):
        return {name: part for name, part in getattr(value, "__dict__", {}).items() if not _is_special(name)}
    parts = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            parts[name] = cell.cell_contents
    return parts | {name: given.default for name, given in inspect.signature(value).parameters.items()}


def _is_special(name: str) -> bool:
    return name in ("__dict__", "__weakref__", "_abc_impl")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Unpickler(pickle.Unpickler):
    """An unpickler that leaves the notebook's classes as they are.

    cloudpickle gives a returned object the class that the notebook already has, but would replace that
    class's methods with copies, which no longer see the notebook's variables.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name == "_class_setstate"):
            return found
        return lambda kind, state: kind if id(kind) in _sent_classes else found(kind, state)


def unpacked(data: bytes) -> Any:
    """Load what a job has returned or raised."""
    return _Unpickler(io.BytesIO(data)).load()
