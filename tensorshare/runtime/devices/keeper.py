"""A job's parent process. It outlives the supervisor, so that a job depends on nothing else.

It records the exit code, adopts orphans so that none escapes a cancel, and applies pauses by signal
under a lease: if nobody renews that, the job is continued.

There is a keeper for every job, so it must stay small. Nothing that it imports may load psutil, dataclasses,
hashlib or shutil until they are needed.
"""

import contextlib
import ctypes
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tensorshare.core.errors import DeviceError
from tensorshare.hook._tensorshare_hook import CONTROL
from tensorshare.runtime import control
from tensorshare.runtime.devices import ranks
from tensorshare.runtime.devices.booking import Booking
from tensorshare.runtime.devices.folder import JobFolder, Launch, Stop, exists
from tensorshare.runtime.devices.lifeline import CUT_OFF, Lifeline
from tensorshare.runtime.devices.mps import may_attach
from tensorshare.runtime.devices.mps_client import MpsClient
from tensorshare.runtime.devices.mps_guard import MpsGuard
from tensorshare.runtime.devices.process_tree import ProcessTree, own_descendants
from tensorshare.runtime.devices.secrets import scrub, secrets_in
from tensorshare.runtime.devices.suspending import Suspender, say, suspender

POLL_S = 0.05
IDLE_POLL_S = 0.5  # The end of a child, or a nudge from the supervisor, cuts this wait short.
GRACE_S = 5.0  # A job has this long between SIGTERM and SIGKILL.
LINGER_S = 1.0  # Helper processes have this long to exit by themselves after the command has ended.
_PR_SET_CHILD_SUBREAPER = 36
_LEFT_RUNNING = "the command has ended; ending what it left running"


class Keeper:
    """Watches over a job's processes, pauses them on request, and ends them all when the job is over.

    `ranks` are the processes that the keeper started. There is one, unless the job has several workers.

    Attributes:
        code: The exit code of the first rank that failed, or 0 once all are done, or None until then.
        ended_at: The monotonic time at which `code` became known.
    """

    def __init__(
        self,
        folder: JobFolder,
        ranks: list[subprocess.Popen[bytes]],
        suspender: Suspender,
        mps: MpsClient | None,
        guard: MpsGuard,
        lifeline: Lifeline | None,
    ) -> None:
        self._suspender, self._mps, self._guard, self._lifeline = suspender, mps, guard, lifeline
        self._ranks, self._control = {rank.pid: rank for rank in ranks}, folder.open_control()
        self.code: int | None = None
        self._stop, self._at_checkpoint = Stop.NO, folder.at_checkpoint
        self.ended_at = 0.0
        self.cut_off = False  # True if the job was ended because it may start on another machine.
        signal.signal(signal.SIGTERM, self._on_terminate)

    def _on_terminate(self, *_: object) -> None:
        self._stop = Stop.GENTLY

    def watch(self) -> None:
        """Follow the control file until the command ends or is to be stopped."""
        frozen = False
        wakers = {signal.SIGCHLD, signal.SIGURG}
        # The signals are blocked only now, or the job would inherit the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, wakers)
        while self._reap() and self.code is None and not self._stop:
            _, frozen_until, stop, _ = CONTROL.unpack(os.pread(self._control, CONTROL.size, 0))
            self.cut_off = self._lifeline is not None and self._lifeline.is_cut()
            self._stop = (
                Stop.NOW if self.cut_off or exists(self._at_checkpoint) else max(self._stop, Stop(stop))
            )
            if frozen != (frozen_until > time.monotonic() and (frozen or not self._guard.may_be_client())):
                frozen = not frozen
                self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)
            if not self._stop and self._suspender.ready_to_end():
                self._stop = Stop.NOW
            if self._mps and not self._stop:
                self._mps.check()
            if not self._stop:
                signal.sigtimedwait(wakers, POLL_S if self._suspender.under_way else IDLE_POLL_S)

    def clear(self) -> None:
        """End everything that the job started."""
        if not self._stop and not self._gone_within(LINGER_S):
            say("a rank has failed; ending the others" if self._ranks else _LEFT_RUNNING)
        if self._stop != Stop.NOW:
            self._end_by(signal.SIGTERM, signal.SIGCONT)
            self._gone_within(GRACE_S)
        self._end_by(signal.SIGKILL)
        while self._reap():
            self._signal(signal.SIGKILL)
            time.sleep(POLL_S)

    def _end_by(self, *signals: int) -> None:
        """Send signals that may end the job, once it has no work in flight under MPS."""
        if self._reap():
            with self._guard.between_steps():
                self._guard.terminate()
                self._signal(*signals)

    def _gone_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._reap():
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_S)
        return True

    def _reap(self) -> bool:
        """Collect the children that have exited, and tell whether any process remains."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if rank := self._ranks.pop(child[0], None):
                    rank.returncode = os.waitstatus_to_exitcode(child[1])
                    if self.code is None and (rank.returncode or not self._ranks):
                        self.code, self.ended_at = rank.returncode, time.monotonic()
        except ChildProcessError:
            return False
        return True

    def _signal(self, *signals: int) -> None:
        # Processes are found by descent, not by group, since torchrun gives each rank a session of its own.
        for process in own_descendants() if self._reap() else ():
            for number in signals:
                process.send_signal(number)


def _stdin_file(text: str) -> int:
    """Return the descriptor of a file with this text. It has no name, so nothing in it outlives the job."""
    descriptor = os.memfd_create("stdin")
    os.pwrite(descriptor, text.encode(), 0)
    return descriptor


def main(path: str, setup_json: str) -> None:
    """Start the job whose folder is at `path`, watch it until it ends, and record its exit.

    `setup_json` holds the settings from `JobProcess.start`, such as the device and its variables.
    """
    folder, setup = JobFolder(Path(path)), json.loads(setup_json)
    if setup["lifeline"] and os.fork():
        os._exit(0)  # A Ray worker kills its own children when it exits, which would orphan the job.
    mps = None
    try:
        folder.began.touch(exist_ok=False)
        if setup["lifeline"]:
            folder.lock.write_text(str(os.getpid()))
        launch = folder.read_launch()
        if not launch.keep:
            folder.discard_launch()
        if setup["mps_pct"]:
            mps = MpsClient(folder, setup["address"])
            # The daemon sees one GPU, so that is its clients' number 0.
            setup |= {"overrides": setup["overrides"] | mps.daemon.environment(setup["mps_pct"]), "index": 0}
        # The keeper adopts orphans only from here on, or it would adopt the daemon and end it with this job.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        guard = MpsGuard(folder, own_descendants, launch.env | setup["overrides"])
        guard.begin_segment()
        job_suspender = suspender(folder, launch, setup, guard)
        lifeline = Lifeline(folder, setup["lifeline"]) if setup["lifeline"] else None
        for address in setup["seat"]["addresses"][1:] if setup["seat"] and setup["booking"] else ():
            Booking(address).hold(already_ours=True)  # The first device's booking is inherited.
        started = _start(launch, setup, job_suspender.environment())
    except (OSError, ValueError, subprocess.SubprocessError, DeviceError) as error:
        # Some ranks may have started.
        for process in ProcessTree().refresh().children(os.getpid()) if setup["seat"] else ():
            process.send_signal(signal.SIGKILL)
        folder.write_exit(time.monotonic(), None, f"could not start: {error}")
    else:
        keeper = Keeper(folder, started, job_suspender, mps, guard, lifeline)
        keeper.watch()
        keeper.clear()
        with contextlib.suppress(OSError):
            scrub(folder.log, secrets_in(launch.env))
        try:
            fault = CUT_OFF if keeper.cut_off and keeper.code != 0 else ""
            folder.write_exit(keeper.ended_at, None if fault else keeper.code, fault, job_suspender.finish())
        except OSError as error:
            folder.write_exit(keeper.ended_at, None, f"was saved, but could not be queued again: {error}")
    if mps:
        mps.leave()
    lab = folder.path.parents[1]
    # This keeps the queue going if the supervisor has died and no notebook is open.
    if (lab / control.LOCK).exists():
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        control.ensure_running(lab)


def _start(launch: Launch, setup: dict[str, Any], more: dict[str, str]) -> list[subprocess.Popen[bytes]]:
    core, env = setup["core"], setup["defaults"] | launch.env | setup["overrides"] | more
    # A device has a default order only if its index is unambiguous. An MPS daemon renumbers the cards.
    unambiguous = setup["defaults"].get("CUDA_DEVICE_ORDER") == env.get("CUDA_DEVICE_ORDER", "")
    as_number = launch.device_as_number or (unambiguous and not may_attach(env))
    if as_number and setup["index"] is not None:
        env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(setup["index"])}
    parts: list[tuple[dict[str, str], list[int]]] = [({}, [] if core is None else [core])]
    if setup["seat"]:
        parts = ranks.processes(setup["seat"], launch.spawns, as_number)
    return [
        subprocess.Popen(
            launch.argv,
            cwd=launch.cwd,
            env=env | own,
            stdin=_stdin_file(launch.stdin) if launch.stdin else None,
            process_group=0,
            preexec_fn=functools.partial(os.sched_setaffinity, 0, cores) if cores else None,
        )
        for own, cores in parts
    ]


if __name__ == "__main__":
    main(*sys.argv[1:])
