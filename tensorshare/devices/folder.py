"""A job's folder: the files through which the client, the supervisor, the keeper and the hook talk."""

import json
import os
import re
import time
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from tensorshare.core.files import read_log
from tensorshare.core.scheduling import Exit
from tensorshare.hook._tensorshare_hook import CONTROL, SPARED

# In the words of torch, CUDA's libraries, JAX, TensorFlow, numpy and Python.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|_ALLOC_FAILED|RESOURCE_?EXHAUSTED|can(no|')t allocate memory|bad_alloc", re.I
)


class Stop(IntEnum):
    NO = 0
    GENTLY = 1
    NOW = 2


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    cwd: str
    env: dict[str, str]
    stdin: str = ""
    keep: bool = False  # until the job has ended, since it may be started again
    device_as_number: bool = False


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "output.log"
        self.steps = path / "steps"
        self.lock = path / "keeper.lock"
        self.device = path / "device"  # written by the supervisor just before it starts the keeper
        self.began = path / "began"  # made by the keeper just before the job, so that it never starts twice
        self.spared = path / SPARED
        self.exit = path / "exit.json"
        self.launch = path / "launch.json"
        self._control = path / "control"

    @classmethod
    def of(cls, lab: Path, job: int) -> "JobFolder":
        return cls(lab / "jobs" / str(job))

    def prepare(self, launch: Launch) -> None:
        """The environment may hold secrets, so it stays out of the store and is deleted at launch."""
        if self.device.exists():  # left by a store that was deleted; it must not pass for this job's
            self.path.rename(f"{self.path}-replaced-{time.time_ns()}")
        for folder in (self.path.parent, self.path):
            folder.mkdir(mode=0o700, exist_ok=True)
        self.launch.touch(0o600)
        self.launch.write_text(json.dumps(vars(launch)))

    def read_launch(self) -> Launch:
        return Launch(**json.loads(self.launch.read_text()))

    def discard_launch(self) -> None:
        self.launch.unlink(missing_ok=True)

    def write_control(self, sleep_until: float, frozen_until: float, stop: Stop) -> None:
        # In place and never truncated: the hook keeps the file open.
        descriptor = os.open(self._control, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, CONTROL.pack(sleep_until, frozen_until, stop), 0)
        finally:
            os.close(descriptor)

    def open_control(self) -> int:
        return os.open(self._control, os.O_RDONLY)

    def write_exit(self, at: float, code: int | None, error: str = "") -> None:
        with self.exit.open("r+") as file:  # into the room that was made for it, since the disk may be full
            file.write(json.dumps({"at": at, "code": code, "error": error}))

    def make_room_for_exit(self) -> None:
        self.exit.write_text(" " * 1024)

    def read_exit(self) -> Exit | None:
        try:
            end = Exit(**json.loads(self.exit.read_text()))
        except (FileNotFoundError, json.JSONDecodeError):
            return None
        if self.spared.exists():
            return replace(end, code=0, note="ended just before it would have touched a checkpoint")
        return replace(end, out_of_memory=bool(end.code and _OUT_OF_MEMORY.search(read_log(self.log, 15))))

    def explain(self, error: str) -> str:
        """An error, followed by the job's last output."""
        # Only a keeper that saw the job end has taken the secrets out of its log.
        if self.read_exit() is None:
            return f"{error}."
        output = read_log(self.log, 15)
        return f"{error}. Last output:\n{output}" if output else f"{error}, with no output."
