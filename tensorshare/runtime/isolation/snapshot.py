"""Copies the user's code and configuration at submission, so that later edits do not reach the jobs.

A snapshot is a folder that has each file under its whole path. The preloaded library reads from there, so a
job's paths, `__file__` and tracebacks are those of the real files.
"""

import functools
import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tensorshare.core.errors import InputError
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job
from tensorshare.runtime.cluster.portable import PRODUCTS
from tensorshare.runtime.isolation.claims import CLAIMS, SNAPSHOTS
from tensorshare.runtime.keeper.command import Command

MOST_FILES, MOST_MIB = 20_000, 200
_CODE = (".py", ".pyx", ".sh", ".bash", ".sbatch", ".slurm", ".R", ".jl", ".lua", ".c", ".cpp", ".cu", ".h")
_CONFIGURATION = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".args")
_JSON = ".json"  # It may be data too, so it does not show that a folder is the project's.
_NAMED = (*_CODE, *_CONFIGURATION, _JSON, ".ipynb")
_LARGEST_CODE, _LARGEST_OTHER = 16 * 2**20, 2**18
# A folder is data if no code or configuration is in its first entries, or in so many subfolders in a row.
# The search ends at this depth below the last folder that had any.
_FIRST_ENTRIES, _BARREN_FOLDERS, _BARREN_DEPTH = 300, 20, 3
_FOREIGN = ("__pycache__", "node_modules", "site-packages", "dist-packages", PRODUCTS, CLAIMS, SNAPSHOTS)
_NOT_OF_PROJECTS = {"pyvenv.cfg", "conda-meta", "lab.sqlite"}  # These mark an environment or a lab.
_LEFT_OUT = ".nosnapshot"
_TOPS = (".git", "pyproject.toml", "setup.py")
_OWN = Path(__file__).resolve().parents[2]  # Running jobs and their keepers must have the same tensorshare.


def take(jobs: Sequence[Job], store: Path) -> str:
    """Copy the jobs' code and configuration into a folder under `store`, and return that.

    An earlier snapshot of the same files is used again. The result is "" if there is nothing to copy.

    Raises:
        InputError: The files are over the limits, or cannot be copied.
    """
    folders, named = _sources(jobs)
    search = _Search()
    for folder in sorted(folders):
        search.add_project(folder)
    for path in named:
        search.add_file(path)
    if not search.files:
        return ""
    versions = [(path, found.st_size, found.st_ctime_ns) for path, found in sorted(search.files.items())]
    snapshot = store / hashlib.sha256(json.dumps(versions).encode()).hexdigest()[:24]
    try:
        if not snapshot.exists():
            _copy(search.files, snapshot)
        os.utime(snapshot)
    except OSError as error:
        raise InputError(f"The jobs' code cannot be copied to {store}: {error.strerror}.") from error
    return str(snapshot)


def _copy(files: Iterable[str], snapshot: Path) -> None:
    snapshot.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = tempfile.mkdtemp(dir=snapshot.parent)
    try:
        for folder in {path.rpartition("/")[0] for path in files}:
            Path(draft + folder).mkdir(parents=True, exist_ok=True)
        for path in files:
            with suppress(FileNotFoundError, PermissionError):  # The job could not read it either.
                shutil.copy2(path, draft + path)
        with suppress(OSError):  # Another submitter may have made the same snapshot.
            Path(draft).rename(snapshot)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sources(jobs: Sequence[Job]) -> tuple[set[Path], set[str]]:
    """Return the folders from which the jobs may load code, and the files that their commands name."""
    folders, named = set[Path](), set[Path]()
    for cwd, search_path in {
        (job.cwd, job.env.get("PYTHONPATH", os.getenv("PYTHONPATH", ""))) for job in jobs
    }:
        folders |= {cwd, *(cwd / entry for entry in search_path.split(os.pathsep))}
    for job in (job for job in jobs if not is_call(job.cmd)):
        command = Command(["sh", "-c", job.cmd] if isinstance(job.cmd, str) else list(job.cmd), str(job.cwd))
        words = (word for word in command.words if word.endswith(_NAMED) or word.startswith("@"))
        named.update(command.paths([word.removeprefix("@") for word in words]))
        folders.update(command.folders)
    if any(is_call(job.cmd) for job in jobs):
        folders.update(Path(entry).absolute() for entry in sys.path)
    files = {os.path.realpath(path) for path in named if os.path.isfile(path)}  # noqa: PTH113
    folders |= {Path(file).parent for file in files if file.endswith(_CODE)}
    real = {Path(os.path.realpath(folder)) for folder in (*folders, *_editable_installs())}
    own = {folder for folder in real if not _is_installed(folder)}
    return own | set(map(_top_of, own)), files


def _is_installed(folder: Path) -> bool:
    """Tell whether a folder belongs to Python or to an installed package."""
    is_of_python = "/lib/python3" in str(folder) or not set(_FOREIGN).isdisjoint(folder.parts)
    return is_of_python or folder.is_relative_to(_OWN)


def _is_common(folder: Path) -> bool:
    """Tell whether a folder holds much that is unrelated, as the home folder does."""
    common = (os.path.expanduser("~"), "/tmp")  # noqa: PTH111
    return any(Path(os.path.realpath(each)).is_relative_to(folder) for each in common)


def _top_of(folder: Path) -> Path:
    """Return the top of the project that a folder is in, since a script may import from anywhere there."""
    above = (each for each in (folder, *folder.parents) if not _is_common(each))
    return next((each for each in above if any(os.path.lexists(each / name) for name in _TOPS)), folder)


@functools.cache
def _editable_installs() -> list[Path]:
    """List the projects that `pip install -e` has linked into this environment, other than tensorshare."""
    found = []
    for package in metadata.distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            found.append(Path(os.path.realpath(unquote(urlsplit(origin["url"]).path))))
    return [folder for folder in found if folder != _OWN.parent]


class _Search:
    """Finds code and configuration, without listing all of a data set that lies among them."""

    def __init__(self) -> None:
        self.files: dict[str, os.stat_result] = {}
        self._seen, self._bytes, self._top = {str(_OWN)}, 0, ""

    def add_project(self, folder: Path) -> None:
        """Add the files under a folder. In one such as the home folder, only its packages are entered."""
        self._top = str(folder)
        self._add_folder(self._top, 0, packages_only=_is_common(folder))

    def add_file(self, path: str) -> None:
        """Add a file, unless it is so large that it must be data."""
        try:
            found = os.stat(path)  # noqa: PTH116
        except OSError:
            return
        largest = _LARGEST_CODE if path.endswith(_CODE) else _LARGEST_OTHER
        if path in self.files or not stat.S_ISREG(found.st_mode) or found.st_size > largest:
            return
        self.files[path] = found
        self._bytes += found.st_size
        if len(self.files) > MOST_FILES or self._bytes > MOST_MIB << 20:
            raise InputError(
                f"{self._top} has over {MOST_FILES:,} files or {MOST_MIB} MiB of code and configuration, "
                "which is too much to copy at submission. Put an empty file named "
                f"{_LEFT_OUT} in each folder that the jobs do not need. The count ended at {path}."
            )

    def _add_folder(self, folder: str, barren_depth: int, packages_only: bool = False) -> bool:
        """Add what is under a folder, and tell whether there was any code or configuration."""
        if folder in self._seen:
            return True
        entries = _entries(folder, is_top=folder == self._top)
        self._seen.add(folder)
        files = [entry for entry in entries if not entry.is_dir(follow_symlinks=False)]
        sources = [entry for entry in files if _is_source(entry)]
        for entry in (*sources, *(entry for entry in files if entry.name.endswith(_JSON))):
            self.add_file(_real(entry))
        is_fruitful = bool(sources)
        barren, is_of_project = 0, bool(sources) or folder == self._top
        if is_of_project or barren_depth < _BARREN_DEPTH:
            for path in _subfolders(entries, packages_only):
                barren = 0 if self._add_folder(path, 1 if is_of_project else barren_depth + 1) else barren + 1
                is_fruitful = is_fruitful or not barren
                if barren >= _BARREN_FOLDERS and not is_of_project:
                    break
        return is_fruitful


def _entries(folder: str, is_top: bool) -> list[os.DirEntry[str]]:
    """List a folder, or nothing if it is not of the project."""
    try:
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _FIRST_ENTRIES))
            if len(entries) == _FIRST_ENTRIES and not is_top and not any(map(_is_source, entries)):
                return []
            entries += listing
    except OSError:
        return []
    names = {entry.name for entry in entries}
    is_foreign = _LEFT_OUT in names or (names & _NOT_OF_PROJECTS and not is_top)
    return (
        [] if is_foreign else sorted((e for e in entries if e.name[0] != "."), key=lambda entry: entry.name)
    )


def _subfolders(entries: list[os.DirEntry[str]], packages_only: bool) -> Iterator[str]:
    for entry in (entry for entry in entries if _may_be_folder(entry) and entry.name not in _FOREIGN):
        is_wanted = not packages_only or os.path.lexists(f"{entry.path}/__init__.py")
        if is_wanted and not (entry.is_symlink() and _is_common(Path(_real(entry)))):
            yield _real(entry)


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry is a folder, or a link that has no suffix. That takes no system call."""
    return entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and "." not in entry.name)


def _real(entry: os.DirEntry[str]) -> str:
    return os.path.realpath(entry) if entry.is_symlink() else entry.path


def _is_source(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry is code or configuration, by its suffix or else by a first line with #!."""
    if "." in entry.name:
        return entry.name.endswith(_CODE + _CONFIGURATION)
    with suppress(OSError):
        if entry.is_file() and os.access(entry, os.X_OK):
            with open(entry, "rb") as file:  # noqa: PTH123
                return file.read(2) == b"#!"
    return False
