"""The colouring of a heatmap's cells for each position of its limit slider."""

import base64
import io
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from PIL import Image, ImageColor

from tensorshare.api.results.pairs import LIMITS
from tensorshare.widgets.drawing import BLUE

SLIDER_STEP = "round((limit - 1) * 20)"  # This Vega expression gives the slider's index into LIMITS.
# One scale serves both verdicts. A shade is how much a job is slowed, negated if the pair does not pass.
_SHADES, _COLOURS = [-1.5, -0.005, 0.005, 1.5], ["#e07b28", "#fde3c8", "#cfe5f7", BLUE]
_UNKNOWN, _UNKNOWN_PASSES, _NO_FIT = "#d6d6d6", "#a9bdd3", "#7a7a7a"
_LEVELS = 16  # A picture has this many shades for passing pairs, and as many for failing ones.
_SHADE = alt.Color(
    "shade:Q",
    scale=alt.Scale(domain=_SHADES, range=_COLOURS, clamp=True, interpolate="rgb"),
    legend=alt.Legend(
        title=None,
        orient="top",
        gradientLength=260,
        gradientThickness=10,
        gradientOpacity=1,
        values=[-1.5, 0, 1.5],
        labelExpr="datum.value ? '2.5x, ' + (datum.value > 0 ? 'passes' : 'does not pass') : '1x'",
    ),
)


def as_rectangles(grid: alt.Chart) -> list[Any]:
    """Return layers that draw each cell as a rectangle, which the browser recolours as the slider moves."""
    passes, cell = "datum.least <= limit + 1e-6", grid.mark_rect(stroke="white", strokeWidth=1, aria=False)
    timed = "(datum.source == 'measured' || datum.source == 'predicted')"
    grey = (
        alt.when("datum.source == 'does not fit'")
        .then(alt.value(_NO_FIT))
        .when(passes)
        .then(alt.value(_UNKNOWN_PASSES))
        .otherwise(alt.value(_UNKNOWN))
    )
    return [
        cell.transform_filter(timed)
        .transform_calculate(shade=f"({passes} ? 1 : -1) * max(datum.slowdown - 1, 0.01)")
        .encode(color=_SHADE),
        cell.transform_filter(f"!{timed}").encode(color=grey),
    ]


def as_pictures(cells: pd.DataFrame, rows: list[str], columns: list[str]) -> list[Any]:
    """Return layers that draw the cells as one picture for each limit, with a pixel for each cell.

    A large heatmap needs this, because 10,000 rectangles would lag behind the slider.
    """
    ramp = np.linspace(0.005, 1.5, _LEVELS)
    channels = np.array([ImageColor.getrgb(colour) for colour in _COLOURS]).T
    palette = np.array([np.interp([*-ramp, *ramp], _SHADES, channel) for channel in channels]).T.tolist()
    unknown = len(palette)
    palette += map(ImageColor.getrgb, (_UNKNOWN, _UNKNOWN_PASSES, _NO_FIT, "white"))
    level = ((cells.slowdown.fillna(1) - 1) / 1.5 * (_LEVELS - 1)).round().clip(0, _LEVELS - 1)
    untimed, least = [cells.source == "unknown", cells.source == "does not fit"], cells.least.to_numpy()
    failing = np.select(untimed, [unknown, unknown + 2], level)
    passing = np.select(untimed, [unknown + 1, unknown + 2], level + _LEVELS)
    places = (
        pd.Index(rows).get_indexer(pd.Index(cells.job)),
        pd.Index(columns).get_indexer(pd.Index(cells.partner)),
    )
    pixels, pictures = np.full((len(rows), len(columns)), unknown + 3, np.uint8), []
    for step, limit in enumerate(LIMITS):
        pixels[places] = np.where(least <= limit + 1e-6, passing, failing)
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.putpalette([round(value) for colour in palette for value in colour])
        picture.save(file, "PNG", transparency=unknown + 3)
        pictures.append(
            {"step": step, "url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        )
    whole: dict[str, Any] = {"x": 0, "y": 0, "x2": "width", "y2": "height", "aspect": False, "smooth": False}
    return [
        alt.Chart(alt.InlineData(values=pictures))
        .mark_image(opacity=alt.ExprRef(f"datum.step == {SLIDER_STEP} ? 1 : 0"), aria=False, **whole)
        .encode(url="url:N"),
        alt.Chart(alt.InlineData(values=[{"shade": 0}]))
        .mark_point(opacity=0, x=0, y=0, aria=False)
        .encode(color=_SHADE),
    ]
