"""Follows tqdm's bars, whose own count lags, and stands still in a disabled bar.

A bar's length gives the total. Its moves go to _tensorshare_bars.py, since they may be steps themselves.
"""

from __future__ import annotations

from _weakref import ref

from . import _tensorshare_bars as bars
from ._tensorshare_totals import Loop, progress, quietly, rounded_up

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

# A bar with such a word in its label is not followed, unless the label begins with "train".
_NOT_TRAINING = (
    r"\b(val|valid(at\w+)?|eval(uat\w+)?|test(ing)?|(down)?load(ing)?|tokeni[sz]\w+|preprocess\w*)\b"
)


class Bar(Loop):
    """A bar, whose unit may be a step, a part of one or an epoch. So the steps per unit are measured.

    Attributes:
        moves: How many items it has yielded, or how many times it has been updated.
        place: The lines of the script that have made it and that move it, once it has moved.
        trains: Whether training has been seen while it was open.
    """

    def __init__(self, bar: Any, sized_by_iterable: bool) -> None:
        super().__init__()
        self.moves, self.trains, self.iterating = 0, False, False
        self.place: Any = None
        self._bar, self._initial, self._sized_by_iterable = ref(bar), bar.n, sized_by_iterable
        self._idle = bar.iterable is not None  # Such a bar does nothing until it is iterated or updated.
        self._done = 0.0
        # A mark is the units done and the steps taken, at the end of a unit in which there was a step.
        self._first: tuple[float, int] | None = None
        self._latest = (0.0, 0)
        self._began_stepless = False

    def advance(self, units: float) -> None:
        """Take note that so many more units are done. The move itself may be a step."""
        if units > 0:
            self.moves += 1
            bars.on_move(self)
        self._done += units
        steps = self.steps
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

    def backdate(self, steps: int) -> None:
        """Prepare for the first steps to be counted late. They are the moves of this bar and earlier ones."""
        self._began_stepless = self._idle = False
        for loop in list(progress.loops.values()):
            loop.steps_before = max(0, steps - self.moves)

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
            if not inner or inner[0].made_at.depth() != self.made_at.depth() + 1:
                return None
            each = inner[0].length(inner[1:])
            before = inner[0].steps_before - self.steps_before
            return each and rounded_up((units - self._done) * (before + each))
        (first_done, first_steps), (done, steps) = self._first, self._latest
        if done > first_done:
            per_unit = (steps - first_steps) / (done - first_done)
        elif self._began_stepless or not self._done:
            return None
        else:
            per_unit = steps / self._done
        # A script that updates its bar before the unit's work is one unit behind it.
        behind = self._began_stepless and not self.iterating
        return steps + rounded_up((units - done) * per_unit) + behind * rounded_up(per_unit)


@quietly
def made(bar: Any, iterable: Any = None, desc: Any = None, total: Any = None, *_: Any, **more: Any) -> None:
    """Begin to follow a new bar, unless it counts bytes or its label names other work than training."""
    import re

    label = str(desc).strip().lower()
    if more.get("unit") != "B" and (label.startswith("train") or not re.search(_NOT_TRAINING, label)):
        progress.open(id(bar), Bar(bar, sized_by_iterable=total is None))


@quietly
def was_reset(bar: Any, *_: Any, **__: Any) -> None:
    """Follow a bar afresh, as if it had been made again at the same line."""
    earlier = progress.loops.get(id(bar))
    if earlier is not None:
        loop = Bar(bar, sized_by_iterable=False)
        loop.made_at.line = earlier.made_at.line
        progress.open(id(bar), loop)


@quietly
def updated(bar: Any, n: Any = 1) -> None:
    """Take note that the script moves a bar by hand."""
    loop = progress.loops.get(id(bar))
    if loop is not None and not loop.iterating:  # While it iterates, tqdm calls `update` itself.
        loop.advance(float(n or 0))


@quietly
def closed(bar: Any) -> None:
    """Take note that a bar has ended."""
    progress.close(id(bar))


def following_items(iterate: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Wrap `tqdm.__iter__`, so that each item moves the bar."""

    def iterate_and_follow(bar: Any) -> Iterator[Any]:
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
            closed(bar)

    return iterate_and_follow
