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
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tensorshare.core.errors import DeviceError
from tensorshare.hook._tensorshare_files import CONTROL, DRY_RUN_VARIABLE
from tensorshare.runtime import control, protocol
from tensorshare.runtime.hardware.booking import Booking
from tensorshare.runtime.isolation import library
from tensorshare.runtime.isolation.isolator import Isolator
from tensorshare.runtime.isolation.versions import settle
from tensorshare.runtime.keeper import inheritance, journal, shell
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import (
    MAY_HAVE_FINISHED,
    NO_ROOM_TO_BEGIN,
    REPLACED_BEFORE_BEGINNING,
    Ending,
    JobFolder,
    Setup,
    Stop,
    exists,
)
from tensorshare.runtime.keeper.hook_copy import with_copied_hook
from tensorshare.runtime.keeper.journal import Journal
from tensorshare.runtime.keeper.node_lease import CUT_OFF, NodeLease
from tensorshare.runtime.keeper.process_tree import own_descendants, signal_descendants
from tensorshare.runtime.keeper.room import Room, lacks_room
from tensorshare.runtime.keeper.secrets import scrub_job, secrets_in
from tensorshare.runtime.keeper.suspending import suspender
from tensorshare.runtime.keeper.verdict import LINGER_S, Verdict
from tensorshare.runtime.mps.client import MpsClient
from tensorshare.runtime.mps.guard import MpsGuard

if TYPE_CHECKING:
    from tensorshare.runtime.keeper.sandbox import Sandbox

POLL_S = 0.05
IDLE_POLL_S = 0.5  # The end of a child, or a nudge from the supervisor, cuts this wait short.
GRACE_S = 5.0  # A job has this long between SIGTERM and SIGKILL.
_PR_SET_CHILD_SUBREAPER = 36
_WAKERS = {signal.SIGCHLD, signal.SIGURG}
_TERMINATED = "was interrupted: its keeper process got SIGTERM, as at a shutdown, and passed that on"
_OVERFLOWED = "was ended, since the disk of its lab had nearly filled up during the dry run"


class Keeper:
    """Starts a job's processes, pauses them on request, and ends them all when the job is over."""

    def __init__(self, folder: JobFolder, setup: Setup, mps: MpsClient | None) -> None:
        self._folder, self._journal, self._mps = folder, Journal(folder), mps
        self._launch = launch = folder.read_launch()
        self._command = Command(launch.argv, launch.cwd)
        self._verdict, self._room = Verdict(folder, self._command), Room(folder)
        self._sandbox: Sandbox | None = None
        self._isolator: Isolator | None = None
        self._guard = MpsGuard(folder, own_descendants, launch.env | setup.ranks[0][0])
        self._suspender = suspender(folder, launch, setup, self._guard)
        self._lease = NodeLease(folder, setup.raylet) if setup.raylet else None
        self._control = os.open(folder.control, os.O_RDONLY)
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}  # These are the ones that still run.
        # This is the exit code of the first rank that failed, or 0 once all are done.
        self._code: int | None = None
        self._ended_at = 0.0
        self._stop = Stop.NO
        self._terminated = False  # True if the keeper itself was told to end before the job had.

    def start(self, ranks: list[tuple[dict[str, str], list[int]]], stamp: int | None) -> None:
        """Start the command once for each of `Setup.ranks`, unless the package has lost this stamp."""
        folder, launch = self._folder, self._launch
        # The keeper adopts orphans only from here on, or it would adopt an MPS daemon and end it too.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._guard.may_be_client()  # This leaves its mark before the job can be paused.
        more = self._suspender.environment() | shell.reporting_environment(folder, launch.env)
        if DRY_RUN_VARIABLE in launch.env and not self._command.is_bundled:
            from tensorshare.runtime.keeper import sandbox

            self._sandbox = sandbox.Sandbox(folder, self._command, launch.env | ranks[0][0])
            more |= self._sandbox.environment
        elif not self._command.is_bundled:
            self._isolator = Isolator(folder, launch)
            more |= self._isolator.environment
            launch = with_copied_hook(launch, library.built().parent)
        if stamp not in (None, protocol.stamp()):
            raise OSError(protocol.UPGRADED)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # It waits until `keep` can pass it on.
        try:
            for variables, cores in ranks:
                rank = subprocess.Popen(
                    shell.reporting_command(folder, Command(launch.argv, launch.cwd)),
                    cwd=launch.cwd,
                    env=launch.env | variables | more,
                    stdin=_stdin_file(launch.stdin) if launch.stdin else None,
                    # In the keeper's session, a stopped job would get SIGHUP if the keeper were killed.
                    start_new_session=True,
                    preexec_fn=functools.partial(self._enter, cores),
                )
                self._ranks[rank.pid] = rank
        except BaseException:
            signal_descendants(signal.SIGKILL)
            if self._sandbox:
                self._sandbox.discard()
            raise

    def _enter(self, cores: list[int]) -> None:
        """Prepare a rank's process, which calls this between its fork and its command."""
        self._journal.begin(self._launch.argv, self._launch.cwd)
        if not self._launch.keep:
            self._folder.discard_launch()
        if missed := inheritance.take_on(self._launch.settings):
            self._folder.note(missed)
        if cores:
            os.sched_setaffinity(0, cores)
        if self._sandbox:
            self._sandbox.enter()

    def keep(self) -> None:
        """Watch the job until it ends, end everything that it has left running, and record its exit."""
        signal.signal(signal.SIGTERM, self._on_terminate)
        # This unblocks SIGTERM, and keeps the wakers for `sigtimedwait`.
        signal.pthread_sigmask(signal.SIG_SETMASK, _WAKERS)
        self._obey(until=lambda: self._code is not None)
        if not self._stop and not self._gone_within(LINGER_S):
            if self._code == 0 and self._verdict.goes_on(self._ended_at, own_descendants()):
                self._folder.say("the command has ended; waiting for all that it started in the background")
                self._obey(until=lambda: False)
                self._ended_at = time.monotonic()
                if self._lease and self._lease.lapsed:  # The command's 0 does not speak for its work.
                    self._code = None
            elif self._ranks:
                self._folder.say("a rank has failed; ending the others")
            else:
                self._folder.say("the command has ended; ending what it left running")
        signal.signal(signal.SIGTERM, lambda *_: None)  # It is too late to interrupt the job.
        if self._stop:
            self._journal.add(journal.STOPPED)
            self._end_all()
            self._record(Ending(self._code))
        else:
            self._journal.add(journal.JUDGED, *(ending := self._verdict.of(self._code)))
            self._end_all()
            self._record(ending)

    def _on_terminate(self, *_: object) -> None:
        self._terminated = self._terminated or not self._stop
        self._stop = Stop.GENTLY
        self._journal.add(journal.STOPPED)
        os.kill(os.getpid(), signal.SIGURG)

    def _obey(self, until: Callable[[], bool]) -> None:
        """Follow the control file until a condition holds, no process is left, or the job is to stop."""
        frozen = False
        while self._reap() and not until() and not self._stop:
            _, frozen_until, stop, _ = CONTROL.unpack(os.pread(self._control, CONTROL.size, 0))
            overflowed = self._sandbox and self._sandbox.has_overflowed()
            at_once = overflowed or (self._lease and self._lease.has_lapsed())
            self._stop = Stop.NOW if at_once else max(self._stop, Stop(stop))
            if frozen != (frozen_until > time.monotonic() and (frozen or not self._guard.may_be_client())):
                self._folder.mark_frozen(frozen := not frozen)
                signal_descendants(signal.SIGSTOP if frozen else signal.SIGCONT)
            if not self._stop and self._suspender.ready_to_end():
                self._stop = Stop.NOW
            if self._mps and not self._stop:
                self._mps.check()
            with contextlib.suppress(OSError):
                self._room.watch()
            if self._isolator:
                self._isolator.watch(time.monotonic())
            if not self._stop:
                signal.sigtimedwait(_WAKERS, POLL_S if self._suspender.under_way else IDLE_POLL_S)

    def _end_all(self) -> None:
        if self._stop != Stop.NOW:
            self._end_by(signal.SIGTERM, signal.SIGCONT)
            self._gone_within(GRACE_S)
        self._end_by(signal.SIGKILL)
        while self._reap():
            signal_descendants(signal.SIGKILL)
            time.sleep(POLL_S)

    def _end_by(self, *signals: int) -> None:
        """Send signals that may end the job, once it has no work in flight under MPS."""
        if self._reap():
            with self._guard.between_steps():
                self._guard.terminate()
                signal_descendants(*signals)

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
            if not self._ended_at and (code or not self._ranks or self._verdict.hidden_failure()):
                self._code, self._ended_at = code, time.monotonic()

    def _record(self, ending: Ending) -> None:
        """Write the job's exit, unless a suspension or an interruption overrules its own `ending`."""
        try:
            ending = ending._replace(suspended=self._suspender.finish())
        except OSError as fault:
            ending = Ending(None, f"was saved, but could not be queued again: {fault}")
        if self._lease and self._lease.lapsed and ending.code != 0:
            ending = CUT_OFF._replace(suspended=ending.suspended)
        elif self._terminated and not ending.suspended:
            # A script may catch the signal, save, and exit with 0. It may also have been about to finish.
            unknown = ending.code == 0 and self._launch.suspend != "SIGTERM"
            error = f"{_TERMINATED}. {MAY_HAVE_FINISHED}" if unknown else _TERMINATED
            ending = Ending(None, error, lost=True, may_have_finished=unknown)
        elif self._sandbox and self._sandbox.overflowed:
            ending = Ending(None, _OVERFLOWED)
        ending = self._room.blamed(self._verdict.final(ending))
        if ending.code != 0 and not (ending.suspended or self._stop):
            if self._sandbox:
                self._verdict.quote_errors(self._sandbox.root)
                self._sandbox.explain_failure()
            else:
                self._verdict.quote_errors()
        if self._sandbox:
            self._sandbox.discard()
        settle(self._folder)
        with contextlib.suppress(OSError):
            scrub_job(self._folder, secrets_in(self._launch.env))
        self._folder.write_exit(self._ended_at, *ending)


def _stdin_file(text: str) -> int:
    """Return the descriptor of a file with this text. It has no name, so nothing in it outlives the job."""
    descriptor = os.memfd_create("stdin")
    os.pwrite(descriptor, text.encode(), 0)
    return descriptor


def main(path: str, version: str, setup_json: str) -> None:
    """Run the job whose folder is at `path`, for a supervisor of this protocol that has sent this `Setup`."""
    if int(version) != protocol.PROTOCOL:
        sys.exit(protocol.UPGRADED)
    folder, setup = JobFolder(Path(path)), Setup(*json.loads(setup_json))
    if setup.raylet and os.fork():
        os._exit(0)  # A Ray worker kills its own children when it exits, which would orphan the job.
    mps = None
    try:
        if exists(folder.journal):
            raise OSError("it has been started already")
        if setup.raylet:
            folder.lock.write_text(str(os.getpid()))
        if setup.mps_address:
            mps = MpsClient(folder, setup.mps_address)
        for address in setup.more_bookings:
            Booking(address).hold(already_ours=True)
        keeper = Keeper(folder, setup, mps)
        keeper.start(setup.ranks, setup.stamp)
    except (OSError, ValueError, subprocess.SubprocessError, DeviceError) as error:
        ending = Ending(None, f"could not start: {error}")
        if not Journal(folder).read(journal.STARTED):
            if setup.stamp not in (None, protocol.stamp()):
                ending = REPLACED_BEFORE_BEGINNING
            # A rank's error loses its cause, but one that is not in the journal has failed to write there.
            elif lacks_room(error, folder.path) or type(error) is subprocess.SubprocessError:
                ending = NO_ROOM_TO_BEGIN
        folder.write_exit(time.monotonic(), *ending)
    else:
        keeper.keep()
    if mps:
        mps.leave()
    lab = folder.path.parents[1]
    # This keeps the queue going if the supervisor has died and no notebook is open.
    if (lab / control.LOCK).exists():
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        control.revive(lab)


if __name__ == "__main__":
    main(*sys.argv[1:])
