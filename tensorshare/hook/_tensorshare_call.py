"""The program of a job that runs a function. It loads the function, calls it, and stores the outcome.

These files are in the job's folder, and only the user can read them:

- `call-function-<digest>` begins with a pickled header: the caller's `sys.path` and cells, its libraries'
  settings, and the places in its own modules. Then come the pickles of those modules' contents, of the
  function, and of a list of the copies among those contents.
- `call-arguments` has a header that ends with the seeds and the call's number, and then the arguments.
- In a job that an earlier release queued, each of those has a header of two items, and then one pickle.
- `returned` or `raised` has a pickled pair: some text, and the value's own pickle. The text is a traceback,
  or says why a value has no pickle. A warning for the caller may follow the value's pickle.
"""

from __future__ import annotations

import io
import linecache
import os
import pickle
import sys
import traceback
import types
from contextlib import suppress
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_changes as changes
    from . import _tensorshare_files as files
    from . import _tensorshare_libraries as libraries
    from . import _tensorshare_metrics as metrics
    from . import _tensorshare_modules as modules
    from . import _tensorshare_remarks as remarks
    from . import _tensorshare_saving as saving
else:  # The job runs this file as `python -m _tensorshare_call`.
    from _tensorshare import _tensorshare_changes as changes
    from _tensorshare import _tensorshare_files as files
    from _tensorshare import _tensorshare_libraries as libraries
    from _tensorshare import _tensorshare_metrics as metrics
    from _tensorshare import _tensorshare_modules as modules
    from _tensorshare import _tensorshare_remarks as remarks
    from _tensorshare import _tensorshare_saving as saving
if TYPE_CHECKING:
    from typing import Any

MOST_RETURNED_METRICS = 200  # A larger dict is taken for data, and gives `run.results()` no columns.


def main(name: str) -> int:
    """Call the job's function, and return the exit code. A child that it forks has no say in the outcome."""
    job, pid = files.this_job(), os.getpid()
    sys.argv = [name]
    notebook = sys.modules["__main__"] = types.ModuleType("__main__")
    notebook.__spec__ = ModuleSpec("_tensorshare_worker", None)  # A spawned process runs this as its main.
    try:
        call = _Call(job.products, vars(notebook), f"rank {metrics.rank()}" if metrics.rank() else "")
        variables = changes.Variables(call.loaded)
        value = call.function(*call.args, **call.kwargs)
    except Exception as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, inner))
        # The traceback ends the log, from which running out of memory is recognised.
        _say(text)
        if os.getpid() == pid and not os.path.exists(job.raised):  # The first rank to fail has the cause.
            with suppress(OSError):  # The job fails anyway, and its log must end with its own error.
                _store(job.raised, text, _pickled_error(error))
        return 1
    if os.getpid() != pid:
        return 0
    with suppress(OSError), open(os.open(job.journal, os.O_WRONLY | os.O_APPEND), "w") as journal:
        journal.write(f"{files.RETURNED_EVENT} [{pid}]\n")
    if not metrics.rank():
        if note := remarks.harmless(variables.note)():
            remarks.remark(remarks.NOTE, note)
        _store_value(job.returned, value, f"A job of {name} {note}." if note else "")
    return 0


def load_in_worker() -> dict[str, Any]:
    """Load the job's call in a process that the job has spawned, and return the notebook's names."""
    from multiprocessing import current_process

    names: dict[str, Any] = {}
    _Call(files.this_job().products, names, f"rank {metrics.rank()} {current_process().name}")
    return names


class _Call:
    """The job's function and arguments. Loading them gives this process the notebook's state.

    Args:
        names: The main module's globals, where `torch.save` and `multiprocessing` look the notebook's up.
        process: What tells this process from the job's others, so that it gets its own random numbers.

    Attributes:
        loaded: All of the objects in the function's pickle.
    """

    def __init__(self, folder: str, names: dict[str, Any], process: str) -> None:
        stored = [name for name in os.listdir(folder) if name.startswith(files.FUNCTION_PREFIX)]
        if not stored:
            raise FileNotFoundError("The job's function is no longer stored. Make the job again from it.")
        with open(os.path.join(folder, files.ARGUMENTS), "rb") as arguments:
            seeds, number = _read_header(arguments) or ({}, 0)
            stream = f"{number} {process}" if number or process else ""
            with open(os.path.join(folder, stored[0]), "rb") as file:
                settings = self._load_function(file, stream)
            _publish(self.loaded, names)
            unpickler = _Unpickler(arguments, self._modules)
            self.args, self.kwargs = unpickler.load()
        _publish(list(unpickler.memo.copy().values()), names)
        self.args, self.kwargs = tuple(map(_with_folders, self.args)), _with_sampled(self.kwargs, folder)
        self.kwargs = {key: _with_folders(value) for key, value in self.kwargs.items()}
        libraries.adopt(settings, seeds, stream)

    def _load_function(self, file: Any, stream: str) -> Any:
        """Load the function and the state of its modules, and return the libraries' settings."""
        settings, places = _read_header(file) or ({}, None)
        self._modules = modules.Modules(pickle.loads(places) if places else [])
        unpickler = _Unpickler(file, self._modules)
        self._modules.fill(unpickler.load() if places else [])
        self.function = unpickler.load()
        self.loaded = list(unpickler.memo.copy().values())
        if stream:  # The first call goes on from where the notebook's generators were.
            kinds = libraries.generator_types()
            for generator in (each for each in self.loaded if isinstance(each, kinds)):
                libraries.branch(generator, stream)
        self._modules.settle(unpickler.load() if places else [], pickled)
        return settings


def _with_folders(value: Any) -> Any:
    """Return an argument with the job's folders in place of their marks."""
    for mark, variable in files.MARKS.items() if isinstance(value, str) else ():
        if mark in value:
            value = value.replace(mark, os.environ[variable])
    return value


def _with_sampled(kwargs: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return the arguments of a search's trial. Until now, each that is a choice has been the list of all."""
    if not os.path.exists(path := os.path.join(folder, files.SAMPLED)):
        return kwargs
    import json

    with open(path, "rb") as file:
        sampled = json.load(file)
    return {**kwargs, **{key: v if kwargs[key] is None else kwargs[key][v] for key, v in sampled.items()}}


class _Unpickler(pickle.Unpickler):
    """An unpickler that gives a number the object of the user's modules for which it stands."""

    def __init__(self, file: Any, own: modules.Modules) -> None:
        super().__init__(file)
        self._own = own

    def persistent_load(self, number: int) -> Any:
        return self._own.objects[number]


def _read_header(file: Any) -> Any:
    """Take on the import path and the cells that begin a file, and return the rest of its header."""
    folders, cells, *rest = pickle.load(file)
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, folders), *sys.path])
    for name, lines in cells.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    return rest


def _publish(loaded: list[Any], names: dict[str, Any]) -> None:
    """Add the notebook's classes and functions to `names`. A wrapper goes before the function it wraps."""
    own = [each for each in loaded if isinstance(each, (type, types.FunctionType))]
    wrapped = {id(vars(each).get("__wrapped__")) for each in own}
    for each in sorted(own, key=lambda each: id(each) in wrapped):
        if each.__module__ == "__main__":
            names.setdefault(each.__qualname__, each)


def _store_value(path: str, value: Any, warning: str) -> None:
    """Store a return value, and its numbers as metrics. The work is done even if the value has no pickle."""
    named = list(metrics.flattened(value)) if isinstance(value, dict) else [("result", value)]
    if len(named) <= MOST_RETURNED_METRICS:
        plain = {name: metrics.scalar(each) for name, each in named}
        metrics.append(metrics.RETURNED, {name: each for name, each in plain.items() if each is not None})
    try:
        data = pickled(value) + warning.encode()
    except Exception as error:
        text = f"returned a value that cannot be pickled: {error}"
    else:
        try:
            return _store(path, "", data)
        except OSError as error:
            text = f"returned a value that cannot be stored: {error.strerror}"
    _say(f"tensorshare: the function {text}\n")
    return _store(path, text, None)


def _store(path: str, text: str, data: bytes | None) -> None:
    saving.store(path, pickle.dumps((text, data)))


def _say(text: str) -> None:
    with suppress(OSError):  # The log's disk may be full.
        print(text, end="", file=sys.stderr, flush=True)


def pickled(value: Any) -> bytes:
    """Pickle a value with its tensors on the CPU, so that loading it takes no GPU from the jobs."""
    import cloudpickle

    torch: Any = sys.modules.get("torch")

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        """A pickler that moves tensors off the GPU."""

        def reducer_override(self, each: Any) -> Any:
            """Return how to rebuild an object."""
            if not (torch and isinstance(each, torch.Tensor) and each.is_cuda):
                return super().reducer_override(each)
            moved = each.detach().cpu()
            if isinstance(each, torch.nn.Parameter):
                moved = torch.nn.Parameter(moved, each.requires_grad)
            return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


class _WithoutInit:
    """Pickles as an exception that is rebuilt without its `__init__`, which may take other arguments."""

    def __init__(self, error: Exception, state: dict[str, Any]) -> None:
        self._error, self._state = error, state

    def __reduce__(self) -> Any:
        kind = type(self._error)
        return kind.__new__, (kind, *self._error.args), self._state


def _pickled_error(error: Exception) -> bytes | None:
    """Return a pickle that loads as the same error, if need be without its attributes, or else None."""
    for form in (error, _WithoutInit(error, vars(error)), _WithoutInit(error, {})):
        try:
            data = pickled(form)
            if form is not error or str(pickle.loads(data)) == str(error):
                return data
        except Exception:
            continue
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
