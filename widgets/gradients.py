"""The panel that shows how the order of gradients changes a data-parallel step."""

import math

import ipywidgets
import pandas as pd

from tensorshare.core.errors import InputError
from tensorshare.gradients.timeline import METHODS, Timeline, modelled
from tensorshare.widgets import markup
from tensorshare.widgets.gradient_chart import step_timelines
from tensorshare.widgets.panel import Panel, labelled, row
from tensorshare.widgets.view import Charts

_MOST_SPANS = 5000


class GradientsPanel(Panel):
    """A panel with a modelled step under DDP, plain priority order and blocks, and sliders for the model.

    Args:
        measured: What `timeline()` returns for a model from `ts.schedule_gradients`, or its frame. It is
            drawn below, and gives the model its compute, its gradients' size and its first bandwidth.
        layers: The number of equal layers at which the slider starts, from 2 to 32.

    Example:
        >>> ts.widgets.GradientsPanel()
    """

    def __init__(self, measured: Timeline | pd.DataFrame | None = None, *, layers: int = 8) -> None:
        if not isinstance(layers, int) or not 2 <= layers <= 32:
            raise InputError(f"layers must be a whole number from 2 to 32, not {layers!r}.")
        self._measured = None if measured is None else _checked(measured)
        super().__init__(None)
        self._forward_s, self._backward_s, self._megabytes, transfer_s = 0.05, 0.1, 30.0, 0.2
        if (spans := self._measured) is not None:
            seconds = (spans.end_s - spans.start_s).groupby(spans.work).sum()
            self._forward_s, self._backward_s, transfer_s = seconds[["forward", "backward", "transfer"]]
            self._megabytes = spans.megabytes.sum()
        rate = math.log10(self._megabytes / transfer_s)
        self._rate = ipywidgets.FloatLogSlider(
            10**rate,
            min=rate - 1,
            max=rate + 1,
            step=0.05,
            readout_format=",.0f",
            **labelled("Bandwidth, MB of gradients a second", "480px"),
        )
        self._layers = ipywidgets.IntSlider(layers, min=2, max=32, **labelled("Layers", "280px"))
        self._words, self._charts = ipywidgets.HTML(), Charts()
        for control in (self._rate, self._layers):
            control.observe(self._request, "value")
        self._lay_out([row(self._rate, self._layers)], [self._words, self._charts])

    def _refresh(self) -> None:
        compute_s, transfer_s = self._forward_s + self._backward_s, self._megabytes / self._rate.value
        steps = {}
        for method in METHODS:
            spans = modelled(method, self._layers.value, self._forward_s, self._backward_s, transfer_s)
            steps[f"Modelled, {method}"] = Timeline("", spans).to_frame()
        if self._measured is not None:
            steps["Measured, blocks"] = self._measured
        self._charts.draw(*step_timelines(steps))
        self._words.value = markup.words(
            f"A step computes for {1000 * compute_s:,.0f} ms, and its {self._megabytes:,.0f} MB of gradients "
            f"travel for {1000 * transfer_s:,.0f} ms. No order beats the larger of the two. "
            "Numbers are layers, and a gap in the device's row is a wait for the link."
        )


def _checked(measured: object) -> pd.DataFrame:
    spans = measured.to_frame() if isinstance(measured, Timeline) else measured
    if (
        not isinstance(spans, pd.DataFrame)
        or not {"work", "start_s", "end_s", "layer", "megabytes"} <= set(spans.columns)
        or set(spans.work) != {"backward", "forward", "transfer"}
        or not all(spans[column].dtype.kind == "f" for column in ("start_s", "end_s", "megabytes"))
        or not spans.megabytes.sum() > 0
    ):
        raise InputError("Give what timeline() returns for a model from ts.schedule_gradients, or its frame.")
    if len(spans) > _MOST_SPANS:
        raise InputError(f"{len(spans):,} spans are too many to draw; the limit is {_MOST_SPANS:,}.")
    return spans
