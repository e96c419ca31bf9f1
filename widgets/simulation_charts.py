"""Charts of simulations. Each says that it is simulated, and from what."""

import altair as alt
import numpy as np
import pandas as pd

from tensorshare.simulation.comparison import Comparison
from tensorshare.simulation.result import Setting, Simulation
from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, data, message, time_unit, title
from tensorshare.widgets.policy_styles import policy_scales

MOST_BARS = 3000
_QUANTILES = 200


def timeline(simulation: Simulation) -> alt.LayerChart:
    """Draw which jobs were on each simulated device, and when.

    Each bar is a segment, which lasts from a job's start or resumption until it ends or is suspended.
    Only the first 3,000 to start are drawn.

    Example:
        >>> simulation = ts.simulate(ts.synthetic_trace(40), ts.datasets.bundled(), devices=4)
        >>> ts.widgets.timeline(simulation)
    """
    frame = simulation.to_frame()
    if frame.empty:
        return message("No jobs were simulated.")
    frame = simulation.stays().join(frame[["arrival_s", "slowdown", "max_slowdown", "partners"]], on="row")
    cut = f"; the first {MOST_BARS:,} starts" if len(frame) > MOST_BARS else ""
    frame, kinds = frame.nsmallest(MOST_BARS, "start_s"), ["alone", "shared", "over its limit"]
    began = frame.arrival_s.min()
    unit, seconds = time_unit(frame.end_s.max() - began)
    slots = max(2, int(frame.slot.max()) + 1)
    low = frame.device - 0.42 + 0.86 * frame.slot / slots
    bars = frame[["name", "slowdown", "max_slowdown"]].assign(
        start=(frame.start_s - began) / seconds,
        end=(frame.end_s - began) / seconds,
        low=low,
        high=low + 0.82 / slots,
        ran=np.select(
            [frame.slowdown > frame.max_slowdown, frame.partners.map(bool)], kinds[:0:-1], kinds[0]
        ),
    )
    count = int(frame.device.max()) + 1
    rows = alt.Scale(domain=[-0.5, count - 0.5], nice=False, reverse=True)
    axis = alt.Axis(tickMinStep=1, tickCount=min(count, 16), format="d", grid=False)
    chart = (
        alt.Chart(data(bars))
        .mark_rect(stroke="white", strokeWidth=0.4 if count * slots < 200 else 0)
        .encode(
            x=alt.X("start:Q", title=f"{unit} since the first arrival"),
            x2="end:Q",
            y=alt.Y("low:Q", title="device", scale=rows, axis=axis),
            y2="high:Q",
            color=alt.Color("ran:N", title=None, scale=alt.Scale(domain=kinds, range=[GREY, BLUE, ORANGE])),
            tooltip=["name:N", alt.Tooltip("slowdown:Q", format=".2f"), "max_slowdown:Q"],
        )
    )
    heading = _title(f'Jobs under "{simulation.setting.policy}"', simulation, cut)
    return alt.LayerChart(
        layer=[chart], title=heading, width=620, height=min(max(60, count * max(34, 8 * slots)), 640)
    )


def slowdown_distribution(result: Simulation | Comparison) -> alt.LayerChart:
    """Draw the share of jobs that were slowed by no more than each amount, with a curve for each simulation.

    If all jobs have the same limit, a line marks it.

    Example:
        >>> comparison = ts.compare(ts.synthetic_trace(40), ts.datasets.bundled(), devices=4)
        >>> ts.widgets.slowdown_distribution(comparison)
    """
    results = result.results if isinstance(result, Comparison) else [result]
    frames = [each.to_frame() for each in results]
    if frames[0].empty:
        return message("No jobs were simulated.")
    shares, labels = np.linspace(0, 1, _QUANTILES + 1), _labels(results)
    curves = pd.concat(
        pd.DataFrame(
            {"policy": label, "share": shares, "slowdown": frame.slowdown.quantile(shares).to_numpy()}
        )
        for label, frame in zip(labels, frames, strict=True)
    )
    scales = policy_scales(labels, [each.setting.policy for each in results])
    across = alt.X("slowdown:Q", title="slowdown", scale=alt.Scale(type="log", nice=False, padding=8))
    lines = (
        alt.Chart(data(curves))
        .mark_line()
        .encode(
            x=across,
            y=alt.Y("share:Q", title="jobs slowed this much or less", axis=alt.Axis(format="%")),
            order="share:Q",
            color=alt.Color("policy:N", title=None, scale=scales["color"]),
            strokeDash=alt.StrokeDash("policy:N", title=None, scale=scales["strokeDash"]),
            tooltip=[
                "policy:N",
                alt.Tooltip("slowdown:Q", format=".2f"),
                alt.Tooltip("share:Q", format=".1%"),
            ],
        )
    )
    layers, limits = [lines], {limit for frame in frames for limit in frame.max_slowdown}
    if len(limits) == 1 and np.isfinite(limit := limits.pop()):
        at = alt.Chart(data(pd.DataFrame({"slowdown": [limit], "text": [f"limit {limit:g}"]}))).encode(
            x=across
        )
        label = at.mark_text(align="left", dx=4, dy=-8, color="gray").encode(text="text:N", y=alt.value(280))
        layers += [at.mark_rule(color="gray"), label]
    return alt.LayerChart(
        layer=layers, title=_title("Slowdown of all jobs", results[0]), width=420, height=280
    )


def tradeoff(comparison: Comparison) -> alt.LayerChart:
    """Draw limits broken against GPU-hours saved, with a point for each simulation. Bottom right is best.

    Example:
        >>> comparison = ts.compare(ts.synthetic_trace(40), ts.datasets.bundled(), devices=4)
        >>> ts.widgets.tradeoff(comparison)
    """
    frame = comparison.to_frame().dropna(subset="gpu_hours_saved")
    if frame.empty:
        return message("No jobs were simulated.")
    policies, percent, scale = list(dict.fromkeys(frame.policy)), alt.Axis(format="%"), alt.Scale(padding=12)
    scales = policy_scales(policies, policies)
    points = (
        alt.Chart(data(frame))
        .mark_point(size=170, strokeWidth=2, opacity=1)  # Outlines let equal results show through each other.
        .encode(
            x=alt.X(
                "gpu_hours_saved:Q", title="GPU-hours saved against dedicated", axis=percent, scale=scale
            ),
            y=alt.Y("violation_rate:Q", title="jobs over their limit", axis=percent, scale=scale),
            color=alt.Color("policy:N", title=None, scale=scales["color"]),
            shape=alt.Shape("policy:N", title=None, scale=scales["shape"]),
            tooltip=[
                "policy:N",
                *(f"{name}:Q" for name in Setting._fields[1:]),
                *(alt.Tooltip(f"{name}:Q", format=".1%") for name in ("violation_rate", "gpu_hours_saved")),
            ],
        )
    )
    heading = _title("Violations against saving", comparison.results[0])
    return alt.LayerChart(layer=[points], title=heading, width=420, height=280)


def _labels(results: list[Simulation]) -> list[str]:
    """Label each simulation with its policy, and with any other setting in which the simulations differ."""
    varied = [
        name for name in Setting._fields[1:] if len({str(getattr(r.setting, name)) for r in results}) > 1
    ]
    return [
        ", ".join([r.setting.policy, *(f"{n} {getattr(r.setting, n):g}" for n in varied)]) for r in results
    ]


def _title(text: str, simulation: Simulation, more: str = "") -> alt.TitleParams:
    return title(text, f"Simulated from measurements on {simulation.device}{more}")
