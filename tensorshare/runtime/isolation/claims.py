"""Names the records through which jobs keep their files apart, and prepares those of a job that starts.

Most records are symbolic links, which one system call makes or reads. A path's *key* is a hash of its name.
A job's *number* is the id of its first attempt, so all of its attempts have the same files.

The lab's `CLAIMS` folder is deleted whenever its queue is empty. It has:

| Entry | Meaning |
|---|---|
| KEY | The claim on a path: a state from isolation.h, and the holder's number. |
| KEY.next | The last in order of the ended jobs with a private version, or 0 if all of those still run. |
| KEY.changed, .used, .first, .turn, .look | Marks that only the library uses. |
| lock | A file in which each key has one byte to lock. |
| NUMBER/ | What the library knows of a job, as `begin` writes it. `ended` and `idle` are marks. |

A job's `versions` folder lies beside its output folder, and lasts as long. It has:

| Entry | Meaning |
|---|---|
| written | For each path that the job has written: a state, the key, the name, and a zero byte. |
| private/KEY | Where the job's own version of a path is. If nothing is there, it has removed the file. |
| own/ | Its private versions while it runs, under their whole paths. |
| before/KEY | The job from which it took a path over, after an M if it moved that one's version away. |
| moved/KEY | The name that it has in place of one which another job chose in the same second. |
| loaded/KEY | A file of code or configuration that it has read. |
| parents | The `versions` folders of the jobs that it comes `after`, in JSON. |
"""

import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tensorshare.runtime.keeper.folder import JobFolder, exists, remove_tree

# These folders of the lab get deleted. A lab may be in a project's folder, so no user may have their names.
CLAIMS, SNAPSHOTS = "tensorshare-claims", "tensorshare-snapshots"
SET_UP, SHARED = "S", "X"
_LOCK_PATIENCE_S = 10.0  # A job may be paused while it holds a lock.


class Claim(NamedTuple):
    """Which job's version of a file is at its real path, and whether that job may still write it."""

    holder: int
    running: bool


class Claims:
    """The claims of one lab's jobs on one machine."""

    def __init__(self, lab: Path) -> None:
        self.path = lab / CLAIMS

    def of_job(self, number: int) -> Path:
        """Return the folder that describes a job to the library."""
        return self.path / str(number)

    def on(self, key: str, path: Path) -> Claim | None:
        """Return the claim on a file, unless that is shared, or has been changed since its holder ended."""
        text, changed = link_at(self.path / key), _changed_at(path)
        if not (text and changed) or text[0] == SHARED:
            return None
        ended = _changed_at(self.of_job(holder := int(text[1:])) / "ended")
        stands = not ended or changed <= max(ended, _changed_at(self.path / key))
        return Claim(holder, not ended) if stands else None

    def any_running(self) -> bool:
        """Tell whether any job has yet to end."""
        names = (name for name in os.listdir(self.path) if name.isdecimal() and len(name) < 16)  # noqa: PTH208
        return not all(exists(self.path / name / "ended") for name in names)

    @contextmanager
    def locked(self, key: str) -> Iterator[None]:
        """Keep other jobs from claiming a path meanwhile."""
        with (self.path / "lock").open("r+b") as file:
            give_up_at = time.monotonic() + _LOCK_PATIENCE_S
            while time.monotonic() < give_up_at:
                with suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[1:], 16))
                    break
                time.sleep(0.001)
            yield

    def clear(self) -> None:
        """Forget every claim. Call this only while the lab has no job."""
        remove_tree(self.path)


def versions_of(folder: JobFolder) -> Path:
    """Return the folder of the versions that a job's attempts have written."""
    return folder.out.resolve().with_name("versions")


def number_of(versions: Path) -> int:
    """Return the number of the job that has this folder of versions."""
    return int(versions.parent.name)


def set_parents(folder: JobFolder, parents: Iterable[Path]) -> None:
    """Have a job read these folders of versions, which are those of the jobs that it comes `after`."""
    (versions := versions_of(folder)).mkdir(exist_ok=True)
    (versions / "parents").write_text(json.dumps(list(map(str, parents))))


def begin(folder: JobFolder, cwd: str, snapshot: str, first_second: int) -> Path:
    """Describe a job that is about to start to the library, and return the value for `CLAIMS_VARIABLE`.

    Args:
        first_second: The first Unix time after which the job could have named a file itself.
    """
    versions, claims = versions_of(folder), Claims(folder.path.resolve().parents[1])
    own = claims.of_job(number_of(versions))
    for each in (
        claims.path,
        own,
        versions,
        *(versions / name for name in ("private", "before", "moved", "loaded")),
    ):
        each.mkdir(mode=0o700, exist_ok=True)
    (claims.path / "lock").touch()
    links = {"job": folder.path.resolve(), "versions": versions, "cwd": os.path.realpath(cwd)}
    links |= {"first-second": str(first_second), "snapshot": snapshot and os.path.realpath(snapshot)}
    for index, parent in enumerate(_ancestors(versions)):
        links |= {f"parents/{index}": parent, f"after/{number_of(parent)}": parent}
    for name, target in links.items():
        (own / name).parent.mkdir(exist_ok=True)
        if target:
            set_link(own / name, str(target))
    for name in ("ended", "idle", "waits-for"):
        (own / name).unlink(missing_ok=True)
    return own


def _ancestors(versions: Path) -> list[Path]:
    """List the versions of all that a job comes after, the last in order first. Its dependents reuse that."""
    if not exists(file := versions / "parents"):
        return []
    found = set(parents := json.loads(file.read_text()))
    for parent in parents:
        with suppress(OSError):
            found.update(json.loads(Path(parent, "parents").read_text()))
    (draft := file.with_name(f"parents.{os.getpid()}")).write_text(json.dumps(sorted(found)))
    draft.replace(file)
    return sorted(map(Path, found), key=number_of, reverse=True)


def link_at(path: Path) -> str:
    """Return the text of a symbolic link, or "" if there is none."""
    try:
        return os.readlink(path)  # noqa: PTH115
    except OSError:
        return ""


def set_link(path: Path, text: str) -> None:
    """Make or replace a symbolic link, in one step for those who read it."""
    (draft := path.with_name(f"{path.name}.{os.getpid()}~")).symlink_to(text)
    draft.replace(path)


def _changed_at(path: Path) -> int:
    try:
        return path.lstat().st_ctime_ns
    except OSError:
        return 0
