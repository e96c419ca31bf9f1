"""The static picture of a widget, which shows in its place in a saved notebook or an export.

Jupyter saves no widget, so a second output holds the picture. Its CSS hides it while the widget is on the
page, and otherwise hides Jupyter's error about the missing widget.
"""

import base64
import functools
import io
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import altair as alt
import ipywidgets
import vl_convert
from IPython.display import display
from markupsafe import Markup
from PIL import Image

from tensorshare.widgets import markup
from tensorshare.widgets.exiting import holding_exit

VEGA_LITE = "_".join(alt.SCHEMA_VERSION.split(".")[:2])
# A picture is renewed once a widget has had this long to settle, and after resting this many times as long as
# the last one took to draw. The rest has a limit, since the first picture also loads the library.
SETTLE_S, REST, LONGEST_REST_S = 3.0, 20, 15.0
_CAPTION = "This is a saved picture. Run the cell in Jupyter to use it."
_PAGE = Markup("""<div class="still-{key}"><style>
body:has(.live-{key}) :is(.still-{key}, .jp-OutputArea-child:has(.still-{key})),
.jp-OutputArea-child:not(:has(.live-{key})):has(+ .jp-OutputArea-child .still-{key}) {{ display: none; }}
</style>{content}</div>""")
_IMAGE = Markup('<img alt="A chart" style="max-width:100%" src="data:image/png;base64,{}">')


@functools.lru_cache(maxsize=16)
def png_of(spec: str) -> str:
    """Draw a Vega-Lite specification as a PNG in Base64, without fetching anything from the network."""
    picture = vl_convert.vegalite_to_png(spec, vl_version=VEGA_LITE, allowed_base_urls=[])
    small = io.BytesIO()  # With a palette, the picture takes a fifth of the size.
    Image.open(io.BytesIO(picture)).convert("RGB").quantize().save(small, "PNG", optimize=True)
    return base64.b64encode(small.getvalue()).decode()


class Still:
    """Displays a widget with its picture, and keeps the picture up to date."""

    def __init__(self, widget: ipywidgets.DOMWidget) -> None:
        self._widget, self._key = widget, uuid.uuid4().hex[:12]
        self._drawing, self._timing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._html, self._rest_s, self._is_displayed = "", 0.0, False
        widget.add_class(f"live-{self._key}")

    def display(self, caption: str = _CAPTION) -> None:
        """Output the widget, and after it the place for its picture, which `renew` fills."""
        self._caption = markup.words(caption) if caption else Markup()
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widget.model_id}
        bundle = {"text/plain": repr(self._widget), "application/vnd.jupyter.widget-view+json": view}
        display(bundle, raw=True)  # type: ignore[no-untyped-call]
        self._html, self._is_displayed = "", True
        self._send(self._caption, update=False)

    def renew(self) -> None:
        """Draw the widget as it is now, and send the picture if it has changed."""
        with self._drawing:
            began = time.monotonic()
            if self._is_displayed and self._widget.comm:
                self._send(Markup().join([self._caption, *_parts(self._widget)]), update=True)
            self._rest_s = min(LONGEST_REST_S, REST * (time.monotonic() - began))

    def renew_soon(self) -> None:
        """Have `renew` called from a thread of its own, unless that is already arranged."""
        with self._timing:
            if self._is_displayed and self._timer is None:
                self._timer = threading.Timer(SETTLE_S + self._rest_s, self._on_timer)
                self._timer.daemon = True
                self._timer.start()

    def _on_timer(self) -> None:
        with self._timing:
            self._timer = None
        with holding_exit():
            self.renew()

    def _send(self, content: Markup, update: bool) -> None:
        if (html := str(_PAGE.format(key=self._key, content=content))) != self._html:
            self._html = html
            display({"text/html": html, "text/plain": ""}, raw=True, display_id=self._key, update=update)  # type: ignore[no-untyped-call]


def _parts(widget: Any) -> Iterator[Markup]:
    """Yield the text, tables and charts that a widget shows. Controls and hidden tabs are left out."""
    if widget.comm is None or widget.layout.display == "none":
        return
    if isinstance(widget, ipywidgets.HTML):
        yield Markup(widget.value)  # A panel has escaped its users' text already.
    elif isinstance(widget, ipywidgets.Tab):
        yield markup.words(widget.titles[widget.selected_index], bold=True)
        yield from _parts(widget.children[widget.selected_index])
    elif hasattr(widget, "as_html"):
        yield widget.as_html()
    else:
        yield from (_IMAGE.format(png_of(spec)) for spec in getattr(widget, "specs", ()))
        for child in getattr(widget, "children", ()):
            yield from _parts(child)
