"""Reads the job's own code and command, to foresee which sources of steps will come. Standard library only.

A wrong "yes" from here only keeps a weak source from counting, so that the job runs alone.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_edits as edits
    from . import _tensorshare_ending as ending
    from . import _tensorshare_remarks as remarks
else:
    import _tensorshare_edits as edits
    import _tensorshare_ending as ending
    import _tensorshare_remarks as remarks
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_LARGEST_SOURCE = 2**20  # No more than this is read of a file.
_PROGRAMS = (r"\b(?:python[\d.]*|torchrun|accelerate|deepspeed)[ \t]+\S", r"\.py\b")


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

    folder = os.environ[remarks.FOLDER_VARIABLE]
    if not ending.is_script() or os.environ.get("WORLD_SIZE", "1") != "1":
        return False
    try:
        if os.listdir(os.path.join(folder, "steps")):
            return False
    except OSError:
        return False
    return all(len(re.findall(each, text)) < 2 for text in _shell_texts(folder) for each in _PROGRAMS)


def _shell_texts(folder: str) -> Iterator[str]:
    """Yield the command line of each of this process's ancestors in the job, and each shell script in it."""
    pid = str(os.getppid())
    while f"{remarks.FOLDER_VARIABLE}={folder}" in _read(f"/proc/{pid}/environ").split("\0"):
        words = _read(f"/proc/{pid}/cmdline").split("\0")
        yield " ".join(words)
        if words[0].endswith("sh") and len(words) > 1:
            for cwd in (os.environ.get("OLDPWD", ""), f"/proc/{pid}/cwd"):
                yield _without_comments(_read(os.path.join(cwd, words[1])))
        pid = "".join(_read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2])


def _own_code() -> str:
    """Return the user's code: the imported modules, the running functions' files or cells, and any `-c`."""
    paths = set(edits.own_modules())
    frame: Any = sys._getframe()
    while frame is not None:
        if "tensorshare" not in str(frame.f_globals.get("__name__")).partition(".")[0]:
            paths.add(frame.f_code.co_filename)
        frame = frame.f_back
    cached = getattr(sys.modules.get("linecache"), "cache", {})  # A notebook's cells are only there.
    texts = [
        "".join(cached[path][2]) if len(cached.get(path, ())) > 2 else _read(path)
        for path in paths
        if not edits.is_library(path) and not os.path.basename(path).startswith("_tensorshare_")
    ]
    words = _read("/proc/self/cmdline").split("\0")
    return _without_comments("\n".join(texts + (words[words.index("-c") :][1:2] if "-c" in words else [])))


def _without_comments(text: str) -> str:
    import re

    return re.sub(r"(?m)(^|[ \t])#.*", "", text)


def _read(path: str) -> str:
    try:
        if not os.path.isfile(path):  # Reading a pipe would take the script's input, or block.
            return ""
        with open(path, "rb") as file:
            return os.fsdecode(file.read(_LARGEST_SOURCE))
    except (OSError, ValueError) as error:
        if remarks.from_signal_handler(error):
            raise
        return ""
