"""Keeps an agent running for each run that needs one.

An *agent* is a process that makes a run's decisions which need its metrics or Optuna, and so would be too
slow for the supervisor: it samples and prunes trials, and releases jobs that come after other runs. It keeps
no state of its own, so it may be killed at any time. It holds its run's lock while it lives.
"""

import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tensorshare.core.errors import TensorShareError
from tensorshare.core.files import read_log, try_lock
from tensorshare.runtime import protocol
from tensorshare.runtime.environment import helper_environment
from tensorshare.runtime.finisher import run_folder
from tensorshare.runtime.keeper.room import is_full
from tensorshare.runtime.store import Store

STUDY = "study.pickle"  # While `lab.optimize` runs a stored study, this file in the run's folder has it.
_PROGRAM, _LOCK, _LOG = "tensorshare.api.agent", "agent.lock", "agent.log"
_LOOK_EVERY_S = 0.25
_MOST_CRASHES = 3


def folder_of(lab: Path, run: int) -> Path:
    """Return the folder of a run's own files, which is made if need be."""
    for each in ((folder := run_folder(lab, run)).parent, folder):
        each.mkdir(mode=0o700, exist_ok=True)
    return folder


def request(store: Store, run: int) -> None:
    """Have the supervisor keep an agent for a run, which imports what this process does."""
    store.agents.add(run, sys.executable, helper_environment()["PYTHONPATH"])


def lock(lab: Path, run: int) -> int | None:
    """Return a descriptor with which this process is the run's agent, or None if the run has one."""
    return try_lock(folder_of(lab, run) / _LOCK)


class Agents:
    """The supervisor's part, which starts the agents, and gives up on one that keeps crashing.

    Attributes:
        are_held_up: True if an agent is needed, and waits for the package or for room on the disk.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._looked_at = store, float("-inf")
        self._started: dict[int, tuple[subprocess.Popen[bytes], int]] = {}  # Each has the package's stamp.
        self.are_held_up = False
        self._crashes = Counter[int]()

    def tick(self, now: float) -> bool:
        """Call `start_needed`, unless that was done a moment ago."""
        if now < self._looked_at + _LOOK_EVERY_S:
            return False
        self._looked_at = now
        return self.start_needed()

    def start_needed(self) -> bool:
        """Start the agents that are missing, and tell whether any run's pending jobs have been refused."""
        can_start = protocol.installed() == protocol.PROTOCOL and not is_full(self._store.folder)
        for run, (process, stamp) in list(self._started.items()):
            if (code := process.poll()) is not None:
                del self._started[run]
                self._crashes[run] += code > 0 and can_start and stamp == protocol.stamp()
        has_refused = False
        with suppress(OSError, TensorShareError):  # The next look tries again.
            needed = self._store.agents.needed()
            self.are_held_up = bool(needed.keys() - self._started.keys()) and not can_start
            for run, how in needed.items() if can_start else ():
                if self._crashes[run] >= _MOST_CRASHES:
                    self._give_up(run)
                    has_refused = True
                elif run not in self._started:
                    self._start(run, *how)
        return has_refused

    def _start(self, run: int, python: str, path: str) -> None:
        lab = self._store.folder
        if (held := lock(lab, run)) is None:
            return
        try:
            (log := run_folder(lab, run) / _LOG).touch(0o600)
            stamp = protocol.stamp()
            with log.open("ab") as output:
                process = subprocess.Popen(
                    [python if Path(python).exists() else sys.executable, "-m", _PROGRAM, lab, str(run)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    env=helper_environment() | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                    pass_fds=[held],
                    start_new_session=True,
                )
            self._started[run] = process, stamp
        finally:
            os.close(held)

    def _give_up(self, run: int) -> None:
        output = read_log(run_folder(self._store.folder, run) / _LOG, 5)
        with self._store.transaction():
            self._store.agents.refuse(run, f"the run's agent keeps failing. Its last output:\n{output}")
            self._store.agents.remove(run)
        (run_folder(self._store.folder, run) / STUDY).unlink(missing_ok=True)
        del self._crashes[run]
