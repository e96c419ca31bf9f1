"""A run's `on_finish` command, and the detached process that runs it.

Any number of these processes may be started for a run. The store lets only one of them go on.
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.core.files import read_log, try_lock
from tensorshare.core.job import Job, Word
from tensorshare.core.records import State
from tensorshare.core.secrets import secrets_of
from tensorshare.runtime import protocol
from tensorshare.runtime.control import is_held
from tensorshare.runtime.environment import helper_environment
from tensorshare.runtime.keeper.inheritance import own_settings, take_on
from tensorshare.runtime.keeper.launch import prepare, shell
from tensorshare.runtime.keeper.room import is_full, lacks_room
from tensorshare.runtime.keeper.secrets import as_variables, scrub, secrets_in
from tensorshare.runtime.store import Store
from tensorshare.runtime.store.database import StoreBusy

_COMMAND, _LOG, _LOCK = "on_finish.json", "on_finish.log", "on_finish.lock"
_LOOK_EVERY_S = 0.5


def run_folder(lab: Path, run: int) -> Path:
    """Return the folder of a run's own files. Only a run with an agent or an `on_finish` command has one."""
    return lab / "runs" / str(run)


@dataclass(frozen=True)
class OnFinish:
    """A command, with the folder, environment, umask and limits of whoever submitted it."""

    argv: list[str]
    cwd: str
    env: dict[str, str] = field(repr=False)
    settings: dict[str, Any]

    @classmethod
    def of(cls, command: str | Sequence[Word]) -> "OnFinish":
        """Return a user's command as it would run from here, or raise `InputError` if it could not."""
        if callable(command):
            raise InputError(
                "on_finish takes a command, such as 'python notify.py', since it runs outside the notebook."
            )
        try:
            job = Job(command, "on_finish")
            prepare(job, dry_run=False)
        except InputError as error:
            raise InputError(f"on_finish cannot be used. {error}") from None
        argv = [shell(), "-c", job.cmd] if isinstance(job.cmd, str) else list(job.cmd)
        return cls(argv, str(job.cwd), dict(os.environ), own_settings())

    def register(self, store: Store, run: int) -> None:
        """Have the command run when a run ends. Call this in the transaction that stores the run.

        The environment may hold secrets, so it waits in a private file, and never reaches the store.
        """
        store.finishers.add(run)
        folder = run_folder(store.folder, run)
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, exist_ok=True)
        (folder / _COMMAND).touch(0o600)
        (folder / _COMMAND).write_text(json.dumps(asdict(self)))


class Finishers:
    """The supervisor's part, which starts a finisher for each run whose command is due.

    Attributes:
        are_due: True if a command has yet to start, and its finisher has not been given up on.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._looked_at, self.are_due = store, float("-inf"), False
        self._started: dict[int, tuple[subprocess.Popen[bytes], int]] = {}  # Each has the package's stamp.
        self._crashed: set[int] = set()

    def tick(self, now: float) -> None:
        """Start the finishers that are due, unless that was done a moment ago."""
        if now >= self._looked_at + _LOOK_EVERY_S:
            self._looked_at = now
            self.start_due()

    def start_due(self) -> None:
        """Start the finishers that are due. One that crashed by itself is left to the next supervisor."""
        can_start = protocol.installed() == protocol.PROTOCOL and not is_full(self._store.folder)
        for run, (process, stamp) in list(self._started.items()):
            if (code := process.poll()) is not None:
                del self._started[run]
                if code > 0 and can_start and stamp == protocol.stamp():
                    self._crashed.add(run)
        self.are_due = False
        with suppress(OSError, TensorShareError):  # The next look tries again.
            due = set(self._store.finishers.due()) - self._crashed
            for run in sorted(due - self._started.keys()) if can_start else ():
                stamp = protocol.stamp()
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, self._store.folder, str(run)],
                    stdin=subprocess.DEVNULL,
                    cwd="/",
                    env=helper_environment(),
                    start_new_session=True,
                )
                self._started[run] = process, stamp
            self.are_due = bool(due)


def is_running(store: Store, run: int) -> bool:
    """Tell whether a run's command has started, and its finisher is still waiting for it."""
    return store.finishers.progress(run) == (True, None) and is_held(run_folder(store.folder, run) / _LOCK)


def notes(store: Store, run: int) -> list[str]:
    """Return what a run's report should say of its command, which is nothing if all is well."""
    if not store.finishers.progress(run)[0] or is_running(store, run):
        return []
    # This is read again, since the command may have ended just before its lock was looked at.
    error, log = store.finishers.progress(run)[1], run_folder(store.folder, run) / _LOG
    if error is None:
        return [f"on_finish was interrupted, and is not run again. Its output is in {log}."]
    output = read_log(log, 15) if error else ""
    return [f"on_finish {error}." + (f" Last output:\n{output}" if output else "")] if error else []


def summary(states: Mapping[State, int]) -> str:
    """Return the counts of a run's jobs in words, such as "3 done, 1 failed"."""
    return ", ".join(f"{count:,} {state}" for state, count in states.items()) or "no jobs"


def outcome(states: Counter[State]) -> State:
    """Return one state for a whole run. It is "done" only if every job is."""
    order: tuple[State, ...] = ("running", "queued", "suspended", "failed", "interrupted", "cancelled")
    state: State = next((state for state in order if states[state]), "done")
    return "failed" if state == "interrupted" else state


def main(lab: Path, run: int) -> None:
    """Run a run's command and record how it ended, unless it is not due or another process has claimed it."""
    store, folder = Store(lab), run_folder(lab, run)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if try_lock(folder / _LOCK) is None:
        return
    states = store.past.states(run)
    about = {
        "TENSORSHARE_RUN": str(run),
        "TENSORSHARE_LAB": str(lab),
        "TENSORSHARE_OUTCOME": outcome(states),
        "TENSORSHARE_SUMMARY": f"Run {run}: {summary(states)}",
    }
    if _patiently(lambda: store.finishers.claim(run), lab):
        error = _run(folder, about)
        _patiently(lambda: store.finishers.end(run, error), lab)


def _patiently(write: Callable[[], bool | None], lab: Path) -> bool | None:
    """Make a write to the store, however long that is locked or its disk is full."""
    while True:
        try:
            return write()
        except TensorShareError as error:
            if not (isinstance(error, StoreBusy) or lacks_room(error.__cause__ or error, lab)):
                raise
        time.sleep(_LOOK_EVERY_S)


def _run(folder: Path, about: dict[str, str]) -> str:
    """Run the command that waits in a run's folder. Return why it failed, or "" if it did not."""
    try:
        command = OnFinish(**json.loads((folder / _COMMAND).read_text()))
        (folder / _COMMAND).unlink()
        (folder / _LOG).touch(0o600)
        with (folder / _LOG).open("wb") as log:
            env, cwd = command.env | about, command.cwd
            ended = subprocess.run(
                command.argv,
                cwd=cwd,
                env=env,
                preexec_fn=lambda: take_on(command.settings),
                stdout=log,
                stderr=log,
            )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return f"could not start: {error}"
    with suppress(OSError):
        scrub(folder / _LOG, secrets_in(command.env | as_variables(secrets_of(command.argv))))
    code = ended.returncode
    return "" if code == 0 else f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
