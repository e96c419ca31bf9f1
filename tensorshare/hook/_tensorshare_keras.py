"""Counts the training batches of Keras 2 and 3, on any backend, and finds their total. Standard library only.

`fit` tells its `CallbackList` of each batch, in the training thread, whether or not it has any callbacks.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_patching as patching
    from . import _tensorshare_precedence as precedence
    from . import _tensorshare_remarks as remarks
    from . import _tensorshare_totals as totals
else:
    import _tensorshare_patching as patching
    import _tensorshare_precedence as precedence
    import _tensorshare_remarks as remarks
    import _tensorshare_totals as totals
if TYPE_CHECKING:
    from typing import Any


class _Fit(totals.Loop):
    """One call of `fit`, which ends after its epochs unless a callback stops it."""

    def __init__(self, callbacks: Any) -> None:
        super().__init__()
        self.callbacks = sys.modules["weakref"].ref(callbacks)  # A reference would keep the model in memory.
        params = getattr(callbacks, "params", None) or {}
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
        precedence.sources.count(precedence.KERAS, steps)

    def _wait_for_previous(self, logs: Any) -> None:
        """Wait until JAX has computed the batch before this one, so that the count stays near the device."""
        previous, self._result = self._result, next(iter(logs.values()), None) if type(logs) is dict else None
        try:
            if hasattr(previous, "block_until_ready"):
                previous.block_until_ready()
        except Exception as error:  # The script meets the same error when it reads the result.
            if remarks.from_signal_handler(error):
                raise

    def length(self, inner: list[totals.Loop]) -> int | None:
        if not (self._epochs and self._per_epoch and precedence.sources.strongest == precedence.KERAS):
            return None
        return self._earlier_batches + (self._epochs - self._epoch) * self._per_epoch


_fits: dict[int, _Fit] = {}  # These are under way, by the id of their callbacks.


@remarks.harmless
def _train_begins(callbacks: Any, *_: Any, **__: Any) -> None:
    precedence.sources.expect(precedence.KERAS)
    for key in [key for key, fit in _fits.items() if fit.callbacks() is None]:  # These ended in an error.
        del _fits[key]
        totals.progress.close(key)
    if precedence.sources.allows(precedence.KERAS):
        fit = _fits[id(callbacks)] = _Fit(callbacks)
        totals.progress.open(id(callbacks), fit)


@remarks.harmless
def _epoch_begins(callbacks: Any, epoch: int, *_: Any, **__: Any) -> None:
    if id(callbacks) in _fits:
        _fits[id(callbacks)].begin_epoch(int(epoch))


@remarks.harmless
def _batch_ended(callbacks: Any, batch: int, logs: Any = None) -> None:
    if id(callbacks) in _fits:
        _fits[id(callbacks)].end_batch(int(batch), logs)


@remarks.harmless
def _train_ends(callbacks: Any, *_: Any, **__: Any) -> None:
    if _fits.pop(id(callbacks), None):
        totals.progress.close(id(callbacks))


@remarks.harmless
def _lone_batch_begins(*_: Any, **__: Any) -> None:
    precedence.sources.expect(precedence.KERAS)


@remarks.harmless
def _lone_batch_ended(*_: Any, **__: Any) -> None:
    if not any(fit.callbacks() for fit in _fits.values()):  # Within `fit`, it is a part of that batch.
        precedence.sources.count(precedence.KERAS)


def _watch(keras: Any) -> None:
    callbacks = getattr(getattr(keras, "callbacks", None), "CallbackList", None)
    if not (hasattr(callbacks, "on_train_batch_end") and hasattr(keras, "Model")):
        return  # This is a very old release, or the user's own module of the same name.
    patching.before(callbacks, "on_train_begin", _train_begins)
    patching.before(callbacks, "on_epoch_begin", _epoch_begins)
    patching.after(callbacks, "on_train_batch_end", _batch_ended)
    patching.before(callbacks, "on_train_end", _train_ends)
    patching.before(keras.Model, "train_on_batch", _lone_batch_begins)
    patching.after(keras.Model, "train_on_batch", _lone_batch_ended)


# By a module's name, this has the function that patches it once the script has imported it.
CHANGES = {"keras": _watch, "tf_keras": _watch}
