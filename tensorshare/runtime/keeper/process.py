"""The supervisor's handle on one running job."""

import contextlib
import json
import math
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Literal

import psutil

from tensorshare.core.device import Exit, JobSample, RankAssignment
from tensorshare.core.errors import DeviceError
from tensorshare.core.files import hold_lock
from tensorshare.core.records import SuspendMethod
from tensorshare.runtime import control, protocol
from tensorshare.runtime.environment import helper_environment
from tensorshare.runtime.isolation.isolator import is_wanted
from tensorshare.runtime.keeper import journal
from tensorshare.runtime.keeper.folder import JobFolder, Setup, Stop, exists
from tensorshare.runtime.keeper.journal import Journal
from tensorshare.runtime.keeper.orphans import Orphans, marked_processes
from tensorshare.runtime.keeper.process_tree import Process, ProcessTree
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.runtime.mps.holding import hold

LEASE_S = 2.0  # A pause outlives the supervisor by this long.
PATIENCE_S = 1.0  # A paused job has this long to end its step, before it is stopped by signal.
SUSPEND_WITHIN_S = 600.0  # After this long, a job that was asked to suspend is no longer waited for.
_NEVER_BEGAN = "was interrupted before it began: its keeper process was killed, or was being upgraded"
_SENT_BY_HAND = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

JobCondition = Literal["unstarted", "suspended", "traceable", "vanished"]


class JobProcess:
    """One job as a device sees it. This starts the job's keeper, and steers it through the job's folder.

    Attributes:
        watching: True on a multi-worker job's devices other than the first on each machine. Those neither
            start nor steer the job.
    """

    def __init__(self, folder: JobFolder, assignment: RankAssignment | None = None) -> None:
        self._folder, self._multi_worker = folder, assignment is not None
        self.watching = bool(assignment and not assignment.leads)
        self._from_step = 0
        self.reports = StepReports(folder.steps)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._paused_at: float | None = None
        self._frozen = False  # True while the job stands still within a step, or before its first.
        self._stop = Stop.NO
        self._told = (False, Stop.NO)
        self._sample = JobSample()
        self._failure: Exit | None = None
        self._suspend_asked_at = math.inf
        self._orphans: Orphans | None = None  # This is set once the job's keeper has died.
        self._processes: dict[Process, psutil.Process] = {}

    def start(self, addresses: list[str], set_up: Callable[[], Setup]) -> None:
        """Start the job's keeper, or wake the job if it is parked. If that fails, the next poll says so.

        Args:
            addresses: The addresses of all of the job's devices.
            set_up: A function that adds the device's own files to the cleared folder, and returns the setup.
        """
        folder = self._folder
        if folder.parked.exists():  # If its keeper has died, the next poll ends it.
            folder.woken.write_text(json.dumps([self.reports.read(False).steps, None]))
            folder.leave.unlink(missing_ok=True)
            return
        try:
            folder.clear_last_segment()
            folder.write_control(0.0, 0.0, Stop.NO)
            folder.make_room_for_exit()
            setup = set_up()
            # The environment has the whole path, so `site`, which may import anything, is left out.
            keeper = [sys.executable, "-S", "-m", "tensorshare.runtime.keeper.main"]
            with folder.lock.open("w") as lock, folder.log.open("ab") as log:
                hold_lock(lock.fileno())  # The keeper inherits the lock.
                folder.device.write_text(" ".join(addresses))
                self._keeper = subprocess.Popen(
                    [*keeper, str(folder.path), str(protocol.PROTOCOL), json.dumps(setup)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=helper_environment(),
                    pass_fds=[lock.fileno(), *filter(None, [setup.booking])],
                    start_new_session=True,
                )
        except (OSError, ValueError, DeviceError) as error:
            self._failure = Exit(math.inf, None, f"could not start: {error}")

    def set_paused(self, paused: bool, now: float) -> None:
        """Pause the job, or let it go on. A pause is a lease, which each poll renews."""
        self._paused_at = now if paused else None
        self._steer(now)

    def hold_from(self, step: int, now: float) -> None:
        """Let each rank go on until it has taken `step` steps, when the job is paused."""
        self._from_step = step
        self._steer(now)

    def stop(self, now: float, abruptly: bool) -> None:
        """Have the keeper end the job: by SIGKILL if `abruptly`, or else by SIGTERM first."""
        self._stop = Stop.NOW if abruptly else Stop.GENTLY
        # A job is killed between two steps if it can be, not halfway through writing a checkpoint.
        self.set_paused(abruptly, now)

    def suspend(self, now: float) -> None:
        """Lift any pause, and request the job's suspension."""
        if self.watching:
            return
        self.set_paused(False, now)
        self._suspend_asked_at = now
        with contextlib.suppress(OSError):  # The next poll reports a full disk as a refusal.
            self._folder.leave.touch()
        self._nudge()

    def _steer(self, now: float) -> None:
        """Write the pause and the stop to the control file, and wake the keeper if it has to act."""
        if self.watching:
            return
        sample, paused_at = self._sample, self._paused_at
        if paused_at is not None and not self._stop and is_wanted(self._folder):
            paused_at = None  # A job that waits for this one's file might never make room for it.
        awake = paused_at is not None and not sample.standing_still
        # A job that is starting up, or validating, has no step boundary in sight.
        overdue = paused_at is not None and (not sample.steps or now > paused_at + PATIENCE_S)
        # A rank that stood still would leave a collective's timeout running in the others.
        among_ranks = (self._multi_worker or sample.ranks) and not self._stop
        at_once = awake and overdue and not (among_ranks or self._orphans)
        # An MPS client must not get SIGSTOP, so its hook holds it. To be ended, it has to finish its step.
        by_hook = at_once and _may_use_mps(self._folder)
        at_once = at_once and not (by_hook and self._stop)
        stop = Stop.NO if awake and not overdue else self._stop
        lease = 0.0 if paused_at is None else now + LEASE_S
        with contextlib.suppress(OSError):  # If the write fails, the lease lapses and the job runs on.
            self._folder.write_control(lease, lease if at_once else 0.0, stop, self._from_step)
        self._frozen = at_once and (not by_hook or hold(self._folder))
        if self._told != (at_once, stop):
            self._told = (at_once, stop)
            self._nudge()

    def _nudge(self) -> None:
        if keeper := self._keeper_pid():
            Process.of(keeper).send_signal(signal.SIGURG)  # This is harmless to a keeper that is starting.

    def _keeper_pid(self) -> int | None:
        if self._keeper is not None and self._keeper.poll() is None:
            return self._keeper.pid
        pid = _detached_keeper(self._folder)
        return pid if pid and _keeper_alive(self._folder) else None

    def poll(self, now: float, detailed: bool) -> JobSample:
        """Return the job's sample, and renew its pause if it has one. `detailed` adds when steps ended."""
        end = self._exit(now)  # The exit is read first, so that the last steps are read too.
        if self.watching:
            self.reports.read(False)
            return JobSample(exit=end)
        offer = self._folder.read_offer()
        sample = self.reports.read(detailed)._replace(
            suspend_method=self._suspend_method(now, offer),
            steps_before=offer.get("steps"),
            save_s=offer.get("save_s"),
        )
        self._sample = sample = self._since_waking(sample) if exists(self._folder.woken) else sample
        standing_still = sample.standing_still or self._frozen
        if self._paused_at is not None:
            self._steer(now)
        return sample._replace(standing_still=standing_still and end is None, exit=end)

    def _suspend_method(self, now: float, offer: Mapping[str, object]) -> SuspendMethod:
        folder = self._folder
        if self._orphans:
            return ""
        if now > self._suspend_asked_at + SUSPEND_WITHIN_S or (
            self._suspend_asked_at <= now and not folder.leave.exists()
        ):
            self._suspend_asked_at = self._suspend_asked_at if folder.leave.exists() else math.inf
            return ""
        return "checkpoint" if offer.get("open") else "" if offer else folder.read_suspend_method()

    def _since_waking(self, sample: JobSample) -> JobSample:
        """Limit a sample to the present segment of a job that has been parked and woken.

        Its processes have counted steps since they began. The segment begins with the first step seen in it.
        """
        before, first_at = json.loads(self._folder.woken.read_text())
        if first_at is None and sample.steps > before:
            before, first_at = sample.steps - 1, sample.step_at
            with contextlib.suppress(OSError):
                self._folder.woken.write_text(json.dumps([before, first_at]))
        step_at = first_at and sample.step_at
        return sample._replace(
            steps=sample.steps - before,
            first_step_at=first_at,
            step_at=step_at,
            step_ends=(),
            steps_before=before,
            total_steps=sample.total_steps and sample.total_steps - before,
        )

    def _exit(self, now: float) -> Exit | None:
        if self._failure:
            return self._failure
        if _parked(self._folder):
            return Exit(now, None, suspended="cuda-checkpoint")
        if (self._keeper is not None and self._keeper.poll() is None) or _keeper_alive(self._folder):
            return None
        if end := self._folder.read_exit():
            return end
        if self.watching:  # The job's first device stands in for the keeper, and tells how the job ended.
            return None if self._marked() else Exit(now, 0)
        if not exists(self._folder.journal):
            upgraded = protocol.installed() != protocol.PROTOCOL
            if self._keeper is None or -self._keeper.returncode in _SENT_BY_HAND or upgraded:
                return Exit(now, None, _NEVER_BEGAN, lost=True, never_began=True)
            return Exit(now, None, "could not start: its keeper process crashed, as its log shows")
        self._orphans = self._orphans or Orphans(self._folder, not _detached_keeper(self._folder))
        return self._orphans.poll(now, bool(self._stop))

    def processes(self, tree: ProcessTree) -> list[psutil.Process]:
        """List the job's processes: its keeper's descendants, or else those marked by their environment."""
        if not (keeper := self._keeper_pid()):
            return self._marked()
        known, self._processes = self._processes, {}
        for process in tree.descendants(keeper):
            with contextlib.suppress(psutil.Error):
                self._processes[process] = known.get(process) or psutil.Process(process.pid)
        return list(self._processes.values())

    def _marked(self) -> list[psutil.Process]:
        return marked_processes([self._folder])[0]


def end_parked(folder: JobFolder) -> None:
    """End a job that is suspended in memory, if it is, through its keeper or else in that one's place."""
    if folder.parked.exists():
        folder.write_control(0.0, 0.0, Stop.NOW)
        if not _keeper_alive(folder):
            Orphans(folder, may_run_on=False).kill()


def condition_of(folder: JobFolder) -> JobCondition:
    """Return the condition of a job that an earlier supervisor set out to start.

    A "traceable" job is still running, or has ended in a way that its folder may tell. A "vanished" one has
    left no exit, as when the machine restarted under it, and cannot be started afresh.
    """
    if _parked(folder) or ((end := folder.read_exit()) and end.suspended):
        return "suspended"
    if _keeper_alive(folder) or folder.read_exit() or marked_processes([folder])[0]:
        return "traceable"
    record = Journal(folder)
    if record.same_boot or (0 in record.rank_codes() and not record.read(journal.STOPPED)):
        return "traceable"
    return "unstarted" if folder.launch.exists() and not folder.journal.exists() else "vanished"


def _may_use_mps(folder: JobFolder) -> bool:
    return exists(folder.may_use_mps) or exists(folder.mps_server)


def _parked(folder: JobFolder) -> bool:
    return exists(folder.parked) and folder.leave.exists() and _keeper_alive(folder)


def _detached_keeper(folder: JobFolder) -> int | None:
    """Return the keeper's process id on a cluster's machine, where it is not its actor's child, or None."""
    try:
        return int(folder.lock.read_text())
    except (OSError, ValueError):
        return None


def _keeper_alive(folder: JobFolder) -> bool:
    """Tell whether the job's keeper is alive, which it is for as long as it holds its lock."""
    return control.is_held(folder.lock)
