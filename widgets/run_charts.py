"""Charts of a live run. Each is of a bounded size, however long the run and however many its jobs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from tensorshare.api.results.report import Report
from tensorshare.core.records import ENDED_EARLY
from tensorshare.widgets.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    colours,
    data,
    labels,
    message,
    time_unit,
    title,
)

MOST_BARS, MOST_HISTORIES = 600, 16
_MOST_PAUSES = 2400  # Pauses are merged into about this many stretches of time, over all lanes.
_WIDTH, _HEIGHT = 760, 560  # Lanes shrink so as to fit this height.
_PAUSED = "#ffc53d"
_OUTCOMES = {"alone": GREY, "shared": BLUE, "over its limit": ORANGE, "did not finish": "#7b5aa6"}
_NOT_STARTED = "No job has started yet."


def run_timeline(report: Report) -> alt.LayerChart:
    """Draw which jobs were on each device, and when the guard paused them.

    Each bar is a segment, which lasts from a job's start or resumption until it ends or is suspended.
    Only the latest 600 are drawn.

    Example:
        >>> run = ts.Lab().run(ts.workloads.examples())
        >>> ts.widgets.run_timeline(run.wait())
    """
    started = report.to_frame().dropna(subset="launch_s")
    if started.empty:
        return message(_NOT_STARTED)
    segments = report.stays().rename(columns={"start_s": "launch_s"})
    jobs = latest(started, MOST_BARS).drop(columns=["device", "launch_s", "end_s"]).merge(segments, on="name")
    jobs = jobs.nlargest(MOST_BARS, "end_s").sort_values("launch_s")
    began, ended = jobs.launch_s.min(), jobs.end_s.max()
    unit, seconds = time_unit(ended)
    jobs = jobs.assign(lane=_lanes(jobs))
    over = (jobs.state == "done") & (jobs.slowdown > jobs.max_slowdown)
    cases = [jobs.state.isin(ENDED_EARLY), over, jobs.partners.map(bool)]
    names = jobs.name.map(labels(jobs.name))
    lanes = sorted(set(jobs.lane), key=lambda lane: [part.zfill(6) for part in re.split(r"(\d+)", lane)])
    lane_height = max(4, min(22, _HEIGHT // len(lanes)))
    label_fits = (jobs.end_s - jobs.launch_s) * _WIDTH > (ended - began) * (6 * names.str.len() + 8)
    bars = jobs[["lane", "slowdown"]].assign(
        name=names,
        start=jobs.launch_s / seconds,
        end=jobs.end_s / seconds,
        ran=np.select(cases, list(_OUTCOMES)[:0:-1], "alone"),
        roomy=label_fits & (lane_height >= 12),
    )
    pauses = _pauses(report, jobs, (ended - began) / max(20, min(_WIDTH, _MOST_PAUSES // len(lanes))))
    pauses[["start", "end"]] /= seconds

    span = alt.Scale(domain=[began / seconds, max(ended, began + 1) / seconds], nice=False)
    place: dict[str, Any] = {
        "x": alt.X("start:Q", title=f"{unit} since the run was submitted", scale=span),
        "y": alt.Y(
            "lane:N",
            title=None,
            scale=alt.Scale(domain=lanes, paddingInner=0.1),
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
    base = alt.Chart(data(bars)).encode(x=place["x"], y=place["y"])
    layers = [
        base.mark_bar(stroke="white", strokeWidth=0.5 if lane_height > 6 else 0.2).encode(
            x2="end:Q",
            color=colours("ran", _OUTCOMES | {"paused by the guard": _PAUSED}),
            tooltip=["name:N", "ran:N", alt.Tooltip("slowdown:Q", format=".2f")],
        ),
        alt.Chart(data(pauses))
        .mark_bar(color=_PAUSED, aria=False)
        .encode(x=place["x"], x2="end:Q", y=place["y"], opacity=alt.Opacity("share:Q", scale=None)),
        base.mark_text(align="left", dx=4, color="black")
        .encode(text="name:N")
        .transform_filter("datum.roomy"),
    ]
    cut = f"; the latest {MOST_BARS} of {len(started):,} jobs" if len(started) > MOST_BARS else ""
    heading = title("Jobs on each device", _origin(jobs) + cut)
    return alt.LayerChart(layer=layers, title=heading, width=_WIDTH, height=alt.Step(lane_height))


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
    started = started[~started.name.isin(report.services().name)]
    if names is None:
        jobs = latest(started, MOST_HISTORIES)
        history = report.history(jobs.name)
    else:
        names = [names] if isinstance(names, str) else list(names)
        jobs, history = started[started.name.isin(names)], report.history(names)
        history = history[history.name.isin(jobs.name)]
    if jobs.empty:
        return message(_NOT_STARTED)
    unit, seconds = time_unit(jobs.end_s.max())
    # A job's history begins with its first partner. Until then it ran at its own speed.
    launches = jobs[["name"]].assign(time_s=jobs.launch_s, projected_slowdown=1.0, paused_s=0.0)
    ends = jobs[["name", "projected_slowdown", "paused_s"]].assign(time_s=jobs.end_s)
    points = _stretches(pd.concat([launches, history, ends], ignore_index=True))
    short, limits = labels(jobs.name), jobs.set_index("name").max_slowdown
    frame = pd.DataFrame(
        {
            "name": points.name.map(short),
            "start": points.start / seconds,
            "end": points.time_s / seconds,
            "slowdown": points.projected_slowdown,
            "paused": points.share,
            "limit": points.name.map(limits).replace(np.inf, np.nan),
        }
    )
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
    cut = f"; {len(jobs)} of {len(started):,} jobs" if len(jobs) < len(started) else ""
    key = "Blue: the slowdown that it would end with if left alone. Dashed: its limit. Yellow: paused."
    chart: Chart = (
        alt.LayerChart(data=data(frame), layer=layers)
        .facet(
            alt.Facet("name:N", title=None, sort=list(short.values()), header=alt.Header(labelLimit=175)),
            columns=4,
            title=title("Slowdown against each limit", key, _origin(jobs) + cut),
        )
        .resolve_scale(x="independent", y="independent")
    )
    return chart


def latest(jobs: pd.DataFrame, most: int) -> pd.DataFrame:
    """Return up to `most` started jobs in the run's order, preferring the running and then the last ended."""
    started = jobs.dropna(subset="launch_s")
    return started.loc[
        started.end_s.where(started.state != "running", np.inf).nlargest(most).index
    ].sort_index()


def _origin(jobs: pd.DataFrame) -> str:
    return f"Measured on {' and '.join(dict.fromkeys(label.partition(', ')[2] for label in jobs.device))}"


def _lanes(jobs: pd.DataFrame) -> list[str]:
    """Give each row the first free lane on its device, and return the lanes. `jobs` is in launch order."""
    busy_until: dict[str, list[float]] = defaultdict(list)
    found = []
    for device, launch_s, end_s in zip(jobs.device, jobs.launch_s, jobs.end_s, strict=True):
        lanes = busy_until[device]
        lane = next((at for at, until in enumerate(lanes) if until <= launch_s + 0.05), len(lanes))
        lanes[lane : lane + 1] = [end_s]
        found.append(f"{device.partition(',')[0]} {lane}")
    return found


def _stretches(history: pd.DataFrame) -> pd.DataFrame:
    """Add when the stretch up to each point began, and the share of it for which the job was paused."""
    before = history.groupby("name")[["time_s", "paused_s"]].shift()
    share = (history.paused_s - before.paused_s) / (history.time_s - before.time_s).clip(lower=0.1)
    return history.assign(
        start=before.time_s.fillna(history.time_s), share=share.fillna(0).clip(0, 1).round(2)
    )


def _pauses(report: Report, jobs: pd.DataFrame, width_s: float) -> pd.DataFrame:
    """Return the pauses of each lane. Those that end in one stretch of `width_s` are merged into one.

    A merged pause is drawn as strongly as the strongest of its parts.
    """
    points = _stretches(report.history(jobs.name[jobs.paused_s > 0].unique()))
    points = points[points.share > 0].merge(jobs[["name", "lane", "launch_s", "end_s"]], on="name")
    points = points[(points.time_s > points.launch_s) & (points.start < points.end_s)]
    stretches = points.groupby(["lane", (points.time_s // max(width_s, 0.01)).rename("stretch")])
    merged = stretches.agg(start=("start", "min"), end=("time_s", "max"), share=("share", "max"))
    return merged.reset_index().drop(columns="stretch")
