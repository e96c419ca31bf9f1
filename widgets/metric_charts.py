"""The curves of the metrics that a run's jobs log or print."""

from collections.abc import Collection, Iterable
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from tensorshare.api.results.job_results import JobResults
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.widgets.drawing import BLUE, Chart, labels, message, title
from tensorshare.widgets.run_charts import latest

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
        names = latest(run.status().to_frame(), MOST_CURVES).name
    wanted = [names] if isinstance(names, str) else list(names)
    for name in (name for name in wanted if name not in run):
        raise InputError(f"Run {run.id} has no job named {name!r}.")
    charts = curves_of(run, run._results_table(), wanted)
    return charts[0] if charts else message("No job has logged a number yet. Use ts.log or metrics=.")


def curves_of(run: Run, results: JobResults, names: Collection[str], picked: str = "") -> list[Chart]:
    """Return the chart of these jobs' curves, or none if they have none. The picked job's are thicker."""
    if not results.metrics:
        return []
    header, rows = results.cells()
    every = pd.DataFrame(rows, columns=header, dtype=object).set_index("name", drop=False)
    jobs = every[every.name.isin(names)]
    points = run.metrics(jobs.name)
    points = points.assign(value=pd.to_numeric(points.value, errors="coerce").astype(float))
    points = points[np.isfinite(points.value) & np.isfinite(points.step.astype(float))]
    if points.empty:
        return []
    metrics = labels(points.metric.unique()[:MOST_METRICS])
    coloured_by = _colouring(every, results.parameters)
    colour_of = jobs[coloured_by or "name"].map(lambda value: "-" if value is None else str(value))
    short, legend = labels(jobs.name), labels(colour_of)
    curves = points[points.metric.isin(metrics)].groupby(["metric", "name"], sort=False)
    lines = alt.InlineData(values=[])
    lines.values = [
        {"job": short[name], "metric": metrics[metric], "colour": legend[colour_of[name]]}
        | {"width": 3 if name == picked else 1.3, "lone": len(curve) == 1, **_averaged(curve)}
        for (metric, name), curve in ((tuple(map(str, key)), curve) for key, curve in curves)
    ]
    colour: Any = alt.value(BLUE)
    if coloured_by:
        heading = "job" if coloured_by == "name" else labels([coloured_by])[coloured_by]
        colour = alt.Color("colour:N", title=heading, scale=alt.Scale(domain=list(legend.values())))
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
    remarks = [
        "The thick line is the job chosen above." * (picked in set(points.name)),
        f"{len(jobs)} of {len(every):,} jobs." * (len(jobs) < len(every)),
        f"The first {MOST_METRICS} metrics." * (points.metric.nunique() > MOST_METRICS),
        f"Long curves are averaged to {MOST_POINTS} points." * bool(curves.size().max() > MOST_POINTS),
    ]
    chart: Chart = (
        alt.LayerChart(data=lines, layer=layers)
        .facet(
            alt.Facet("metric:N", title=None, sort=list(metrics.values())),
            columns=3,
            title=title("Metrics by step", *filter(None, [" ".join(filter(None, remarks))])),
        )
        .resolve_scale(x="independent", y="independent")
    )
    return [chart]


def _colouring(jobs: pd.DataFrame, parameters: list[str]) -> str | None:
    """Return the first parameter that has a few values and is no seed, or else "name" if jobs are few."""
    for column in (*(name for name in parameters if "seed" not in name.lower()), "name"):
        if 1 < jobs[column].map(str).nunique() <= MOST_COLOURS:
            return column
    return None


def _averaged(curve: pd.DataFrame) -> dict[str, list[float]]:
    """Return a curve's steps and values, as the means of at most `MOST_POINTS` equal parts."""
    points = curve.sort_values("step", kind="stable")[["step", "value"]].to_numpy(float)
    starts = np.linspace(0, len(points), min(len(points), MOST_POINTS) + 1).astype(int)
    means = np.add.reduceat(points, starts[:-1]) / np.diff(starts)[:, None]
    return {
        "step": [float(f"{x:.9g}") for x in means[:, 0]],
        "value": [float(f"{y:.5g}") for y in means[:, 1]],
    }
