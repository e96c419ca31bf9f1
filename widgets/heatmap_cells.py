"""The colours and words of a heatmap's cells, for each position of its limit slider."""

import base64
import io
from typing import Any

import altair as alt
import numpy as np
import pandas as pd
from PIL import Image, ImageColor

from tensorshare.api.results.pairs import LIMITS
from tensorshare.widgets.drawing import SLIDER_STEP

# A cell's shade is the lowest limit at which its pair passes. It runs from -1 for a limit of 1, through 0 for
# the slider's, to 1 for the highest or none. So the slider's limit parts blue from orange.
_SHADES, _COLOURS = [-1, -0.001, 0.001, 1], ["#5aa2dd", "#a9d0f0", "#fde3c8", "#f0a05a"]
_UNKNOWN, _NO_FIT = "#d6d6d6", "#a0a0a0"
_LEVELS = 32  # A picture has this many shades.
_PASSES = "(datum.least <= limit + 1e-6)"
_SHADE = alt.Color(
    "shade:Q",
    scale=alt.Scale(domain=_SHADES, range=_COLOURS, clamp=True, interpolate="rgb"),
    legend=None,
)
# A bound is rounded up, as by `bound_text`.
_UPPER, _BACK = (f"(ceil(datum.{bound} * 100 - 1e-6) / 100)" for bound in ("upper", "back"))
# This Vega expression gives what decided a cell's verdict, in a word or two.
_REASON = f"""datum.source == 'does not fit' ? 'no room'
    : datum.source == 'unknown' ? ({_PASSES} ? 'safe to try' : 'unknown')
    : {_PASSES} ? (max({_UPPER}, {_BACK}) > limit + 1e-6 ? 'by pausing' : 'up to ' + format({_UPPER}, '.2f'))
    : !datum.pays ? 'no gain'
    : {_UPPER} > limit + 1e-6 ? 'up to ' + format({_UPPER}, '.2f')
    : {_BACK} > limit + 1e-6 ? 'partner ' + format({_BACK}, '.2f')
    : datum.least > {LIMITS[-1]} ? 'ruled out' : 'too near'"""


def as_rectangles(grid: alt.Chart) -> list[Any]:
    """Return layers that draw each cell as a rectangle, which the browser recolours as the slider moves."""
    cell = grid.mark_rect(stroke="white", strokeWidth=1, aria=False)
    shaded = f"({_PASSES} || datum.source == 'measured' || datum.source == 'predicted')"
    shade = (
        f"{_PASSES} ? min((datum.least - limit) / max(limit - 1, 0.05), -0.001)"
        f" : max((datum.least - limit) / max({LIMITS[-1]} - limit, 0.05), 0.001)"
    )
    grey = alt.when("datum.source == 'does not fit'").then(alt.value(_NO_FIT)).otherwise(alt.value(_UNKNOWN))
    return [
        cell.transform_filter(shaded).transform_calculate(shade=shade).encode(color=_SHADE),
        cell.transform_filter(f"!{shaded}").encode(color=grey),
    ]


def as_words(grid: alt.Chart) -> list[Any]:
    """Return layers that write each cell's verdict, its slowdown, and the reason, one below the other."""
    worded = grid.transform_calculate(verdict=f"{_PASSES} ? 'yes' : 'no'", reason=_REASON)
    ink: dict[str, Any] = {"color": "black", "aria": False}
    return [
        worded.mark_text(dy=-14, fontSize=13, fontWeight="bold", **ink).encode(text="verdict:N"),
        worded.mark_text(dy=1, fontSize=11, **ink).encode(text="label:N"),
        worded.mark_text(dy=14, fontSize=10, **ink).encode(text="reason:N"),
    ]


def as_pictures(cells: pd.DataFrame, rows: list[str], columns: list[str]) -> list[Any]:
    """Return layers that draw the cells as one picture for each limit, with a pixel for each cell.

    A large heatmap needs this, because 10,000 rectangles would lag behind the slider.
    """
    channels = np.array([ImageColor.getrgb(colour) for colour in _COLOURS]).T
    ramp = np.linspace(-1, 1, _LEVELS)
    palette = np.array([np.interp(ramp, _SHADES, channel) for channel in channels]).T.tolist()
    palette += map(ImageColor.getrgb, (_UNKNOWN, _NO_FIT, "white"))
    untimed, least = [cells.source == "unknown", cells.source == "does not fit"], cells.least.to_numpy()
    greys, half = np.select(untimed, [_LEVELS, _LEVELS + 1], 0), _LEVELS // 2
    places = (
        pd.Index(rows).get_indexer(pd.Index(cells.job)),
        pd.Index(columns).get_indexer(pd.Index(cells.partner)),
    )
    pixels, pictures = np.full((len(rows), len(columns)), _LEVELS + 2, np.uint8), []
    for step, limit in enumerate(LIMITS):
        passing = np.interp(least, [1, max(limit, 1.05)], [0, half - 1])
        failing = np.where(greys, greys, np.interp(least, [limit, LIMITS[-1] + 0.05], [half, _LEVELS - 1]))
        pixels[places] = np.where(least <= limit + 1e-6, passing, failing)
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.putpalette([round(value) for colour in palette for value in colour])
        picture.save(file, "PNG", transparency=_LEVELS + 2)
        pictures.append(
            {"step": step, "url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        )
    whole: dict[str, Any] = {"x": 0, "y": 0, "x2": "width", "y2": "height", "aspect": False, "smooth": False}
    return [
        alt.Chart(alt.InlineData(values=pictures))
        .mark_image(opacity=alt.ExprRef(f"datum.step == {SLIDER_STEP} ? 1 : 0"), aria=False, **whole)
        .encode(url="url:N"),
    ]
