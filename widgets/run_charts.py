"""Charts of a live run. Each is of a bounded size, however long the run and however many its jobs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import altair as alt
import pandas as pd

from tensorshare.api.results.report import Report
from tensorshare.core.records import ENDED_EARLY
from tensorshare.widgets.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    colours,
    labels,
    message,
    time_unit,
)
from tensorshare.widgets.templates import Filled, named

MOST_BARS, MOST_HISTORIES = 600, 16
_MOST_PAUSES = 2400  # Pauses are merged into about this many stretches of time, over all lanes.
_WIDTH, _HEIGHT = 760, 560  # Lanes shrink so as to fit this height.
_PAUSED = "#ffc53d"
_OUTCOMES = {"alone": GREY, "shared": BLUE, "over its limit": ORANGE, "did not finish": "#7b5aa6"}
_NOT_STARTED = "No job has started yet."


class _Stay(NamedTuple):
    """The time that a job spent on one device, from a start or a resumption until it left."""

    name: str
    device: str
    start_s: float
    end_s: float


def run_timeline(report: Report) -> alt.LayerChart:
    """Draw which jobs were on each device, and when the guard paused them.

    Each bar lasts from when a job starts or goes on until it ends, is put back or is suspended.
    Only the latest 600 are drawn.

    Example:
        >>> run = ts.Lab().run(ts.workloads.examples())
        >>> ts.widgets.run_timeline(run.wait())
    """
    started = report.to_frame().dropna(subset="launch_s")
    return message(_NOT_STARTED) if started.empty else filled_timeline(report, started).chart()


def filled_timeline(report: Report, started: pd.DataFrame) -> Filled:
    """Return the timeline, given the report's rows of the jobs that have started, of which there are some."""
    jobs = dict(
        zip(
            started.name.tolist(),
            _columns(started, "state", "slowdown", "max_slowdown", "partners"),
            strict=True,
        )
    )
    stays = [_Stay(name, report._labels[address], *times) for name, address, *times in report._in_groups()]
    stays = sorted(nlargest(MOST_BARS, stays, key=attrgetter("end_s")), key=attrgetter("start_s"))
    began, ended = stays[0].start_s, max(stay.end_s for stay in stays)
    (unit, seconds), lane_of, names = time_unit(ended), _lanes(stays), labels(stay.name for stay in stays)
    lanes = sorted(set(lane_of), key=lambda lane: [part.zfill(6) for part in re.split(r"(\d+)", lane)])
    lane_height, bars = max(4, min(22, _HEIGHT // len(lanes))), []
    for (name, _, start_s, end_s), lane in zip(stays, lane_of, strict=True):
        state, slowdown, limit, partners = jobs[name]
        ran = "over its limit" if state == "done" and slowdown > limit else "shared" if partners else "alone"
        label_fits = (end_s - start_s) * _WIDTH > (ended - began) * (6 * len(names[name]) + 8)
        bars.append(
            {"name": names[name], "lane": lane, "slowdown": slowdown, "start": start_s / seconds}
            | {"end": end_s / seconds, "ran": "did not finish" if state in ENDED_EARLY else ran}
            | {"roomy": label_fits and lane_height >= 12}
        )
    width_s = (ended - began) / max(20, min(_WIDTH, _MOST_PAUSES // len(lanes)))
    pauses = [
        {"lane": lane, "start": round(start_s / seconds, 4), "end": round(end_s / seconds, 4), "share": share}
        for lane, start_s, end_s, share in _pauses(report, zip(stays, lane_of, strict=True), width_s)
    ]
    cut = f"; the latest {MOST_BARS} of {len(started):,} jobs" if len(started) > MOST_BARS else ""
    heading = ("Jobs on each device", _origin(started) + cut)
    datasets: dict[str, Any] = {"bars": pd.DataFrame(bars), "pauses": pauses}
    return Filled(_timeline, (tuple(lanes), lane_height, unit), datasets, heading)


def _timeline(lanes: tuple[str, ...], lane_height: int, unit: str) -> alt.LayerChart:
    span = alt.Scale(zero=False, nice=False)
    place: dict[str, Any] = {
        "x": alt.X("start:Q", title=f"{unit} since the run was submitted", scale=span),
        "y": alt.Y(
            "lane:N",
            title=None,
            scale=alt.Scale(domain=list(lanes), paddingInner=0.1),
            axis=alt.Axis(  # Each device's first lane has its name, and a line above it.
                values=[lane for lane in lanes if lane.endswith(" 0")],
                labelExpr="slice(datum.label, 0, -2)",
                ticks=False,
                grid=True,
                bandPosition=0,
                gridColor="gray",
                labelBaseline="top",
            ),
        ),
    }
    base = named("bars").encode(x=place["x"], y=place["y"])
    layers = [
        base.mark_bar(stroke="white", strokeWidth=0.5 if lane_height > 6 else 0.2).encode(
            x2="end:Q",
            color=colours("ran", _OUTCOMES | {"paused by the guard": _PAUSED}),
            tooltip=["name:N", "ran:N", alt.Tooltip("slowdown:Q", format=".2f")],
        ),
        named("pauses")
        .mark_bar(color=_PAUSED, aria=False)
        .encode(x=place["x"], x2="end:Q", y=place["y"], opacity=alt.Opacity("share:Q", scale=None)),
        base.mark_text(align="left", dx=4, color="black")
        .encode(text="name:N")
        .transform_filter("datum.roomy"),
    ]
    return alt.LayerChart(layer=layers, width=_WIDTH, height=alt.Step(lane_height))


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
    return filled.chart() if filled else message(_NOT_STARTED)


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
    heading = ("Slowdown against each limit", key, _origin(started) + cut)
    return Filled(_histories, (unit,), {"points": frame}, heading)


def _histories(unit: str) -> Chart:
    base = alt.Chart(width=175, height=80)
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
        base.mark_rect(color=_PAUSED, aria=False)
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
            alt.Facet("name:N", title=None, sort=in_order, header=alt.Header(labelLimit=175)),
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


def _origin(jobs: pd.DataFrame) -> str:
    kinds = dict.fromkeys(label.partition(", ")[2] for label in jobs.device.tolist())
    return f"Measured on {' and '.join(kinds)}"


def _lanes(stays: Sequence[_Stay]) -> list[str]:
    """Give each stay the first free lane on its device, and return the lanes. `stays` is in time order."""
    busy_until: dict[str, list[float]] = defaultdict(list)
    found = []
    for _, device, start_s, end_s in stays:
        lanes = busy_until[device]
        lane = next((at for at, until in enumerate(lanes) if until <= start_s + 0.05), len(lanes))
        lanes[lane : lane + 1] = [end_s]
        found.append(f"{device.partition(',')[0]} {lane}")
    return found


def _paused_share(before: Sequence[float], after: Sequence[float]) -> float:
    """Return the share of the time between two points of a job's history for which it was paused."""
    return round(min(1.0, max(0.0, (after[2] - before[2]) / max(after[0] - before[0], 0.1))), 2)


def _pauses(
    report: Report, stays: Iterable[tuple[_Stay, str]], width_s: float
) -> Iterable[tuple[str, float, float, float]]:
    """Return each pause's lane, start, end and share of time. Those that end within `width_s` are merged.

    A merged pause is drawn as strongly as the strongest of its parts.
    """
    merged: dict[tuple[str, float], tuple[str, float, float, float]] = {}
    for stay, lane in stays:
        since_s, points = report._points(stay.name)
        for before, after in (pair for pair in pairwise(points) if pair[1][2] > pair[0][2]):
            start_s, end_s, share = since_s + before[0], since_s + after[0], _paused_share(before, after)
            if share and end_s > stay.start_s and start_s < stay.end_s:
                if earlier := merged.get(key := (lane, end_s // max(width_s, 0.01))):
                    start_s, end_s, share = (
                        min(start_s, earlier[1]),
                        max(end_s, earlier[2]),
                        max(share, earlier[3]),
                    )
                merged[key] = (lane, start_s, end_s, share)
    return merged.values()
