"""The hook's part in a multi-worker job: it finds a process's rank, steers torchrun, and times waits."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections import deque

from . import _tensorshare_cuda as cuda
from . import _tensorshare_remarks as remarks
from ._tensorshare_files import CORES_VARIABLE, ROLE_VARIABLE
from ._tensorshare_patching import compiling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BLOCKING_CALLS = (
    *("all_reduce", "reduce", "broadcast", "barrier", "send", "recv", "gather", "scatter"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "Work.wait"),
)
_NESTED = (
    "tensorshare: this job's command was started once for each worker, but it starts ranks of its own. "
    "Give the job spawns=True."
)


def join() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, as it takes its first step."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        if "LOCAL_RANK" not in os.environ:  # The script has spawned this rank itself.
            pin_to_core(distributed.get_rank())
        backends = getattr(distributed, "get_backend_config", distributed.get_backend)()
        if cuda.cards.indices and "nccl" in str(backends):
            remarks.remark(remarks.NCCL)
        return distributed.get_rank(), distributed.get_world_size()
    if ROLE_VARIABLE in os.environ:
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


@remarks.harmless
def pin_to_core(local_rank: int) -> None:
    """Keep this process to the CPU core that stands in for its GPU, if there is one."""
    cores = [int(core) for core in os.environ.get(CORES_VARIABLE, "").split(",") if core]
    if local_rank < len(cores):
        os.sched_setaffinity(0, {cores[local_rank]})


def refuse_launch(config: Any) -> None:
    """Exit with advice, in a command that was already started once for each worker."""
    sys.exit(_NESTED)


def direct_launch(config: Any) -> None:
    """Override torchrun's settings with the supervisor's, for a job on several machines.

    The command's own flags cannot know how many ranks each machine has, or where the ranks meet.
    """
    env = os.environ
    config.min_nodes = config.max_nodes = int(env["PET_NNODES"])
    config.nproc_per_node = int(env["PET_NPROC_PER_NODE"])
    config.rdzv_backend, config.run_id = "static", "tensorshare"
    config.rdzv_endpoint = f"{env['PET_MASTER_ADDR']}:{env['PET_MASTER_PORT']}"
    config.rdzv_configs["rank"] = int(env["PET_NODE_RANK"])


def ddp_made(*_: Any, **__: Any) -> None:
    """Remark on `DistributedDataParallel`, so that a profile knows what its ranks wait for."""
    remarks.remark(remarks.DDP)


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

    def timing_call(self, call: Any) -> Any:
        """Wrap a blocking call of `torch.distributed`, so that it is timed."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            if compiling() or self._inside:
                return call(*args, **kwargs)
            self._inside, began = True, self._begin()
            try:
                return call(*args, **kwargs)
            finally:
                self._inside = False
                self._end(began)

        return timed

    def timing_backward(self, backward: Any) -> Any:
        """Wrap `torch.autograd.backward`, so that the wait for gradients is timed.

        DDP waits in a callback at the end of the pass. One of our callbacks comes before that, and one after.
        """
        queue = sys.modules["torch.autograd"].Variable._execution_engine.queue_callback

        def computed() -> None:
            queue(functools.partial(self._end, self._begin()))

        def timed(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            first = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
            if compiling() or getattr(first, "grad_fn", None) is None:
                return backward(tensors, *args, **kwargs)
            with first.grad_fn.register_prehook(lambda gradients: queue(computed)):
                return backward(tensors, *args, **kwargs)

        return timed
