"""Widgets that show charts with no network, in the page's colours.

Altair's own `JupyterChart` blanks while it redraws, and gains a listener with each redraw, so it cannot
show a chart that is live for days.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import altair as alt
import anywidget
import ipywidgets
import platformdirs
import traitlets

from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.widgets.converter import convert
from tensorshare.widgets.pictures import png_of
from tensorshare.widgets.stills import Still
from tensorshare.widgets.templates import Filled

_CSS = """
.tensorshare-charts { display: flex; flex-wrap: wrap; align-items: start; gap: 16px; overflow-x: auto; }
.tensorshare-charts .vega-embed { display: flex; flex-direction: column-reverse; align-items: start; }
.tensorshare-charts svg.marks { max-width: 100%; height: auto; }
.tensorshare-charts .vega-bind { color: var(--jp-ui-font-color1); margin: 6px 0; }
.tensorshare-charts .vega-bind input { margin: 0 8px; width: 220px; vertical-align: middle; }
"""
# anywidget gives up on a module that takes 2 s to load, as Vega can on a busy machine. So the widget's module
# is this small one, which loads the bundle once for the whole page.
_LOADER = """export default { async render(context) {
  if (!context.model.get("_script")) await new Promise((go) => context.model.on("change:_script", go));
  const script = context.model.get("_script"), loaded = (globalThis.tensorshareViews ??= new Map());
  const blob = new Blob([script], { type: "text/javascript" });
  if (!loaded.has(script)) loaded.set(script, import(URL.createObjectURL(blob)));
  return (await loaded.get(script)).default.render(context);
} };"""


@functools.cache
def _bundle() -> str:
    """Return view.js bundled with Vega. That takes seconds, so the result is kept in the user's cache."""
    source = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    digest = hashlib.sha256(f"{source}{alt.SCHEMA_VERSION}{version('vl-convert-python')}".encode())
    kept = platformdirs.user_cache_path("tensorshare") / f"view-{digest.hexdigest()[:16]}.js"
    with suppress(OSError):
        return kept.read_bytes().decode()
    bundle = str(convert("javascript_bundle", source))
    with suppress(OSError, InputError):
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_files([(kept, bundle.encode())])
    return bundle


def svg_of(chart: alt.TopLevelMixin | Filled) -> str:
    """Render a chart as SVG text, without fetching anything from the network."""
    return str(convert("vegalite_to_svg", _spec(chart), allowed_base_urls=[]))


def _spec(chart: alt.TopLevelMixin | Filled) -> str:
    if isinstance(chart, Filled):
        return chart.spec()
    return json.dumps(chart.to_dict(validate=False), separators=(",", ":"))


class ChartView(anywidget.AnyWidget):
    """A widget that draws Vega-Lite charts in the browser, with its own copy of Vega.

    Attributes:
        specs: The specification of each chart, as JSON text.
        clicked: The `job` and the `partner` of the mark that was last clicked, or else its `pick`.
        limit: The position of a heatmap's slider, or None until the browser has set it.
    """

    specs = traitlets.List(traitlets.Unicode()).tag(sync=True)
    clicked = traitlets.List(traitlets.Unicode()).tag(sync=True)
    limit = traitlets.Float(None, allow_none=True).tag(sync=True)
    _script = traitlets.Unicode().tag(sync=True)
    _css, _esm = _CSS, _LOADER

    def draw(self, specs: list[str]) -> None:
        """Show these charts. The first call also sends Vega."""
        self._script = _bundle()
        self.specs = specs

    def as_specs(self) -> list[str]:
        """Return the charts for a saved notebook, with any slider where the reader has left it."""
        return [spec if self.limit is None else _at_limit(spec, self.limit) for spec in self.specs]


def _at_limit(spec: str, limit: float) -> str:
    chart = json.loads(spec)
    sliders = [param for param in chart.get("params", ()) if param["name"] == "limit"]
    for slider in sliders:
        slider["value"] = limit
    return json.dumps(chart) if sliders else spec


class Charts(ipywidgets.VBox):
    """A place for charts. It sends its copy of Vega, nearly 1 MB, only when there is something to draw."""

    def __init__(self, **options: Any) -> None:
        # The view is made now, in the cell. Just after a kernel's restart, JupyterLab can lose the updates of
        # a widget that a thread makes later.
        self.view = ChartView(layout={"display": "none"})
        super().__init__([self.view], **options)

    def draw(self, *charts: alt.TopLevelMixin | Filled) -> None:
        """Show these charts in place of the earlier ones. A call with no charts clears the view."""
        if charts or self.view.specs:
            self.view.draw(list(map(_spec, charts)))
            self.view.layout.display = None if charts else "none"

    def on_click(self, action: Callable[[list[str]], None]) -> None:
        """Have `action` called with the view's `clicked` whenever a mark is clicked."""

        def tell(change: Any) -> None:
            if change.new:
                action(change.new)
                self.view.clicked = []  # Otherwise the same mark could not be clicked again.

        self.view.observe(tell, "clicked")


class _Shown(ChartView):
    """The widget that `show` returns. A saved notebook keeps a picture of it."""

    def __repr__(self) -> str:
        return "A chart."

    def _repr_mimebundle_(self, **options: Any) -> Any:
        shown, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        return {**shown, "image/png": png_of(self.as_specs())}, metadata

    def _ipython_display_(self) -> None:
        (still := Still(self, caption="")).display()
        still.renew()


def show(chart: alt.TopLevelMixin) -> ipywidgets.DOMWidget:
    """Display a chart with no network, in the notebook's theme. A saved notebook keeps a picture of it.

    Example:
        >>> ts.widgets.show(ts.widgets.pipeline_timeline(ts.pipeline_schedule()))
    """
    if not isinstance(chart, alt.TopLevelMixin):
        raise InputError(f"show takes an Altair chart, not {type(chart).__name__}.")
    view = _Shown()
    view.draw([_spec(chart)])
    return view
