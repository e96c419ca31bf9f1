"""The panel for trying each packing method on the same utilisation series."""

from typing import Any

import ipywidgets
from markupsafe import Markup

from tensorshare.packing.methods import MAX_OVERLOAD, METHODS, TAKEN_BY, checked_demand, pack_quietly
from tensorshare.packing.result import Packing
from tensorshare.widgets import markup
from tensorshare.widgets.packing_charts import correlation_heatmap, packed_utilisation
from tensorshare.widgets.panel import Panel, labelled, row, set_visible
from tensorshare.widgets.view import Charts


class PackingPanel(Panel):
    """A panel that shows each device's load under the packing method and overload bound that you pick.

    The arguments are those of `ts.pack`.

    Attributes:
        packing: The packing that is shown, or None.

    Example:
        >>> ts.widgets.PackingPanel(ts.read_gpu_log("gpus.csv"))
    """

    def __init__(self, series: Any, *, memory: Any = None, device_memory_mib: float | None = None) -> None:
        checked_demand(series, memory, device_memory_mib)
        super().__init__(id(series))
        self.packing: Packing | None = None
        self._series, self._memory = series, (memory, device_memory_mib)
        self._method = ipywidgets.Dropdown(options=METHODS, **labelled("Method"))
        self._bound = ipywidgets.BoundedFloatText(
            100 * MAX_OVERLOAD, min=0, max=99, step=0.5, **labelled("Overloaded at most, %", "230px")
        )
        self._figures, self._charts = ipywidgets.HTML(), Charts()
        for control in (self._method, self._bound):
            control.observe(self._request, "value")
        self._lay_out([row(self._method, self._bound)], [self._figures, self._charts])

    def _refresh(self) -> None:
        method = self._method.value
        set_visible(self._bound, bounded := method in TAKEN_BY["max_overload"])
        bound = self._bound.value / 100 if bounded else None
        self.packing, self._figures.value = None, markup.words("Packing…")
        try:
            packing, warnings = pack_quietly(self._series, method, *self._memory, max_overload=bound)
        except Exception:
            self._figures.value = ""
            self._charts.draw()
            raise
        self._charts.draw(packed_utilisation(packing), correlation_heatmap(packing))
        self.packing = packing
        self._figures.value = Markup().join(
            [
                markup.words(" ".join(note for note in packing.notes if note not in warnings)),
                *map(markup.warning, warnings),
            ]
        )
