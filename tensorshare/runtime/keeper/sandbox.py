"""Keeps a dry run from changing any file: by a throw-away overlay, or else by making all files read-only."""

import errno
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensorshare.core.files import read_log
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import QUOTED_LINES, JobFolder
from tensorshare.runtime.keeper.landlock import Landlock
from tensorshare.runtime.keeper.overlay import SHARED_MEMORY, Overlay
from tensorshare.runtime.mps.daemon import may_attach, pipe_folder

_INSTEAD = "lab.run and `tensorshare run` need no dry run, since they profile each job as it trains"
# An overlay gives these errors for the few changes that it cannot make.
_REFUSALS = ("EACCES", "EBUSY", "EIO", "ENOSPC", "EOPNOTSUPP", "EOVERFLOW", "EPERM", "EROFS", "EXDEV")
_SCRATCH_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_LEAST_FREE = 0.1  # A dry run must leave this share of the disk space that was free when it began.


class Sandbox:
    """The confinement of one dry run's ranks. Their keeper stays outside.

    Attributes:
        environment: The variables that the ranks need in it.
        root: The path through which the keeper sees the files as the ranks do.
        overflowed: Whether `has_overflowed` has found the disk nearly full.

    Raises:
        OSError: If the kernel offers no way to confine the job.
    """

    def __init__(self, folder: JobFolder, command: Command, env: Mapping[str, str]) -> None:
        self._folder, self._cwd, self.overflowed = folder, command.cwd, False
        self.environment: dict[str, str] = {}
        self._link: Path | None = None
        self._walls: Overlay | Landlock
        folder.scratch.mkdir()
        self._free_at_first = self._free()
        needed = [folder.path, folder.products, folder.beside, *_mps_folders(command, env)]
        shared = [path.resolve() for path in needed if path.exists()]
        try:
            self._walls = Overlay(folder.scratch.resolve(), shared, _expected_paths(command, env) + shared)
            self.root = self._walls.root
        except OSError as error:
            self._no_overlay = f"this machine allows no private overlay of its files ({error.strerror})"
            self._walls, self.root = self._read_only(shared), Path("/")

    def _read_only(self, shared: list[Path]) -> Landlock:
        try:
            landlock = Landlock([*shared, *filter(Path.exists, [SHARED_MEMORY])])
        except OSError as error:
            self._folder.discard_scratch()
            raise OSError(
                f"a dry run could change your files, since {self._no_overlay}, and {error.strerror}. "
                + _INSTEAD
            ) from error
        # Loader workers make sockets in TMPDIR, whose paths are limited to 107 bytes.
        self._link = Path(f"/tmp/tensorshare-{os.urandom(6).hex()}")
        self._link.symlink_to(self._folder.scratch)
        self.environment = dict.fromkeys(_SCRATCH_VARIABLES, str(self._link))
        return landlock

    def enter(self) -> None:
        """Confine this process, which is about to become a rank."""
        self._walls.enter()
        os.chdir(self._cwd)

    def has_overflowed(self) -> bool:
        """Tell whether the lab's disk is so nearly full that the dry run must end."""
        with suppress(OSError):  # The lab may have been deleted.
            self.overflowed = self._free() < _LEAST_FREE * self._free_at_first
        return self.overflowed

    def _free(self) -> int:
        return os.statvfs(self._folder.path).f_bavail

    def explain_failure(self) -> None:
        """Say in a failed job's log that it may have been refused a write, if that is possible."""
        output = read_log(self._folder.log, QUOTED_LINES)
        if isinstance(self._walls, Landlock):  # Libraries report a refusal in too many ways to tell.
            cause = f"a dry run can write no file here, since {self._no_overlay}"
        elif any(os.strerror(getattr(errno, name)) in output for name in _REFUSALS):
            cause = "a dry run works on a throw-away copy of your files, in which a few changes are refused"
        else:
            return
        self._folder.say(f"{cause}. If that is why it failed, just run it: {_INSTEAD}.")

    def discard(self) -> None:
        """Throw away all that the dry run wrote, once its processes have ended."""
        self._walls.close()
        self._folder.discard_scratch()
        if self._link:
            self._link.unlink(missing_ok=True)


def _mps_folders(command: Command, env: Mapping[str, str]) -> list[Path]:
    """List the folders through which the job talks to MPS, if it may find that."""
    if not may_attach(env):
        return []
    # Where the pipes lie among the user's files, only their sockets are shared.
    pipes, private = pipe_folder(env).resolve(), (command.cwd, Path(env.get("HOME", "/")), Path("/tmp"))
    return [SHARED_MEMORY] + [pipes] * (not any(path.resolve().is_relative_to(pipes) for path in private))


def _expected_paths(command: Command, env: Mapping[str, str]) -> list[Path]:
    """List the working folder, the temporary ones, and all that its command or its variables may name."""
    values = (part for value in env.values() for part in value.split(os.pathsep) if part.startswith("/"))
    named = command.paths([word for word in (*command.words, *values) if "\0" not in word])
    return [Path(os.path.realpath(path)) for path in (command.cwd, Path("/tmp"), Path("/var/tmp"), *named)]
