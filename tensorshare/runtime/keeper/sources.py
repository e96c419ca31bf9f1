"""Looks at the code and settings that a job's command names, when it is queued and again as it starts."""

import binascii
import contextlib
import functools
import os
import re
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from tensorshare.hook._tensorshare_files import SOURCES_VARIABLE
from tensorshare.hook._tensorshare_remarks import EDITED
from tensorshare.hook._tensorshare_stamps import claim
from tensorshare.runtime.keeper.command import Command, source_of
from tensorshare.runtime.keeper.folder import JobFolder

_SOURCE = re.compile(r"\.(py|ipynb|sh|bash|sbatch|slurm|R|jl|lua|ya?ml|json|toml|cfg|ini|gin)$|^\./[\w-]+$")
_OUTPUT_OPTION = re.compile(r"[\w.-]*(out|save|log|result|metric|report)[\w.-]*", re.IGNORECASE)
# These read the clock to the second in ways that the hook cannot see.
_BY_THE_SECOND = re.compile(
    r"""(\$\(|`)\s*date\s[^)`]*%[sST](?![^)`]*%\d?N)|(int|round)\(\s*(time\.)?time\(\)\s*\)|time\(\):\.0f"""
    r"""|int\(.*now\(.*\)\.timestamp\(\)\s*\)|timespec\s*=\s*['"]seconds|microsecond\s*=\s*0"""
)
_MOST_MODULES = 30  # A variable's length is limited.
_POLL_S = 0.05


def named_files(command: Command) -> list[Path]:
    """Return the paths of the scripts and settings that a command, or a shell script of it, may name."""
    names: list[str] = []
    for before, word in pairwise(["", *command.words]):
        if before == "-m":
            names += (word.replace(".", "/") + end for end in (".py", "/__main__.py"))
        elif _SOURCE.search(word) and (word.endswith((".py", ".sh")) or not _OUTPUT_OPTION.fullmatch(before)):
            names.append(word)
    return command.paths(names)


def snapshot(command: Command) -> dict[str, Any]:
    """Return the time, and a checksum of each of a command's files, for `Launch.sources`."""
    versions = {str(path): version for path in named_files(command) if (version := _version(path))}
    return {"at": time.time(), "files": {path: checksum for path, (_, checksum) in versions.items()}}


def check(folder: JobFolder, sources: dict[str, Any]) -> dict[str, str]:
    """Remark on each file that has changed since the `snapshot`, and return the hook's variable.

    The hook does the same for the modules that the script imports.
    """
    if not sources:
        return {}
    for path, checksum in sources["files"].items():
        if (version := _version(Path(path))) and version[1] != checksum:
            folder.remark(EDITED, f"{version[0]} {os.path.realpath(path)}")
    modules = [os.path.realpath(path) for path in sources["files"] if path.endswith(".py")][:_MOST_MODULES]
    return {SOURCES_VARIABLE: os.pathsep.join([str(sources["at"]), *modules])}


def wait_for_own_second(folder: JobFolder, command: Command) -> None:
    """Start over a second apart from the lab's other jobs, if this one may name its output by the second."""
    code = (source_of(path).decode(errors="replace") for path in named_files(command))
    if any(map(_BY_THE_SECOND.search, [" ".join(command.argv), *code])):
        second = claim(str(folder.path), "start", int(time.time()), span=2)
        while time.time() < second and not folder.read_stop():
            time.sleep(_POLL_S)


def _version(path: Path) -> tuple[float, int] | None:
    """Return when a file last changed and its checksum, or None if there is no such file."""
    with contextlib.suppress(OSError, ValueError):
        found = path.stat()
        return found.st_ctime, _checksum(path, found.st_ctime_ns, found.st_size)
    return None


@functools.lru_cache(maxsize=64)  # The jobs of a sweep name the same files.
def _checksum(path: Path, changed_ns: int, size: int) -> int:
    return binascii.crc32(source_of(path))
