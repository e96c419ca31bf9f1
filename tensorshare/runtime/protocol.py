"""The one number on which a lab's clients, supervisor, keepers and Ray actors must agree.

It is also the version of the lab's store, so raise it whenever the store or anything that passes between
those processes changes. Processes of different protocols never talk to each other:

- A store is migrated only while no supervisor or keeper of its protocol is alive. See store/migrations.py.
- A process whose package has been upgraded under it starts no more jobs. A supervisor sees its running jobs
  to their ends, and then starts its successor.
- A cluster's machine gets new actors only once its old actors' jobs have ended. See cluster/actor_pool.py.

While the package is being replaced, as by `pip install -U`, nothing is started from it, and the queue waits.

Later releases must keep this file's path and the form of the line below, since `installed` reads it.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tensorshare.runtime.environment import helper_environment

PROTOCOL = 4

UPGRADED = "tensorshare is being replaced on disk. A new version takes over once the running jobs have ended"
_PACKAGE = Path(__file__).parents[1]
_QUIET_S = 3.0  # An installer that has added no file for so long may have finished.
# Python passes over a package that lacks its __init__.py, and may then load another installation.
_LOADING = """import os, sys, tensorshare.runtime.keeper.main, tensorshare.runtime.supervisor.loop
sys.exit(not os.path.samefile(tensorshare.__file__, sys.argv[1]))"""


def _sources() -> dict[str, int]:
    """Return the size of each of the package's source files, by its path."""
    sizes = {}
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for path in (f"{folder}/{name}" for name in names if name.endswith((".py", ".c", ".h"))):
            with suppress(OSError):
                sizes[path] = os.stat(path).st_size  # noqa: PTH116
    return sizes


def stamp() -> int:
    """Return a number that changes when the package is replaced, and is the same in every process."""
    try:
        changes = [path.stat().st_ctime_ns for path in (_PACKAGE, Path(__file__))]
    except OSError:
        return 0
    return hash((*changes, *sorted(_sources().values())))


class _Files:
    """Tells whether the package is whole. An installer takes its files away, and adds new ones in turn."""

    def __init__(self) -> None:
        self._known: set[str] = set()  # The package had these files when it was last whole.
        self._folders: list[str] = []
        self._changes: list[int] | None = None
        self._is_whole, self._try_at = False, 0.0

    def are_whole(self) -> bool:
        """Tell whether all known files are there or, since a release may drop some, the package loads."""
        if (changes := list(map(_changed_at, self._folders))) != self._changes:
            self._changes, self._try_at = changes, time.monotonic() + _QUIET_S
            self._is_whole = self._learn(lambda found: self._known <= found)
        elif not self._is_whole and time.monotonic() > self._try_at:
            self._try_at = time.monotonic() + _QUIET_S
            self._is_whole = self._learn(lambda _: _loads())
        return self._is_whole

    def _learn(self, is_enough: Callable[[set[str]], bool]) -> bool:
        if not ((found := set(_sources())) and is_enough(found)):
            return False
        self._known, self._folders = found, sorted({path.rpartition("/")[0] for path in found})
        return True


def _changed_at(folder: str) -> int:
    try:
        return os.stat(folder).st_ctime_ns  # noqa: PTH116
    except OSError:
        return 0


def _loads() -> bool:
    command = [sys.executable, "-c", _LOADING, str(_PACKAGE / "__init__.py")]
    return not subprocess.run(command, cwd="/", env=helper_environment(), capture_output=True).returncode


_files = _Files()


def installed() -> int | None:
    """Return the protocol of the package as it is on disk now, or None while it is being replaced."""
    try:
        found = int(Path(__file__).read_text().partition("\nPROTOCOL = ")[2].partition("\n")[0])
        return found if _files.are_whole() else None
    except (OSError, ValueError):
        return None


def is_superseded() -> bool:
    """Tell whether a package of another protocol has been installed in the place of this process's."""
    return installed() not in (PROTOCOL, None)
