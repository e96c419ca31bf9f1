"""Counts the training batches of Keras 2 and 3, on any backend, and finds their total.

`fit` tells its `CallbackList` of each batch, in the training thread, whether or not it has any callbacks.
"""

from __future__ import annotations

from _weakref import ref

from . import _tensorshare_remarks as remarks
from ._tensorshare_hook import watcher
from ._tensorshare_precedence import KERAS, sources
from ._tensorshare_totals import Loop, progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Fit(Loop):
    """One call of `fit`, which ends after its epochs unless a callback stops it."""

    def __init__(self, callbacks: Any) -> None:
        super().__init__()
        key, params = id(callbacks), getattr(callbacks, "params", None) or {}
        self._callbacks = ref(callbacks, lambda _: _forget(key))  # A fit that raises never says that it ends.
        self._epochs, self._per_epoch = int(params.get("epochs") or 0), int(params.get("steps") or 0)
        self._epoch = self._batches = self._earlier_batches = 0
        self._result: Any = None

    def begin_epoch(self, epoch: int) -> None:
        """Take note that an epoch begins. A generator's length is known once it has run out."""
        self._per_epoch = self._per_epoch or self._batches
        self._epoch, self._earlier_batches, self._batches = epoch, self._earlier_batches + self._batches, 0

    def end_batch(self, batch: int, logs: Any) -> None:
        """Count the batches up to this one. Under `steps_per_execution` there are several."""
        self._wait_for_previous(logs)
        done = min(batch + 1, self._per_epoch) if self._batches < self._per_epoch else batch + 1
        steps = max(1, done - self._batches)
        self._batches += steps
        watcher.count(KERAS, steps)

    def _wait_for_previous(self, logs: Any) -> None:
        """Wait until JAX has computed the batch before this one, so that the count stays near the device."""
        previous, self._result = self._result, next(iter(logs.values()), None) if type(logs) is dict else None
        if hasattr(previous, "block_until_ready"):
            with remarks.ignoring(Exception):  # The script meets the same error when it reads the result.
                previous.block_until_ready()

    def length(self, inner: list[Loop]) -> int | None:
        if not (self._epochs and self._per_epoch and sources.strongest == KERAS):
            return None
        return self._earlier_batches + (self._epochs - self._epoch) * self._per_epoch


_fits: dict[int, _Fit] = {}  # These are under way, by the id of their callbacks.


@remarks.harmless
def train_begins(callbacks: Any, *_: Any, **__: Any) -> None:
    """Begin to follow a call of `fit`."""
    sources.expect(KERAS)
    if sources.allows(KERAS):
        fit = _fits[id(callbacks)] = _Fit(callbacks)
        progress.open(id(callbacks), fit)


@remarks.harmless
def epoch_begins(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
    """Take note of an epoch's number."""
    if id(callbacks) in _fits:
        _fits[id(callbacks)].begin_epoch(int(epoch))


@remarks.harmless
def batch_ended(callbacks: Any, batch: int, logs: Any = None) -> None:
    """Count a batch of `fit`."""
    if id(callbacks) in _fits:
        _fits[id(callbacks)].end_batch(int(batch), logs)


def train_ends(callbacks: Any, *_: Any, **__: Any) -> None:
    """Take note that `fit` has finished."""
    _forget(id(callbacks))


def _forget(key: int) -> None:
    if _fits.pop(key, None):
        progress.close(key)


def counting_lone_batches(train_on_batch: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `Model.train_on_batch`, so that each call outside `fit` is a step."""
    count = remarks.harmless(watcher.count)

    def train_and_count(*args: Any, **kwargs: Any) -> Any:
        sources.expect(KERAS)
        result = train_on_batch(*args, **kwargs)
        if not _fits:
            count(KERAS)
        return result

    return train_and_count
