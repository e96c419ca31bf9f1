"""Each function takes a result and returns an Altair chart."""

import altair as alt
import pandas as pd

from tensorshare.results.estimates import Estimates
from tensorshare.results.evaluation import Evaluation
from tensorshare.results.pairs import Pairs
from tensorshare.results.report import Report
from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, data, message

_MOST_LABELLED = 14  # jobs; with more, the cells are too small for their figures


def heatmap(estimates: Estimates, pairs: Pairs | None = None) -> alt.LayerChart:
    """How much each row slows beside each column. If `pairs` is given, the chosen ones are outlined."""
    frame = estimates.to_frame()
    if frame.empty:
        return message("A heatmap needs at least two jobs.")
    names = list(dict.fromkeys(frame.job))
    chosen = {pair for a, b in (pairs.pairs if pairs else ()) for pair in ((a, b), (b, a))}
    frame["chosen"] = [pair in chosen for pair in zip(frame.job, frame.partner, strict=True)]
    frame["label"] = [
        "?" if source == "unknown" else f"{slowdown:.2f}{'*' if source == 'measured' else ''}"
        for slowdown, source in zip(frame.slowdown, frame.source, strict=True)
    ]
    order = alt.Scale(domain=names)
    cells = alt.Chart().encode(
        x=alt.X("partner:N", title="beside this partner", scale=order, axis=alt.Axis(labelAngle=-35)),
        y=alt.Y("job:N", title="slowdown of this job", scale=order),
        tooltip=[
            "job:N",
            "partner:N",
            alt.Tooltip("slowdown:Q", format=".2f"),
            alt.Tooltip("upper:Q", format=".2f", title="upper bound"),
            "source:N",
            "basis:N",
        ],
    )
    shade = alt.Color("slowdown:Q", scale=alt.Scale(scheme="blues", domain=[1, 2.5], clamp=True))
    layers = [
        cells.mark_rect(color=GREY, stroke="white").transform_filter("datum.source == 'unknown'"),
        cells.mark_rect(stroke="white").encode(color=shade).transform_filter("datum.source != 'unknown'"),
        cells.mark_rect(filled=False, stroke=ORANGE, strokeWidth=3).transform_filter("datum.chosen"),
    ]
    if len(names) <= _MOST_LABELLED:
        ink = alt.when("datum.slowdown > 1.8").then(alt.value("white")).otherwise(alt.value("black"))
        layers.append(cells.mark_text().encode(text="label:N", color=ink))
    side = min(60 * len(names), 620)
    legend = "* measured, ? unknown, the rest predicted" + ("; chosen pairs are outlined" if chosen else "")
    title = alt.Title(f"Slowdown on {frame.device.iloc[0]}", subtitle=legend, anchor="start")
    return alt.LayerChart(data=data(frame), layer=layers, title=title, width=side, height=side)


def predicted_vs_actual(report: Report) -> alt.LayerChart:
    """For each job and partner: the prediction up to its bound, against what was then measured."""
    frame = report.coruns().dropna(subset="slowdown")
    if frame.empty:
        return message("No two jobs took steps side by side for long enough to be timed.")
    frame["pair"] = frame.job + " beside " + frame.partner
    kinds = {"predicted": "predicted", "upper": "upper bound", "slowdown": "measured"}
    points = frame.rename(columns=kinds).melt(["pair", "seconds"], list(kinds.values()), "figure", "value")
    row = alt.Y("pair:N", title=None, sort=None, axis=alt.Axis(labelLimit=320))
    scale, across = alt.Scale(zero=False, padding=12), "slowdown while both ran"
    span = alt.Chart(data(frame)).mark_rule(color=BLUE, opacity=0.3, strokeWidth=6)
    domain = list(kinds.values())
    marks = alt.Chart(data(points)).mark_point(filled=True, size=110, opacity=1)
    layers = [
        span.encode(y=row, x=alt.X("predicted:Q", scale=scale, title=across), x2="upper:Q"),
        marks.encode(
            y=row,
            x=alt.X("value:Q", scale=scale, title=across),
            color=alt.Color(
                "figure:N", title=None, scale=alt.Scale(domain=domain, range=[BLUE, BLUE, ORANGE])
            ),
            shape=alt.Shape(
                "figure:N",
                title=None,
                scale=alt.Scale(domain=domain, range=["circle", "triangle-left", "diamond"]),
            ),
            tooltip=[
                "pair:N",
                "figure:N",
                alt.Tooltip("value:Q", format=".2f"),
                alt.Tooltip("seconds:Q", format=".0f", title="seconds together"),
            ],
        ),
    ]
    where = " and ".join(dict.fromkeys(frame.device))
    title = alt.Title("Predicted against actual slowdown", subtitle=f"Measured on {where}", anchor="start")
    return alt.LayerChart(layer=layers, title=title, width=380, height=min(30 * len(frame), 900))


def held_out(evaluation: Evaluation) -> alt.LayerChart:
    """Predicted against measured slowdown for pairs that the model had not seen: probed ones, if any."""
    frame = evaluation.predictions().dropna(subset="upper")
    if frame.empty:
        return message("There is too little data to hold a family out.")
    probed = bool(frame.probed.any())
    frame = frame[frame.probed == probed]
    outcomes = ["within the bound", "over the bound"]
    frame = frame.assign(outcome=[outcomes[over] for over in frame.measured > frame.upper])
    ends = [float(end(frame[["measured", "slowdown"]].to_numpy().ravel())) for end in (min, max)]
    scale = alt.Scale(type="log", domain=[ends[0] / 1.03, ends[1] * 1.03], nice=False)
    axes = {
        "x": alt.X("slowdown:Q", scale=scale, title="predicted slowdown"),
        "y": alt.Y("measured:Q", scale=scale, title="measured slowdown"),
    }
    exact = alt.Chart(data(pd.DataFrame({"slowdown": ends, "measured": ends}))).mark_line(color="gray")
    points = alt.Chart(data(frame)).mark_point(filled=True, opacity=0.7)
    layers = [
        exact.encode(x=axes["x"], y=axes["y"]),
        points.encode(
            x=axes["x"],
            y=axes["y"],
            color=alt.Color("outcome:N", title=None, scale=alt.Scale(domain=outcomes, range=[BLUE, ORANGE])),
            shape=alt.Shape(
                "outcome:N", title=None, scale=alt.Scale(domain=outcomes, range=["circle", "triangle-up"])
            ),
            tooltip=[
                "job:N",
                "partner:N",
                *(alt.Tooltip(f"{name}:Q", format=".2f") for name in ("measured", "slowdown", "upper")),
            ],
        ),
    ]
    subtitle = f"Measured on {evaluation.device}; {'with' if probed else 'no'} probes"
    title = alt.Title("Slowdowns that the model had not seen", subtitle=subtitle, anchor="start")
    return alt.LayerChart(layer=layers, title=title, width=340, height=340)
