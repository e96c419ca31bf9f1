"""The curves of the metrics that a run's jobs log or print."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import altair as alt
import numpy as np

from tensorshare.api.metrics.best import is_finite
from tensorshare.api.results.job_results import JobResults
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.widgets.drawing import BLUE, Chart, labels, message
from tensorshare.widgets.run_charts import latest
from tensorshare.widgets.templates import Filled

MOST_CURVES, MOST_METRICS, MOST_COLOURS = 24, 6, 10
MOST_POINTS = 100  # A curve is averaged down to so many points.


def metric_curves(run: Run, names: str | Iterable[str] | None = None) -> Chart:
    """Draw each metric by step, with a line for each job and a colour for each value of a parameter.

    Args:
        names: The jobs to draw. The default is up to 24: those that are running, then those that ended last.

    Example:
        >>> ts.widgets.show(ts.widgets.metric_curves(run))
    """
    if not isinstance(run, Run):
        raise InputError(f"metric_curves takes what lab.run returns, not {type(run).__name__}.")
    if names is None:
        names = latest(run.status().to_frame(), MOST_CURVES)
    wanted = [names] if isinstance(names, str) else list(names)
    for name in (name for name in wanted if name not in run):
        raise InputError(f"Run {run.id} has no job named {name!r}.")
    filled = filled_curves(run, run._results_table(), wanted)
    return filled.chart() if filled else message("No job has logged a number yet. Use ts.log or metrics=.")


def filled_curves(run: Run, results: JobResults, names: Collection[str], picked: str = "") -> Filled | None:
    """Return the chart of these jobs' curves, or None if they have none. The picked job's are thicker."""
    every = results.columns
    drawn = [name for name in every["name"] if name in names] if results.metrics else []
    place = {name: at for at, name in enumerate(every["name"])}
    found = {name: run._metrics.curves(results.source, place[name]) for name in drawn if results.source}
    curves = [
        (name, metric, points)
        for name, by_metric in found.items()
        for metric, (steps, values) in by_metric.items()
        if (
            points := [
                x for p in zip(steps, values, strict=True) if is_finite(p[1]) and abs(p[1]) < 1e300 for x in p
            ]
        )
    ]
    if not curves:
        return None
    known = list(dict.fromkeys(metric for _, metric, _ in curves))
    metrics, short = labels(known[:MOST_METRICS]), labels(drawn)
    coloured_by = _colouring(results)
    texts = ["-" if value is None else str(value) for value in every[coloured_by or "state"]]
    colour_of, legend = dict(zip(every["name"], texts, strict=True)), labels(texts)
    lines = [
        {"job": short[name], "metric": metrics[metric], "colour": legend[colour_of[name]]}
        | {"width": 3 if name == picked else 1.3, "lone": len(points) == 2, **_averaged(points)}
        for name, metric, points in curves
        if metric in metrics
    ]
    remarks = [
        "The thick line is the job chosen above." * any(name == picked for name, _, _ in curves),
        f"{len(drawn)} of {len(texts):,} jobs." * (len(drawn) < len(texts)),
        f"The first {MOST_METRICS} metrics." * (len(known) > MOST_METRICS),
        f"Long curves are averaged to {MOST_POINTS} points."
        * any(len(c[2]) > 2 * MOST_POINTS for c in curves),
    ]
    colours = (labels([coloured_by])[coloured_by], *legend.values()) if coloured_by else ()
    heading = ("Metrics by step", " ".join(filter(None, remarks)))
    return Filled(_layout, (tuple(metrics.values()), colours), {"lines": lines}, heading)


def _layout(metrics: tuple[str, ...], colours: tuple[str, ...]) -> Chart:
    """Lay out a plot for each metric. `colours` has the legend's title and then its entries, if any."""
    colour: Any = alt.value(BLUE)
    if colours:
        colour = alt.Color("colour:N", title=colours[0], scale=alt.Scale(domain=list(colours[1:])))
    base = (
        alt.Chart(width=340 if len(metrics) < 3 else 225, height=170)
        .transform_flatten(["step", "value"])
        .encode(
            x=alt.X("step:Q", axis=alt.Axis(tickCount=5, grid=False), scale=alt.Scale(nice=False)),
            y=alt.Y("value:Q", title=None, scale=alt.Scale(zero=False), axis=alt.Axis(tickCount=5)),
            color=colour,
            tooltip=["job:N", "step:Q", alt.Tooltip("value:Q", format=".5~g")],
        )
    )
    layers = [
        base.mark_line().encode(detail="job:N", strokeWidth=alt.StrokeWidth("width:Q", scale=None)),
        base.mark_circle(size=40).transform_filter("datum.lone"),
    ]
    chart: Chart = (
        alt.LayerChart(data=alt.NamedData("lines"), layer=layers)
        .facet(alt.Facet("metric:N", title=None, sort=list(metrics)), columns=3)
        .resolve_scale(x="independent", y="independent")
    )
    return chart


def _colouring(results: JobResults) -> str | None:
    """Return the first parameter that has a few values and is no seed, or else "name" if jobs are few."""
    for column in (*(name for name in results.parameters if "seed" not in name.lower()), "name"):
        if 1 < len(set(map(str, results.columns[column]))) <= MOST_COLOURS:
            return column
    return None


def _averaged(curve: Sequence[float]) -> dict[str, list[float]]:
    """Return the means of at most `MOST_POINTS` equal parts of a curve, whose steps and values alternate."""
    points = np.array(curve).reshape(-1, 2)
    points = points[points[:, 0].argsort(kind="stable")]
    starts = np.linspace(0, len(points), min(len(points), MOST_POINTS) + 1).astype(int)
    steps, values = (np.add.reduceat(points, starts[:-1]) / np.diff(starts)[:, None]).T.tolist()
    return {"step": [round(step, 6) for step in steps], "value": [float(f"{y:.5g}") for y in values]}
