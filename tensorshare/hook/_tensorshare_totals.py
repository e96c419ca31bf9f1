"""Finds how many steps a script will take in all.

Each progress bar and each training run of a framework is a `Loop`. The outermost loop in which the script
takes a step is taken for all of its training, unless a `for` statement may repeat that loop. If the script
then takes more steps than the loop allowed for, no total is given again.
"""

from __future__ import annotations

import functools
from _thread import get_ident
from _weakref import proxy

from . import _tensorshare_remarks as remarks
from ._tensorshare_script import CallSite

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MOST_LOOPS = 64  # A script may leave any number of bars open. Further ones are ignored.
_TRAINER = "trainer"  # This is the key of a run of Lightning or of the Hugging Face Trainer.


def _cost_the_total(error: Exception) -> None:
    progress.unknowable = True


# An error in a function with this decorator costs the total and nothing else. The steps stay sound.
quietly = functools.partial(remarks.harmless, on_error=_cost_the_total)


def rounded_up(number: float) -> int:
    """Round up, with a margin that keeps a rounding error from adding a step."""
    return int(-((1e-6 - number) // 1))


class Loop:
    """A stretch of the script whose length is known in some unit, such as batches or epochs."""

    def __init__(self) -> None:
        self.steps_before, self.thread, self.made_at = progress.steps, get_ident(), CallSite()
        self.steps_at_end: int | None = None

    @property
    def steps(self) -> int:
        """The steps that the process has taken since this loop began."""
        return progress.steps - self.steps_before

    def may_train(self) -> bool:
        """Tell whether a step that is taken now could belong to this loop."""
        return True

    def length(self, inner: list[Loop]) -> int | None:
        """Return the most steps that this loop takes, or None. `inner` has the open loops within it."""
        raise NotImplementedError


class Progress:
    """The open loops of this process, and the total that follows from them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all loops. A forked process does so, since they are its parent's."""
        self.steps = self._total = 0
        self.unknowable = False
        self.loops: dict[Any, Any] = {}  # These are open, from the oldest.
        self._outermost: Loop | None = None

    def on_step(self, steps: int) -> None:
        """Take note that the process has taken so many steps."""
        self.steps = steps
        if self._outermost is None and self.loops:
            self._outermost = next((loop for loop in self.own_loops() if loop.may_train()), None)

    def own_loops(self) -> list[Any]:
        """Return the open loops of the calling thread."""
        return [loop for loop in list(self.loops.values()) if loop.thread == get_ident()]

    def open(self, key: Any, loop: Loop) -> None:
        """Begin to follow a loop, in place of any that has the same key."""
        self.close(key)
        if len(self.loops) < _MOST_LOOPS:
            self.loops[key] = loop

    def close(self, key: Any) -> None:
        """Take note that the loop with this key, if there is one, has ended."""
        loop = self.loops.pop(key, None)
        if loop is not None:
            loop.steps_at_end = self.steps

    @quietly
    def total(self) -> int | None:
        """Return the most steps that the process will have taken at its end, or None if that is unknown."""
        loop = self._outermost
        if loop is None or self.unknowable:
            return None
        if loop.steps_at_end is not None:
            self.unknowable = self.steps > loop.steps_at_end
        elif loop.made_at.depth():
            self.unknowable = True
        else:
            length = loop.length([each for each in self.own_loops() if each is not loop and each.may_train()])
            self._total = 0 if length is None else loop.steps_before + length
            self.unknowable = 0 < self._total < self.steps
        return self._total if self.steps <= self._total and not self.unknowable else None


progress = Progress()


class _TrainerRun(Loop):
    """One run of a framework that works out its own number of updates.

    Args:
        position: It returns how many updates this run has done, and the most that it will do.
    """

    def __init__(self, position: Callable[[], tuple[int, float]]) -> None:
        super().__init__()
        self._position = position

    def length(self, inner: list[Loop]) -> int | None:
        done, most = self._position()
        # A script may take several steps for each update. The update that is under way is not done yet.
        per_update = self.steps / max(1, done) if self.steps > done + 1 else 1
        return rounded_up(most * per_update) if 0 < most < float("inf") else None


@quietly
def lightning_begins(fit_loop: Any) -> None:
    """Follow a call of `fit` on Lightning's Trainer, which ends at `max_epochs` or at `max_steps`."""
    # A plain reference would keep the model in memory.
    trainer, epochs = proxy(fit_loop.trainer), proxy(fit_loop.epoch_loop)
    calls_before, batches_before = trainer.global_step, epochs._batches_that_stepped

    def position() -> tuple[int, float]:
        most = trainer.estimated_stepping_batches  # It is -1 or infinite if it is unknown.
        if most == trainer.max_steps:  # This limits the calls of all optimizers together, not the batches.
            return trainer.global_step - calls_before, most - calls_before
        return epochs._batches_that_stepped - batches_before, most - batches_before

    progress.open(_TRAINER, _TrainerRun(position))


@quietly
def trainer_begins(handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
    """Follow a call of `train` on the Hugging Face Trainer."""
    before = state.global_step
    progress.open(_TRAINER, _TrainerRun(lambda: (state.global_step - before, state.max_steps - before)))


def training_ends(*_: Any, **__: Any) -> None:
    """Take note that Lightning or the Trainer has finished."""
    progress.close(_TRAINER)
