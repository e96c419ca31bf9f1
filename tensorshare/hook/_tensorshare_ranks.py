"""The hook's part in a multi-worker job: it steers torchrun, and times waits. Standard library only."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_cuda as cuda
    from . import _tensorshare_remarks as remarks
else:
    import _tensorshare_cuda as cuda
    import _tensorshare_remarks as remarks
if TYPE_CHECKING:
    from typing import Any

_BLOCKING = (
    *("all_reduce", "reduce", "broadcast", "barrier", "send", "recv", "gather", "scatter"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single"),
)
_NESTED = (
    "tensorshare: this job's command was started once for each worker, but it starts ranks of its own. "
    "Give the job spawns=True."
)


def refuse_launcher(api: Any) -> None:
    """Make torch's launcher exit with advice, in a command that was already started once for each worker."""
    api.LaunchConfig.__post_init__ = lambda config: sys.exit(_NESTED)


def direct_launcher(api: Any) -> None:
    """Override torchrun's settings with the supervisor's, for a job on several machines.

    The command's own flags cannot know how many ranks each machine has, or where the ranks meet.
    """
    check, env = api.LaunchConfig.__post_init__, os.environ

    def configure(config: Any) -> None:
        check(config)
        config.min_nodes = config.max_nodes = int(env["PET_NNODES"])
        config.nproc_per_node = int(env["PET_NPROC_PER_NODE"])
        config.rdzv_backend, config.run_id = "static", "tensorshare"
        config.rdzv_endpoint = f"{env['PET_MASTER_ADDR']}:{env['PET_MASTER_PORT']}"
        config.rdzv_configs["rank"] = int(env["PET_NODE_RANK"])

    api.LaunchConfig.__post_init__ = configure


def watch_ddp(distributed: Any) -> None:
    """Have `DistributedDataParallel` make a remark, so that a profile knows what its ranks wait for."""
    wrap = distributed.DistributedDataParallel.__init__

    @functools.wraps(wrap)
    def init(*args: Any, **kwargs: Any) -> None:
        remarks.remark(remarks.DDP)
        wrap(*args, **kwargs)

    distributed.DistributedDataParallel.__init__ = init


class Waits:
    """Times a rank's waits for the others: in collectives, and for its gradients after a backward pass.

    Communication that overlaps with computing is not counted. Only a dry run is timed.
    """

    def __init__(self) -> None:
        self._seconds, self._inside = 0.0, False
        self._queued: deque[Any] = deque()  # Each item is a card, and the events at both ends of a wait.
        os.register_at_fork(after_in_child=self._queued.clear)

    @remarks.harmless
    def seconds(self) -> float:
        """Return the total time waited. A wait on a GPU counts only once the GPU has passed its end."""
        while self._queued and self._queued[0][2].query():
            index, began, ended = self._queued.popleft()
            self._seconds += began.elapsed_time(ended) / 1000
            for event in (began, ended):
                cuda.cards.recycle(event, index, timed=True)
        return self._seconds

    @remarks.harmless
    def _begin(self) -> Any:
        if cuda.cards.capturing():
            return None
        for index in cuda.cards.in_use():  # On a GPU it is the stream that waits.
            return index, cuda.cards.record(index, timed=True)
        return time.monotonic()

    @remarks.harmless
    def _end(self, began: Any) -> None:
        if isinstance(began, float):
            self._seconds += time.monotonic() - began
        elif began is not None:
            self._queued.append((*began, cuda.cards.record(began[0], timed=True)))

    def _timed(self, call: Any) -> Any:
        @functools.wraps(call)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if _compiling() or self._inside:
                return call(*args, **kwargs)
            self._inside, began = True, self._begin()
            try:
                return call(*args, **kwargs)
            finally:
                self._inside = False
                self._end(began)

        return timed

    def watch_collectives(self, distributed: Any) -> None:
        """Patch `torch.distributed` so that its blocking calls are timed."""
        for name in _BLOCKING:
            if hasattr(distributed, name):
                setattr(distributed, name, self._timed(getattr(distributed, name)))
        if hasattr(distributed, "Work"):
            distributed.Work.wait = self._timed(distributed.Work.wait)

    def watch_backward(self, autograd: Any) -> None:
        """Patch `torch.autograd.backward` so that the wait for gradients is timed.

        DDP waits in a callback at the end of the pass. One of our callbacks comes before that, and one after.
        """
        backward, queue = autograd.backward, autograd.Variable._execution_engine.queue_callback

        def computed() -> None:
            queue(functools.partial(self._end, self._begin()))

        @functools.wraps(backward)
        def timed(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            first = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
            if _compiling() or getattr(first, "grad_fn", None) is None:
                return backward(tensors, *args, **kwargs)
            with first.grad_fn.register_prehook(lambda gradients: queue(computed)):
                return backward(tensors, *args, **kwargs)

        autograd.backward = timed


def _compiling() -> bool:
    compiler: Any = sys.modules.get("torch.compiler")
    return bool(hasattr(compiler, "is_compiling") and compiler.is_compiling())
