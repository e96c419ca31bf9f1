"""Pickles a user's function and arguments for a job, and names whatever cannot be sent."""

import functools
import hashlib
import importlib
import inspect
import io
import linecache
import math
import pickle
import pkgutil
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle

from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.module_source import all_code, imports_of, is_own
from tensorshare.core.own_modules import OwnModules, is_notebooks
from tensorshare.hook import _tensorshare_libraries as libraries

MOST_MIB = 128  # This is the size limit of a function's pickle, and of its arguments' pickle.
_MOST_DEPTH = 4  # What cannot be sent is traced through so many functions and attributes.
_MODULES_SHARE = 0.5  # This share of the limit is for values that a job's import may well make again.
_sent_classes: WeakValueDictionary[int, type] = WeakValueDictionary()  # Each is kept under its `id`.


class _TooLarge(Exception):
    """A pickle has passed `MOST_MIB`."""


class _Buffer(io.BytesIO):
    """A buffer that refuses data past the limit, before copying it."""

    def __init__(self, most: int | None = None) -> None:
        self.most = MOST_MIB << 20 if most is None else most

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.most:
            raise _TooLarge
        return super().write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Reduced:
    """Stands in a pickle for whatever the given result of a `__reduce__` would rebuild."""

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps the file names of code, and notes what the job needs beside the pickle.

    Attributes:
        cells: The notebook's cells, for tracebacks.
        modules: The names of the modules that the pickle refers to, or that its code imports.
        names: The variables and attributes that its code uses.
        generators: Its random generators.
        uses: By its `id`, how often it refers to each object that a user's module is sent whole.
    """

    def __init__(self, file: _Buffer) -> None:
        super().__init__(file)
        self.cells: dict[str, list[str]] = {}
        self.modules: list[str] = []
        self.names: set[str] = set()
        self.generators: list[object] = []
        self.uses = Counter[int]()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            _sent_classes[id(value)] = value
        if is_notebooks(value):  # A patch may have the name of what it replaces, which a job would import.
            return self._dynamic_function_reduce(value)
        if isinstance(value, _generator_types(len(sys.modules))):
            for (module, path), generator in libraries.global_generators().items():
                if value is generator:  # `from random import random` is a method of this.
                    return pkgutil.resolve_name, (f"{module}:{path}",)
            self.generators.append(value)
        if not isinstance(value, CodeType):
            reduced = super().reducer_override(value)
            if isinstance(value, ModuleType):
                self.modules.append(value.__name__)
                return _by_name(value)
            if reduced is NotImplemented and callable(value):
                self.modules.append(str(getattr(value, "__module__", "builtins")))
            return reduced
        self.modules += imports_of(value)
        self.names.update(value.co_names, (text for text in value.co_consts if isinstance(text, str)))
        if not Path(value.co_filename).is_file():
            self.cells[value.co_filename] = linecache.getlines(value.co_filename)
        # Some releases of cloudpickle give all code one file name.
        code = _Reduced(self.dispatch_table[CodeType](value))
        return methodcaller("replace", co_filename=value.co_filename), (code,)


class _SharingPickler(_Pickler):
    """A pickler that writes an object of the user's modules as its number, for the job to use its own."""

    def __init__(self, file: _Buffer, own: OwnModules, numbers: Mapping[int, int]) -> None:
        super().__init__(file)
        self._numbers, self._copies = numbers, own.copies
        self.globals_ref.update({id(scope): scope for scope in own.scopes})

    def persistent_id(self, value: object) -> int | None:
        if id(value) in self._copies:
            self.uses[id(value)] += 1
        return self._numbers.get(id(value))


@functools.lru_cache(maxsize=1)
def _generator_types(_modules_loaded: int) -> tuple[type, ...]:
    return libraries.generator_types()


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is only hashed. It leaves out what changes when the same cell is run again."""

    def __init__(self, unsent: Mapping[int, str]) -> None:
        self.hash = hashlib.sha256()
        if unsent:
            self.persistent_id = lambda value: unsent.get(id(value))
        super().__init__(self)

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # The order of a set of texts differs from one process to the next.
            constants = (
                sorted(map(repr, each)) if type(each) is frozenset else each for each in value.co_consts
            )
            return tuple, ((value.co_code, repr(value.co_names), *constants),)
        if isinstance(value, _generator_types(len(sys.modules))):
            return tuple, ()
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            # A class that is pickled by value has a random id among its arguments.
            is_class = isinstance(value, type) and len(reduced) > 2
            return (tuple, ((value.__qualname__, value.__bases__),), *reduced[2:]) if is_class else reduced
        if isinstance(value, ModuleType | FunctionType | type):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            self.hash.update(_own_source(getattr(module, "__file__", None) or ""))
        return _by_name(value) if isinstance(value, ModuleType) else reduced


def _by_name(module: ModuleType) -> Any:
    """Reduce a module of a special class, such as `torch.backends.cudnn`, which cloudpickle cannot."""
    is_special = type(module) is not ModuleType and sys.modules.get(module.__name__) is module
    return (importlib.import_module, (module.__name__,)) if is_special else NotImplemented


def _own_source(file: str) -> bytes:
    """Return the text of a module of the user's own, which a job imports afresh, and none for a library."""
    if is_own(file):
        with suppress(OSError):
            return Path(file).read_bytes()
    return b""


def fingerprint(value: object, unsent: Mapping[int, str] | None = None) -> str:
    """Return a digest that changes with a value, or with a function's code and all that it refers to.

    Args:
        unsent: By its `id`, the name that stands for each object which a job makes by importing a module.
    """
    (pickler := _Fingerprinter(unsent or {})).dump(value)
    return pickler.hash.hexdigest()[:20]


class Packer:
    """Makes the files from which jobs that run in `cwd` load a function, and the arguments of its calls.

    `hook/_tensorshare_call.py` describes the files.

    Attributes:
        data: The function's file. It is made again if a call's arguments lead to more of the user's modules.

    Raises:
        InputError: Something cannot be pickled, or is over `MOST_MIB`.
    """

    def __init__(self, function: object, cwd: Path, name: str) -> None:
        self._function, self._cwd, self._name, self._calls = function, cwd, name, 0
        self._own = OwnModules(self._size_of, int((MOST_MIB << 20) * _MODULES_SHARE))
        self._numbers: dict[int, int] = {}
        self._settings = libraries.settings()
        self.data = self._pack_function()
        self._seeds = {key[0]: libraries.draw(each) for key, each in libraries.global_generators().items()}

    def fingerprint(self, value: object) -> str:
        """Return the `fingerprint` of a value that this packer has sent."""
        return fingerprint(value, self._own.unsent)

    def identity(self) -> str:
        """Return the function's fingerprint, with those settings of its modules that may change its work."""
        settings = sorted(each for each in self._own.sent.items() if isinstance(each[1], int | str))
        return self.fingerprint((self._function, repr(settings)) if settings else self._function)

    def arguments(self, value: object, parts: Mapping[str, object]) -> bytes:
        """Return the file of the next call's arguments. `parts` has them by name, for an error to blame."""
        while True:
            pickler = self._pickler(buffer := _Buffer(), self._numbers)
            error = _dump(pickler, value)
            if not self._own.reach(pickler.modules, pickler.names):
                break
            self.data = self._pack_function()
        if error:
            raise self._refusal(f"The call of {self._name}", parts, error) from error
        self._calls += 1
        return self._file(pickler, (self._seeds, self._calls - 1), buffer)

    def _pack_function(self) -> bytes:
        own = self._own
        while True:
            pickler = self._pickler(buffer := _Buffer(), own.numbers)
            error = _dump(pickler, own.contents)
            buffer.most += buffer.tell()  # The modules take nothing from the function's own limit.
            error = error or _dump(pickler, self._function)
            if not own.reach(pickler.modules, pickler.names):
                break
        if error:
            parts = own.sent | _parts(self._function)
            raise self._refusal(f"The function {self._name}", parts, error) from error
        pickler.dump([(*place, pickler.uses[key] > 1) for key, place in own.copies.items()])
        self._numbers = own.numbers | {key: at for at, key in enumerate(own.copies, len(own.places))}
        for generator in pickler.generators:  # The next sweep gets other numbers, as it would in turn.
            libraries.branch(generator, "notebook")
        return self._file(pickler, (self._settings, pickle.dumps(own.places)), buffer)

    def _pickler(self, buffer: _Buffer, numbers: Mapping[int, int]) -> _Pickler:
        return _SharingPickler(buffer, self._own, numbers) if numbers else _Pickler(buffer)

    def _file(self, pickler: _Pickler, extras: tuple[Any, Any], buffer: _Buffer) -> bytes:
        folders = _import_path(Path.cwd(), self._cwd, tuple(sys.path))
        return pickle.dumps((folders, pickler.cells, *extras)) + buffer.getvalue()

    def _size_of(self, value: Any, most: int) -> float | None:
        torch: Any = sys.modules.get("torch")
        if torch and torch.is_tensor(value) and value.numel() > most:
            return math.inf  # torch would copy all of a tensor before the buffer could refuse it.
        error = _dump(_Pickler(buffer := _Buffer(most + 1024)), value)
        return math.inf if isinstance(error, _TooLarge) else None if error else buffer.tell()

    def _refusal(self, subject: str, parts: Mapping[str, object], error: Exception) -> InputError:
        names = _blamed(parts, {id(self._function)}, self._own.numbers)
        chain = "".join(f"uses {name!r}, which " for name in names)
        fault = (
            f"is over the limit of {MOST_MIB} MiB when pickled. Load large data inside the function."
            if isinstance(error, _TooLarge)
            else f"cannot be pickled ({error}). Make such objects inside the function."
        )
        return InputError(f"{subject} {chain}{fault}")


def _dump(pickler: _Pickler, value: object) -> Exception | None:
    """Pickle a value, and return the error if that fails."""
    try:
        pickler.dump(value)
    except Exception as error:
        return error
    return None


@functools.lru_cache(maxsize=4)
def _import_path(here: Path, cwd: Path, entries: tuple[str, ...]) -> list[str]:
    """Return `sys.path` for a job. Folders within its `cwd` are relative, since a cluster copies that."""
    folders = [here / entry for entry in entries]
    return [str(folder.relative_to(cwd) if folder.is_relative_to(cwd) else folder) for folder in folders]


def _blamed(parts: Mapping[str, object], seen: set[int], innocent: Mapping[int, int]) -> list[str]:
    """Return the chain of names that leads to a part which cannot be sent, or none if each part can be."""
    for name, part in parts.items():
        if id(part) not in seen and id(part) not in innocent and _dump(_Pickler(_Buffer()), part):
            is_code = isinstance(part, FunctionType | type) and len(seen) < _MOST_DEPTH
            return [name, *(_blamed(_parts(part), seen | {id(part)}, innocent) if is_code else ())]
    return []


def _parts(value: object) -> dict[str, object]:
    """Return by name the variables that a function uses, or the attributes of any other object."""
    if inspect.ismethod(value):
        return _parts(value.__self__) | _parts(value.__func__)
    if not isinstance(value, FunctionType):
        return {name: part for name, part in getattr(value, "__dict__", {}).items() if not _is_special(name)}
    names = (name for code in all_code(value.__code__) for name in code.co_names)
    parts = {name: value.__globals__[name] for name in names if name in value.__globals__}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            parts[name] = cell.cell_contents
    return parts | {name: given.default for name, given in inspect.signature(value).parameters.items()}


def _is_special(name: str) -> bool:
    return name in ("__dict__", "__weakref__", "_abc_impl")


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
    """Load what a job has returned or raised, and give the warning that follows its pickle, if any."""
    value = _Unpickler(file := io.BytesIO(data)).load()
    if warning := file.read():
        warn_caller(warning.decode())
    return value
