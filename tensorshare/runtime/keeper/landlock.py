"""Makes all files read-only to a process through Landlock, which needs no privilege and works in Docker."""

import errno
import os
import struct
from collections.abc import Iterable
from pathlib import Path

from tensorshare.runtime.keeper.libc import call

# These numbers are from linux/landlock.h, and are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PATH_BENEATH = 1
_WRITE = 1 << 1 | 1 << 14  # These are the rights to write and to truncate a file.
_CHANGE = _WRITE | sum(1 << bit for bit in range(4, 14))  # These add the rights to make, move and delete.
_PR_SET_NO_NEW_PRIVS = 38


class Landlock:
    """Rules under which a process can change nothing outside some paths.

    Raises:
        OSError: If the kernel has no Landlock, or one from before Linux 6.2, which cannot refuse truncation.
    """

    def __init__(self, writable: Iterable[Path]) -> None:
        try:
            self._rules = call("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGE), 8, 0)
        except OSError as error:
            raise OSError(errno.ENOSYS, "the kernel offers no Landlock of Linux 6.2 or later") from error
        for path in writable:
            self._allow(path, _CHANGE if path.is_dir() else _WRITE)
        for path in map(Path, ("/dev", "/proc")):  # CUDA opens its devices, and names its threads in /proc.
            self._allow(path, _WRITE)

    def _allow(self, path: Path, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        call("syscall", _ADD_RULE, self._rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)

    def enter(self) -> None:
        """Put this process, and all that it starts, under the rules."""
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call("syscall", _RESTRICT_SELF, self._rules, 0)

    def close(self) -> None:
        """Free the rules."""
        os.close(self._rules)
