"""Runs NVIDIA's `cuda-checkpoint` on one process, with a time limit on every call."""

import contextlib
import math
import subprocess
import time
from collections.abc import Callable, Mapping

from tensorshare.core.errors import DeviceError

TIMEOUT_VARIABLE = "TENSORSHARE_CUDA_CHECKPOINT_TIMEOUT_S"
TIMEOUT_S = 300.0  # This must cover copying all of a large card's memory.
_LOCK_SHARE = 0.1  # The wait for work in flight gets this share of the timeout.
_STAGED_DRIVER = 570  # From this driver on, the lock is an action of its own and takes a timeout.
_POLL_S = 0.1


class CudaCheckpoint:
    """A wrapper of the program, which moves a process's GPU state to host memory and back.

    Each method raises DeviceError if the program fails, runs out of time, or is cut short by a cancel.
    """

    def __init__(self, tool: str, driver: int, env: Mapping[str, str], cancelled: Callable[[], bool]) -> None:
        self._tool, self._driver, self._env, self._cancelled = tool, driver, env, cancelled
        self._staged = False
        try:
            self._timeout_s = float(env.get(TIMEOUT_VARIABLE) or TIMEOUT_S)
        except ValueError:
            self._timeout_s = math.nan
        if not 0 < self._timeout_s < math.inf:
            raise DeviceError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds")

    def checkpoint(self, pid: int) -> None:
        """Move the process's GPU state to host memory."""
        # A copy of the program that is older than its driver has no actions.
        self._staged = self._driver >= _STAGED_DRIVER and "--action" in self._run("--help")
        if self._staged:
            lock_ms = math.ceil(1000 * _LOCK_SHARE * self._timeout_s)
            self._run("--action", "lock", "--pid", pid, "--timeout", lock_ms)
            self._run("--action", "checkpoint", "--pid", pid)
        else:
            self._run("--toggle", "--pid", pid)

    def restore(self, pid: int) -> None:
        """Move a checkpointed process's state back to the GPU, and let its CUDA calls go on."""
        if self._staged:
            self._run("--action", "restore", "--pid", pid)
            self._run("--action", "unlock", "--pid", pid)
        else:
            self._run("--toggle", "--pid", pid)

    def undo(self, pid: int) -> str:
        """Reverse whatever a failed checkpoint has done, and return the state that the process was in."""
        state = self._run("--get-state", "--pid", pid)
        if state == "checkpointed":
            self.restore(pid)
        elif state == "locked":
            self._run("--action", "unlock", "--pid", pid)
        return state

    def _run(self, *words: object) -> str:
        arguments, deadline = [str(word) for word in words], time.monotonic() + self._timeout_s
        what = f"cuda-checkpoint {' '.join(arguments)}"
        try:
            call = subprocess.Popen(
                [self._tool, *arguments], env=self._env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise DeviceError(f"cuda-checkpoint cannot be run: {error.strerror}") from error
        while call.returncode is None:
            if (late := time.monotonic() > deadline) or self._cancelled():
                call.kill()  # It is not waited for, since it may be stuck in the driver.
                why = f"timed out after {self._timeout_s:g} s" if late else "was cut short by a cancel"
                raise DeviceError(f"{what} {why}")
            with contextlib.suppress(subprocess.TimeoutExpired):
                answer = call.communicate(timeout=_POLL_S)[0].decode(errors="replace").strip()
        if call.returncode:
            raise DeviceError(f"{what} failed: {answer or f'exit code {call.returncode}'}")
        return answer
