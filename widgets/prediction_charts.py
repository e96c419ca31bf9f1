"""Charts of predictions against what was then measured."""

import altair as alt
import pandas as pd

from tensorshare.api.results.report import Report
from tensorshare.prediction.evaluation import Evaluation
from tensorshare.widgets.drawing import BLUE, ORANGE, data, labels, message, title

MOST_CORUNS = 30


def predicted_vs_actual(report: Report) -> alt.LayerChart:
    """Draw each job's predicted slowdown beside a partner, its upper bound, and what was then measured.

    Only the 30 longest co-runs are drawn.

    Example:
        >>> report = ts.Lab().run(ts.workloads.examples()).wait()
        >>> ts.widgets.predicted_vs_actual(report)
    """
    frame = report.coruns().dropna(subset="slowdown")
    if frame.empty:
        return message("No two jobs were timed as a pair. Larger groups are not drawn here.")
    cut = f"; the {MOST_CORUNS} longest of {len(frame):,}" if len(frame) > MOST_CORUNS else ""
    frame = frame.nlargest(MOST_CORUNS, "seconds").sort_index()
    short = labels([*frame.job, *frame.partner])
    frame["pair"] = frame.job.map(short) + " beside " + frame.partner.map(short)
    frame = frame.drop(columns=["job", "partner"])
    kinds = {"predicted": "predicted", "upper": "upper bound", "slowdown": "measured"}
    points = frame.rename(columns=kinds).melt(["pair", "seconds"], list(kinds.values()), "figure", "value")
    row = alt.Y("pair:N", title=None, sort=None, axis=alt.Axis(labelLimit=0))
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
    heading = title("Predicted against actual slowdown", f"Measured on {where}{cut}")
    return alt.LayerChart(layer=layers, title=heading, width=380, height=alt.Step(26))


def held_out(evaluation: Evaluation) -> alt.LayerChart:
    """Draw predicted against measured slowdown for the pairs that the model had not seen.

    If any predictions were made with probes, only those are drawn.

    Example:
        >>> model = ts.fit(ts.datasets.bundled(), "completion")
        >>> ts.widgets.held_out(model.evaluate())
    """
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
    heading = title("Slowdowns that the model had not seen", subtitle)
    return alt.LayerChart(layer=layers, title=heading, width=340, height=340)
