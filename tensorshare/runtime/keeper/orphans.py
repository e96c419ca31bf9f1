"""What the supervisor does in the place of a keeper that has died."""

import contextlib
import signal
import threading
from collections.abc import Sequence

import psutil

from tensorshare.core.device import Exit
from tensorshare.core.records import SuspendMethod
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime.isolation.versions import settle
from tensorshare.runtime.keeper import journal
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import MAY_HAVE_FINISHED, Ending, JobFolder
from tensorshare.runtime.keeper.journal import Journal
from tensorshare.runtime.keeper.process_tree import Process, ProcessTree
from tensorshare.runtime.keeper.secrets import scrub_job, secrets_in
from tensorshare.runtime.keeper.verdict import LINGER_S, Verdict
from tensorshare.runtime.mps.guard import MpsGuard

VANISHED = "was interrupted: the machine restarted, or all of its processes were killed"
_UNKNOWN = Ending(
    None,
    f"lost its keeper process, which was killed, so its exit code is unknown. {MAY_HAVE_FINISHED}",
    lost=True,
    may_have_finished=True,
)
_ENDED_BY_US = Ending(
    None, "was interrupted: its keeper process was killed, and it could not go on without that", lost=True
)


class Orphans:
    """The processes of a job whose keeper has died. They run on, and the job keeps its slot until they end.

    Args:
        may_run_on: False on a cluster, where nothing would end the job if its machine were cut off.
    """

    def __init__(self, folder: JobFolder, may_run_on: bool) -> None:
        self._folder, self._journal = folder, Journal(folder)
        self._ranks = self._journal.processes(journal.STARTED)
        self._may_run_on = may_run_on and not folder.parked.exists()  # Only its keeper can wake a parked job.
        # A journal that the first release wrote is empty.
        _, argv, cwd = [*self._journal.read(journal.COMMAND), ("", [""], "/")][0]
        self._verdict = Verdict(folder, Command(argv, cwd))
        self._killer: threading.Thread | None = None
        self._outcome: Ending | None = None
        self._in_background = False  # True if the command has ended, and its work goes on.
        self._over_at: float | None = None  # This is when the command was first seen to have ended.
        self._secrets: list[bytes] | None = None

    def poll(self, now: float, stop: bool) -> Exit | None:
        """Do what the keeper would, and return the job's exit once all of its processes are gone."""
        folder, processes = self._folder, self.processes()
        if self._secrets is None and (env := next(filter(None, map(Process.environ, processes)), None)):
            self._secrets = secrets_in(env)
        folder.leave.unlink(missing_ok=True)
        if not folder.launch.exists():  # The job could not be started again, so it must not leave.
            folder.saved.unlink(missing_ok=True)
        signalled = self._journal.processes(journal.SIGNALLED)
        if not processes:
            return self._exit(now)
        if stop or not self._may_run_on or folder.saved.exists():
            self._end()
        elif signalled:  # The shell around these stays stopped, or it would go on to its next command.
            if not any(map(Process.is_alive, signalled)):
                self._end()
        elif not self._is_over():
            folder.mark_frozen(False)
            for process in processes:
                process.send_signal(signal.SIGCONT)
        elif self._over_at is None:
            self._over_at = now
        elif now > self._over_at + LINGER_S:
            self._in_background = not self._has_failed() and self._verdict.goes_on(self._over_at, processes)
            if not self._in_background:
                self._end()
        return None

    def processes(self) -> list[Process]:
        """List the job's ranks and their descendants, and all that have its mark in their environment."""
        tree, ranks = ProcessTree().refresh(), [rank for rank in self._ranks if rank.is_alive()]
        found = [*ranks, *(each for rank in ranks for each in tree.descendants(rank.pid))]
        found += (Process.of(each.pid) for each in marked_processes([self._folder])[0])
        return [process for process in dict.fromkeys(found) if process.is_alive()]

    def kill(self) -> None:
        """End the job's processes. Under MPS that can take seconds."""
        guard = MpsGuard(self._folder, self.processes, {})
        with guard.between_steps():
            guard.terminate()
            for process in self.processes():
                process.send_signal(signal.SIGKILL)

    def _is_over(self) -> bool:
        """Tell whether a rank has failed or all have ended, so that only what they left running remains."""
        gone = [not rank.is_alive() for rank in self._ranks]
        return any(gone) and (self._has_failed() or (all(gone) and not self._in_background))

    def _has_failed(self) -> bool:
        return self._was_killed() or any(self._journal.rank_codes())

    def _was_killed(self) -> bool:
        return any(script.killed and script.process in self._ranks for script in self._journal.scripts())

    def _end(self) -> None:
        if self._outcome is None:
            self._outcome = self._judge() if self._is_over() else _ENDED_BY_US
            self._journal.add(journal.JUDGED, *self._outcome)
        if not (self._killer and self._killer.is_alive()):
            self._killer = threading.Thread(target=self.kill)
            self._killer.start()

    def _judge(self) -> Ending:
        codes = self._journal.rank_codes()
        for values in self._journal.read(journal.JUDGED):
            return Ending(*values)
        if self._journal.read(journal.STOPPED):
            return _UNKNOWN if 0 in codes else _ENDED_BY_US
        if any(codes) or (codes and None not in codes):
            return self._verdict.of(next(filter(None, codes), 0))
        return Ending(None, VANISHED, lost=True) if self._was_killed() else _UNKNOWN

    def _exit(self, now: float) -> Exit:
        folder, method = self._folder, self._suspended_by()
        ending = Ending(None, suspended=method) if method else self._outcome or self._judge()
        ending = self._verdict.final(ending)
        folder.discard_scratch()
        # A recorded exit lets errors quote the log, so there is none unless its secrets could be masked.
        with contextlib.suppress(OSError):
            secrets = secrets_in(folder.read_launch().env) if self._secrets is None else self._secrets
            if ending.code != 0 and not ending.suspended:
                self._verdict.quote_errors()
            scrub_job(folder, secrets)
            folder.write_exit(now, *ending)
        settle(folder)
        return folder.exit_of(now, ending)

    def _suspended_by(self) -> SuspendMethod:
        folder = self._folder
        if not folder.launch.exists() or not (folder.saved.exists() or self._journal.read(journal.SIGNALLED)):
            return ""
        return "checkpoint" if folder.offer.exists() else "signal"


def marked_processes(folders: Sequence[JobFolder]) -> list[list[psutil.Process]]:
    """Find each job's processes by their environment, which works where the keeper is not our child."""
    marks = [
        (process, f"{folder}/")
        for process in (psutil.process_iter(["environ"]) if folders else ())
        if (folder := (process.info["environ"] or {}).get(FOLDER_VARIABLE))
    ]
    # The jobs that a meter times have their folders within its own.
    return [[p for p, mark in marks if mark.startswith(f"{folder.path}/")] for folder in folders]
