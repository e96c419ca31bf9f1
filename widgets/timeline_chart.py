"""The timeline of a run, which shows what each job was doing when."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import altair as alt
import pandas as pd

from tensorshare.api.results import phases
from tensorshare.api.results.report import Report
from tensorshare.core.records import ENDED_EARLY
from tensorshare.widgets.drawing import BLUE, ORANGE, YELLOW, colours, labels, message, time_unit
from tensorshare.widgets.run_charts import NOT_STARTED, latest, origin
from tensorshare.widgets.templates import Filled, named

MOST_JOBS, MOST_WAITING = 120, 12
_MOST_PAUSES = 1200  # The jobs' pauses are gathered into about this many, over all rows.
_WIDTH, _HEIGHT = 540, 560  # Rows shrink so as to fit this height.
_COLOURS = {
    phases.WAITING: "#99999966",
    phases.ALONE: "#7fc8a9",
    phases.SHARED: BLUE,
    phases.PAUSED: YELLOW,
    phases.PUT_BACK: ORANGE,
    phases.SUSPENDED: "#9a7bc8",
}

Spans = Mapping[str, Sequence[phases.Span]]  # These are each job's, by its name.


def run_timeline(report: Report) -> alt.LayerChart:
    """Draw when each job waited, ran alone, shared, was paused, was put back and was suspended.

    The lengths add up to the report's figures. Only the latest 120 jobs are drawn.

    Example:
        >>> run = ts.Lab().run(ts.workloads.examples())
        >>> ts.widgets.run_timeline(run.wait())
    """
    filled = filled_timeline(report, report.to_frame())
    return filled.chart() if filled else message(NOT_STARTED)


def filled_timeline(report: Report, jobs: pd.DataFrame) -> Filled | None:
    """Return the timeline, given the report's frame, or None if no job has started."""
    started = jobs.dropna(subset="launch_s").sort_values("launch_s", kind="stable")
    if started.empty:
        return None
    waiting = jobs.name[jobs.launch_s.isna() & ~jobs.state.isin(ENDED_EARLY)].tolist()[:MOST_WAITING]
    names = [*latest(started, MOST_JOBS - len(waiting)), *waiting]
    spans = report._phases(names, _MOST_PAUSES // len(names))
    devices = {address: label.partition(",")[0] for address, label in report._labels.items()}
    cut = f"; {len(names)} of {len(jobs):,} jobs" * (len(names) < len(jobs))
    remarks = {name: _remark(report, name) for name in names}
    return _filled(spans, remarks, devices, ("What each job did", origin(started) + cut))


def filled_forecast(spans: Spans, kind: str) -> Filled:
    """Return the timeline that is expected on a kind of device. A span's address is its device's name."""
    first = dict(islice(spans.items(), MOST_JOBS))
    used = {name: sorted({span.address for span in own} - {""}) for name, own in first.items()}
    is_several = len({device for devices in used.values() for device in devices}) > 1
    remarks = {name: ", ".join(devices) * is_several for name, devices in used.items()}
    cut = f"; the first {MOST_JOBS} of {len(spans):,} jobs" * (len(first) < len(spans))
    return _filled(first, remarks, {}, ("What each job is expected to do", f"Simulated for {kind}{cut}"))


def _filled(
    spans: Spans, remarks: Mapping[str, str], devices: Mapping[str, str], heading: tuple[str, str]
) -> Filled:
    unit, seconds = time_unit(max((span.end_s for own in spans.values() for span in own), default=0.0))
    bars, ends = list[dict[str, Any]](), list[dict[str, Any]]()
    for row, (name, short) in enumerate(labels(spans).items()):
        place = {"row": row, "name": short}
        for start_s, end_s, phase, address in spans[name]:
            times = {"start": round(start_s / seconds, 4), "end": round(end_s / seconds, 4)}
            device = devices.get(address, address)
            bars.append(place | times | {"phase": phase, "device": device, "s": round(end_s - start_s, 1)})
        end = round(max((span.end_s for span in spans[name]), default=0.0) / seconds, 4)
        ends.append(place | {"end": end, "words": remarks[name]})
    shown = tuple(phase for phase in _COLOURS if any(bar["phase"] == phase for bar in bars))
    height = max(4, min(20, _HEIGHT // len(spans)))
    return Filled(_layout, (height, unit, shown), {"bars": bars, "ends": ends}, heading)


def _remark(report: Report, name: str) -> str:
    """Return the words after a job's bar: its devices if the run has several, and any bad outcome."""
    entry = report._entries[name]
    status, used = entry.status, dict.fromkeys(address for address, _, _ in entry.segments())
    devices = [report._labels[address].partition(",")[0] for address in used if len(report._labels) > 1]
    is_over = status.state == "done" and (status.slowdown or 0) > entry.max_slowdown
    outcome = status.state if status.state in ENDED_EARLY else "over its limit" * is_over
    return ", ".join(filter(None, [*devices, outcome]))


def _layout(row_height: int, unit: str, shown: tuple[str, ...]) -> alt.LayerChart:
    is_roomy = row_height >= 10
    down = alt.Y(
        "name:N",
        title=None,
        sort=alt.EncodingSortField("row", op="min"),
        scale=alt.Scale(paddingInner=0.15),
        axis=alt.Axis(labels=is_roomy, ticks=False, labelLimit=0, labelPadding=4),
    )
    tips = ["name:N", "phase:N", alt.Tooltip("s:Q", title="seconds"), "device:N"]
    across = alt.X("start:Q", title=f"{unit} since the run was submitted", scale=alt.Scale(nice=False))
    fill = colours("phase", {phase: _COLOURS[phase] for phase in shown})
    layers = [
        named("bars").mark_bar().encode(across, down, fill, x2="end:Q", tooltip=tips),
        named("ends")
        .mark_text(align="left", dx=4, fontSize=10, opacity=int(is_roomy), aria=False)
        .encode(x="end:Q", y=down, text="words:N"),
    ]
    return alt.LayerChart(layer=layers, width=_WIDTH, height=alt.Step(row_height))
