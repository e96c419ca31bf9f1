"""A job's folder: the files through which the client, the supervisor, the keeper and the hook talk."""

import json
import os
import time
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

from tensorshare.core.files import read_log
from tensorshare.hook._tensorshare_hook import CONTROL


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


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "output.log"
        self.steps = path / "steps"
        self.lock = path / "keeper.lock"
        self.device = path / "device"  # written as the job starts, so that it never starts twice
        self.exit = path / "exit.json"
        self._launch = path / "launch.json"
        self._control = path / "control"

    @classmethod
    def of(cls, lab: Path, job: int) -> "JobFolder":
        return cls(lab / "jobs" / str(job))

    def prepare(self, launch: Launch) -> None:
        """The environment may hold secrets, so it stays out of the store and is deleted at launch."""
        if self.device.exists():  # left by a store that was deleted; it must not pass for this job's
            self.path.rename(f"{self.path}-replaced-{time.time_ns()}")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._launch.touch(0o600)
        self._launch.write_text(json.dumps(asdict(launch)))

    def take_launch(self) -> Launch:
        launch = Launch(**json.loads(self._launch.read_text()))
        self.discard_launch()
        return launch

    def discard_launch(self) -> None:
        self._launch.unlink(missing_ok=True)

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
        self.exit.write_text(json.dumps({"at": at, "code": code, "error": error}))

    def explain(self, error: str) -> str:
        """An error, followed by the job's last output."""
        output = read_log(self.log, 15)
        return f"{error}. Last output:\n{output}" if output else f"{error}, with no output."
