"""A job's folder: the files through which the client, the supervisor, the keeper and the hook talk."""

import json
import os
import re
import shutil
import time
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, cast

from tensorshare.core.device import Exit
from tensorshare.core.files import read_log
from tensorshare.core.records import SuspendMethod
from tensorshare.core.released import pickled_as
from tensorshare.hook._tensorshare_hook import (
    AT_CHECKPOINT,
    BESIDE,
    CHECKPOINTS,
    CONTROL,
    LEAVE,
    OFFER,
    SAVED,
)
from tensorshare.hook._tensorshare_remarks import REMARKS

# In the words of torch, CUDA's libraries, JAX, TensorFlow, numpy and Python.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|_ALLOC_FAILED|RESOURCE_?EXHAUSTED|can(no|')t allocate memory|bad_alloc", re.I
)


@pickled_as("tensorshare.devices.folder", "Stop")
class Stop(IntEnum):
    NO = 0
    GENTLY = 1
    NOW = 2


@pickled_as("tensorshare.devices.folder", "Launch")
@dataclass(frozen=True)
class Launch:
    argv: list[str]
    cwd: str
    env: dict[str, str]
    stdin: str = ""
    keep: bool = False  # until the job has ended, since it may be started again
    device_as_number: bool = False
    suspend: str | None = None  # as in `Job`
    spawns: bool = False  # on several devices, it starts its own ranks
    # For a cluster, whose machines each make a launch of their own: more arguments of `Job`, and `dry_run`.
    portable: dict[str, Any] | None = None


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "output.log"
        self.steps = path / "steps"
        self.remarks = path / REMARKS
        self.lock = path / "keeper.lock"
        self.device = path / "device"  # the addresses, written just before the keeper is started
        self.began = path / "began"  # made by the keeper just before the job, so that it never starts twice
        self.at_checkpoint = path / AT_CHECKPOINT
        self.exit = path / "exit.json"
        self.launch = path / "launch.json"
        self._control = path / "control"
        self.leave = path / LEAVE  # made by the supervisor, to ask for a suspension
        self.offer = path / OFFER  # kept by a script that uses `Checkpoint`
        self.suspend_method = path / "means"  # kept by the keeper, while it could suspend the job itself
        self.saved = path / SAVED  # made by the job, once it may be ended
        self.parked = path / "parked"  # made by the keeper, while the job is off its GPU but alive
        self.woken = path / "woken"  # where the steps of such a job's present stay begin
        self.checkpoints = path / CHECKPOINTS
        self.beside = path / BESIDE
        self.mps_server = path / "mps"  # written by the keeper, once the job has attached to MPS

    @classmethod
    def of(cls, lab: Path, job: int) -> "JobFolder":
        return cls(lab / "jobs" / str(job))

    def prepare(self, launch: Launch) -> None:
        """The environment may hold secrets, so it stays out of the store and is deleted at launch."""
        if self.device.exists():  # left by a store that was deleted; it must not pass for this job's
            self.path.rename(f"{self.path}-replaced-{time.time_ns()}")
        for folder in (self.path.parent, self.path):
            folder.mkdir(mode=0o700, exist_ok=True)
        self.write_launch(launch)

    def write_launch(self, launch: Launch) -> None:
        self.launch.touch(0o600)
        self.launch.write_text(json.dumps(vars(launch)))

    def clear_last_segment(self) -> None:
        """In an order that leaves it either suspended or unstarted, should the supervisor die midway."""
        for path in (self.began, self.leave, self.offer, self.suspend_method, self.saved, self.woken):
            path.unlink(missing_ok=True)
        for path in (self.beside, self.mps_server, self.remarks):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.steps, ignore_errors=True)

    def inherit(self, attempt: "JobFolder") -> None:
        """An earlier attempt's checkpoints. They are linked, so that one keeps them if this is undone."""
        if attempt.checkpoints.is_dir():
            shutil.copytree(attempt.checkpoints, self.checkpoints, copy_function=os.link, dirs_exist_ok=True)

    def close(self, done: bool) -> None:
        """The job has ended. One that did not finish keeps its checkpoints, for a retry."""
        self.discard_launch()
        if self.parked.exists():
            self.write_control(0.0, 0.0, Stop.NOW)
        if done:
            shutil.rmtree(self.checkpoints, ignore_errors=True)

    def read_offer(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.offer.read_text()))
        except FileNotFoundError:
            return {}

    def read_suspend_method(self) -> SuspendMethod:
        try:
            return cast(SuspendMethod, self.suspend_method.read_text())
        except FileNotFoundError:
            return ""

    def read_mps_server(self) -> int | None:
        """Its process id, if the job has attached to one."""
        try:
            return int(self.mps_server.read_text())
        except (OSError, ValueError):
            return None

    def read_launch(self) -> Launch:
        return Launch(**json.loads(self.launch.read_text()))

    def discard_launch(self) -> None:
        self.launch.unlink(missing_ok=True)

    def write_control(self, sleep_until: float, frozen_until: float, stop: Stop, from_step: int = 0) -> None:
        # In place and never truncated: the hook keeps the file open.
        descriptor = os.open(self._control, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(descriptor, CONTROL.pack(sleep_until, frozen_until, stop, from_step), 0)
        finally:
            os.close(descriptor)

    def open_control(self) -> int:
        return os.open(self._control, os.O_RDONLY)

    def write_exit(self, at: float, code: int | None, error: str = "", suspended: SuspendMethod = "") -> None:
        with self.exit.open("r+") as file:  # into the room that was made for it, since the disk may be full
            file.write(json.dumps({"at": at, "code": code, "error": error, "suspended": suspended}))

    def make_room_for_exit(self) -> None:
        self.exit.write_text(" " * 1024)

    def read_exit(self) -> Exit | None:
        try:
            end = Exit(**json.loads(self.exit.read_text()))
        except (FileNotFoundError, json.JSONDecodeError):
            return None
        if end.suspended:
            return end
        if self.at_checkpoint.exists():
            return replace(end, code=0, note="ended just before it would have touched a checkpoint")
        return replace(end, out_of_memory=bool(end.code and _OUT_OF_MEMORY.search(read_log(self.log, 15))))

    def explain(self, error: str) -> str:
        """An error, followed by the job's last output."""
        # Only a keeper that saw the job end has taken the secrets out of its log.
        if self.read_exit() is None:
            return f"{error}."
        output = read_log(self.log, 15)
        return f"{error}. Last output:\n{output}" if output else f"{error}, with no output."
