"""The picture of a metric against each parameter, with a dot for each row of the results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import altair as alt

from tensorshare.api.metrics.best import is_finite
from tensorshare.api.standings import Standings, text_of
from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, labels
from tensorshare.widgets.scales import range_of
from tensorshare.widgets.templates import Filled

MOST_PARAMETERS, MOST_DOTS = 6, 1000
_MOST_EVENLY = 8  # A parameter with up to so many values has them evenly spaced.
_MOST_AS_SVG = 400  # More dots than this are drawn much sooner on a canvas.


class _Axis(NamedTuple):
    """A parameter's axis. Its `scale` is "linear" or "log", or else "point" over these `values`."""

    title: str
    scale: str
    values: tuple[str, ...] = ()


def filled_parameters(standings: Standings) -> Filled | None:
    """Return the chart, or None if the rows have no parameter, or fewer than two have a number."""
    scores, left_out, names = standings.scores, standings.left_out, standings.parameters[:MOST_PARAMETERS]
    scored = [row for row, (value, _) in enumerate(scores) if is_finite(value) and abs(value) < 1e300]
    if not (names and len(rows := scored[:MOST_DOTS]) > 1):
        return None
    low, high = range_of([(scores[row][0],) * 2 for row in rows], reach=8)
    dots: list[dict[str, Any]] = []
    for row in rows:
        (value, spread), job = scores[row], standings.results.jobs[standings.rows[row][0]]
        at = min(high, max(low, value))
        spread = min(spread or 0.0, (high - low) / 2 or abs(at)) * (at == value)
        dots.append(
            {"at": at, "low": at - spread, "high": at + spread, "value": text_of(value), "pick": job.row.id}
            | {"row": standings.labels[row][:200], "size": 130 if row == rows[0] else 50}
            | {"colour": ORANGE if row == rows[0] else GREY if left_out[row] else BLUE}
            | {"shape": "circle" if at == value else "triangle-up" if value > at else "triangle-down"}
        )
    axes = []
    for index, (name, title) in enumerate(labels(names).items()):
        axis, places = _axis_of(title, [standings.columns[name][row] for row in rows])
        axes.append(axis)
        for dot, place in zip(dots, places, strict=True):
            dot[f"p{index}"] = place
    remarks = [
        "Orange: best.",
        "Grey: left out." * any(dot["colour"] == GREY for dot in dots),
        "Bar: ± std." * any(dot["low"] < dot["high"] for dot in dots),
        "Triangle: off the scale." * any(dot["shape"] != "circle" for dot in dots),
        f"The first {MOST_DOTS:,} rows." * (len(scored) > MOST_DOTS),
        f"The first {MOST_PARAMETERS} parameters." * (len(standings.parameters) > MOST_PARAMETERS),
    ]
    heading = (f"{standings.choice.metric} against the parameters", " ".join(filter(None, remarks)))
    return Filled(_layout, (tuple(axes), len(dots) * len(axes) > _MOST_AS_SVG), {"dots": dots[::-1]}, heading)


def _axis_of(title: str, values: Sequence[Any]) -> tuple[_Axis, Sequence[Any]]:
    """Return the axis that suits a parameter's values, and each value's place on it."""
    numbers = [_number(value) for value in values]
    distinct = sorted({number for number in numbers if number is not None})
    if len(distinct) > _MOST_EVENLY and None not in numbers:
        return _Axis(title, "log" if 0 < 50 * distinct[0] < distinct[-1] else "linear"), numbers
    texts = list(map(text_of, values))
    order = sorted(
        zip(numbers, texts, strict=True), key=lambda pair: (pair[0] is None, pair[0] or 0, pair[1])
    )
    short = labels(text for _, text in order)
    return _Axis(title, "point", tuple(short.values())), [short[text] for text in texts]


def _number(value: Any) -> float | None:
    """Return a value as a number if it is or spells one, as the text 1e-3 does."""
    try:
        return float(value) if is_finite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _layout(axes: tuple[_Axis, ...], is_large: bool) -> alt.ConcatChart:
    plots, width = [], {1: 260, 2: 140, 4: 115}.get(len(axes), 130)
    columns = 4 if len(axes) == 4 else 3
    for index, (title, scale, values) in enumerate(axes):
        across = alt.X(
            f"p{index}:{'N' if values else 'Q'}",
            title=title,
            scale=alt.Scale(domain=list(values), padding=0.5)
            if values
            else alt.Scale(type="log" if scale == "log" else "linear", zero=False, nice=False, padding=8),
            axis=alt.Axis(
                grid=False,
                labelAngle=-40 if 7 * len(values) * max(map(len, values), default=0) > width else 0,
                labelLimit=90,
                labelOverlap=True,
                tickCount=alt.Undefined if values else 3,
            ),
        )
        ticks = alt.Axis(tickCount=5, labels=index % columns == 0)
        span = alt.Scale(zero=False, nice=False, padding=10)
        low, up = (alt.Y(field, title=None, scale=span, axis=ticks) for field in ("low:Q", "at:Q"))
        base = alt.Chart().encode(across, color=alt.Color("colour:N", scale=None))
        layers = [
            base.mark_rule(aria=False).encode(low, y2="high:Q").transform_filter("datum.low < datum.high"),
            base.mark_point(filled=True, opacity=0.8, cursor="pointer").encode(
                up,
                size=alt.Size("size:Q", scale=None),
                shape=alt.Shape("shape:N", scale=None),
                tooltip=[alt.Tooltip("row:N", title="setting"), "value:N"],
            ),
        ]
        plots.append(alt.LayerChart(layer=layers, width=width, height=190))
    return alt.ConcatChart(
        data=alt.NamedData("dots"),
        concat=plots,
        columns=columns,
        spacing=10,
        usermeta={"embedOptions": {"renderer": "canvas" if is_large else "svg"}},
    )
