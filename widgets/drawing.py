"""The colours, titles, labels and data helpers that the charts have in common."""

import json
import re
from collections.abc import Iterable

import altair as alt
import pandas as pd

from tensorshare.api.commands import unused
from tensorshare.api.results.pairs import LIMITS

# These colours can be told apart with red-green colour blindness, and on a light or a dark page.
BLUE, ORANGE, GREY, YELLOW = "#3585c5", "#e66101", "#a6a6a6", "#ffc53d"
LABEL_LENGTH = 32
# This Vega expression cuts the middle out of a long label, because commands differ at their ends.
SHORTENED = f"truncate(datum.label, {LABEL_LENGTH}, 'center')"
SLIDER_STEP = "round((limit - 1) * 20)"  # This Vega expression gives the slider's index into LIMITS.
# Every JavaScript object has members of these names. Vega fails on a facet that is named like one.
_BUILT_IN = re.compile(r"constructor|to\w*String|valueOf|hasOwnProperty|isPrototypeOf|propertyIs\w+|__\w+__")

Chart = alt.LayerChart | alt.FacetChart


def data(frame: pd.DataFrame) -> alt.InlineData:
    """Return a frame's rows as inline values, to which Altair's limit of 5,000 rows does not apply."""
    inline = alt.InlineData(values=[])
    # The constructor would check each row against the schema, which takes 2 s for a large heatmap.
    inline.values = json.loads(frame.to_json(orient="records", double_precision=4))
    return inline


def message(text: str) -> alt.LayerChart:
    """Return a chart that holds only this text, to stand in where there is nothing to draw."""
    words = alt.Chart(alt.InlineData(values=[{"text": text}])).mark_text().encode(text="text:N")
    return alt.LayerChart(layer=[words], width=420, height=30, view=alt.ViewBackground(stroke=None))


def title(text: str, *subtitle: str) -> alt.TitleParams:
    """Return a left-aligned chart title, with one line for each subtitle."""
    return alt.Title(text, subtitle=list(subtitle), anchor="start")


def colours(field: str, named: dict[str, str]) -> alt.Color:
    """Return a colour encoding of `field`, in which `named` maps each value to its colour."""
    scale = alt.Scale(domain=list(named), range=list(named.values()))
    return alt.Color(f"{field}:N", title=None, scale=scale, legend=alt.Legend(orient="bottom"))


def limit_slider(limit: float) -> alt.Parameter:
    """Return the parameter "limit", with a slider that starts at the highest of `LIMITS` within `limit`."""
    slider = alt.binding_range(min=LIMITS[0], max=LIMITS[-1], step=0.05, name="If every job's limit were")
    return alt.param(name="limit", value=max(step for step in LIMITS if step <= limit), bind=slider)


def labels(names: Iterable[str]) -> dict[str, str]:
    """Map each name to a label that is short enough for a chart and still distinct from the others."""
    half, taken = LABEL_LENGTH // 2, set[str]()
    found = {}
    for name in dict.fromkeys(names):
        short = name if len(name) <= LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
        found[name] = unused(short + "\N{ZERO WIDTH SPACE}" * bool(_BUILT_IN.fullmatch(short)), taken)
    return found


def time_unit(span_s: float) -> tuple[str, int]:
    """Return the unit that suits a time axis of this span, and the unit's length in seconds."""
    return ("hours", 3600) if span_s > 7200 else ("minutes", 60) if span_s > 300 else ("seconds", 1)


def thinned(frame: pd.DataFrame, by: list[str], time: str, most: int) -> pd.DataFrame:
    """Reduce each group to at most `most` rows. Each row holds the peaks of the stretch that ends at it.

    Args:
        by: The columns that identify a group.
        time: The column that holds each row's time.
    """
    if frame.empty or frame.groupby(by).size().max() <= most:
        return frame
    since = frame[time] - frame[time].min()
    stretch = (since / (since.max() or 1) * most).astype(int).clip(upper=most - 1).rename("stretch")
    return frame.groupby([*by, stretch], sort=False).max().reset_index().drop(columns="stretch")
