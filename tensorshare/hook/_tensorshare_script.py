"""Reads the job's own code and command, to foresee which sources of steps will come, and what may repeat.

A wrong "yes" from here only keeps a weak source from counting, so that the job runs alone, or costs a total.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader

from . import _tensorshare_ending as ending
from . import _tensorshare_remarks as remarks
from ._tensorshare_files import FOLDER_VARIABLE, this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_LARGEST_SOURCE = 2**20  # No more than this is read of a file.
_PROGRAMS = (r"\b(?:python[\d.]*|torchrun|accelerate|deepspeed)[ \t]+\S", r"\.py\b")

_job = this_job()
_own_files: set[str] = set()  # These are the script, and the user's own modules that it has imported.


def on_start() -> None:
    """Take note of the script's own file."""
    path = getattr(sys, "argv", [""])[0]
    if os.path.isfile(path) and not _is_library(path):
        _own_files.add(os.path.abspath(path))


@remarks.harmless
def on_import(name: str, path: Any) -> None:
    """Take note of the file of a module that is about to be imported, if it is the user's own."""
    if "tensorshare" in name.partition(".")[0]:
        return
    for folder in sys.path if path is None else path:
        if isinstance(folder, str) and not _is_library(folder):
            with remarks.ignoring(OSError):  # The working folder may have been deleted.
                spec = _finder_in(os.path.abspath(folder)).find_spec(name)
                if spec and spec.origin:
                    _own_files.add(spec.origin)
                    return


@functools.lru_cache(maxsize=None)
def _finder_in(folder: str) -> FileFinder:
    return FileFinder(folder, (SourceFileLoader, SOURCE_SUFFIXES))


def _is_library(path: str) -> bool:
    """Tell whether a file or folder belongs to an installed package or to Python."""
    return "-packages" in path or (path + os.sep).startswith(_STANDARD_LIBRARY)


class CallSite:
    """The place from which the script has called into the hook, such as through tqdm.

    Attributes:
        line: The file and the number of the line.
    """

    def __init__(self) -> None:
        frames = [frame for frame in _frames() if not _module_of(frame).startswith("tqdm.")]
        self.line = frames and (frames[0].f_code.co_filename, frames[0].f_lineno)
        self._callers = [(frame.f_code, frame.f_lasti) for frame in frames]
        self._depth: int | None = None

    def depth(self) -> int:
        """Count the `for` statements around this place, in all of the calling functions.

        Only bytecode tells that: a line of source may hold a whole loop, and `python -c` keeps no source.
        """
        if self._depth is None:
            import dis

            self._depth = sum(
                each.opname == "FOR_ITER" and each.offset < at < each.argval
                for code, at in self._callers
                for each in dis.get_instructions(code)
            )
        return self._depth


def _frames() -> Iterator[Any]:
    """Yield the frames of this thread that are not the hook's, from the innermost."""
    frame: Any = sys._getframe()
    while frame is not None:
        if not _module_of(frame).startswith("_tensorshare"):
            yield frame
        frame = frame.f_back


def _module_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def marks_steps() -> bool:
    """Tell whether the job's own code mentions `ts.step`."""
    import re

    code = _own_code()
    names = "|".join(["ts", "tensorshare", *re.findall(r"\bimport tensorshare as (\w+)", code)])
    return bool(re.search(rf"\b({names})\.step\b|\bfrom tensorshare import (\([^)]*|.*)\bstep\b", code))


def uses(*libraries: str) -> bool:
    """Tell whether any of these libraries has been imported, or the job's own code has an import of one."""
    return any(name in sys.modules for name in libraries) or says(
        rf"\b(from |import ([\w., ]+, *)?)({'|'.join(libraries)})\b"
    )


def says(pattern: str) -> bool:
    """Tell whether the job's own code matches a regular expression."""
    import re

    return bool(re.search(pattern, _own_code()))


def is_only_program() -> bool:
    """Tell whether this process seems to be the job's only Python program, so that no other will train."""
    import re

    if not ending.is_script() or os.environ.get("WORLD_SIZE", "1") != "1":
        return False
    try:
        if os.listdir(_job.steps):
            return False
    except OSError:
        return False
    return all(len(re.findall(each, text)) < 2 for text in _shell_texts() for each in _PROGRAMS)


def _shell_texts() -> Iterator[str]:
    """Yield the command line of each of this process's ancestors in the job, and each shell script in it."""
    pid = str(os.getppid())
    while f"{FOLDER_VARIABLE}={_job.path}" in _read(f"/proc/{pid}/environ").split("\0"):
        words = _read(f"/proc/{pid}/cmdline").split("\0")
        yield " ".join(words)
        if words[0].endswith("sh") and len(words) > 1:
            for cwd in (os.environ.get("OLDPWD", ""), f"/proc/{pid}/cwd"):
                yield _without_comments(_read(os.path.join(cwd, words[1])))
        pid = "".join(_read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2])


def _own_code() -> str:
    """Return the user's code: the imported modules, the running functions' files or cells, and any `-c`."""
    frames = [frame for frame in _frames() if not _module_of(frame).startswith("tensorshare")]
    running = {frame.f_code.co_filename for frame in frames}
    cached = getattr(sys.modules.get("linecache"), "cache", {})  # A notebook's cells are only there.
    texts = [
        "".join(cached[path][2]) if len(cached.get(path, ())) > 2 else _read(path)
        for path in _own_files | running
        if not _is_library(path) and not os.path.basename(path).startswith("_tensorshare_")
    ]
    words = _read("/proc/self/cmdline").split("\0")
    return _without_comments("\n".join(texts + (words[words.index("-c") :][1:2] if "-c" in words else [])))


def _without_comments(text: str) -> str:
    import re

    return re.sub(r"(?m)(^|[ \t])#.*", "", text)


def _read(path: str) -> str:
    with remarks.ignoring(OSError, ValueError):
        if os.path.isfile(path):  # Reading a pipe would take the script's input, or block.
            with open(path, "rb") as file:
                return os.fsdecode(file.read(_LARGEST_SOURCE))
    return ""
