"""Counts backward passes, in a torch script that updates its weights by hand.

Passes count only once the weights have changed between two of them, since a script may warm up or score its
weights before it makes an optimizer. When it makes one, torch's own function is put back.
"""

from __future__ import annotations

import sys
import time
from _weakref import ref
from collections import deque

from . import _tensorshare_cuda as cuda
from . import _tensorshare_patching as patching
from . import _tensorshare_remarks as remarks
from ._tensorshare_hook import watcher
from ._tensorshare_precedence import BACKWARD, OPTIMIZER, sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Reading weights waits for the GPU. So it follows each of the first passes, and then one in this many.
_EARLY_PASSES = 16
_MOST_NODES, _MOST_WEIGHTS, _MOST_VALUES = 5000, 8, 256


class _Passes:
    """Counts this process's backward passes, from when they are known to train."""

    def __init__(self) -> None:
        self._accumulates = self._trains = False
        self._uncounted, self._first_at = 0, 0.0
        self._readings: dict[int, tuple[Any, str]] = {}

    def add(self, outputs: Any, accumulates: bool) -> None:
        """Take note of a pass. `accumulates` is False for one of `autograd.grad`."""
        # Beside `backward`, `grad` is for a penalty. A pass within a pass is activation checkpointing.
        if (self._accumulates and not accumulates) or sys.modules["torch"]._C._current_graph_task_id() != -1:
            return
        if accumulates and not self._accumulates:
            self._accumulates, self._uncounted = True, 0
        if self._trains:
            watcher.count(BACKWARD)
            return
        self._uncounted += 1
        if self._uncounted == 1:
            self._first_at = time.monotonic()
        early = self._uncounted <= _EARLY_PASSES
        if (early or not self._uncounted % _EARLY_PASSES) and self._weights_changed(outputs):
            self._trains, self._readings = True, {}
            steps, span_s = (self._uncounted, time.monotonic() - self._first_at) if early else (1, 0.0)
            watcher.count(BACKWARD, steps, span_s)

    def _weights_changed(self, outputs: Any) -> bool:
        now = {}
        if not cuda.cards.capturing():
            with remarks.ignoring(Exception):  # Some tensors have no values to read, as under `vmap`.
                now = {id(weight): (_identity(weight), _values(weight)) for weight in _weights(outputs)}
        # A GAN's passes reach its networks in turn, so a few earlier readings are kept.
        before = self._readings if len(self._readings) < _EARLY_PASSES * _MOST_WEIGHTS else {}
        self._readings = {**before, **now}
        return any(
            key in before and before[key][0]() is not None and before[key][1] != values
            for key, (_, values) in now.items()
        )


def _weights(outputs: Any) -> list[Any]:
    """Return the parameters that lie nearest to a pass's outputs, or else its other leaf tensors."""
    torch = sys.modules["torch"]
    found: dict[type, list[Any]] = {torch.nn.Parameter: [], torch.Tensor: []}
    nodes = deque(each.grad_fn for each in (outputs if isinstance(outputs, (tuple, list)) else [outputs]))
    seen: set[Any] = {None}
    while nodes and len(seen) < _MOST_NODES and len(found[torch.nn.Parameter]) < _MOST_WEIGHTS:
        node = nodes.popleft()
        if node not in seen:
            seen.add(node)
            nodes.extend(child for child, _ in node.next_functions)
            leaf: Any = getattr(node, "variable", None)
            # A sharded model frees the storage of its weights between uses.
            if type(leaf) in found and leaf.layout == torch.strided and leaf.untyped_storage().nbytes():
                found[type(leaf)].append(leaf)
    return (found[torch.nn.Parameter] or found[torch.Tensor])[:_MOST_WEIGHTS]


def _identity(weight: Any) -> Any:
    """Return a function that gives None once the weight's id may be another tensor's.

    Each input with a gradient is a new leaf, which often has the last one's id. A parameter is taken to live
    on, since a weak reference to it would break `swap_tensors`.
    """
    return ref(weight) if type(weight) is sys.modules["torch"].Tensor else lambda: True


def _values(weight: Any) -> str:
    """Return a sample of a tensor's values, as text so that NaN equals itself.

    The tensor's version would not do, since an update through `.data` leaves that as it is.
    """
    return str(weight.detach().flatten()[:: weight.numel() // _MOST_VALUES | 1].tolist())


def counting_passes(run: Any) -> Any:
    """Wrap torch's `_engine_run_backward`, which both `backward` and `grad` call.

    TorchScript and the compiler know the public functions by their identity, so those are best left alone.
    """
    passes = _Passes()

    @patching.never_compiled
    @remarks.harmless
    def on_pass(outputs: Any, accumulates: bool) -> None:
        if sources.allows(BACKWARD):
            passes.add(outputs, accumulates)
        else:
            patching.undo(counting_passes, counting_passes_in_old_torch)

    wrap = patching.after(lambda tensors, *_, **more: on_pass(tensors, more.get("accumulate_grad", True)))
    return wrap(run)


def counting_passes_in_old_torch(backward: Any) -> Any:
    """Wrap `backward` itself, in a torch that has no `_engine_run_backward` but can tell nested passes."""
    torch = sys.modules["torch"]
    if hasattr(torch.autograd, "_engine_run_backward") or not hasattr(torch._C, "_current_graph_task_id"):
        return backward
    return counting_passes(backward)


def noting_optimizers(init: Any) -> Any:
    """Wrap `Optimizer.__init__`, so that the first optimizer ends the watch on backward passes."""

    @remarks.harmless
    def on_optimizer(*_: Any, **__: Any) -> None:
        sources.expect(OPTIMIZER)
        patching.undo(counting_passes, counting_passes_in_old_torch, noting_optimizers)

    return patching.after(on_optimizer)(init)
