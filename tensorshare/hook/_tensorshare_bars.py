"""Counts the moves of a tqdm bar, in a script that has no better source of steps. Standard library only.

Bars also show loading and validation. A bar is known to train if, while it is open, JAX or TensorFlow takes a
gradient or scikit-learn begins a `partial_fit`. Any other bar must first last for a while, in a job that is
expected to show nothing better. A bar is known by the lines that make and move it, so each epoch may make a
new one.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_patching as patching
    from . import _tensorshare_precedence as precedence
    from . import _tensorshare_remarks as remarks
    from . import _tensorshare_script as script
    from . import _tensorshare_timeouts as timeouts
    from . import _tensorshare_totals as totals
else:
    import _tensorshare_patching as patching
    import _tensorshare_precedence as precedence
    import _tensorshare_remarks as remarks
    import _tensorshare_script as script
    import _tensorshare_timeouts as timeouts
    import _tensorshare_totals as totals
if TYPE_CHECKING:
    from typing import Any

# A bar that is not known to train counts once it has lasted this long. Its earlier moves count then too.
TRIAL_S, _TRIAL_MOVES = 1.0, 3
# The counted bar was not the main training if the script goes on for this many times as long without it.
_OUTLASTED, _LONGEST_EXIT_S = 2, 10.0
_NOT_TRAINING = (
    r"\b(val|valid(at\w+)?|eval(uat\w+)?|test(ing)?|(down)?load(ing)?|tokeni[sz]\w+|preprocess\w*)\b"
)
_TORCH = ("torch", "lightning", "pytorch_lightning", "transformers")
_KERAS = ("keras", "tf_keras", "tensorflow")


class _Run:
    """The moves of the bars at one place in the script."""

    def __init__(self, now: float, moves: int = 0) -> None:
        self.moves, self.first_at, self.last_at = moves, now, now

    @property
    def span_s(self) -> float:
        return self.last_at - self.first_at


class _Bars:
    """Chooses the bars whose moves are this process's steps, and counts those."""

    def __init__(self) -> None:
        self._clock = timeouts.JobClock(os.environ.get(remarks.FOLDER_VARIABLE, ""))
        self._thread = get_ident()
        self._places: set[Any] = set()  # The bars at these places count.
        self._trials: dict[Any, _Run] = {}  # By place, these are the other bars' moves since the latest step.
        self._counted: _Run | None = None  # This spans the moves that have been counted.
        self._trained = self._guessed = self._refused = False

    def on_training(self) -> None:
        """Take note that this thread is training, within whichever bars it has open."""
        if not self._trained:
            self._trained, self._refused, self._trials = True, False, {}
        for bar in totals.progress.open_bars():
            bar.trains = True

    def on_move(self, bar: totals.Bar) -> None:
        """Count a bar's move if it is a step."""
        if bar.place is None:
            bar.place = _may_train(bar.label) and (bar.made_at, totals.calling_line())
        if bar.place in self._places:
            self._count(1, 0.0)
        elif not bar.place or totals.progress.steps > bar.steps_before:
            return  # Another bar has counted within this one, which therefore shows epochs.
        elif bar.trains:
            self._adopt(bar.place, _Run(self._clock.monotonic(), moves=1))
        elif not self._refused and bar.thread == self._thread:
            self._try(bar)

    def _count(self, steps: int, span_s: float) -> None:
        self._trials.clear()
        precedence.sources.count(precedence.GUESS if self._guessed else precedence.BAR, steps, span_s)
        if self._counted:
            self._counted.last_at = self._clock.monotonic()  # The count may have slept through a pause.

    def _try(self, bar: totals.Bar) -> None:
        """Time a bar that is not known to train, and count it once it has lasted long enough."""
        now = self._clock.monotonic()
        run = self._trials.get(bar.place) or self._trials.setdefault(bar.place, _Run(now))
        run.moves, run.last_at = run.moves + 1, now
        needs_s = max(TRIAL_S, _OUTLASTED * self._counted.span_s if self._counted else 0.0)
        if run.span_s < needs_s or run.moves < _TRIAL_MOVES:
            return
        if any(each.trains for each in totals.progress.open_bars()):
            del self._trials[bar.place]  # This bar is for validation, within the one that trains.
        elif self._counted:
            self._adopt(bar.place, run)
        elif self._expects_nothing_better():
            totals.progress.backdate(bar, run.moves)
            self._adopt(bar.place, run)
        else:
            self._refused, self._trials = True, {}

    def _adopt(self, place: Any, run: _Run) -> None:
        """Count the bars at a place from now on, and their moves so far."""
        if self._guessed:
            remarks.remark(remarks.UNCOUNTABLE, precedence.WRONG_GUESS)
        self._places.add(place)
        self._counted, self._guessed = self._counted or run, not self._trained
        self._count(run.moves, run.span_s)

    def _expects_nothing_better(self) -> bool:
        if not precedence.sources.allows(precedence.BAR if self._trained else precedence.GUESS):
            return False
        return self._trained or (
            not script.uses(*_TORCH, *_KERAS)
            and not (script.uses("jax") and script.says(r"(\b|_)grad\(|\boptax\b"))
            and not (script.uses("sklearn") and script.says(r"\.partial_fit\b"))
            and script.is_only_program()
        )

    def on_exit(self) -> None:
        """Count a bar that the script's end has cut short, or remark on a guess that was not the training."""
        now, counted = self._clock.monotonic(), self._counted
        if counted:
            if self._guessed and now - counted.last_at > _LONGEST_EXIT_S + _OUTLASTED * counted.span_s:
                remarks.remark(remarks.UNCOUNTABLE, precedence.WRONG_GUESS)
        elif self._trials:
            place, run = max(self._trials.items(), key=lambda item: item[1].span_s)
            if run.moves >= _TRIAL_MOVES and now - run.last_at < TRIAL_S and self._expects_nothing_better():
                self._adopt(place, run)


def _may_train(label: str) -> bool:
    return label.startswith("train") or not sys.modules["re"].search(_NOT_TRAINING, label)  # tqdm imports it.


_bars = _Bars()


def reset() -> None:
    """Forget all bars. A forked process does so, since they are its parent's."""
    global _bars
    _bars = _Bars()


_move = remarks.harmless(lambda bar: _bars.on_move(bar))


def on_move(bar: totals.Bar) -> None:
    """Take note that a bar has moved. Once there is a stronger source, this costs one comparison."""
    if precedence.sources.strongest <= precedence.BAR:
        _move(bar)


@remarks.harmless
def on_exit() -> None:
    """Settle what is still open as the process ends."""
    if precedence.sources.strongest <= precedence.BAR:
        _bars.on_exit()


@remarks.harmless
def _on_gradient(*_: Any, **__: Any) -> None:
    if precedence.sources.strongest <= precedence.BAR:
        _bars.on_training()


def _watch_jax(ad: Any) -> None:
    """Hear of each gradient that JAX traces. A compiled step is traced once, as it is first called."""
    if hasattr(ad, "linearize"):
        patching.before(ad, "linearize", _on_gradient)


def _watch_tensorflow(backprop: Any) -> None:
    patching.before(backprop.GradientTape, "__init__", _on_gradient)


def _watch_sklearn(base: Any) -> None:
    """Hear of an estimator's first `partial_fit`, in which scikit-learn validates its parameters."""
    beside_better: list[bool] = []

    @remarks.harmless
    def on_validation(estimator: Any) -> None:
        if precedence.sources.strongest > precedence.BAR or ".preprocessing." in type(estimator).__module__:
            return
        caller = sys._getframe(3)  # The frames between are `harmless` and the patch.
        if getattr(caller.f_locals.get("fit_method"), "__name__", caller.f_code.co_name) == "partial_fit":
            # Beside torch or Keras, an estimator is likely to prepare the data for them.
            beside_better[:] = beside_better or [script.uses(*_TORCH, *_KERAS)]
            if not beside_better[0]:
                _bars.on_training()

    if hasattr(base.BaseEstimator, "_validate_params"):
        patching.before(base.BaseEstimator, "_validate_params", on_validation)


# By a module's name, this has the function that patches it once the script has imported it.
CHANGES = {
    "jax._src.interpreters.ad": _watch_jax,
    "tensorflow.python.eager.backprop": _watch_tensorflow,
    "sklearn.base": _watch_sklearn,
}
