"""The curves of the metrics that a run's jobs log or print."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt
import numpy as np

from tensorshare.api.metrics.names import by_interest
from tensorshare.api.metrics.sources import Points
from tensorshare.api.run import Run
from tensorshare.api.standings import Standings
from tensorshare.core.errors import InputError
from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, Chart, labels, message
from tensorshare.widgets.scales import range_of
from tensorshare.widgets.templates import Filled

MOST_CURVES, MOST_METRICS, MOST_SEEDS, MOST_RUNNING = 32, 6, 3, 8
MOST_POINTS = 100  # A curve is averaged down to so many points.
_PALETTE = [ORANGE, BLUE, "#009e73", "#cc79a7", "#d9b300", "#56c4d9"]  # These are for the best rows.

Line = dict[str, Any]


def metric_curves(run: Run, names: str | Iterable[str] | None = None) -> Chart:
    """Draw each metric by step, with a line for each job and a colour for each of the best settings.

    Args:
        names: The jobs to draw. The default is up to 32: the best, some running ones, and some of the rest.

    Example:
        >>> ts.widgets.show(ts.widgets.metric_curves(run))
    """
    if not isinstance(run, Run):
        raise InputError(f"metric_curves takes what lab.run returns, not {type(run).__name__}.")
    standings = Standings(run._metrics)
    jobs = worth_drawing(standings) if names is None else run._metrics._positions(standings.results, names)
    filled = filled_curves(standings, jobs, with_curves(standings, jobs, 1), "Metrics by step")
    return filled.chart() if filled else message("No job has printed or logged a metric yet.")


def worth_drawing(standings: Standings) -> list[int]:
    """Return the positions of the best rows' jobs, of some that run, and of an even sample of the rest."""
    jobs = standings.results.jobs
    started = [at for row in standings.rows for at in row if jobs[at].metrics.summaries]
    best = [at for row in standings.rows[: len(_PALETTE)] for at in row[:MOST_SEEDS]]
    running = [at for at in started if jobs[at].row.status.state == "running"][:MOST_RUNNING]
    first = dict.fromkeys(at for at in (*best, *running) if jobs[at].metrics.summaries)
    rest = [at for at in started if at not in first]
    sample = np.linspace(0, len(rest) - 1, min(len(rest), MOST_CURVES - len(first))).round().astype(int)
    return [*first, *(rest[at] for at in sample)]


def with_curves(standings: Standings, jobs: Sequence[int], least: int = 2) -> list[str]:
    """Return the metrics of which any of these jobs has so many values, with the chosen metric first."""
    results = standings.results
    several = {
        name
        for at in jobs
        for name, key in results.keys[at].items()
        if (summary := results.jobs[at].metrics.summaries.get(key)) and summary.low and summary.count >= least
    }
    names = by_interest(name for name in results.column_of if name in several)
    return sorted(names, key=lambda name: name != standings.choice.metric)


def filled_curves(
    standings: Standings,
    jobs: Sequence[int],
    metrics: Sequence[str],
    title: str,
    picked: int | None = None,
    is_close_up: bool = False,
) -> Filled | None:
    """Return the chart of the jobs at these positions, or None if they have no curve.

    Args:
        picked: The position of a job whose lines are to be thick.
        is_close_up: Whether the chart is a small one of a single row, which needs no legend.
    """
    row_of = {at: row for row, some in enumerate(standings.rows) for at in some}
    jobs = sorted(jobs, key=lambda at: row_of.get(at, len(row_of)))
    curves, seen = {at: standings.curves(at) for at in jobs}, standings.results.jobs
    legend = [f"{row}. {label:.80}" for row, label in enumerate(standings.labels[: len(_PALETTE)], 1)]
    titles = labels(metrics[:MOST_METRICS])
    lines, off_scale = list[Line](), set[int]()
    for order, (metric, shown) in enumerate(titles.items()):
        found = {at: line for at in jobs if metric in curves[at] and (line := _averaged(curves[at][metric]))}
        off_scale |= _cut_to_scale(found)
        for at in sorted(found, key=lambda at: (at == picked, -jobs.index(at))):  # The last lies on top.
            line, row = found[at], row_of.get(at, len(_PALETTE))
            is_grey = at != picked if is_close_up else row >= len(_PALETTE)
            # Vega would list any other label of a grey line in the legend.
            label = legend[row if row < len(legend) else 0]
            lines.append(
                line
                | {"job": seen[at].row.name[:200], "pick": seen[at].row.id, "metric": shown, "order": order}
                | {"colour": label, "grey": is_grey, "width": 3.5 if at == picked and len(jobs) > 1 else 1.4}
                | {"lone": len(line["step"]) == 1}
            )
    if not lines:
        return None
    longest = max(len(steps) for some in curves.values() for steps, _ in some.values())
    remarks = [
        f"{len(jobs)} of {len(seen):,} jobs." * (len(jobs) < len(seen) and not is_close_up),
        f"The first {MOST_METRICS} metrics." * (len(metrics) > MOST_METRICS),
        f"Averaged to {MOST_POINTS} points." * (longest > MOST_POINTS),
        f"{len(off_scale)} off the scale." * bool(off_scale),
    ]
    size = (180, 110) if is_close_up else (300, 190) if len(titles) < 3 else (200, 150)
    columns = 0 if is_close_up else 2 if max(map(len, legend)) <= 32 else 1
    return Filled(_layout, (*size, columns), {"lines": lines}, (title, " ".join(filter(None, remarks))))


def _layout(width: int, height: int, legend_columns: int) -> Chart:
    base = (
        alt.Chart(width=width, height=height)
        .transform_flatten(["step", "value"])
        .encode(
            x=alt.X("step:Q", axis=alt.Axis(tickCount=5, grid=False), scale=alt.Scale(nice=False)),
            y=alt.Y("value:Q", title=None, scale=alt.Scale(zero=False), axis=alt.Axis(tickCount=5)),
            detail="pick:N",
            tooltip=["job:N", "step:Q", alt.Tooltip("value:Q", format=".5~g")],
        )
    )
    legend = alt.Legend(
        orient="bottom",
        columns=legend_columns,
        labelLimit=330,
        offset=6,
        symbolType="stroke",
        symbolStrokeWidth=3,
    )
    colour: Any = alt.Color("colour:N", title=None, scale=alt.Scale(range=_PALETTE), legend=legend)
    colour = colour if legend_columns else alt.value(BLUE)
    line = base.encode(strokeWidth=alt.StrokeWidth("width:Q", scale=None))
    layers = [
        line.mark_line(color=GREY, opacity=0.6, cursor="pointer").transform_filter("datum.grey"),
        line.mark_line(cursor="pointer").encode(color=colour).transform_filter("!datum.grey"),
        base.mark_circle(size=40).encode(color=colour).transform_filter("datum.lone && !datum.grey"),
        base.mark_circle(size=40, color=GREY).transform_filter("datum.lone && datum.grey"),
    ]
    in_order = alt.EncodingSortField("order", op="min")
    chart: Chart = (
        alt.LayerChart(data=alt.NamedData("lines"), layer=layers)
        .facet(alt.Facet("metric:N", title=None, sort=in_order), columns=3)
        .resolve_scale(x="independent", y="independent")
    )
    return chart


def _averaged(curve: Points) -> Line | None:
    """Return the means of at most `MOST_POINTS` equal parts of a curve's finite numbers, if it has any."""
    points = np.array([p for p in zip(*curve, strict=True) if isinstance(p[1], int | float)], float)
    if not len(points) or not len(points := points[np.abs(points[:, 1]) < 1e300]):
        return None
    points = points[points[:, 0].argsort(kind="stable")]
    starts = np.linspace(0, len(points), min(len(points), MOST_POINTS) + 1).astype(int)
    steps, values = (np.add.reduceat(points, starts[:-1]) / np.diff(starts)[:, None]).T.tolist()
    return {"step": [round(step, 6) for step in steps], "value": [float(f"{y:.5g}") for y in values]}


def _cut_to_scale(lines: Mapping[int, Line]) -> set[int]:
    """End each line where it leaves the range of the usual ones, and return the keys of those that do."""
    extents = {at: (min(line["value"]), max(line["value"])) for at, line in lines.items()}
    if not extents:
        return set()
    low, high = range_of(list(extents.values()), reach=2)
    beyond = {at for at, (least, most) in extents.items() if least < low or most > high}
    for line in (lines[at] for at in beyond):
        inside = [False, *(low <= value <= high for value in line["value"]), False]
        line["value"] = [
            min(high, max(low, value)) if any(inside[at : at + 3]) else None
            for at, value in enumerate(line["value"])
        ]
    return beyond
