"""Keeps signals from a job that may be an MPS client, until its work on the GPU is over.

A client that is stopped or killed with work in flight can hang the server's other clients. That holds under
any daemon, whether it is ours or someone else's.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process_tree import Process
from tensorshare.runtime.mps.daemon import TIMEOUT_S, MpsDaemon, may_attach, pipe_folder

DRAIN_S = 5.0  # A job has this long to reach the end of its step.
_POLL_S = 0.05


class MpsGuard:
    """Makes it safe to signal one job that may be an MPS client.

    Args:
        folder: The job's folder.
        processes: A function that lists the job's processes.
        env: The environment that the job was given.
    """

    def __init__(
        self, folder: JobFolder, processes: Callable[[], list[Process]], env: Mapping[str, str]
    ) -> None:
        self._folder, self._processes, self._env = folder, processes, env
        self._pipes: set[Path] = set()
        self._terminated: set[int] = set()

    def may_be_client(self) -> bool:
        """Tell whether any process of the job could reach a daemon. Once true, this stays true.

        A mark then tells the supervisor not to count on SIGSTOP.
        """
        # A shell line may name a daemon of its own.
        environments = [self._env, *(process.environ() for process in self._processes())]
        on_gpu = (env for env in environments if env and env.get("CUDA_VISIBLE_DEVICES") != "")
        self._pipes |= {pipe_folder(env) for env in on_gpu if may_attach(env)}
        if self._pipes:
            with contextlib.suppress(OSError):  # The disk may be full.
                self._folder.may_use_mps.touch()
        return bool(self._pipes)

    def can_freeze(self, process: Process) -> bool:
        """Tell whether a process may get SIGSTOP. One that has not loaded CUDA, like a shell, always may."""
        try:
            return (
                not self.may_be_client() or b"/libcuda." not in Path(f"/proc/{process.pid}/maps").read_bytes()
            )
        except OSError:
            return False

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Hold a possible client at the end of a step, where the hook waits for its queued work.

        The block runs after `DRAIN_S` even if no step has ended, and at once if no step is under way.
        """
        if not self.may_be_client():
            yield
            return
        from tensorshare.runtime.keeper.reports import StepReports  # Most keepers never need this.

        reports, deadline = StepReports(self._folder.steps), time.monotonic() + DRAIN_S
        while self._stepping() and time.monotonic() < deadline:
            sample = reports.read(False)
            # A rank that slept too soon would leave its peers waiting in a collective's kernel.
            self._pause_for(
                DRAIN_S, max((rank.steps + (not rank.asleep) for rank in sample.ranks), default=0)
            )
            if sample.standing_still and len({rank.steps for rank in sample.ranks}) <= 1:
                break
            time.sleep(_POLL_S)
        self._pause_for(DRAIN_S + 3 * TIMEOUT_S)  # The block may have to wait for the daemon.
        try:
            yield
        finally:
            self._pause_for(0.0)

    def terminate(self) -> None:
        """Have the daemon end the job's work on the GPU. If that fails, the job must end all the same."""
        pids = {process.pid for process in self._processes()} - self._terminated
        for pipes in self._pipes:
            try:
                if (daemon := MpsDaemon(pipes)).has_our_process_ids():
                    self._terminated.update(daemon.terminate(pids))
            except DeviceError as error:
                self._folder.say(f"{error}. Other jobs under MPS may hang.")

    def _stepping(self) -> bool:
        folder = self._folder
        if folder.saved.exists():  # The job is waiting to be ended.
            return False
        return any((folder.steps / str(each.pid)).exists() and each.is_alive() for each in self._processes())

    def _pause_for(self, seconds: float, from_step: int = 0) -> None:
        with contextlib.suppress(OSError):  # The lab may have been deleted.
            self._folder.write_control(time.monotonic() + seconds, 0.0, self._folder.read_stop(), from_step)
