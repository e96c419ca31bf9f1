"""The chart of a data-parallel step: when its device computes, and when its link carries gradients."""

from collections.abc import Mapping

import altair as alt
import pandas as pd

from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, colours, data, title

_WIDTH = 720


def step_timeline(heading: str, spans: pd.DataFrame, longest_s: float) -> alt.LayerChart:
    """Draw one step's spans, on a time axis that ends at `longest_s`."""
    start_ms, end_ms = 1000 * spans.start_s, 1000 * spans.end_s
    frame = spans.assign(
        lane=spans.work.map(lambda work: "link" if work == "transfer" else "device"),
        start_ms=start_ms,
        end_ms=end_ms,
        middle=(start_ms + end_ms) / 2,
        roomy=spans.layer.notna() & ((spans.end_s - spans.start_s) * _WIDTH / longest_s > 11),
    )
    base = alt.Chart().encode(y=alt.Y("lane:N", title=None))
    scale = alt.Scale(domain=[0, 1000 * longest_s], nice=False)
    axis = alt.Axis(grid=False, title="ms since the backward pass began", titleFontWeight="normal")
    layers = [
        base.mark_bar(stroke="white", strokeWidth=0.5).encode(
            x=alt.X("start_ms:Q", scale=scale, axis=axis),
            x2="end_ms:Q",
            color=colours("work", {"backward": ORANGE, "forward": BLUE, "transfer": GREY}).legend(
                orient="right"
            ),
        ),
        base.mark_text(fontSize=9).encode(x="middle:Q", text="layer:N").transform_filter("datum.roomy"),
    ]
    return alt.LayerChart(
        data=data(frame), layer=layers, title=title(heading), width=_WIDTH, height=alt.Step(24)
    )


def step_timelines(steps: Mapping[str, pd.DataFrame]) -> list[alt.LayerChart]:
    """Draw several steps on one time scale, each under its name and its length."""
    longest_s = max(spans.end_s.max() for spans in steps.values())
    return [
        step_timeline(f"{name}: {1000 * spans.end_s.max():,.0f} ms a step", spans, longest_s)
        for name, spans in steps.items()
    ]
