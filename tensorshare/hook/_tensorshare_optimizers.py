"""Counts the calls of torch's optimizers, also where a `GradScaler` skips one or a CUDA graph replays one."""

from __future__ import annotations

import sys
from _weakref import ref

from . import _tensorshare_cuda as cuda
from . import _tensorshare_remarks as remarks
from ._tensorshare_hook import watcher
from ._tensorshare_iterations import kind_of_call
from ._tensorshare_patching import never_compiled
from ._tensorshare_precedence import OPTIMIZER, sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_inside = False  # This is True during an optimizer's step.
_calls = 0


def listen(torch: Any) -> None:
    """Register the hooks that every optimizer calls. torch has them from version 2.0."""
    module = sys.modules["torch.optim.optimizer"]
    if hasattr(module, "register_optimizer_step_post_hook"):
        module.register_optimizer_step_pre_hook(never_compiled(_before_step))
        module.register_optimizer_step_post_hook(never_compiled(_after_step))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _inside
    _inside = True


@remarks.harmless
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _inside, _calls
    if _inside:  # A subclass that calls `super().step()` fires the hooks twice, nested.
        _inside, _calls = False, _calls + 1
        if sources.strongest <= OPTIMIZER:
            watcher.count(OPTIMIZER, call=(kind_of_call(optimizer), ref(optimizer)))


def counting_skips(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `GradScaler.step`, so that an iteration counts even if an overflow skips the optimizer."""

    def step_or_count(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        calls = _calls
        result = step(scaler, optimizer, *args, **kwargs)
        if _calls == calls:
            _before_step(optimizer, args, kwargs)
            _after_step(optimizer, args, kwargs)
        return result

    return step_or_count


@remarks.harmless
def capture_began(graph: Any, *_: Any, **__: Any) -> None:
    """Keep the steps that are shown from now on in an attribute of the graph, for its replays."""
    cuda.cards.captured = graph._tensorshare_steps = []


def capture_ends(*_: Any, **__: Any) -> None:
    """Count steps as they are shown again."""
    cuda.cards.captured = None


@remarks.harmless
def replayed(graph: Any, *_: Any, **__: Any) -> None:
    """Count the steps that a graph holds."""
    if cuda.cards.captured is None:
        watcher.count_replay(getattr(graph, "_tensorshare_steps", []))
