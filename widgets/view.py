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
from typing import Any, ClassVar

import altair as alt
import ipywidgets
import platformdirs
import traitlets

from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.widgets.converter import convert
from tensorshare.widgets.pictures import png_of
from tensorshare.widgets.scripted import Scripted
from tensorshare.widgets.stills import Still
from tensorshare.widgets.templates import Filled

_CSS = """
.tensorshare-charts { display: flex; flex-wrap: wrap; align-items: start; gap: 16px; overflow-x: auto; }
.tensorshare-charts .vega-embed { display: flex; flex-direction: column-reverse; align-items: start; }
.tensorshare-charts svg.marks { max-width: 100%; height: auto; }
.tensorshare-charts .vega-bind { color: var(--jp-ui-font-color1); margin: 6px 0; }
.tensorshare-charts .vega-bind input { margin: 0 8px; width: 220px; vertical-align: middle; }
"""
# Each chart's script is this small one, which loads the bundle once for the whole page.
_LOADER = """export default { render: onBox(async (context) => {
  const id = context.model.get("_vega").replace("IPY_MODEL_", "");
  const vega = await context.model.widget_manager.get_model(id);
  if (!vega.get("script")) await new Promise((go) => vega.on("change:script", go));
  const script = vega.get("script"), loaded = (globalThis.tensorshareViews ??= new Map());
  const address = () => URL.createObjectURL(new Blob([script], { type: "text/javascript" }));
  if (!loaded.has(script)) loaded.set(script, import(address()));
  return (await loaded.get(script)).default.render(context);
}) };"""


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


class _Vega(ipywidgets.Widget):
    """An unseen widget that holds the bundle, nearly 1 MB, for all of a kernel's charts."""

    script = traitlets.Unicode().tag(sync=True)
    _latest: ClassVar["_Vega | None"] = None

    @classmethod
    def shared(cls) -> "_Vega":
        """Return the kernel's own, or a new one if `Widget.close_all` has closed that."""
        if cls._latest is None or cls._latest.comm is None:
            cls._latest = cls()
        return cls._latest


class ChartView(Scripted):
    """A widget that draws Vega-Lite charts in the browser.

    Attributes:
        specs: The specification of each chart, as JSON text.
        clicked: The `job` and the `partner` of the mark that was last clicked, or else its `pick`.
        limit: The position of a heatmap's slider, or None until the browser has set it.
    """

    specs = traitlets.List(traitlets.Unicode()).tag(sync=True)
    clicked = traitlets.List(traitlets.Unicode()).tag(sync=True)
    limit = traitlets.Float(None, allow_none=True).tag(sync=True)
    _vega = traitlets.Instance(_Vega).tag(sync=True, **ipywidgets.widget_serialization)
    _css, _script = _CSS, _LOADER

    def __init__(self, **options: Any) -> None:
        super().__init__(_vega=_Vega.shared(), **options)

    def draw(self, specs: list[str]) -> None:
        """Show these charts. A kernel's first call also sends Vega."""
        self._vega.script = _bundle()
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
    """A place for charts. Vega is sent only once there is something to draw."""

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
        return {**super()._repr_mimebundle_(**options), "image/png": png_of(self.as_specs())}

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
