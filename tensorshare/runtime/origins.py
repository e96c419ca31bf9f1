"""Records, at submission, what a job's snapshot and its own process cannot tell of where it came from."""

import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorshare.core.job import Job
from tensorshare.core.secrets import masked
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import JobFolder, exists
from tensorshare.runtime.keeper.secrets import secrets_in, starred

# These variables choose the interpreter and the modules that a command gets. They hold no secret.
SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_LONGEST_DIFF, _GIT_TIMEOUT_S = 2**20, 10


class Origin(NamedTuple):
    """The state of a job's git repository, if it is in one, and its submitter's search paths.

    Attributes:
        diff: The changes to tracked files since the commit, less those to notebooks and hidden files.
    """

    paths: dict[str, str]
    repository: str = ""
    commit: str = ""
    branch: str = ""
    diff: str = ""

    def write(self, folder: JobFolder, twin: JobFolder | None) -> None:
        """Store the origin in a job's folder. If `twin` has the same, they share one file."""
        folder.origin.unlink(missing_ok=True)
        with suppress(OSError):
            if twin:
                return os.link(twin.origin, folder.origin)
        folder.origin.touch(0o600)
        folder.origin.write_text(json.dumps(self._asdict()))
        return None

    @classmethod
    def read(cls, folder: JobFolder) -> "Origin | None":
        """Return a job's origin, or None if an earlier version has queued it."""
        return cls(**json.loads(folder.origin.read_text())) if exists(folder.origin) else None


def origins_of(jobs: Sequence[Job]) -> list[Origin]:
    """Return each job's origin. Its repository is that of its script, or else that of its working folder."""
    paths = {name: os.environ[name] for name in SEARCH_PATHS if name in os.environ}
    by_top: dict[Path | None, Origin] = {}
    by_family: dict[tuple[str, Path], Origin] = {}
    for job in jobs:
        if (job.family, job.cwd) not in by_family:
            if (top := _repository_of(job)) not in by_top:
                by_top[top] = _with_git(Origin(paths), top) if top else Origin(paths)
            by_family[job.family, job.cwd] = by_top[top]
    return [by_family[job.family, job.cwd] for job in jobs]


def _repository_of(job: Job) -> Path | None:
    command = Command(["sh", "-c", job.cmd] if isinstance(job.cmd, str) else list(job.cmd), str(job.cwd))
    scripts = filter(exists, command.paths([word for word in command.words if word.endswith((".py", ".sh"))]))
    folders = (above for path in (*scripts, job.cwd) for above in (path.resolve(), *path.resolve().parents))
    return next((folder for folder in folders if exists(folder / ".git")), None)


def _with_git(origin: Origin, top: Path) -> Origin:
    """Add a repository's state to an origin, unless git cannot tell it, as before the first commit."""

    def git(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(top), *words]
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_TIMEOUT_S).stdout

    with suppress(OSError, subprocess.SubprocessError):
        commit, branch = git("rev-parse", "HEAD", "--abbrev-ref", "HEAD").decode(errors="replace").split()
        plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
        data = git("diff", *plain, "HEAD", "--", ":!*.ipynb", ":(exclude,glob)**/.*")
        diff = masked(starred(data[:_LONGEST_DIFF], secrets_in(os.environ)).decode(errors="replace"))
        cut = "\n(The rest of the diff is left out.)\n" * (len(data) > _LONGEST_DIFF)
        return Origin(origin.paths, str(top), commit, branch, diff + cut)
    return origin
