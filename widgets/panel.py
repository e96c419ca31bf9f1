"""The base of all panels, which work in the background, show their errors, and leave nothing behind."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import ipywidgets
from IPython.core.getipython import get_ipython

from tensorshare.api.lab import Lab
from tensorshare.core.errors import InputError, TensorShareError
from tensorshare.widgets import markup
from tensorshare.widgets.closing import close_all
from tensorshare.widgets.exiting import holding_exit
from tensorshare.widgets.stills import Still

# A live panel rests this many times as long as it worked, since on a small machine it competes with the jobs.
REST = 10
AFTER_ERROR_S = 5.0
LONGEST_WAIT_S = 30.0  # A cell waits this long at most for a panel to bring its still up to date.
_KERNEL_BUSY = "This tab fills in once the kernel is free. If a cell is running, that is when it ends."

_open: list["Panel"] = []  # These are the open panels that are not part of another panel.
_building = threading.local()
Part = TypeVar("Part", bound="Panel")


class Panel(ipywidgets.VBox):
    """A panel's base. A subclass builds its controls, calls `_lay_out`, and fills them in `_refresh`.

    A saved notebook keeps the panel's still, as `stills.py` describes. A panel that follows work with an end,
    such as a run, also defines `_outcome`.

    Args:
        subject: What the panel shows, such as a lab's path. Where a notebook does not say which cell is
            running, a new panel replaces one of its kind on the same subject.
    """

    _live = False  # A live panel tries again by itself after an error.
    _works_hidden = False  # If this is true, the panel refreshes even while its tab is hidden.

    def __init__(self, subject: Hashable) -> None:
        super().__init__()
        self._error, self._refresh_error = ipywidgets.HTML(), ipywidgets.HTML()
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._refresher: threading.Thread | None = None
        self._stale = self._closed = False
        self._shown = not getattr(_building, "part", None)
        self._parts: list[Panel] = []
        self._replaced: list[Panel] = []
        self._refreshed = threading.Condition()
        self._is_filled = False  # This turns true with the first refresh.
        self._shown_outcome: Hashable = None  # This is the `_outcome` as of the latest refresh.
        self._notice = ipywidgets.HTML(
            "" if self._shown or self._works_hidden else markup.words(_KERNEL_BUSY)
        )
        # A part is in the still of the panel that holds it.
        self._still: Still = Still(self, is_live=self._is_changing) if self._shown else _building.part._still
        if self._shown:
            self._take_over(subject)

    def close(self) -> None:
        """Stop updating, and remove the panel. Any run that it started or showed goes on.

        Example:
            >>> panel = ts.widgets.DevicesPanel(ts.Lab())
            >>> panel.close()
        """
        if hasattr(self, "_parts"):  # ipywidgets also closes a panel whose arguments were refused.
            self._stop()
        super().close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}: run this cell in Jupyter to use it."

    def _ipython_display_(self) -> None:
        self._still.display()
        if (shell := get_ipython()) and _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)

    def _outcome(self) -> Hashable:
        """Return None while the work that the panel follows goes on, and a value that names it once it ends.

        The still has the end before the screen does, and before any cell ends. This method is called after
        every cell, so it must be quick.
        """
        return None

    def _read_outcome(self) -> Hashable:
        with suppress(Exception):  # A refresh meets the same error, and shows it in the panel.
            return self._outcome()
        return self._shown_outcome

    def _on_show(self) -> Iterator["Panel"]:
        """Yield this panel and its parts, except those that are hidden or closed."""
        if self._shown and not self._closed:
            yield self
            for part in self._parts:
                yield from part._on_show()

    def _is_changing(self) -> bool:
        return any(panel._live and panel._shown_outcome is None for panel in self._on_show())

    def _catch_up(self, is_unattended: bool) -> None:
        """Wait for a new outcome to be shown, and in an unattended notebook also for the first refresh."""
        if self._read_outcome() != self._shown_outcome:
            self._request()

        def is_done() -> bool:
            is_begun = self._is_filled or not is_unattended
            return self._closed or (is_begun and self._read_outcome() in (None, self._shown_outcome))

        with self._refreshed:
            self._refreshed.wait_for(is_done, LONGEST_WAIT_S)

    def _refresh(self) -> float | None:
        """Update the panel. Return the seconds until the next update, or None to wait for a request."""
        return None

    def _lay_out(self, above: Sequence[ipywidgets.Widget], below: Sequence[ipywidgets.Widget] = ()) -> None:
        """Place the widgets, with any errors between `above` and `below`, and request the first refresh."""
        self.children = [self._notice, *above, self._error, self._refresh_error, *below]
        self._request()

    def _part(self, make: Callable[[], Part]) -> Part:
        """Build a panel inside this one by calling `make`. It is hidden until `_set_shown` is called."""
        _building.part = self
        try:
            part = make()
        finally:
            _building.part = None
        self._parts.append(part)
        return part

    def _set_shown(self, shown: bool) -> None:
        self._shown = shown
        if shown:
            self._notice.value = ""
            self._on_change()

    def _on_change(self, *_: object) -> None:
        """Refresh after the user has changed something, to which the last action's error may not apply."""
        self._error.value = ""
        self._request()

    def _request(self, *_: object) -> None:
        """Have `_refresh` called soon. One thread at most does that, and ends when nothing is due."""
        with self._lock:
            self._stale = True
            self._wake.set()
            if self._refresher is None and self._due():
                self._refresher = _start(self._keep_fresh, f"{type(self).__name__} sampler")

    def _due(self) -> bool:
        return self._stale and not self._closed and (self._shown or self._works_hidden)

    def _keep_fresh(self) -> None:
        while True:
            with self._lock:
                if not self._due():
                    self._refresher = None
                    return
                self._stale = False
                self._wake.clear()
            began, again_s = time.thread_time(), AFTER_ERROR_S if self._live else None
            with holding_exit():
                outcome = self._read_outcome()
                has_just_ended = self._is_filled and self._shown_outcome is None and outcome is not None
                saving = self._still.going_first() if has_just_ended and self._shown else nullcontext()
                with self._showing_errors(self._refresh_error), saving:
                    again_s = self._refresh()
                    self._refresh_error.value = ""
                if self._read_outcome() != outcome:  # The work has ended during the refresh.
                    self._request()
            with self._refreshed:
                self._shown_outcome, self._is_filled = outcome, True
                self._refreshed.notify_all()
            if again_s is not None:
                self._stale = True
                self._wake.wait(max(again_s, REST * (time.thread_time() - began)))

    def _button(self, label: str, action: Callable[[], object], **options: Any) -> ipywidgets.Button:
        """Return a button that runs `action` in a background thread, and shows its error in the panel."""
        button = ipywidgets.Button(description=label, layout={"width": "max-content"}, **options)
        pressed = threading.Lock()

        def act() -> None:
            try:
                with holding_exit(), self._acting():
                    action()
            finally:
                pressed.release()

        # Clicks are ignored while the action runs, so a double click counts once.
        button.on_click(lambda _: pressed.acquire(blocking=False) and _start(act, label))
        return button

    @contextmanager
    def _acting(self) -> Iterator[None]:
        """Wrap an action of the user's. Its error, if any, replaces that of the previous action."""
        self._error.value = ""
        with self._showing_errors(self._error):
            yield

    @contextmanager
    def _showing_errors(self, where: ipywidgets.HTML) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A thread's traceback would land in some other cell.
            text = str(error) if isinstance(error, TensorShareError) else f"{type(error).__name__}: {error}"
            where.value = markup.warning(text)

    def _take_over(self, subject: Hashable) -> None:
        """Stop the panels that this one replaces, such as those from an earlier run of the same cell."""
        cell, self._execution = _running_cell()
        self._place = cell or (type(self), subject)
        for old in list(_open):
            if old._place == self._place and (cell is None or old._execution != self._execution):
                old._stop()
                old.children = [ipywidgets.HTML(markup.words("A newer panel has taken this one's place."))]
                old._replaced = []
                self._replaced.append(old)
        _open.append(self)

    def _stop(self) -> None:
        self._closed = True
        self._wake.set()
        if self in _open:
            _open.remove(self)
        for part in self._parts:
            part.close()
        close_all(self.children)


def _after_cell(_: object) -> None:
    """Bring the stills up to date with what the cell did, such as waiting for a run to end."""
    # A program that executes a notebook names no cell, and misses what a thread sends between cells.
    is_unattended = _running_cell()[0] is None
    for whole in [panel for panel in _open if panel._still.is_displayed]:
        for panel in (on_show := list(whole._on_show())):
            panel._catch_up(is_unattended)
        if is_unattended or any(panel._shown_outcome is not None for panel in on_show):
            whole._still.renew()


def checked(lab: object) -> Lab:
    """Return the argument if it is a lab, and raise InputError otherwise."""
    if not isinstance(lab, Lab):
        raise InputError(f"A panel takes a lab first, as made by ts.Lab(), not {type(lab).__name__}.")
    return lab


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    """Return a horizontal box whose widgets wrap when the page is narrow."""
    return ipywidgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def labelled(label: str, width: str = "max-content") -> dict[str, Any]:
    """Return the keyword arguments that give a control this label, without cutting it short."""
    layout = {"width": width, "margin": "2px 10px 2px 4px"}
    return {"description": label, "style": {"description_width": "initial"}, "layout": layout}


def set_options(choice: ipywidgets.Dropdown, options: Sequence[Any]) -> None:
    """Replace a dropdown's options. Keep its value if that is still offered, or else choose the first."""
    if choice.options != tuple(options):
        chosen = choice.value
        choice.options = options
        choice.value = chosen if chosen in options else next(iter(options), None)


def set_choice(choice: ipywidgets.Dropdown, options: Sequence[Any], value: Any) -> None:
    """Give a dropdown these options and this value, without its showing any other meanwhile."""
    with choice.hold_sync():
        if choice.options != tuple(options):
            choice.options = options
        choice.value = value


def set_obstacle(button: ipywidgets.Button, why: str) -> None:
    """Disable a button with this reason as its tooltip, or enable it if there is none."""
    button.disabled, button.tooltip = bool(why), why or None


def set_visible(widget: ipywidgets.Widget, visible: object) -> None:
    """Show the widget if `visible` is truthy, and otherwise hide it so that it takes no space."""
    widget.layout.display = None if visible else "none"


def _start(work: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"tensorshare {name}", daemon=True)
    thread.start()
    return thread


def _running_cell() -> tuple[str | None, str | None]:
    """Return the ids of the running notebook cell and of this execution of it. Either is None if unknown."""
    request = getattr(get_ipython(), "parent_header", None) or {}
    return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")
