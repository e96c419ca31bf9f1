"""Finds and signals processes through /proc.

psutil does not serve here. Importing it adds 1.6 MB and 11 ms to each keeper. And it reads every process
again to list one job's, which takes 2.3 ms among 100 processes, where a `ProcessTree` takes 0.1 ms for all
jobs (psutil 7.2, Python 3.11). The supervisor uses psutil for all else that it reads of a process.
"""

import contextlib
import os
from typing import NamedTuple


class Process(NamedTuple):
    """A process. Its start time tells it from a later one that has the same id."""

    pid: int
    started: int

    @classmethod
    def of(cls, pid: int) -> "Process":
        """Return the process that has this id now. If there is none, the result is never alive."""
        stat = _stat(pid)
        return cls(pid, stat.started if stat else -1)

    def is_alive(self) -> bool:
        """Tell whether the process still runs. A zombie does not."""
        stat = _stat(self.pid)
        return stat is not None and stat.started == self.started and stat.state not in b"ZX"

    def send_signal(self, number: int) -> bool:
        """Send a signal unless the process is gone or is another user's, and tell whether it was sent."""
        with contextlib.suppress(OSError):
            if Process.of(self.pid) == self:
                os.kill(self.pid, number)
                return True
        return False

    def name(self) -> str:
        """Return the first 15 bytes of the program's name, or "" if the process is gone."""
        return os.fsdecode(_read(f"/proc/{self.pid}/comm")).strip()

    def environ(self) -> dict[str, str]:
        """Return the variables with which the process was started, or none if they cannot be read."""
        entries = os.fsdecode(_read(f"/proc/{self.pid}/environ")).split("\0")
        return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


class ProcessTree:
    """The machine's processes and their parents, as of the last `refresh`.

    A refresh reads only the processes that are new or have lost their parent, so it is cheap to repeat.
    """

    def __init__(self) -> None:
        # A process's folder in /proc has a new inode when its id is used again.
        self._inodes: dict[str, int] = {}
        self._stats: dict[int, _Stat] = {}
        self._children: dict[int, list[Process]] = {}

    def refresh(self) -> "ProcessTree":
        """Bring the tree up to date, and return it."""
        with os.scandir("/proc") as entries:
            inodes = {entry.name: entry.inode() for entry in entries if entry.name.isdecimal()}
        if inodes != self._inodes:
            same = {0, *(int(name) for name, _ in inodes.items() & self._inodes.items())}
            kept = {pid: stat for pid, stat in self._stats.items() if pid in same and stat.parent in same}
            self._stats = {pid: stat for pid in map(int, inodes) if (stat := kept.get(pid) or _stat(pid))}
            self._inodes, self._children = inodes, {}
            for pid, stat in self._stats.items():
                self._children.setdefault(stat.parent, []).append(Process(pid, stat.started))
        return self

    def children(self, pid: int) -> list[Process]:
        """List the children of the process with this id."""
        return list(self._children.get(pid, ()))

    def descendants(self, pid: int) -> list[Process]:
        """List all that descend from the process with this id, each after its parent."""
        found = self.children(pid)
        for process in found:  # The list grows as it is read.
            found += (child for child in self._children.get(process.pid, ()) if child.pid != pid)
        return found


def own_descendants() -> list[Process]:
    """List all that descend from this process now."""
    return ProcessTree().refresh().descendants(os.getpid())


def signal_descendants(*signals: int) -> None:
    """Signal all that descend from this process. A process group would miss torchrun's ranks."""
    for process in own_descendants():
        for number in signals:
            process.send_signal(number)


class _Stat(NamedTuple):
    """The fields of /proc/<pid>/stat that place a process in the tree."""

    state: bytes
    parent: int
    started: int


def _stat(pid: int) -> _Stat | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()  # The name before may hold anything.
    return _Stat(fields[0], int(fields[1]), int(fields[19])) if fields else None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""
