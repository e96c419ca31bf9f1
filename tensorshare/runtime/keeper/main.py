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
from tensorshare.runtime.hardware.booking import Booking
from tensorshare.runtime.keeper import inheritance, journal, ranks, sources
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.dry_run_files import Leftovers
from tensorshare.runtime.keeper.folder import INTERRUPTED, MAY_HAVE_FINISHED, JobFolder, Launch, Stop, exists
from tensorshare.runtime.keeper.journal import Journal
from tensorshare.runtime.keeper.node_lease import CUT_OFF, Lifeline
from tensorshare.runtime.keeper.process_tree import ProcessTree, own_descendants
from tensorshare.runtime.keeper.secrets import scrub, secrets_in
from tensorshare.runtime.keeper.suspending import Suspender, say, suspender
from tensorshare.runtime.keeper.verdict import LINGER_S, Verdict
from tensorshare.runtime.mps.client import MpsClient
from tensorshare.runtime.mps.daemon import may_attach
from tensorshare.runtime.mps.guard import MpsGuard, ordered_stop

POLL_S = 0.05
IDLE_POLL_S = 0.5  # The end of a child, or a nudge from the supervisor, cuts this wait short.
GRACE_S = 5.0  # A job has this long between SIGTERM and SIGKILL.
_PR_SET_CHILD_SUBREAPER = 36
_LEFT_RUNNING = "the command has ended; ending what it left running"
_TERMINATED = f"{INTERRUPTED}: its keeper process got SIGTERM, as at a shutdown, and passed that on"


class Keeper:
    """Watches over a job's processes, pauses them on request, and ends them all when the job is over.

    `ranks` are the processes that the keeper started. There is one, unless the job has several workers.

    Attributes:
        code: The exit code of the first rank that failed, or 0 once all are done, or None until then.
        error: What went wrong, if `code` does not say.
        ended_at: The monotonic time at which the job's work ended.
        terminated: True if the keeper itself was told to end before the job had.
    """

    def __init__(
        self,
        folder: JobFolder,
        command: Command,
        verdict: Verdict,
        ranks: list[subprocess.Popen[bytes]],
        suspender: Suspender,
        mps: MpsClient | None,
        guard: MpsGuard,
        lifeline: Lifeline | None,
    ) -> None:
        self._suspender, self._mps, self._guard, self._lifeline = suspender, mps, guard, lifeline
        self._ranks, self._control = {rank.pid: rank for rank in ranks}, folder.open_control()
        self._folder, self._journal, self._command, self._verdict = folder, Journal(folder), command, verdict
        self.code: int | None = None
        self.error, self.terminated = "", False
        self._stop, self._at_checkpoint = Stop.NO, folder.at_checkpoint
        self.ended_at = 0.0
        self.cut_off = False  # True if the job was ended because it may start on another machine.
        signal.signal(signal.SIGTERM, self._on_terminate)

    def _on_terminate(self, *_: object) -> None:
        self.terminated = self.terminated or (not self._stop and not self._has_ended())
        self._stop = Stop.GENTLY
        self._journal.add(journal.STOPPED)
        os.kill(os.getpid(), signal.SIGURG)

    @property
    def stopped(self) -> bool:
        """Whether the keeper has ended the job, rather than seen it end."""
        return bool(self._stop)

    def _has_ended(self) -> bool:
        return self.code is not None and not (self.code == 0 and self._in_background)

    @functools.cached_property
    def _in_background(self) -> bool:
        """Whether the command's work goes on after it has ended, as that of `python train.py &` does."""
        started = self._command.background()
        return bool(started) and all(started)

    def watch(self) -> None:
        """Follow the control file until the command ends or is to be stopped."""
        frozen = False
        wakers = {signal.SIGCHLD, signal.SIGURG}
        # The signals are blocked only now, or the job would inherit the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, wakers)
        while self._reap() and not self._has_ended() and not self._stop:
            _, frozen_until, stop, _ = CONTROL.unpack(os.pread(self._control, CONTROL.size, 0))
            self.cut_off = self._lifeline is not None and self._lifeline.is_cut()
            self._stop = (
                Stop.NOW if self.cut_off or exists(self._at_checkpoint) else max(self._stop, Stop(stop))
            )
            if frozen != (frozen_until > time.monotonic() and (frozen or not self._guard.may_be_client())):
                self._folder.mark_frozen(frozen := not frozen)
                self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)
            if not self._stop and self._suspender.ready_to_end():
                self._stop = Stop.NOW
            if self._mps and not self._stop:
                self._mps.check()
            if not self._stop:
                signal.sigtimedwait(wakers, POLL_S if self._suspender.under_way else IDLE_POLL_S)

    def clear(self) -> None:
        """Judge how the job has ended, and end everything that it started."""
        if self.code == 0 and self._in_background:
            self.ended_at = time.monotonic()
        if self._stop:
            self._journal.add(journal.STOPPED)
        else:
            if not self._gone_within(LINGER_S):
                say("a rank has failed; ending the others" if self._ranks else _LEFT_RUNNING)
            self.code, self.error = self._verdict.of(self.code)
            self._journal.add(journal.JUDGED, self.code, self.error)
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
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._on_exit(child.si_pid, child.si_status * (1 if child.si_code == os.CLD_EXITED else -1))
                os.waitpid(child.si_pid, 0)
        except ChildProcessError:
            return False
        return True

    def _on_exit(self, pid: int, code: int) -> None:
        if (rank := self._ranks.pop(pid, None)) or exists(self._folder.scripts / str(pid)):
            self._journal.add(journal.ENDED, pid, code)
        if rank:
            rank.returncode = code
            if not self.ended_at and (code or not self._ranks or self._verdict.hidden_failure()):
                self.code, self.ended_at = code, time.monotonic()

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
        if exists(folder.journal):
            raise OSError("it has been started already")
        if setup["lifeline"]:
            folder.lock.write_text(str(os.getpid()))
        launch = folder.read_launch()
        verdict = Verdict(folder, command := Command(launch.argv, launch.cwd))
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
        sources.wait_for_own_second(folder, command, lambda: ordered_stop(folder))
        leftovers = Leftovers(folder, launch, command)
        more = job_suspender.environment() | sources.check(folder, launch.sources)
        started = _start(folder, launch, command.watched(), setup, more)
    except (OSError, ValueError, subprocess.SubprocessError, DeviceError) as error:
        # Some ranks may have started.
        for process in ProcessTree().refresh().children(os.getpid()) if setup["seat"] else ():
            process.send_signal(signal.SIGKILL)
        folder.write_exit(time.monotonic(), None, f"could not start: {error}")
    else:
        keeper = Keeper(folder, command, verdict, started, job_suspender, mps, guard, lifeline)
        keeper.watch()
        keeper.clear()
        _record_exit(folder, launch, keeper, verdict, leftovers, job_suspender)
    if mps:
        mps.leave()
    lab = folder.path.parents[1]
    # This keeps the queue going if the supervisor has died and no notebook is open.
    if (lab / control.LOCK).exists():
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        control.ensure_running(lab)


def _record_exit(
    folder: JobFolder, launch: Launch, keeper: Keeper, verdict: Verdict, leftovers: Leftovers, how: Suspender
) -> None:
    code, error, method = keeper.code, keeper.error, None
    try:
        method = how.finish()
    except OSError as fault:
        code, error = None, f"was saved, but could not be queued again: {fault}"
    if keeper.cut_off and code != 0:
        code, error = None, CUT_OFF
    elif keeper.terminated and not method:
        # A script may catch the signal, save, and exit with 0. It may also have been about to finish.
        unknown = code == 0 and launch.suspend != "SIGTERM"
        code, error = None, f"{_TERMINATED}. {MAY_HAVE_FINISHED}" if unknown else _TERMINATED
    if failed := code != 0 and not (method or keeper.stopped):
        verdict.quote_errors()
    leftovers.on_end(failed, done=code == 0 and not keeper.stopped)
    with contextlib.suppress(OSError):
        scrub(folder.log, secrets_in(launch.env))
    folder.write_exit(keeper.ended_at, code, error, method or "")


def _enter(folder: JobFolder, launch: Launch, cores: list[int]) -> None:
    """Prepare a rank's process, which calls this between its fork and its command."""
    Journal(folder).begin(launch.argv, launch.cwd)
    if not launch.keep:
        folder.discard_launch()
    if missed := inheritance.take_on(launch.settings):
        folder.note(missed)
    if cores:
        os.sched_setaffinity(0, cores)


def _start(
    folder: JobFolder, launch: Launch, argv: list[str], setup: dict[str, Any], more: dict[str, str]
) -> list[subprocess.Popen[bytes]]:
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
            argv,
            cwd=launch.cwd,
            env=env | own,
            stdin=_stdin_file(launch.stdin) if launch.stdin else None,
            # In the keeper's session, a job that is stopped would get SIGHUP if the keeper were killed.
            start_new_session=True,
            preexec_fn=functools.partial(_enter, folder, launch, cores),
        )
        for own, cores in parts
    ]


if __name__ == "__main__":
    main(*sys.argv[1:])
