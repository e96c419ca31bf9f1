"""The chart of a run's slowdowns, which is of a bounded size however long the run and many its jobs."""

import math
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import pairwise
from typing import Any

import altair as alt
import pandas as pd

from tensorshare.api.results.report import Report
from tensorshare.widgets.drawing import BLUE, ORANGE, YELLOW, Chart, labels, message, time_unit
from tensorshare.widgets.templates import Filled

MOST_HISTORIES = 16
NOT_STARTED = "No job has started yet."


def slowdown_history(report: Report, names: Iterable[str] | None = None) -> Chart:
    """Draw each job's slowdown over time against its limit, with the guard's pauses.

    Args:
        names: The jobs to draw. The default is up to 16 jobs: those that are running, and then those that
            ended last. Services are left out.

    Example:
        >>> run = ts.Lab().run(ts.workloads.examples())
        >>> ts.widgets.slowdown_history(run.wait(), ["loader-a", "loader-b"])
    """
    started = report.to_frame().dropna(subset="launch_s")
    filled = filled_histories(report, started[~started.name.isin(report.services().name)], names)
    return filled.chart() if filled else message(NOT_STARTED)


def filled_histories(report: Report, started: pd.DataFrame, names: Iterable[str] | None) -> Filled | None:
    """Return the chart of slowdowns, given the report's rows of the trainers that have started."""
    wanted = [names] if isinstance(names, str) else names
    histories = {
        name: report._points(name) for name in (latest(started, MOST_HISTORIES) if wanted is None else wanted)
    }
    figures = _columns(started, "name", "launch_s", "end_s", "projected_slowdown", "paused_s", "max_slowdown")
    if not (jobs := [job for job in figures if job[0] in histories]):
        return None
    (unit, seconds), short, rows = time_unit(max(job[2] for job in jobs)), labels(job[0] for job in jobs), []
    for order, (name, launch_s, end_s, slowdown, paused_s, limit) in enumerate(jobs):
        since_s, points = histories[name]
        # A job's history begins with its first partner. Until then it ran at its own speed.
        launch = (launch_s - since_s, 1.0, 0.0)
        for before, after in pairwise([launch, launch, *points, (end_s - since_s, slowdown, paused_s)]):
            times = ((since_s + before[0]) / seconds, (since_s + after[0]) / seconds)
            rows.append((short[name], order, *times, after[1], _paused_share(before, after), limit))
    frame = pd.DataFrame(rows, columns=["name", "order", "start", "end", "slowdown", "paused", "limit"])
    cut = f"; {len(jobs)} of {len(started):,} jobs" if len(jobs) < len(started) else ""
    key = "Blue: the slowdown that it would end with if left alone. Dashed: its limit. Yellow: paused."
    heading = ("Slowdown against each limit", key, origin(started) + cut)
    return Filled(_histories, (unit,), {"points": frame}, heading)


def _histories(unit: str) -> Chart:
    base = alt.Chart(width=150, height=80)
    along: dict[str, Any] = {
        "title": unit,
        "scale": alt.Scale(zero=False, nice=False),
        "axis": alt.Axis(tickCount=4, grid=False),
    }
    up: dict[str, Any] = {
        "title": None,
        "scale": alt.Scale(zero=False, padding=6, nice=False),
        "axis": alt.Axis(tickCount=4),
    }
    layers = [
        base.mark_rect(color=YELLOW, aria=False)
        .encode(x=alt.X("start:Q", **along), x2="end:Q", opacity=alt.Opacity("paused:Q", scale=None))
        .transform_filter("datum.paused > 0"),
        base.mark_rule(color=ORANGE, strokeDash=[5, 3], strokeWidth=1.5).encode(
            y=alt.Y("max(limit):Q", **up)
        ),
        base.mark_line(color=BLUE).encode(x="end:Q", y="slowdown:Q"),
    ]
    in_order = alt.EncodingSortField("order", op="min")
    chart: Chart = (
        alt.LayerChart(data=alt.NamedData("points"), layer=layers)
        .facet(
            alt.Facet("name:N", title=None, sort=in_order, header=alt.Header(labelLimit=150)),
            columns=4,
        )
        .resolve_scale(x="independent", y="independent")
    )
    return chart


def latest(jobs: pd.DataFrame, most: int) -> list[str]:
    """Name up to `most` started jobs in the run's order, preferring the running and then the last ended."""
    rows = _columns(jobs, "name", "state", "end_s")
    ends = {name: math.inf if state == "running" else end_s for name, state, end_s in rows if end_s == end_s}
    chosen = set(nlargest(most, ends, key=ends.__getitem__))
    return [name for name in ends if name in chosen]


def _columns(frame: pd.DataFrame, *names: str) -> list[tuple[Any, ...]]:
    """Return these columns' rows as plain values, which for a few hundred rows is faster than pandas."""
    return list(zip(*(frame[name].tolist() for name in names), strict=True))


def origin(jobs: pd.DataFrame) -> str:
    """Say where the figures of these started jobs were measured."""
    kinds = dict.fromkeys(label.partition(", ")[2] for label in jobs.device.tolist())
    return f"Measured on {' and '.join(kinds)}"


def _paused_share(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the share of the time between two points of a job's history for which it was paused."""
    return round(min(1.0, max(0.0, (after[2] - before[2]) / max(after[0] - before[0], 0.1))), 2)
