"""Counts a process's steps, reports them, and holds it between two of them while the job is paused."""

from __future__ import annotations

import atexit
import os
import struct
import sys
import time

from . import _tensorshare_cuda as cuda
from . import _tensorshare_files as files
from . import _tensorshare_ranks as ranks
from . import _tensorshare_remarks as remarks
from ._tensorshare_iterations import IterationCounter
from ._tensorshare_precedence import EXPLICIT, sources
from ._tensorshare_totals import progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A system call with cold caches costs more than all the rest of the hook, so quick steps share one.
# A process that ends through `os._exit` or a signal may leave its last steps unreported for that reason.
_REPORT_EVERY_S = 0.075
_PAUSE_POLL_S = 0.02
_LONGEST_LEAVING_S = 60
_NO_PATTERN = "its optimizers are called in no regular order"
_HIDDEN_GRAPH = "they are captured in a CUDA graph whose replays cannot be seen"

_job = files.this_job()


class Watcher:
    """The steps of this process.

    Attributes:
        after_step: In a job beside a service, the function that gives way to it.
        waited_s: In the dry run of a multi-worker job, the function that tells how long this rank has waited.
    """

    def __init__(self) -> None:
        self.after_step: Callable[[], None] | None = None
        self.waited_s: Callable[[], float | None] = lambda: None
        self.reset()

    def reset(self) -> None:
        """Start from no steps, as a forked process does."""
        self.steps = self._total = 0
        self._report = self._control = -1
        self._ends: list[float] = []  # These times at which steps ended have yet to be written.
        self._first_at = self._step_at = self._due_at = 0.0
        self._iterations, self._backlog = IterationCounter(), cuda.Backlog()
        self._rank, self._ranks = 0, 1

    def count(self, source: int, steps: int = 1, span_s: float = 0.0, call: Any = None) -> None:
        """Add the steps that a source has shown, if that source counts. The job may be paused here.

        Args:
            source: One of those in _tensorshare_precedence.py.
            steps: There are several if some are only now known to have been steps.
            span_s: The time from the first of them to the last. It matters only for the very first steps.
            call: For an optimizer, the arguments of `IterationCounter.add`, which gives the steps instead.
        """
        if cuda.cards.captured is not None:
            cuda.cards.captured.append((source, steps, call))  # Nothing runs until the graph is replayed.
        elif cuda.cards.capturing():
            remarks.remark(remarks.UNCOUNTABLE, _HIDDEN_GRAPH)
        else:
            self._add(self._accepted(source, steps, call), span_s)

    def count_replay(self, captured: list[Any]) -> None:
        """Add the steps that were shown while a CUDA graph was captured."""
        self._add(sum(self._accepted(*each) for each in captured), 0.0)

    def _accepted(self, source: int, steps: int, call: Any) -> int:
        if source == EXPLICIT and sources.strongest < EXPLICIT and self.steps:
            steps = 0  # A weaker source has counted the step that the first `ts.step()` marks.
        if not sources.counts(source):
            return 0
        if call is not None:
            steps = self._iterations.add(*call)
            if not self._iterations.trustworthy:
                remarks.remark(remarks.UNCOUNTABLE, _NO_PATTERN)
        return steps

    def _add(self, count: int, span_s: float) -> None:
        if not count:
            return
        self._backlog.keep_up(behind=1)  # The count then stays near the GPU, which is never left idle.
        now = time.monotonic()
        each_s = (now - self._step_at) / count if self.steps else span_s / max(1, count - 1)
        self._first_at = self._first_at or now - span_s
        for later in range(count - 1, max(-1, self.steps + count - 1 - files.TIMED_STEPS), -1):
            self._ends.append(now - later * each_s)
        self.steps, self._step_at = self.steps + count, now
        progress.on_step(self.steps)
        if now >= self._due_at or self._ranks > 1:  # Ranks must be able to stop at the very same step.
            self._due_at = now + _REPORT_EVERY_S
            with remarks.ignoring(OSError, struct.error):
                self._report_and_wait()
        if self.after_step is not None:
            self.after_step()

    def _report_and_wait(self) -> None:
        if self._control < 0:
            self._control = os.open(_job.control, os.O_RDONLY)
        if self._report < 0:
            path = os.path.join(_job.steps, str(os.getpid()))
            self._report = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            self._rank, self._ranks = ranks.join()
        if self._paused():
            self._backlog.drain()
            self.publish(asleep=True)
            while self._paused():
                time.sleep(_PAUSE_POLL_S)
        self.publish()

    def _paused(self) -> bool:
        until, _, _, from_step = files.CONTROL.unpack(os.pread(self._control, files.CONTROL.size, 0))
        return bool(until > time.monotonic() and self.steps >= from_step)

    def publish(self, asleep: bool = False) -> None:
        """Write this process's report, and the ends of the steps that are new since the last one."""
        if self._report < 0:
            return
        with remarks.ignoring(OSError):
            if self._ends:
                written = min(self.steps, files.TIMED_STEPS) - len(self._ends)
                offset = files.REPORT.size + files.STEP_END.size * written
                os.pwrite(self._report, b"".join(map(files.STEP_END.pack, self._ends)), offset)
                self._ends = []
            waited_s = self.waited_s()
            state = (self.steps, self._first_at, self._step_at, asleep, cuda.cards.peak_mib)
            place = (self._rank, self._ranks, -1.0 if waited_s is None else waited_s)
            os.pwrite(self._report, files.REPORT.pack(*state, *place), 0)
            total = min(progress.total() or 0, sys.maxsize)
            if total != self._total:
                os.pwrite(self._report, files.TOTAL.pack(total), files.TOTAL_AT)
                self._total = total


watcher = Watcher()


@remarks.harmless
def explicit_step() -> None:
    """Count a step that the script has marked with `ts.step()`."""
    if _job.path:
        watcher.count(EXPLICIT)


def leave(mark: str) -> None:
    """Have the keeper end the whole job, by making the file `mark`.

    If only this process exited, the rest of a shell command would go on. The call returns only if the mark is
    withdrawn, as when the job has lost its keeper and could not be started again.
    """
    withdrawn = False
    try:
        watcher.publish()
        open(mark, "w").close()
        give_up_at = time.monotonic() + _LONGEST_LEAVING_S
        while not withdrawn and time.monotonic() < give_up_at:
            time.sleep(5 * _PAUSE_POLL_S)
            withdrawn = not os.path.exists(mark)
    finally:
        if not withdrawn:
            os._exit(1)


@remarks.harmless
def _report_at_exit() -> None:
    if "torch" in sys.modules:
        remarks.harmless(cuda.cards.survey)()  # A script with no steps has used a card all the same.
    watcher.publish()


def _forget_parent() -> None:
    cuda.cards = cuda.Cards()
    progress.reset()
    watcher.reset()


if _job.path:
    atexit.register(_report_at_exit)
    os.register_at_fork(after_in_child=_forget_parent)
    if os.path.exists(_job.may_use_mps) or "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        from ._tensorshare_holding import Holder

        with remarks.ignoring(OSError, ValueError):  # The job can then be paused only between steps.
            Holder(_job)
