"""Counts a script's steps, and holds it between two of them when asked.

This runs in the job's own Python (3.7 or later), so it uses the standard library alone. It talks
through files in the job's folder, with times from the machine-wide monotonic clock:

- `control`, which the supervisor writes. A pause is a lease: it ends unless it is renewed.
- `steps/<pid>`, one for each process that takes steps: a `REPORT`, then when each early step ended, and
  at `TOTAL_AT` the steps that the process will take in all, if it has ever known that.
- `scripts/<pid>`, for how a script has ended. See _tensorshare_ending.py.
- `remarks`, for all else that the hook notices.

Optimizers and `ts.step()` are watched here. For the other sources of steps, see _tensorshare_precedence.py.

Every way into the hook is wrapped in `harmless`, so that no error of ours reaches the script.
"""

from __future__ import annotations

import atexit
import os
import struct
import sys
import time
from importlib import import_module
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_backward as backward
    from . import _tensorshare_bars as bars
    from . import _tensorshare_cuda as cuda
    from . import _tensorshare_edits as edits
    from . import _tensorshare_ending as ending
    from . import _tensorshare_iterations as iterations
    from . import _tensorshare_keras as keras
    from . import _tensorshare_patching as patching
    from . import _tensorshare_precedence as precedence
    from . import _tensorshare_remarks as remarks
    from . import _tensorshare_stamps as stamps
    from . import _tensorshare_timeouts as timeouts
    from . import _tensorshare_totals as totals
else:
    import _tensorshare_backward as backward
    import _tensorshare_bars as bars
    import _tensorshare_cuda as cuda
    import _tensorshare_edits as edits
    import _tensorshare_ending as ending
    import _tensorshare_iterations as iterations
    import _tensorshare_keras as keras
    import _tensorshare_patching as patching
    import _tensorshare_precedence as precedence
    import _tensorshare_remarks as remarks
    import _tensorshare_stamps as stamps
    import _tensorshare_timeouts as timeouts
    import _tensorshare_totals as totals
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

FOLDER_VARIABLE = remarks.FOLDER_VARIABLE
SUSPEND_VARIABLE = "TENSORSHARE_SUSPEND"
ROLE_VARIABLE = "TENSORSHARE_STARTED_AS"  # In a multi-worker job, its value is "rank" or "launcher".
CORES_VARIABLE = "TENSORSHARE_CORES"  # It lists the cores that stand in for the job's GPUs on this machine.
AT_CHECKPOINT = "spared"  # This file is made when a dry run must end so as not to touch a checkpoint.
# These name the entries of the job's folder through which it is suspended. See checkpoint.py.
LEAVE, OFFER, SAVED, CHECKPOINTS = "leave", "offer", "saved", "checkpoints"
BESIDE = "beside"  # This file exists if the job is to give way to a service. See _tensorshare_yielding.py.
# The control file holds: until when to sleep between steps, until when to be stopped by signal, the stop
# mode, and the first step after which to sleep.
CONTROL = struct.Struct("<ddqq")
# A report holds: the steps taken, when the first and the latest ended, whether the process is asleep, its GPU
# memory in MiB (0 if unknown), its rank, the number of ranks, and the seconds waited for them (-1 if
# untimed).
REPORT = struct.Struct("<qdd?dqqd")
STEP_END = struct.Struct("<d")
TIMED_STEPS = 50_000  # Only this many steps have their ends recorded, which is enough for a profile.
TOTAL = struct.Struct("<q")  # It is 0 for a total that has been withdrawn.
TOTAL_AT = REPORT.size + STEP_END.size * TIMED_STEPS
# A system call with cold caches costs more than all the rest of the hook, so quick steps share one.
_REPORT_EVERY_S = 0.075
_PAUSE_POLL_S = 0.02
_NO_PATTERN = "its optimizers are called in no regular order"
_HIDDEN_GRAPH = "they are captured in a CUDA graph whose replays cannot be seen"


class _Watcher:
    """Counts this process's steps, reports them, and sleeps between two while the job is paused."""

    def __init__(self) -> None:
        self.folder = os.environ.get(FOLDER_VARIABLE)
        self.report = self.control = -1
        self.steps = self.total = 0
        self.ends: list[float] = []  # These times at which steps ended have yet to be written.
        self.first_at = self.step_at = self.due_at = 0.0
        self.explicit = False  # True once the script has called `ts.step()`.
        self.inside = False  # True during an optimizer's step.
        self.calls = 0
        self.counter, self.backlog = iterations.IterationCounter(), cuda.Backlog()
        self.rank, self.ranks = 0, 1

    def on_call(self, call: Any) -> None:
        """Take note of an optimizer's call, as its kind and a weak reference, or else of a step's source."""
        if self.folder is None:
            return
        if cuda.cards.captured is not None:
            cuda.cards.captured.append(call)  # Nothing runs until the graph is replayed.
        elif cuda.cards.capturing():
            remarks.remark(remarks.UNCOUNTABLE, _HIDDEN_GRAPH)
        else:
            self.step(self.iterations_in(call))

    def iterations_in(self, call: Any) -> int:
        """Return how many iterations a call adds. Once `ts.step()` has been called, optimizers add none."""
        source = call if type(call) is int else precedence.OPTIMIZER
        precedence.sources.on_step(source)
        if source < precedence.OPTIMIZER:
            return int(source == precedence.sources.strongest)
        if source == precedence.EXPLICIT:
            counted_already, self.explicit = not self.explicit and self.steps > 0, True
            return 0 if counted_already else 1
        if self.explicit:
            return 0
        count = self.counter.add(*call)
        if not self.counter.trustworthy:
            remarks.remark(remarks.UNCOUNTABLE, _NO_PATTERN)
        return count

    def step(self, count: int, span_s: float = 0.0) -> None:
        """Add the steps that have just ended. There are several if some are only now known to be steps.

        `span_s` is the time from the first of them to the last, which matters only for the very first steps.
        """
        if not count:
            return
        _wait_for_previous_step(self.backlog)
        now = time.monotonic()
        each_s = (now - self.step_at) / count if self.steps else span_s / max(1, count - 1)
        self.first_at = self.first_at or now - span_s
        for later in range(count - 1, max(-1, self.steps + count - 1 - TIMED_STEPS), -1):
            self.ends.append(now - later * each_s)
        self.steps, self.step_at = self.steps + count, now
        totals.progress.on_step(self.steps)
        if now >= self.due_at or self.ranks > 1:  # Ranks must be able to stop at the very same step.
            self.due_at = now + _REPORT_EVERY_S
            try:
                self._report_and_wait(self.folder or "")
            except (OSError, struct.error) as error:  # A full disk or a deleted lab is no fault of the hook.
                if remarks.from_signal_handler(error):
                    raise
        if _yielder is not None:
            _yielder.after_step()

    def _report_and_wait(self, folder: str) -> None:
        if self.control < 0:
            self.control = os.open(os.path.join(folder, "control"), os.O_RDONLY)
        if self.report < 0:
            path = os.path.join(folder, "steps", str(os.getpid()))
            self.report = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            self._find_rank()
            edits.check()
        if self._paused():
            _drain(self.backlog)
            self.publish(True)
            while self._paused():
                time.sleep(_PAUSE_POLL_S)
        self.publish(False)

    def _find_rank(self) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        if hasattr(distributed, "is_initialized") and distributed.is_initialized():
            self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
            if "LOCAL_RANK" not in os.environ:  # The script spawned this rank itself.
                _pin_to_core(self.rank)
            backends = getattr(distributed, "get_backend_config", distributed.get_backend)()
            if cuda.cards.indices and "nccl" in str(backends):
                remarks.remark(remarks.NCCL)
        elif ROLE_VARIABLE in os.environ:
            self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def publish(self, asleep: bool) -> None:
        """Write this process's report, and the ends of the steps that are new since the last one."""
        if self.ends:
            offset = REPORT.size + STEP_END.size * (min(self.steps, TIMED_STEPS) - len(self.ends))
            os.pwrite(self.report, b"".join(map(STEP_END.pack, self.ends)), offset)
            self.ends = []
        waited_s = _waits and _waits.seconds()
        place = (self.rank, self.ranks, -1.0 if waited_s is None else waited_s)
        report = REPORT.pack(self.steps, self.first_at, self.step_at, asleep, cuda.cards.peak_mib, *place)
        os.pwrite(self.report, report, 0)
        total = min(totals.progress.total() or 0, sys.maxsize)
        if total != self.total:
            os.pwrite(self.report, TOTAL.pack(total), TOTAL_AT)
            self.total = total

    def _paused(self) -> bool:
        until, _, _, from_step = CONTROL.unpack(os.pread(self.control, CONTROL.size, 0))
        return bool(until > time.monotonic() and self.steps >= from_step)


@remarks.harmless
def _wait_for_previous_step(backlog: cuda.Backlog) -> None:
    """Wait for the step before this one. The count then stays near the GPU, which is never left idle."""
    backlog.mark()
    backlog.wait(keep=1)


@remarks.harmless
def _drain(backlog: cuda.Backlog) -> None:
    """Wait for all queued work. Most of the wait is spent asleep, and the rest is for other streams."""
    backlog.wait(keep=0)
    cuda.cards.synchronize()


_watcher = _Watcher()
_yielder: Any = None  # This is set only in a job beside a service.
_waits: Any = None  # This is set only in the dry run of a multi-worker job.


def _reset_after_fork() -> None:
    global _watcher
    _watcher = _Watcher()
    totals.reset()
    bars.reset()


@remarks.harmless
def _publish(asleep: bool = False) -> None:
    try:
        if _watcher.report >= 0:
            _watcher.publish(asleep)
    except OSError:
        pass


@atexit.register
@remarks.harmless
def _report_at_exit() -> None:
    if _watcher.folder is not None and "torch" in sys.modules:
        remarks.harmless(cuda.cards.survey)()  # A script with no steps has used a card all the same.
    bars.on_exit()
    _publish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def steps_taken() -> int:
    """Return how many steps this process has taken."""
    return _watcher.steps


@remarks.harmless
def explicit_step() -> None:
    """Count a step that the script has marked with `ts.step()`, and sleep if the job is paused."""
    _watcher.on_call(precedence.EXPLICIT)


def _add_steps(source: int, steps: int, span_s: float) -> None:
    if steps == 1:
        _watcher.on_call(source)  # It may be captured in a CUDA graph.
    else:
        _watcher.step(steps, span_s)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _watcher.inside = True


@remarks.harmless
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    # A subclass that calls `super().step()` fires the hooks twice, nested.
    if _watcher.inside:
        _watcher.inside = False
        _watcher.calls += 1
        if not _watcher.explicit:
            weak = sys.modules["weakref"].ref(optimizer)  # torch has imported that module.
            _watcher.on_call((iterations.kind_of_call(optimizer), weak))


def _watch_optimizers(module: Any) -> None:
    if hasattr(module, "register_optimizer_step_post_hook"):  # Torch has these hooks from 2.0.
        module.register_optimizer_step_pre_hook(patching.never_compiled(_before_step))
        module.register_optimizer_step_post_hook(patching.never_compiled(_after_step))


def _watch_scaler(module: Any) -> None:
    """Count an iteration even when mixed precision skips the optimizer after an overflow."""
    step = module.GradScaler.step

    def step_or_count(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        calls = _watcher.calls
        result = step(self, optimizer, *args, **kwargs)
        if _watcher.calls == calls:
            _watcher.inside = True
            _after_step(optimizer, args, kwargs)
        return result

    module.GradScaler.step = step_or_count


def _watch_graphs(module: Any) -> None:
    """Have each replay of a CUDA graph count the captured calls, since a replay fires no optimizer hook."""
    graph = module.CUDAGraph
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin(self, *args, **kwargs)
        cuda.cards.captured = self._tensorshare_calls = []
        return result

    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        cuda.cards.captured = None
        return end(self, *args, **kwargs)

    def replay_and_count(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = replay(self, *args, **kwargs)
        _count_replay(getattr(self, "_tensorshare_calls", ()))
        return result

    graph.capture_begin, graph.capture_end, graph.replay = capture_begin, capture_end, replay_and_count


@remarks.harmless
def _count_replay(calls: Any) -> None:
    if calls and cuda.cards.captured is None:
        _watcher.step(sum(map(_watcher.iterations_in, calls)))


def leave(mark: str = AT_CHECKPOINT) -> None:
    """Have the keeper end the whole job, by making the file `mark` in its folder.

    If only this process exited, the rest of a shell command would go on. The call returns only if the mark is
    taken away, as when the job has lost its keeper and could not be started again.
    """
    _publish()
    path, withdrawn = os.path.join(_watcher.folder or "", mark), False
    try:
        open(path, "w").close()
        give_up_at = time.monotonic() + 60
        while not withdrawn and time.monotonic() < give_up_at:
            time.sleep(5 * _PAUSE_POLL_S)
            withdrawn = mark == SAVED and not os.path.exists(path)
    finally:
        if not withdrawn:
            os._exit(1)


class _PatchingFinder:
    """An import hook that patches libraries as the script imports them, so no other process pays."""

    busy = False

    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.changes or self.busy:
            return None
        self.busy = True
        try:
            spec = find_spec(name)
        finally:
            self.busy = False
        loader: Any = spec and spec.loader
        if loader is None:
            return None
        load = loader.exec_module

        def load_and_change(module: Any) -> None:
            load(module)
            if module.__name__ == name:  # The modules of a zip file share one loader.
                remarks.harmless(self.changes[name])(module)

        loader.exec_module = load_and_change
        return spec


def _install_yielder(folder: str) -> None:
    global _yielder
    try:
        _yielder = import_module("_tensorshare_yielding").Yielder(folder, _publish)
    except OSError:
        return  # The job cannot be throttled, but it can still be paused.
    sys.meta_path.insert(0, _yielder)


@remarks.harmless
def _pin_to_core(local_rank: int) -> None:
    cores = [int(core) for core in os.environ.get(CORES_VARIABLE, "").split(",") if core]
    if local_rank < len(cores):
        os.sched_setaffinity(0, {cores[local_rank]})


def _set_up_multi_worker() -> dict[str, Any]:
    """Prepare a process of a multi-worker job, and return the patches that it needs by module name."""
    global _waits
    ranks, changes = import_module("_tensorshare_ranks"), {}
    if "LOCAL_RANK" in os.environ:
        _pin_to_core(int(os.environ["LOCAL_RANK"]))
    if os.environ[ROLE_VARIABLE] == "rank":
        changes["torch.distributed.launcher.api"] = ranks.refuse_launcher
    elif os.environ.get("PET_NNODES", "1") != "1":
        changes["torch.distributed.launcher.api"] = ranks.direct_launcher
    if os.environ.get("TENSORSHARE_PROFILING"):
        _waits = ranks.Waits()
        changes.update(
            {"torch.distributed": _waits.watch_collectives, "torch.autograd": _waits.watch_backward}
        )
        changes["torch.nn.parallel.distributed"] = ranks.watch_ddp
    return changes


@remarks.harmless
def install() -> None:
    """Arrange for the sources of steps to be watched once imported. Outside a job this does nothing."""
    if _watcher.folder is None:
        return
    remarks.harmless(ending.install)(_watcher.folder)
    atexit.register(edits.check)
    time.strftime = stamps.Stamper(_watcher.folder)
    if os.path.exists(os.path.join(_watcher.folder, BESIDE)):
        _install_yielder(_watcher.folder)
    precedence.sources.add_steps, totals.on_move = _add_steps, bars.on_move
    changes: dict[str, Any] = {
        "torch.optim.optimizer": _watch_optimizers,
        "torch.amp.grad_scaler": _watch_scaler,
        "torch.cuda": cuda.watch_start,
        "torch.cuda.graphs": _watch_graphs,
        **backward.CHANGES,
        **keras.CHANGES,
        **bars.CHANGES,
        **totals.CHANGES,
        **timeouts.changes(_watcher.folder),
    }
    if ROLE_VARIABLE in os.environ:
        changes.update(_set_up_multi_worker())
    # Audit hooks exist from Python 3.8.
    if os.environ.get("TENSORSHARE_PROFILING") and hasattr(sys, "addaudithook"):
        shield = import_module("_tensorshare_dry_run").Shield(lambda: _watcher.steps > 0, leave)
        sys.addaudithook(remarks.harmless(shield.audit))
        changes["torch.serialization"] = shield.patch
    sys.meta_path.insert(0, _PatchingFinder(changes))
