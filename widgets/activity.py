"""A progress bar with a Cancel button, for a call that takes `progress=`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import ipywidgets
from markupsafe import Markup

from tensorshare.core.progress import OnProgress
from tensorshare.widgets import markup
from tensorshare.widgets.exiting import exiting
from tensorshare.widgets.panel import set_obstacle, set_visible

_DRAW_EVERY_S = 0.2


class _Cancelled(Exception):
    """Raised by the progress function to stop the work after the user has pressed Cancel."""


class Activity(ipywidgets.HBox):
    """A progress bar and a Cancel button, which appear while a long call is running."""

    def __init__(self) -> None:
        self._cancelled, self._drawn_at = False, 0.0
        self._status = ipywidgets.HTML()
        self._cancel = ipywidgets.Button(description="Cancel", icon="stop", layout={"width": "auto"})
        self._cancel.on_click(self._on_cancel)
        set_visible(self._cancel, False)
        super().__init__([self._cancel, self._status])

    @contextmanager
    def running(self, button: ipywidgets.Button, if_cancelled: str) -> Iterator[OnProgress]:
        """Yield a function to pass as `progress=`, and show the bar until the block ends.

        Args:
            button: The button that started the work. It is disabled meanwhile.
            if_cancelled: The message to show if the user cancels, which ends the block without an error.
        """
        self._cancelled, outcome = False, ""
        set_obstacle(button, "This is under way.")
        self._status.value = markup.words("Starting…")
        set_visible(self._cancel, True)
        try:
            yield self._report
        except _Cancelled:
            outcome = markup.words(if_cancelled)
        finally:
            set_visible(self._cancel, False)
            self._status.value = outcome
            set_obstacle(button, "")

    def forget(self, *_: object) -> None:
        """Remove the message about work that was cancelled."""
        if self._cancel.layout.display == "none":
            self._status.value = ""

    def as_html(self) -> Markup:
        """Return nothing, since a saved notebook would show the bar long after the work had ended."""
        return Markup()

    def close(self) -> None:
        """Remove the widget, and cancel any running work at its next progress report."""
        self._cancelled = True
        super().close()

    def _on_cancel(self, _: object) -> None:
        self._cancelled = True
        self._status.value = markup.words("Cancelling…")

    def _report(self, done: int, total: int | None, doing: str) -> None:
        if self._cancelled or exiting.is_set():
            raise _Cancelled
        if time.monotonic() > self._drawn_at + _DRAW_EVERY_S:
            self._drawn_at = time.monotonic()
            label = f"{done:,} of {total:,} done. {doing}…" if total else f"{doing}…"
            self._status.value = markup.words(markup.progress(done, total or float("inf"), label))
