"""Charts of which jobs are busy at the same time, and of the load that a packing puts on each device."""

from collections.abc import Iterable
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from tensorshare.core.arguments import check_count, listed
from tensorshare.core.errors import InputError
from tensorshare.packing.demand import FULL, demand_of
from tensorshare.packing.result import Packing
from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, Chart, data, labels, message, time_unit, title

MOST_JOBS = 120  # Each axis shows at most this many jobs.
MOST_DEVICES = 12
_MOST_LABELLED = 12
_POINTS = 150
_BANDS = [BLUE, ORANGE, "#8fd0f5", "#009e73", "#cc79a7", "#b8a000", "#9a62b8", GREY]


def correlation_heatmap(series: Any) -> alt.LayerChart:
    """Draw Pearson's correlation between the utilisation of each two jobs, for up to 120 jobs.

    Args:
        series: What `ts.pack` takes, or a packing, whose jobs are then ordered by device.

    Example:
        >>> ts.widgets.correlation_heatmap(ts.read_gpu_log("gpus.csv"))
    """
    if isinstance(series, Packing):
        by_device = np.argsort(series.to_frame().device.to_numpy(), kind="stable")
        demand = demand_of(series.series, jobs=list(series.series.columns[by_device]))
    else:
        demand = demand_of(series)
    if len(demand.jobs) < 2:
        return message("A correlation needs at least two jobs.")
    names = list(labels(map(str, demand.jobs[:MOST_JOBS])).values())
    count, matrix = len(names), pd.DataFrame(demand.utilisation[:MOST_JOBS].T).corr().to_numpy()
    cells = pd.DataFrame({"job": np.repeat(names, count), "other": names * count, "r": matrix.ravel()})
    side = min(40, max(5, 560 // count))
    words: dict[str, Any] = {"labels": side >= 8, "ticks": False, "labelLimit": 0, "title": None}
    axis = alt.Axis(labelFontSize=min(11, side), **words)
    across = alt.Axis(labelFontSize=min(11, side), labelAngle=-35 if side > 16 else -90, **words)
    base = alt.Chart().encode(
        x=alt.X("other:N", scale=alt.Scale(domain=names), axis=across),
        y=alt.Y("job:N", scale=alt.Scale(domain=names), axis=axis),
    )
    shades = alt.Scale(domain=[-1, 0, 1], range=[BLUE, "#f7f7f7", ORANGE], interpolate="rgb")
    known = "isValid(datum.r)"
    layers = [
        base.mark_rect(aria=False)
        .encode(
            color=alt.Color("r:Q", title=None, scale=shades),
            tooltip=["job:N", "other:N", alt.Tooltip("r:Q", format=".2f", title="correlation")],
        )
        .transform_filter(known)
    ]
    if count <= _MOST_LABELLED:
        figures = base.mark_text(color="black", fontSize=11).encode(text=alt.Text("r:Q", format=".2f"))
        layers.append(figures.transform_filter(known))
    key = [
        "Orange: busy together. Blue: they take turns.",
        *(["Grey: a flat series has no correlation."] if np.isnan(matrix).any() else []),
        *([f"Only the first {MOST_JOBS} jobs are drawn."] if len(demand.jobs) > count else []),
    ]
    chart = alt.LayerChart(
        layer=layers,
        title=title("Correlation of utilisation", *key),
        width=side * count,
        height=side * count,
        view=alt.ViewBackground(fill=GREY),
        usermeta={"embedOptions": {"renderer": "svg" if count <= 30 else "canvas"}},
    )
    chart.data = data(cells)
    return chart


def packed_utilisation(packing: Packing, devices: int | Iterable[int] | None = None) -> Chart:
    """Draw the stacked utilisation of each device's jobs, with a line at 100%.

    A long series is thinned to the busiest moment of each stretch of time.

    Args:
        devices: The numbers of the devices to draw. The default is the 12 that are overloaded most.

    Example:
        >>> packing = ts.pack(ts.read_gpu_log("gpus.csv"))
        >>> ts.widgets.packed_utilisation(packing)
    """
    if not isinstance(packing, Packing):
        raise InputError(f"packed_utilisation takes what ts.pack returns, not {type(packing).__name__}.")
    table = packing.devices()
    if table.empty:
        return message("No jobs were packed.")
    if devices is None:
        chosen = sorted(table.nlargest(MOST_DEVICES, ["overload", "peak_pct"]).device)
    else:
        chosen = listed("devices", devices)
        for device in chosen:
            check_count(least=0, most=len(table) - 1, device=device)
    across, times = _times(packing.series)
    device_of_job, names = packing.to_frame().device.to_numpy(), labels(map(str, packing.series))
    series = packing.series.set_axis(list(names.values()), axis=1).set_axis(times)
    headers = {int(at): f"Shared device {at:.0f}: overloaded {table.overload[at]:.1%}" for at in chosen}
    rows = pd.concat(
        _bands(series.loc[:, device_of_job == at]).assign(device=text) for at, text in headers.items()
    )
    legend = alt.Legend(title=None, labelLimit=130, symbolType="square", offset=6)
    areas = (
        alt.Chart()
        .mark_area(aria=False, opacity=1)
        .encode(
            x=alt.X("time:Q", title=across, scale=alt.Scale(nice=False), axis=alt.Axis(tickCount=6)),
            y=alt.Y("pct:Q", title="utilisation, %", stack="zero"),
            color=alt.Color("job:N", sort=None, scale=alt.Scale(range=_BANDS), legend=legend),
            order=alt.Order("band:Q", sort="descending"),
            tooltip=["job:N"],
        )
    )
    full = alt.Chart().mark_rule(color="gray", strokeDash=[4, 3]).encode(y=alt.datum(FULL))
    header = alt.Header(title=None, labelAnchor="start", labelFontWeight="bold", labelPadding=4)
    which = f"; {len(headers)} of its devices" if len(headers) < len(table) else ""
    chart = alt.FacetChart(
        spec=alt.LayerChart(layer=[areas, full.transform_sample(1)], width=270, height=120),
        facet=alt.Facet("device:N", sort=list(headers.values()), header=header),
        columns=2,
        title=title(packing.heading, f"Replayed by adding up the series{which}"),
        resolve=alt.Resolve(scale=alt.ScaleResolveMap(color="independent")),
    )
    chart.data = data(rows)
    return chart


def _times(series: pd.DataFrame) -> tuple[str, pd.Index]:
    seconds = demand_of(series, jobs=list(series.columns[:1])).seconds
    if seconds is None:
        return "sample", pd.RangeIndex(len(series))
    unit, size = time_unit(seconds[-1])
    return unit, pd.Index(seconds / size)


def _bands(jobs: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of one device's stacked chart, at the busiest moment of each stretch of time.

    Each moment is a real sample, so that the stack neither hides an overload nor makes one up.
    """
    if jobs.shape[1] > len(_BANDS):
        named = jobs.mean().nlargest(len(_BANDS) - 1).index
        rest = jobs.drop(columns=named)
        jobs = jobs[named].assign(**{f"{rest.shape[1]:,} more jobs": rest.sum(axis=1)})
    total = pd.Series(jobs.sum(axis=1).to_numpy())
    kept = jobs.iloc[total.groupby(total.index * _POINTS // len(total)).idxmax().to_numpy()]
    kept = kept[~kept.index.duplicated()]
    bands = [kept[job].to_frame("pct").assign(job=job, band=at) for at, job in enumerate(kept.columns)]
    return pd.concat(bands).reset_index(names="time")
