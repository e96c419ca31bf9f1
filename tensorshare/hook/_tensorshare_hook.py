"""Counts a script's steps, and holds it between two of them when asked.

This runs in the job's own Python (3.7 or later), so it uses the standard library alone. It talks
through files in the job's folder, with times from the machine-wide monotonic clock:

- `control`, which the supervisor writes. A pause is a lease: it ends unless it is renewed.
- `steps/<pid>`, one for each process that takes steps: a `REPORT`, then when each early step ended.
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
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

FOLDER_VARIABLE = "TENSORSHARE_JOB_DIR"
CAP_VARIABLE = "TENSORSHARE_MEMORY_CAP_MIB"
SUSPEND_VARIABLE = "TENSORSHARE_SUSPEND"
ROLE_VARIABLE = "TENSORSHARE_STARTED_AS"  # in a job of several workers: "rank" or "launcher"
CORES_VARIABLE = "TENSORSHARE_CORES"  # that stand in for its GPUs on this machine
SPARED = "spared"  # made when a dry run must end to spare a checkpoint
LEAVE, OFFER, SAVED, CHECKPOINTS = "leave", "offer", "saved", "checkpoints"  # see checkpoint.py
BESIDE = "beside"  # there if the job is to give way to a service: see _tensorshare_yielding.py
# Sleep between steps until, be stopped by signal until, stop mode, the first step after which to sleep.
CONTROL = struct.Struct("<ddqq")
# Steps, first step at, latest step at, asleep, GPU MiB (0: unknown), rank, ranks, seconds waited (or -1).
REPORT = struct.Struct("<qdd?dqqd")
STEP_END = struct.Struct("<d")
TIMED_STEPS = 50_000  # enough for a profile
# A system call with cold caches costs more than all the rest of the hook, so quick steps share one.
_REPORT_EVERY_S = 0.075
_NAP_S = 0.02
# An optimizer takes over the count after this many steps in which the counted one took none.
_TAKEOVER_STEPS = 50


class _Watcher:
    def __init__(self) -> None:
        self.folder = os.environ.get(FOLDER_VARIABLE)
        self.report = self.control = -1
        self.steps = 0
        self.ends: list[float] = []  # not yet written
        self.first_at = self.step_at = self.due_at = self.memory_at = self.memory_mib = 0.0
        self.explicit = False
        self.inside = False
        self.leader: Any = None
        self.missed = self.calls = 0
        self.in_flight: Any = None
        self.rank, self.ranks = 0, 1

    def counts(self, optimizer: Any) -> bool:
        """Whether this optimizer's step is an iteration. With several, as in a GAN, only the first's are."""
        leader = self.leader and self.leader()
        if leader is not optimizer:
            self.missed += 1
            if leader is not None and self.missed < _TAKEOVER_STEPS:
                return False
            import weakref

            self.leader = weakref.ref(optimizer)
        self.missed = 0
        return True

    def step(self) -> None:
        if self.folder is None:
            return
        cuda = sys.modules.get("torch.cuda")
        if cuda is not None and not (hasattr(cuda, "is_initialized") and cuda.is_initialized()):
            cuda = None
        if cuda is not None:
            if cuda.is_current_stream_capturing():
                return  # nothing runs while a CUDA graph is recorded, and waiting would break it
            self._follow(cuda)
        self.step_at = now = time.monotonic()
        self.steps += 1
        if self.steps <= TIMED_STEPS:
            self.ends.append(now)
        if now >= self.due_at or self.ranks > 1:  # ranks must be able to stop at the very same step
            self.due_at = now + _REPORT_EVERY_S
            try:
                self._report_and_wait(self.folder, cuda)
            except (OSError, struct.error):
                pass  # a full disk or a deleted lab must not end the training
        if _yielder is not None:
            _yielder.after_step()

    def _follow(self, cuda: Any) -> None:
        # Kernels run later than they are queued. Waiting for the step before this one keeps the count
        # within a step of the GPU, and unlike a full synchronise it never leaves the GPU without work.
        previous, self.in_flight = self.in_flight, cuda.Event()
        self.in_flight.record()
        if previous is not None:
            previous.synchronize()

    def _report_and_wait(self, folder: str, cuda: Any) -> None:
        if self.control < 0:
            self.control = os.open(os.path.join(folder, "control"), os.O_RDONLY)
        if self.report < 0:
            path = os.path.join(folder, "steps", str(os.getpid()))
            self.report = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            self.first_at = self.step_at
            self._find_rank()
        if cuda is not None and self.step_at > self.memory_at + 1.0:
            self.memory_at = self.step_at
            self.memory_mib = max(self.memory_mib, cuda.max_memory_reserved() / 2**20)
        if self._paused():
            if cuda is not None:
                cuda.synchronize()
            self.publish(True)
            while self._paused():
                time.sleep(_NAP_S)
        self.publish(False)

    def _find_rank(self) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        if hasattr(distributed, "is_initialized") and distributed.is_initialized():
            self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
            if "LOCAL_RANK" not in os.environ:  # the script spawned it
                _take_core(self.rank)
        elif ROLE_VARIABLE in os.environ:
            self.rank, self.ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def publish(self, asleep: bool) -> None:
        if self.ends:
            offset = REPORT.size + STEP_END.size * (min(self.steps, TIMED_STEPS) - len(self.ends))
            os.pwrite(self.report, b"".join(map(STEP_END.pack, self.ends)), offset)
            self.ends = []
        place = (self.rank, self.ranks, -1.0 if _waits is None else _waits.seconds())
        report = REPORT.pack(self.steps, self.first_at, self.step_at, asleep, self.memory_mib, *place)
        os.pwrite(self.report, report, 0)

    def _paused(self) -> bool:
        until, _, _, from_step = CONTROL.unpack(os.pread(self.control, CONTROL.size, 0))
        return bool(until > time.monotonic() and self.steps >= from_step)


_watcher = _Watcher()
_yielder: Any = None  # only beside a service
_waits: Any = None  # only in the dry run of a job of several workers


def _forget() -> None:
    global _watcher
    _watcher = _Watcher()


@atexit.register
def _report_last_steps(asleep: bool = False) -> None:
    try:
        if _watcher.report >= 0:
            _watcher.publish(asleep)
    except OSError:
        pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def steps_taken() -> int:
    return _watcher.steps


def explicit_step() -> None:
    counted_already = not _watcher.explicit and _watcher.steps > 0
    _watcher.explicit = True
    if not counted_already:
        _watcher.step()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    _watcher.inside = True


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    # A subclass that calls `super().step()` fires the hooks twice, nested.
    if _watcher.inside:
        _watcher.inside = False
        _watcher.calls += 1
        if not _watcher.explicit and _watcher.counts(optimizer):
            _watcher.step()


def _never_compiled(hook: Any) -> Any:
    """Under `torch.compile`, run the hook as plain Python: tracing it would recompile on every step."""
    torch = sys.modules["torch"]
    if not hasattr(torch, "_disable_dynamo"):
        return hook
    plain = torch._disable_dynamo(hook)

    def run(optimizer: Any, args: Any, kwargs: Any) -> None:
        # Switching the compiler off and on costs more than the hook, so do it only where it is needed.
        compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
        (plain if compiling is None or compiling() else hook)(optimizer, args, kwargs)

    return run


def _watch_optimizers(module: Any) -> None:
    if hasattr(module, "register_optimizer_step_post_hook"):  # from torch 2.0
        module.register_optimizer_step_pre_hook(_never_compiled(_before_step))
        module.register_optimizer_step_post_hook(_never_compiled(_after_step))


def _watch_scaler(module: Any) -> None:
    """Mixed precision skips the optimizer after an overflow. That was an iteration all the same."""
    step = module.GradScaler.step

    def step_or_count(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        calls = _watcher.calls
        result = step(self, optimizer, *args, **kwargs)
        if _watcher.calls == calls:
            _watcher.inside = True
            _after_step(optimizer, args, kwargs)
        return result

    module.GradScaler.step = step_or_count


def _cap_memory(cuda: Any) -> None:
    """Deferred until the script itself starts CUDA, or it could no longer fork workers that use it."""

    def cap() -> None:
        for device in range(cuda.device_count() if ROLE_VARIABLE in os.environ else 1):
            total_mib = cuda.get_device_properties(device).total_memory / 2**20
            cuda.set_per_process_memory_fraction(
                min(1.0, float(os.environ[CAP_VARIABLE]) / total_mib), device
            )

    cuda._lazy_call(cap)


def leave(mark: str = SPARED) -> None:
    """Have the keeper end the whole job: were only this process to exit, a shell line would go on."""
    _report_last_steps()
    try:
        open(os.path.join(_watcher.folder or "", mark), "w").close()
        time.sleep(60)
    finally:
        os._exit(1)


class _TorchFinder:
    """Changes parts of torch as the script itself imports them, so that no other process pays for it."""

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
            self.changes[name](module)

        loader.exec_module = load_and_change
        return spec


def _give_way(folder: str) -> None:
    global _yielder
    try:
        _yielder = import_module("_tensorshare_yielding").Yielder(folder, _report_last_steps)
    except OSError:
        return  # the job can still be paused
    sys.meta_path.insert(0, _yielder)


def _take_core(local_rank: int) -> None:
    cores = [int(core) for core in os.environ.get(CORES_VARIABLE, "").split(",") if core]
    if local_rank < len(cores):
        os.sched_setaffinity(0, {cores[local_rank]})


def _among_ranks() -> dict[str, Any]:
    global _waits
    ranks, changes = import_module("_tensorshare_ranks"), {}
    if "LOCAL_RANK" in os.environ:
        _take_core(int(os.environ["LOCAL_RANK"]))
    if os.environ[ROLE_VARIABLE] == "rank":
        changes["torch.distributed.launcher.api"] = ranks.refuse_launcher
    elif os.environ.get("PET_NNODES", "1") != "1":
        changes["torch.distributed.launcher.api"] = ranks.direct_launcher
    if os.environ.get("TENSORSHARE_PROFILING"):
        _waits = ranks.Waits()
        changes.update(
            {"torch.distributed": _waits.watch_collectives, "torch.autograd": _waits.watch_backward}
        )
    return changes


def install() -> None:
    if _watcher.folder is None:
        return
    if os.path.exists(os.path.join(_watcher.folder, BESIDE)):
        _give_way(_watcher.folder)
    changes: dict[str, Any] = {
        "torch.optim.optimizer": _watch_optimizers,
        "torch.amp.grad_scaler": _watch_scaler,
    }
    if ROLE_VARIABLE in os.environ:
        changes.update(_among_ranks())
    if os.environ.get(CAP_VARIABLE):
        changes["torch.cuda"] = _cap_memory
    if os.environ.get("TENSORSHARE_PROFILING") and hasattr(sys, "addaudithook"):  # from Python 3.8
        shield = import_module("_tensorshare_dry_run").Shield(lambda: _watcher.steps > 0, leave)
        sys.addaudithook(shield.audit)
        changes["torch.serialization"] = shield.patch
    sys.meta_path.insert(0, _TorchFinder(changes))
