"""The keeper's part in a suspension, for each of the three suspend methods."""

import contextlib
import os
import re
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.keeper.cuda_checkpoint import CudaCheckpoint
from tensorshare.runtime.keeper.folder import JobFolder, Launch, Setup, exists
from tensorshare.runtime.keeper.journal import SIGNALLED, Journal
from tensorshare.runtime.keeper.process_tree import Process, ProcessTree, signal_descendants
from tensorshare.runtime.mps.guard import MpsGuard

if TYPE_CHECKING:  # Keepers import this module, and must stay small.
    from tensorshare.core.records import SuspendMethod

RESTARTS_VARIABLE = "TENSORSHARE_RESTARTS"
LEAST_DRIVER = 550  # This is the oldest driver that cuda-checkpoint supports.
_UNDO_EVERY_S = (1.0, 60.0)  # The interval starts at the first, and doubles up to the second.
# This script stands in for Slurm's scontrol, which would requeue any allocation that the lab runs in.
_SCONTROL = """#!/bin/sh
[ "$1" = requeue ] || {{ echo "tensorshare's scontrol knows only requeue" >&2; exit 1; }}
: >{saved}
exec sleep 60
"""


def suspender(folder: JobFolder, launch: Launch, setup: Setup, guard: MpsGuard) -> "Suspender":
    """Choose how a keeper suspends its job: by signal, by cuda-checkpoint, or only through `Checkpoint`."""
    if launch.suspend not in (None, "never"):
        return BySignal(folder, launch, guard)
    tool = _find_program("cuda-checkpoint", launch.env)
    driver = int(setup.driver.partition(".")[0] or 0)
    if tool and launch.suspend is None and driver >= LEAST_DRIVER:
        program = CudaCheckpoint(tool, driver, launch.env, lambda: bool(folder.read_stop()))
        return ByCudaCheckpoint(folder, launch, guard, program, setup.booking)
    return Suspender(folder, launch)


def _find_program(name: str, env: dict[str, str]) -> str | None:
    paths = (Path(folder, name) for folder in os.get_exec_path(env))
    return next((str(path) for path in paths if os.access(path, os.X_OK) and path.is_file()), None)


class Suspender:
    """Suspends a script that uses `Checkpoint`, which saves by itself and then says that it may be ended.

    Subclasses add a suspend method for other scripts.

    Attributes:
        under_way: Whether a suspension has been requested and is not over, so that the keeper polls faster.
    """

    def __init__(self, folder: JobFolder, launch: Launch) -> None:
        self._folder, self._launch = folder, launch
        self.under_way = self._prepared = False
        self._tree = ProcessTree()

    def environment(self) -> dict[str, str]:
        """Return the variables that the job needs for this suspend method."""
        return {}

    def ready_to_end(self) -> bool:
        """Advance any suspension, and tell whether to end the job now. The keeper calls this at each turn."""
        self.under_way, saved = exists(self._folder.leave), exists(self._folder.saved)
        # The next launch is written early, so that the job is not lost if the keeper is killed meanwhile.
        if self._prepared != (self.under_way or saved):
            self._prepared = not self._prepared
            with contextlib.suppress(OSError):  # The disk may be full.
                if self._prepared:
                    self._write_next_launch()
                elif self._launch.keep:
                    self._folder.write_launch(self._launch)
                else:
                    self._folder.discard_launch()
        return saved

    def finish(self) -> "SuspendMethod":
        """Return the method by which the job was suspended, or "", once all of its processes are gone.

        After a suspension, this also writes the launch for the job's next start.
        """
        if suspend_method := self._suspended_by():
            self._write_next_launch()
        return suspend_method

    def _write_next_launch(self) -> None:
        env = self._launch.env
        restarts = str(int(env.get(RESTARTS_VARIABLE, 0)) + 1)
        self._folder.write_launch(self._launch.replace(env=env | {RESTARTS_VARIABLE: restarts}))

    def _suspended_by(self) -> "SuspendMethod":
        # A job that was killed while it saved for a suspension goes on from the checkpoint before.
        saving = self._folder.leave.exists() and self._folder.read_offer().get("saving")
        return "checkpoint" if saving or self._folder.saved.exists() else ""

    def _stepping(self) -> list[Process]:
        steps = self._folder.steps
        return [p for p in self._tree.refresh().descendants(os.getpid()) if exists(steps / str(p.pid))]

    def _offer(self, suspend_method: "SuspendMethod") -> None:
        if suspend_method != self._folder.read_suspend_method():
            with contextlib.suppress(OSError):  # The disk may be full.
                self._folder.suspend_method.write_text(suspend_method)


class BySignal(Suspender):
    """Suspends a script that saves on a signal, and then exits or asks to be requeued."""

    def __init__(self, folder: JobFolder, launch: Launch, guard: MpsGuard) -> None:
        super().__init__(folder, launch)
        self._guard, self._slurm = guard, launch.suspend == "slurm"
        self._signal = signal.Signals["SIGUSR1" if self._slurm else str(launch.suspend)]
        self._signalled: list[Process] = []

    def environment(self) -> dict[str, str]:
        """Under suspend="slurm", write a stand-in for scontrol, and return variables that imitate Slurm's."""
        if not self._slurm:
            return {}
        env, tools = self._launch.env, self._folder.tools
        tools.mkdir(exist_ok=True)
        (tools / "scontrol").write_text(_SCONTROL.format(saved=shlex.quote(str(self._folder.saved))))
        (tools / "scontrol").chmod(0o700)
        return dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0") | {
            "PATH": f"{tools}{os.pathsep}{env.get('PATH', os.defpath)}",
            "SLURM_JOB_ID": self._folder.path.name,
            "SLURM_JOB_NAME": "tensorshare",
            "SLURM_NTASKS": "1",
            "SLURM_RESTART_COUNT": env.get(RESTARTS_VARIABLE, "0"),
        }

    def ready_to_end(self) -> bool:
        """Send the signal on request. Tell whether the job has saved, or all that got it have exited."""
        if super().ready_to_end() or (self._signalled and not any(map(Process.is_alive, self._signalled))):
            return True
        if not self._signalled and not self._folder.offer.exists():
            targets = self._targets()
            self._offer("signal" if targets else "")
            if self.under_way:
                with self._guard.between_steps():  # The script may exit without waiting for the GPU.
                    self._send(targets)
        return False

    def _targets(self) -> list[Process]:
        """Return the processes to signal. Each must catch the signal, since any other would die unsaved."""
        stepping = self._stepping()
        if catching := [process for process in stepping if _catches(process, self._signal)]:
            return catching
        # Otherwise a batch script with a trap gets it, or a script that shows no steps. A worker, such as a
        # loader's, never does.
        job = self._tree.children(os.getpid()) + [each.process for each in Journal(self._folder).scripts()]
        return [process for process in job if process.is_alive() and _catches(process, self._signal)][:1]

    def _send(self, targets: list[Process]) -> None:
        # Parents are stopped first, or the shell of `train && evaluate` would take the exit for the end of
        # training.
        for process in self._tree.descendants(os.getpid()):
            is_parent = not set(targets).isdisjoint(self._tree.descendants(process.pid))
            if is_parent and process not in targets and self._guard.can_freeze(process):
                process.send_signal(signal.SIGSTOP)
        for process in filter(Process.is_alive, targets):
            Journal(self._folder).add(SIGNALLED, *process)
            self._signalled += [process] * process.send_signal(self._signal)
        if not self._signalled:
            self._folder.leave.unlink(missing_ok=True)

    def _suspended_by(self) -> "SuspendMethod":
        if self._folder.offer.exists():
            return super()._suspended_by()
        return "signal" if self._signalled or self._folder.saved.exists() else ""


class ByCudaCheckpoint(Suspender):
    """Suspends an unmodified job by having the driver move its GPU state to host memory.

    The job is then parked: its processes stay alive, stopped by signal, until it is woken.
    """

    def __init__(
        self, folder: JobFolder, launch: Launch, guard: MpsGuard, tool: CudaCheckpoint, booking: int | None
    ) -> None:
        super().__init__(folder, launch)
        self._guard, self._tool, self._booking = guard, tool, booking
        self._parked: Process | None = None
        self._failed: Process | None = None  # Its checkpoint failed, so no other is tried.
        self._undo_at, self._undo_every_s = 0.0, _UNDO_EVERY_S[0]

    def ready_to_end(self) -> bool:
        """Park or wake the job on request. Tell whether to end it, as it has saved or lost its GPU state."""
        if super().ready_to_end():
            return True
        asked, self.under_way = self.under_way, self.under_way and not self._parked
        if self._parked:
            return not asked and not self._wake(self._parked)
        if self._failed:
            return not self._undo(self._failed)
        stepping = [] if self._folder.offer.exists() else self._stepping()
        # With several ranks, NCCL's state would be lost. An MPS client must never be stopped.
        possible = len(stepping) == 1 and not self._guard.may_be_client()
        self._offer("cuda-checkpoint" if possible else "")
        if asked and possible:
            self._park(stepping[0])
        return False

    def _park(self, process: Process) -> None:
        try:
            self._tool.checkpoint(process.pid)
        except DeviceError as error:
            self._folder.say(f"{error}. The job is not suspended.")
            self._failed = process
            self._offer("")
            self._folder.leave.unlink(missing_ok=True)
            return
        self._parked = process
        self._folder.mark_frozen(True)
        signal_descendants(signal.SIGSTOP)
        if self._booking is not None:  # Otherwise the device would stay booked while the job is suspended.
            os.close(self._booking)
            self._booking = None
        self._folder.parked.touch()

    def _wake(self, process: Process) -> bool:
        """Continue a parked job, restore its GPU state, and tell whether it can go on."""
        self._folder.mark_frozen(False)
        signal_descendants(signal.SIGCONT)
        self._parked = None
        self._folder.parked.unlink()
        try:
            self._tool.restore(process.pid)
        except DeviceError as error:
            self._folder.say(f"{error}. The job cannot go on without its GPU state.")
            return False
        return True

    def _undo(self, process: Process) -> bool:
        """Reverse a failed checkpoint, and tell whether the job can go on.

        The driver may finish a checkpoint late, so this is repeated at growing intervals.
        """
        if time.monotonic() < self._undo_at or not process.is_alive():
            return True
        try:
            if self._tool.undo(process.pid) == "failed":
                self._folder.say("The driver reports that the checkpoint has destroyed the job's GPU state.")
                return False
        except DeviceError as error:
            if not self._undo_at:
                self._folder.say(f"{error}. If the job stands still, cancel it.")
        self._undo_at = time.monotonic() + self._undo_every_s
        self._undo_every_s = min(2 * self._undo_every_s, _UNDO_EVERY_S[1])
        return True


def _catches(process: Process, number: int) -> bool:
    try:
        caught = re.search(r"^SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text(), re.MULTILINE)
    except OSError:
        return False
    return bool(caught and int(caught[1], 16) >> (number - 1) & 1)
