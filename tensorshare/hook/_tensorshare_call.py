"""The program of a job that runs a function. It loads the function, calls it, and stores the outcome.

These files are in the job's folder, and only the user can read them:

- `call-function-<digest>` has two pickles: the caller's `sys.path` and cells, then the function.
- `call-arguments` has the arguments in the same way.
- `returned` or `raised` has a pickled pair: some text, and the value's own pickle. The text is a traceback,
  or says why a value has no pickle.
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

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_files as files
    from . import _tensorshare_metrics as metrics
else:  # The job runs this file as `python -m _tensorshare_call`.
    from _tensorshare import _tensorshare_files as files
    from _tensorshare import _tensorshare_metrics as metrics
if TYPE_CHECKING:
    from typing import Any

MOST_RETURNED_METRICS = 200  # A larger dict is taken for data, and gives `run.results()` no columns.


def main(name: str) -> int:
    """Call the job's function, and return the exit code."""
    job = files.this_job()
    sys.argv = [name]
    sys.modules["__main__"] = types.ModuleType("__main__")  # It stands for the notebook.
    try:
        function, args, kwargs = _load_call(job.products)
        value = function(*args, **kwargs)
    except Exception as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, inner))
        # The traceback ends the log, from which running out of memory is recognised.
        print(text, end="", file=sys.stderr, flush=True)
        if not os.path.exists(job.raised):  # The first rank to fail has the cause.
            with suppress(OSError):  # The job fails anyway, and its log must end with its own error.
                _store(job.raised, text, _pickled_error(error))
        return 1
    if not metrics.rank():
        _store_value(job.returned, value)
    return 0


def _load_call(folder: str) -> tuple[Any, Any, dict[str, Any]]:
    names = [name for name in os.listdir(folder) if name.startswith(files.FUNCTION_PREFIX)]
    if not names:
        raise FileNotFoundError("The job's function is no longer stored. Make the job again from it.")
    function = _load(os.path.join(folder, names[0]))
    args, kwargs = _load(os.path.join(folder, files.ARGUMENTS))
    for key, value in kwargs.items():
        if isinstance(value, str) and files.OUT_MARK in value:
            kwargs[key] = value.replace(files.OUT_MARK, os.environ[files.OUT_VARIABLE])
    return function, args, kwargs


def _load(path: str) -> Any:
    with open(path, "rb") as file:
        folders, cells = pickle.load(file)
        sys.path[:] = dict.fromkeys([*map(os.path.abspath, folders), *sys.path])
        for name, lines in cells.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        unpickler = pickle.Unpickler(file)
        loaded = unpickler.load()
    # `torch.save` and `multiprocessing` look the notebook's classes and functions up by name.
    for each in unpickler.memo.copy().values():
        if isinstance(each, (type, types.FunctionType)) and each.__module__ == "__main__":
            vars(sys.modules["__main__"]).setdefault(each.__qualname__, each)
    return loaded


def _store_value(path: str, value: Any) -> None:
    """Store a return value, and its numbers as metrics. The work is done even if the value has no pickle."""
    named = list(metrics.flattened(value)) if isinstance(value, dict) else [("result", value)]
    if len(named) <= MOST_RETURNED_METRICS:
        plain = {name: metrics.scalar(each) for name, each in named}
        metrics.append(metrics.RETURNED, {name: each for name, each in plain.items() if each is not None})
    try:
        text, data = "", pickled(value)
    except Exception as error:
        text, data = f"returned a value that cannot be pickled: {error}", None
        print("tensorshare: the function", text, file=sys.stderr)
    _store(path, text, data)


def _store(path: str, text: str, data: bytes | None) -> None:
    draft = f"{path}.{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        pickle.dump((text, data), file)
    os.replace(draft, path)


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
