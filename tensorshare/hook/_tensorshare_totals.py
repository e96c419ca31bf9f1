"""Finds how many steps a script will take in all, from tqdm, Lightning or the Hugging Face Trainer.

Each progress bar and each training run of a framework is a `Loop`. The outermost loop in which the script
takes a step is taken for all of its training, unless a `for` statement may repeat that loop. If the script
then takes more steps than the loop allowed for, no total is given again. Standard library only.
"""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_patching as patching
    from . import _tensorshare_remarks as remarks
else:
    import _tensorshare_patching as patching
    import _tensorshare_remarks as remarks
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any

_NOT_TRAINING = ("valid", "eval", "test", "download")  # A bar whose label begins so is ignored.
_MOST_LOOPS = 64  # A script may leave any number of bars open. Further ones are ignored.
_ENDLESS = float("inf")


def _quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, so that an error in it costs the total and nothing else. The steps stay sound."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if remarks.from_signal_handler(error):
                raise
            progress.unknowable = True
            return None

    return call


def _ceil(number: float) -> int:
    return int(-((1e-6 - number) // 1))  # The margin keeps a rounding error from adding a step.


def calling_line() -> tuple[str, int]:
    """Return the file and the line of the script that has called tqdm."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("tqdm.", "_tensorshare_")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Loop:
    """A stretch of the script whose length is known in some unit, such as batches or epochs."""

    def __init__(self) -> None:
        self.steps_before, self.thread = progress.steps, get_ident()
        self.steps_at_end: int | None = None
        self._depth: int | None = None
        self._callers: list[tuple[CodeType, int]] = []
        frame: Any = sys._getframe()
        while frame is not None:
            self._callers.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back

    def depth(self) -> int:
        """Count the `for` statements within which this loop was made, in all of the calling functions."""
        if self._depth is None:
            import dis

            self._depth = sum(
                each.opname == "FOR_ITER" and each.offset < at < each.argval
                for code, at in self._callers
                for each in dis.get_instructions(code)
            )
        return self._depth

    def may_train(self) -> bool:
        """Tell whether a step that is taken now could belong to this loop."""
        return True

    def length(self, inner: list[Loop]) -> int | None:
        """Return the most steps that this loop takes, or None. `inner` has the open loops within it."""
        raise NotImplementedError


class Bar(Loop):
    """A tqdm bar. It is followed here because tqdm's own count lags, and stands still in a disabled bar.

    A unit of the bar may be a step, a part of one or an epoch, so the steps per unit are measured.

    Attributes:
        label: The description with which the bar was made, in lower case.
        moves: How many items it has yielded, or how many times it has been updated.
        made_at: The line of the script that made it.
        place: That line and the one that moves it, once it has moved, or False if it cannot be a step.
        trains: Whether training has been seen while it was open.
    """

    def __init__(self, bar: Any, label: str, made_at: tuple[str, int], sized_by_iterable: bool) -> None:
        super().__init__()
        self.label, self.made_at, self.moves, self.trains = label, made_at, 0, False
        self.place: Any = None
        self._bar = sys.modules["weakref"].ref(bar)  # tqdm has imported that module.
        self._initial, self._sized_by_iterable = bar.n, sized_by_iterable
        self._idle = bar.iterable is not None  # Such a bar does nothing until it is iterated or updated.
        self.iterating = False
        self._done = 0.0
        # A mark is the units done and the steps taken, at the end of a unit in which there was a step.
        self._first: tuple[float, int] | None = None
        self._latest = (0.0, 0)
        self._began_stepless = False

    def advance(self, units: float) -> None:
        """Take note that so many more units are done. The move itself may be a step."""
        if units > 0:
            self.moves += 1
            on_move(self)
        self._done += units
        steps = progress.steps - self.steps_before
        if steps > self._latest[1]:
            self._latest = (self._done, steps)
            self._first = self._first or self._latest
        elif not steps and units:
            self._began_stepless = True

    @property
    def under_way(self) -> bool:
        """Whether the bar is being iterated, or has yet to be updated to its end."""
        total = getattr(self._bar(), "total", None)
        return self.iterating or not (isinstance(total, (int, float)) and self._initial + self._done >= total)

    def backdate(self) -> None:
        """Take note that the bar's moves so far were steps after all."""
        self._began_stepless = self._idle = False

    def may_train(self) -> bool:
        """Tell whether a step that is taken now could belong to this bar."""
        # A bar that has moved with no steps may be left over from loading data, until it moves with one.
        return self.iterating or self._first is not None or not (self._idle or self._began_stepless)

    def length(self, inner: list[Loop]) -> int | None:
        """Return the bar's length in steps, or None."""
        units = getattr(self._bar(), "total", None)
        if not units:
            return None
        if not (self.iterating and self._sized_by_iterable):
            units -= self._initial
        if self._done > units:
            return None
        if self._first is None:  # No unit with a step is over yet, but a bar within may tell its length.
            if not inner or inner[0].depth() != self.depth() + 1:
                return None
            each = inner[0].length(inner[1:])
            before = inner[0].steps_before - self.steps_before
            return each and _ceil((units - self._done) * (before + each))
        (first_done, first_steps), (done, steps) = self._first, self._latest
        if done > first_done:
            per_unit = (steps - first_steps) / (done - first_done)
        elif self._began_stepless or not self._done:
            return None
        else:
            per_unit = steps / self._done
        # A script that updates its bar before the unit's work is one unit behind it.
        behind = self._began_stepless and not self.iterating
        return steps + _ceil((units - done) * per_unit) + behind * _ceil(per_unit)


class _LightningFit(Loop):
    """One call of `fit` on Lightning's Trainer, which ends at `max_epochs` or at `max_steps`."""

    def __init__(self, fit_loop: Any) -> None:
        super().__init__()
        self._fit_loop = sys.modules["weakref"].proxy(fit_loop)  # A reference would keep the model in memory.
        self._updates_before = fit_loop.trainer.global_step
        self._batches_before = fit_loop.epoch_loop.batch_progress.total.ready

    def length(self, inner: list[Loop]) -> int | None:
        trainer, batches = self._fit_loop.trainer, self._fit_loop.epoch_loop.batch_progress
        bounds = [trainer.max_steps - self._updates_before] if (trainer.max_steps or 0) > 0 else []
        per_epoch = trainer.num_training_batches
        if (trainer.max_epochs or 0) > 0 and per_epoch != _ENDLESS:
            taken, seen = progress.steps - self.steps_before, batches.total.ready - self._batches_before
            # Under manual optimization, a batch may have several steps. The latest batch is not over.
            several = taken > seen > 0
            per_batch = taken / max(1, seen - 1) if several else 1 / trainer.accumulate_grad_batches
            later_epochs = trainer.max_epochs - trainer.current_epoch - 1
            bounds.append(
                (_ceil(seen * per_batch) if several else taken)
                + _ceil((per_epoch - batches.current.ready) * per_batch)
                + later_epochs * _ceil(per_epoch * per_batch)
            )
        return min(bounds, default=None)


class _TrainerRun(Loop):
    """One call of `train` on the Hugging Face Trainer, which works out its own number of updates."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self._state, self._updates_before = state, state.global_step

    def length(self, inner: list[Loop]) -> int | None:
        taken, updates = progress.steps - self.steps_before, self._state.global_step - self._updates_before
        # A subclass may take several steps for each update. The update that is under way is not counted yet.
        per_update = taken / max(1, updates) if taken > updates + 1 else 1
        return _ceil((self._state.max_steps - self._updates_before) * per_update)


class Progress:
    """The open loops of this process, and the total that follows from them."""

    def __init__(self) -> None:
        self.steps = 0
        self.unknowable = False
        self.loops: dict[Any, Any] = {}  # These are open, from the oldest. A bar's key is its id.
        self._outermost: Loop | None = None
        self._total = 0

    def on_step(self, steps: int) -> None:
        """Take note that the process has taken so many steps."""
        self.steps = steps
        if self._outermost is None and self.loops:
            self._outermost = next(iter(self._training_loops()), None)

    def backdate(self, bar: Bar, steps: int) -> None:
        """Prepare for the first steps to be counted late. They are the moves of this bar and earlier ones."""
        bar.backdate()
        for loop in list(self.loops.values()):
            loop.steps_before = max(0, steps - bar.moves)

    def open_bars(self) -> list[Bar]:
        """Return this thread's bars that are under way."""
        own = [loop for loop in list(self.loops.values()) if loop.thread == get_ident()]
        return [loop for loop in own if isinstance(loop, Bar) and loop.under_way]

    def _training_loops(self) -> list[Loop]:
        return [loop for loop in list(self.loops.values()) if loop.thread == get_ident() and loop.may_train()]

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

    @_quietly
    def total(self) -> int | None:
        """Return the most steps that the process will have taken at its end, or None if that is unknown."""
        loop = self._outermost
        if loop is None or self.unknowable:
            return None
        if loop.steps_at_end is not None:
            self.unknowable = self.steps > loop.steps_at_end
        elif loop.depth():
            self.unknowable = True
        else:
            length = loop.length([each for each in self._training_loops() if each is not loop])
            self._total = 0 if length is None else loop.steps_before + length
            self.unknowable = 0 < self._total < self.steps
        return self._total if self.steps <= self._total and not self.unknowable else None


progress = Progress()
on_move: Callable[[Bar], None] = lambda bar: None  # noqa: E731 - The hook sets this, to count bars as steps.


def reset() -> None:
    """Forget all loops. A forked process does so, since they are its parent's."""
    global progress
    progress = Progress()


def _after(cls: Any, name: str, note: Callable[..., None]) -> None:
    patching.after(cls, name, _quietly(note))


def _before(cls: Any, name: str, note: Callable[..., None]) -> None:
    patching.before(cls, name, _quietly(note))


def _bar_made(
    bar: Any, iterable: Any = None, desc: Any = None, total: Any = None, *_: Any, **more: Any
) -> None:
    label = str(desc).strip().lower()
    if more.get("unit") != "B" and not label.startswith(_NOT_TRAINING):
        progress.open(id(bar), Bar(bar, label, calling_line(), sized_by_iterable=total is None))


def _bar_reset(bar: Any, *_: Any, **__: Any) -> None:
    loop = progress.loops.get(id(bar))
    if loop is not None:
        progress.open(id(bar), Bar(bar, loop.label, loop.made_at, sized_by_iterable=False))


def _bar_updated(bar: Any, n: Any = 1) -> None:
    loop = progress.loops.get(id(bar))
    if loop is not None and not loop.iterating:  # While it iterates, tqdm calls `update` itself.
        loop.advance(float(n or 0))


@_quietly
def _watch_tqdm(module: Any) -> None:
    """Follow the bars of tqdm's base class, from which those of `tqdm.auto` and the others derive."""
    cls, iterate = module.tqdm, module.tqdm.__iter__

    def iterate_and_count(bar: Any) -> Iterator[Any]:
        loop = progress.loops.get(id(bar))
        if loop is None:
            yield from iterate(bar)
            return
        loop.iterating = True
        try:
            for item in iterate(bar):
                yield item
                loop.advance(1)
        finally:
            close(bar)

    close = _quietly(lambda bar: progress.close(id(bar)))
    cls.__iter__ = sys.modules["functools"].wraps(iterate)(iterate_and_count)
    _after(cls, "__init__", _bar_made)
    _after(cls, "reset", _bar_reset)
    _before(cls, "update", _bar_updated)
    _before(cls, "close", close)


@_quietly
def _watch_lightning(module: Any) -> None:
    cls = getattr(module, "_FitLoop", None) or module.FitLoop  # The second is its name before version 2.
    _before(cls, "on_run_start", lambda fit_loop: progress.open("fit", _LightningFit(fit_loop)))
    _before(cls, "on_run_end", lambda fit_loop: progress.close("fit"))


@_quietly
def _watch_trainer(module: Any) -> None:
    def begin(handler: Any, args: Any, state: Any, *_: Any, **__: Any) -> None:
        progress.open("fit", _TrainerRun(state))

    _before(module.CallbackHandler, "on_train_begin", begin)
    _before(module.CallbackHandler, "on_train_end", lambda *_, **__: progress.close("fit"))


# By a module's name, this has the function that patches it once the script has imported it.
CHANGES = {
    "tqdm.std": _watch_tqdm,
    "lightning.pytorch.loops.fit_loop": _watch_lightning,
    "pytorch_lightning.loops.fit_loop": _watch_lightning,
    "transformers.trainer_callback": _watch_trainer,
}
