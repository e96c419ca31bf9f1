"""The picture that answers "how many jobs at once?"."""

from typing import Any

import altair as alt

from tensorshare.api.results.group_sizes import GroupOutlook, GroupSize
from tensorshare.api.results.pairs import LIMITS
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.widgets.drawing import BLUE, ORANGE, SLIDER_STEP, limit_slider, message
from tensorshare.widgets.templates import Filled, named

_WIDTH, _HEIGHT = 310, 190


def group_sizes(run: Run) -> alt.HConcatChart | alt.LayerChart:
    """Draw the throughput and the worst slowdown of a run's jobs against how many of them share a device.

    Lines are predicted and dots are measured. A slider shows how many jobs another limit would let in, and
    the time that it would save.

    Example:
        >>> run = ts.Lab().run(ts.sweep("python train.py", {"seed": range(12)}))
        >>> report = run.wait()
        >>> ts.widgets.show(ts.widgets.group_sizes(run))
    """
    if not isinstance(run, Run):
        raise InputError(f"group_sizes takes what lab.run returns, not {type(run).__name__}.")
    outlook = run._group_outlook()
    if len(outlook.sizes) < 2:
        return message("Groups can be predicted once two jobs have a profile.")
    chart: alt.HConcatChart = filled_sizes(outlook).chart()
    return chart


def filled_sizes(outlook: GroupOutlook) -> Filled:
    """Return the chart of an outlook that has at least two sizes."""
    now, steps = outlook.size_at(outlook.limit)[0], []
    for step, limit in enumerate(LIMITS):
        size, verdict = outlook.verdict_at(limit)
        saving = _saving(outlook.size_at(limit)[0], now, outlook.limit)
        steps.append({"step": step, "jobs": size.jobs, "verdict": verdict, "saving": saving})
    key = f"Dots: measured on {outlook.kind}. Line: predicted. Band: out to the upper bounds."
    sizes = [{name: round(value, 2) for name, value in size._asdict().items()} for size in outlook.sizes]
    return Filled(
        _layout, (outlook.limit,), {"sizes": sizes, "steps": steps}, ("How many jobs at once?", key)
    )


def _layout(limit: float) -> alt.HConcatChart:
    points, chosen = named("sizes"), named("steps").transform_filter(f"datum.step == {SLIDER_STEP}")
    across = alt.X(
        "jobs:Q",
        title="jobs on a device",
        scale=alt.Scale(zero=False, nice=False, padding=12),
        axis=alt.Axis(tickMinStep=1, format="d", grid=False),
    )

    def curve(field: str, bound: str, label: str, lowest: float) -> list[Any]:
        up = alt.Y(
            f"{field}:Q", title=label, scale=alt.Scale(domainMin=lowest, zero=False, nice=False, padding=8)
        )
        base = points.encode(x=across, y=up)
        tips = ["jobs:Q", f"{field}:Q", alt.Tooltip(f"{bound}:Q", title="at worst"), "measured:N"]
        return [
            base.mark_area(color=BLUE, opacity=0.2).encode(y2=f"{bound}:Q"),
            base.mark_line(color=BLUE),
            base.mark_circle(color=BLUE, size=80).encode(
                opacity=alt.when("datum.measured").then(alt.value(1)).otherwise(alt.value(0)), tooltip=tips
            ),
            chosen.mark_rule(color="gray", strokeWidth=2).encode(x=across),
        ]

    at_limit = chosen.transform_calculate(slowdown="limit").encode(y="slowdown:Q")
    words: dict[str, Any] = {"x": 0, "align": "left"}
    left = [
        *curve("throughput", "least_throughput", "throughput, against one at a time", 0.9),
        chosen.mark_text(y=-30, fontWeight="bold", **words).encode(text="verdict:N"),
        chosen.mark_text(y=-14, **words).encode(text="saving:N"),
    ]
    right = [
        *curve("slowdown", "upper", "slowdown of the worst job", 1.0),
        at_limit.mark_rule(color=ORANGE, strokeDash=[5, 3], strokeWidth=1.5),
        at_limit.mark_text(text="limit", color=ORANGE, dx=4, dy=-7, **words),
    ]
    chart: alt.HConcatChart = alt.HConcatChart(
        hconcat=[alt.LayerChart(layer=layers, width=_WIDTH, height=_HEIGHT) for layers in (left, right)],
        bounds="flush",
        spacing=70,
    ).add_params(limit_slider(limit))
    return chart


def _saving(size: GroupSize, now: GroupSize, limit: float) -> str:
    in_turn = (
        f"With {size.jobs}, a long sweep ends {size.throughput:.1f}x sooner than in turn"
        if size.jobs > 1
        else "Jobs run in turn"
    )
    if size == now:
        return f"{in_turn}."
    change = now.throughput / size.throughput - 1
    more = "more" if change > 0 else "less"
    return f"{in_turn}: {abs(change):.0%} {more} time than at the run's limit of {limit:g}."
