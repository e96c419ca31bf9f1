"""The still of a widget: its words and charts, which show in its place in a saved notebook or an export.

Jupyter saves no widget, so two more outputs follow it. One has the words as HTML, and one has the charts as
a PNG. They cannot be one output, since an export prefers HTML to a PNG, and then sanitises its images away.

A still follows every change to the widgets that it shows. It takes the value of each `ipywidgets.HTML`, and
leaves out controls and whatever is hidden. Any other widget takes part through one of two methods:
`as_html()` returns its words, built with `markup`, and `as_specs()` returns its Vega-Lite charts as JSON.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ipywidgets
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display
from markupsafe import Markup

from tensorshare.widgets import markup
from tensorshare.widgets.closing import close_all
from tensorshare.widgets.exiting import holding_exit
from tensorshare.widgets.pictures import png_of
from tensorshare.widgets.scripted import Scripted

# A still is renewed this long after a change, or the longer time if the widget keeps changing by itself.
SETTLE_S, LIVE_SETTLE_S = 0.5, 3.0
# Drawing competes with the jobs, so a live widget's charts rest this many times as long as they took to draw.
REST, LONGEST_REST_S = 40, 120.0
CAPTION = "This is a saved picture. Run the cell in Jupyter to use it."
# The rules hide the still while its widget is on the page, and otherwise hide "Loading widget...".
# A sanitising export turns the rules into text, which their box hides by the export's own classes.
_RULES = Markup("""<div class="still-{key} lm-Widget lm-mod-hidden hidden"><style>
body:has(.live-{key}) {output}:has(.still-{key}),
body:has(.live-{key}) {output}:has(.still-{key}) + {output},
.jp-OutputArea-child:not(:has(.live-{key})):has(+ .jp-OutputArea-child .still-{key}) {{ display: none; }}
</style></div>""")
_OUTPUT = ":is(.jp-OutputArea-child, .output_container)"  # JupyterLab and VS Code wrap an output in these.
_BLANK = {"text/plain": ""}


class _Relay(Scripted):
    """An unseen widget that writes `outputs` into the notebook, from the output that starts with `mark`."""

    mark = traitlets.Unicode().tag(sync=True)
    outputs: Any = traitlets.List().tag(sync=True)
    _script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")


class Still:
    """Displays a widget with its still, and keeps the still up to date.

    Args:
        is_live: Tells whether the widget keeps changing by itself, so that not every change is worth drawing.
    """

    def __init__(
        self, widget: ipywidgets.DOMWidget, caption: str = CAPTION, is_live: Callable[[], bool] = bool
    ) -> None:
        self._widget, self._is_live, self._key = widget, is_live, uuid.uuid4().hex[:12]
        self._head = _RULES.format(key=self._key, output=_OUTPUT) + (caption and markup.words(caption))
        self._drawing, self._timing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._outputs = {"words": {"text/html": str(self._head), **_BLANK}, "charts": _BLANK}
        self._drawn: dict[str, list[str]] = {}  # This has the charts in the PNG, by their widgets' ids.
        self._failure, self._rests_until = Markup(), 0.0
        self._relay: _Relay | None = None
        widget.add_class(f"live-{self._key}")

    @property
    def is_displayed(self) -> bool:
        """Whether a notebook has the still."""
        return self._relay is not None

    def display(self) -> None:
        """Output the widget, and after it the still as it stands. Outside a kernel, output only a line."""
        if not hasattr(get_ipython(), "kernel"):
            display({"text/plain": repr(self._widget)}, raw=True)  # type: ignore[no-untyped-call]
            return
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        with self._drawing:
            display({"application/vnd.jupyter.widget-view+json": view, **_BLANK}, raw=True)  # type: ignore[no-untyped-call]
            for name in self._outputs:
                self._publish(name, update=False)
            if self._relay is None:
                self._relay = relay = _Relay(mark=f'<div class="still-{self._key}')
                self._widget.observe(lambda _: close_all([relay]), "comm")
        self._renew_soon()

    def renew(self, may_rest: bool = False) -> None:
        """Send what has changed. With `may_rest`, charts that were drawn lately are left for later."""
        with self._drawing:
            if not (self.is_displayed and self._widget.comm):
                return
            shown = list(self._follow(self._widget))
            words = self._head + Markup().join(map(_words, shown))
            charts = {one.model_id: one.as_specs() for one in shown if hasattr(one, "as_specs")}
            self._send("words", {"text/html": str(words + self._failure), **_BLANK})
            if charts == self._drawn:
                return
            if may_rest and charts.keys() == self._drawn.keys() and time.monotonic() < self._rests_until:
                self._renew_soon()
                return
            self._draw(charts)
            self._send("words", {"text/html": str(words + self._failure), **_BLANK})

    @contextmanager
    def going_first(self) -> Iterator[None]:
        """Renew the still after the block, before the block's words reach the screen.

        Whoever reads those words and then saves the notebook is thus sure to save them.
        """
        with ExitStack() as held:
            for widget in self._follow(self._widget):
                if isinstance(widget, ipywidgets.HTML):
                    held.enter_context(widget.hold_sync())
            yield
            self.renew()

    def _follow(self, widget: Any) -> Iterator[Any]:
        """Yield the widgets that are on show, from the top down, and observe their changes from now on."""
        if widget.comm is None:
            return
        widget.layout.observe(self._renew_soon, "display")
        if widget.layout.display == "none":
            return
        widget.observe(self._renew_soon)
        yield widget
        children = () if hasattr(widget, "as_html") else getattr(widget, "children", ())
        if hasattr(widget, "selected_index"):  # Tabs, stacks and accordions show one child at most.
            children = [child for at, child in enumerate(children) if at == widget.selected_index]
        for child in children:
            yield from self._follow(child)

    def _draw(self, charts: dict[str, list[str]]) -> None:
        began, output, self._failure = time.monotonic(), _BLANK, Markup()
        if specs := [spec for some in charts.values() for spec in some]:
            try:
                output = {"image/png": png_of(specs), "text/plain": "A picture of the charts."}
            except ValueError as error:  # The live charts may still work, as when their data is at a URL.
                self._failure = markup.warning(f"No picture could be drawn. {error}".partition("\n    at")[0])
        self._send("charts", output)
        self._drawn, now = charts, time.monotonic()
        self._rests_until = now + min(LONGEST_REST_S, REST * (now - began)) * bool(specs)

    def _renew_soon(self, _: object = None) -> None:
        with self._timing:
            if self.is_displayed and self._timer is None:
                self._timer = threading.Timer(LIVE_SETTLE_S if self._is_live() else SETTLE_S, self._on_timer)
                self._timer.daemon = True
                self._timer.start()

    def _on_timer(self) -> None:
        with self._timing:
            self._timer = None
        with holding_exit():
            self.renew(may_rest=self._is_live())

    def _send(self, name: str, output: dict[str, str]) -> None:
        if output != self._outputs[name]:
            self._outputs[name] = output
            self._publish(name, update=True)
            if self._relay is not None:
                self._relay.outputs = list(self._outputs.values())

    def _publish(self, name: str, update: bool) -> None:
        display(self._outputs[name], raw=True, display_id=f"{self._key}-{name}", update=update)  # type: ignore[no-untyped-call]


def _words(widget: Any) -> Markup:
    """Return the words that a widget itself shows, without those of its children."""
    if hasattr(widget, "as_html"):
        return Markup(widget.as_html())
    if isinstance(widget, ipywidgets.HTML):
        return Markup(widget.value)  # A panel has escaped its users' text already.
    if getattr(widget, "selected_index", None) is not None and any(widget.titles):
        return markup.words(widget.titles[widget.selected_index], bold=True)
    return Markup()
