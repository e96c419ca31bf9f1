"""Counts the moves of a tqdm bar, in a script that has no better source of steps.

Bars also show loading and validation. A bar is known to train if, while it is open, JAX or TensorFlow takes a
gradient or scikit-learn begins a `partial_fit`. Any other bar must first last for a while, in a job that is
expected to show nothing better. A bar is known by the lines that make and move it, so each epoch may make a
new one.

JAX computes in the background, so a bar can be 32 compiled calls ahead of the device. A pause then frees the
device only once those are done.
"""

from __future__ import annotations

import functools
import sys
from _thread import get_ident

from . import _tensorshare_remarks as remarks
from . import _tensorshare_script as script
from ._tensorshare_hook import watcher
from ._tensorshare_precedence import BAR, GUESS, WRONG_GUESS, sources
from ._tensorshare_timeouts import clock
from ._tensorshare_totals import progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A bar that is not known to train counts once it has lasted this long. Its earlier moves count then too.
_TRIAL_S, _TRIAL_MOVES = 1.0, 3
# The counted bar was not the main training if the script goes on for this many times as long without it.
_OUTLASTED, _LONGEST_EXIT_S = 2, 10.0
# A script that uses any of these libraries is expected to show a better source.
_BETTER = ("torch", "lightning", "pytorch_lightning", "transformers", "keras", "tf_keras", "tensorflow")


class _Run:
    """The moves of the bars at one place in the script."""

    def __init__(self, now: float, moves: int = 0) -> None:
        self.moves, self.first_at, self.last_at = moves, now, now

    @property
    def span_s(self) -> float:
        return self.last_at - self.first_at


class Chooser:
    """Chooses the bars whose moves are this process's steps, and counts those."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all bars. A forked process does so, since they are its parent's."""
        self._thread = get_ident()
        self._places: set[Any] = set()  # The bars at these places count.
        self._trials: dict[Any, _Run] = {}  # By place, these are the other bars' moves since the latest step.
        self._counted: _Run | None = None  # This spans the moves that have been counted.
        self._trained = self._guessed = self._refused = False

    def on_training(self, *_: Any, **__: Any) -> None:
        """Take note that this thread is training, within whichever bars it has open."""
        if not self._trained:
            self._trained, self._refused, self._trials = True, False, {}
        for bar in _open_bars():
            bar.trains = True

    def on_move(self, bar: Any) -> None:
        """Count a bar's move if it is a step."""
        bar.place = bar.place or (bar.made_at.line, script.CallSite().line)
        if bar.place in self._places:
            self._count(1, 0.0)
        elif bar.steps > 0:
            return  # Another bar has counted within this one, which therefore shows epochs.
        elif bar.trains:
            self._adopt(bar.place, _Run(clock.monotonic(), moves=1))
        elif not self._refused and bar.thread == self._thread:
            self._try(bar)

    def _count(self, steps: int, span_s: float) -> None:
        self._trials.clear()
        watcher.count(GUESS if self._guessed else BAR, steps, span_s)
        if self._counted:
            self._counted.last_at = clock.monotonic()  # The count may have slept through a pause.

    def _try(self, bar: Any) -> None:
        """Time a bar that is not known to train, and count it once it has lasted long enough."""
        now = clock.monotonic()
        run = self._trials.get(bar.place) or self._trials.setdefault(bar.place, _Run(now))
        run.moves, run.last_at = run.moves + 1, now
        needs_s = max(_TRIAL_S, _OUTLASTED * self._counted.span_s if self._counted else 0.0)
        if run.span_s < needs_s or run.moves < _TRIAL_MOVES:
            return
        if any(each.trains for each in _open_bars()):
            del self._trials[bar.place]  # This bar is for validation, within the one that trains.
        elif self._counted:
            self._adopt(bar.place, run)
        elif self._expects_nothing_better():
            bar.backdate(run.moves)
            self._adopt(bar.place, run)
        else:
            self._refused, self._trials = True, {}

    def _adopt(self, place: Any, run: _Run) -> None:
        """Count the bars at a place from now on, and their moves so far."""
        if self._guessed:
            remarks.remark(remarks.UNCOUNTABLE, WRONG_GUESS)
        self._places.add(place)
        self._counted, self._guessed = self._counted or run, not self._trained
        self._count(run.moves, run.span_s)

    def _expects_nothing_better(self) -> bool:
        if not sources.allows(BAR if self._trained else GUESS):
            return False
        return self._trained or (
            not script.uses(*_BETTER)
            and not (script.uses("jax") and script.says(r"(\b|_)grad\(|\boptax\b"))
            and not (script.uses("sklearn") and script.says(r"\.partial_fit\b"))
            and script.is_only_program()
        )

    def on_exit(self) -> None:
        """Count a bar that the script's end has cut short, or remark on a guess that was not the training."""
        now, counted = clock.monotonic(), self._counted
        if counted:
            if self._guessed and now - counted.last_at > _LONGEST_EXIT_S + _OUTLASTED * counted.span_s:
                remarks.remark(remarks.UNCOUNTABLE, WRONG_GUESS)
        elif self._trials:
            place, run = max(self._trials.items(), key=lambda item: item[1].span_s)
            if run.moves >= _TRIAL_MOVES and now - run.last_at < _TRIAL_S and self._expects_nothing_better():
                self._adopt(place, run)


def _open_bars() -> list[Any]:
    return [loop for loop in progress.own_loops() if getattr(loop, "under_way", False)]


def _while_bars_may_count(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function harmless, and have it cost one comparison once there is a stronger source."""
    guarded = remarks.harmless(function)

    def call(*args: Any, **kwargs: Any) -> None:
        if sources.strongest <= BAR:
            guarded(*args, **kwargs)

    return call


chooser = Chooser()
on_move = _while_bars_may_count(chooser.on_move)
on_gradient = _while_bars_may_count(chooser.on_training)
on_exit = _while_bars_may_count(chooser.on_exit)


@_while_bars_may_count
def on_estimator(estimator: Any) -> None:
    """Hear of an estimator's first `partial_fit`, in which scikit-learn validates its parameters."""
    caller = sys._getframe(4)  # The frames between are those of the decorator, `harmless` and the patch.
    method = getattr(caller.f_locals.get("fit_method"), "__name__", caller.f_code.co_name)
    prepares_data = ".preprocessing." in type(estimator).__module__
    if method == "partial_fit" and not prepares_data and _estimators_train():
        chooser.on_training()


@functools.lru_cache(maxsize=None)
def _estimators_train() -> bool:
    return not script.uses(*_BETTER)  # Beside torch or Keras, an estimator is likely to prepare their data.
