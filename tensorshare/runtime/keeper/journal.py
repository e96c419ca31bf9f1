"""What is known of a job's processes in its present segment. It is all on disk, so it outlives a keeper."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from tensorshare.hook import _tensorshare_ending as ending
from tensorshare.hook._tensorshare_files import RETURNED_EVENT
from tensorshare.runtime.keeper.folder import JobFolder, exists
from tensorshare.runtime.keeper.process_tree import Process

COMMAND = "command"  # The values are the machine's `boot_mark`, the job's words and its working folder.
STARTED = "started"  # The values are those of the `Process` of a rank.
ENDED = "ended"  # The values are a process's id and its exit code.
UNTESTED = "untested"  # A shell adds the exit code of a command that failed where nothing tested that.
SHELL = "shell"  # The job's own shell adds its id, its exit code, and that of each command of its last pipe.
SIGNALLED = "signalled"  # The values are those of a `Process` that is to save and exit.
STOPPED = "stopped"  # The keeper has begun to end the job, so later exit codes are not the job's own.
JUDGED = "judged"  # The values are the job's `Ending`, found before what it left running was ended.


class Script(NamedTuple):
    """A Python process that a job's command has started. See hook/_tensorshare_ending.py.

    Attributes:
        began_at: The monotonic time at which Python started. A shell may have had the process before.
        code: Its exit code, or None if it still runs, was killed, or could not record that.
        killed: True if it is gone with no exit code though it could have recorded one.
        unheard: True if it ran in a pipe or in the background, where a shell drops exit codes.
        stderr: The file to which its errors went, if any, and the size that this had at the start.
        raised: The uncaught exceptions in it and in its own Python processes.
    """

    process: Process
    began_at: float
    name: str
    command: str
    code: int | None
    stepped: bool
    killed: bool
    unheard: bool
    stderr: tuple[Path, int] | None
    raised: list[str]

    @property
    def label(self) -> str:
        """The script's name in a message."""
        return "its Python code" if self.name in ("-c", "-", "") else Path(self.name).name


class Journal:
    """The journal's file, in which each line has a kind of event and its values, and the scripts' records."""

    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder

    def begin(self, argv: list[str], cwd: str) -> None:
        """Add the calling process as a rank. It does so itself, so that the file exists only if it does."""
        self._append(_line(COMMAND, boot_mark(), argv, cwd) + _line(STARTED, *Process.of(os.getpid())))

    def add(self, kind: str, *values: object) -> None:
        """Add an event, unless the disk is full or the job has not begun."""
        if exists(self._folder.journal):
            with contextlib.suppress(OSError):
                self._append(_line(kind, *values))

    def _append(self, text: str) -> None:
        with os.fdopen(
            os.open(self._folder.journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "w"
        ) as file:
            file.write(text)

    def read(self, kind: str, before: tuple[str, ...] = ()) -> list[list[Any]]:
        """Return the values of each event of this kind, until the first of any of the kinds in `before`."""
        found: list[list[Any]] = []
        with contextlib.suppress(OSError):
            for line in self._folder.journal.read_text(errors="replace").split("\n")[:-1]:
                first, _, text = line.partition(" ")
                if first in before:
                    break
                if first == kind:
                    with contextlib.suppress(ValueError):  # A full disk has cut the line short.
                        found.append(json.loads(text))
        return found

    def processes(self, kind: str) -> list[Process]:
        """Return the processes that were `STARTED` or `SIGNALLED`, or none if the machine has restarted."""
        return [Process(*values) for values in self.read(kind)] if self.same_boot else []

    @property
    def same_boot(self) -> bool:
        """Whether the job is known to have begun since the machine, or its container, last started."""
        return any(mark == boot_mark() for mark, *_ in self.read(COMMAND))

    @property
    def has_returned(self) -> bool:
        """Whether the job's function has returned in every rank, unasked, and its value is stored."""
        ranks = len(self.read(RETURNED_EVENT, before=(STOPPED, SIGNALLED)))
        return 0 < len(self.read(STARTED)) <= ranks and exists(self._folder.returned)

    def rank_codes(self) -> list[int | None]:
        """Return each rank's exit code, as its keeper, its shell or its hook has recorded it, or None."""
        codes = {script.process.pid: script.code for script in self.scripts()}
        codes |= {pid: code for pid, code, *_ in (*self.read(SHELL), *self.read(ENDED))}
        return [codes.get(pid) for pid, _ in self.read(STARTED)]

    def scripts(self) -> list[Script]:
        """Return the job's scripts, in the order of their starts."""
        found, reaped = [], dict[int, int](map(tuple, self.read(ENDED)))
        for path in self._folder.scripts.glob("*"):
            with contextlib.suppress(OSError, ValueError, KeyError):  # The record is still being written.
                found.append(self._script(path, reaped.get(int(path.name))))
        # Scripts that start together reach the hook in any order. A rank's own process runs its last one.
        ranks = [pid for pid, _ in self.read(STARTED)]
        return sorted(found, key=lambda s: (s.process.pid in ranks, s.process.started, s.process.pid))

    def _script(self, path: Path, code: int | None) -> Script:
        now = Process.of(int(path.name))
        alive, data = now.is_alive(), path.read_bytes()  # In this order, a script that is gone has said all.
        lines = data[len(ending.RUNNING) :].decode(errors="replace").split("\n")
        pairs = [line.partition(" ")[::2] for line in lines]
        fields = dict(pairs)
        started, began_at = fields[ending.STARTED].split()
        process = Process(int(path.name), int(started))
        gone, (first, second) = not (alive and process == now), data[:2]
        code = first if code is None and first == second else code
        size, _, stderr = fields.get(ending.STDERR, "").partition(" ")
        return Script(
            process,
            float(began_at),
            fields[ending.NAME],
            fields[ending.COMMAND],
            code,
            exists(self._folder.steps / path.name),
            gone and code is None and ending.UNSEEN not in fields,
            ending.UNHEARD in fields,
            (Path(stderr), int(size)) if stderr else None,
            [text for kind, text in pairs if kind == ending.RAISED],
        )


def boot_mark() -> str:
    """Return text that changes whenever the machine or its container starts again."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Process.of(1).started}"
    except OSError:
        return str(Process.of(1).started)


def _line(kind: str, *values: object) -> str:
    return f"{kind} {json.dumps(values)}\n"
