"""The chart of each service's latency against its objective, above its trainer's share of solo speed."""

import altair as alt
import pandas as pd

from tensorshare.api.results.report import Report
from tensorshare.widgets.drawing import BLUE, GREY, ORANGE, colours, data, labels, message, time_unit, title

MOST_SERVICES = 6
_OUTCOMES = {"met": BLUE, "missed": ORANGE, "missed even alone": "#7b5aa6"}
_WIDTH = 720


def latency_history(report: Report) -> alt.LayerChart | alt.VConcatChart:
    """Draw the latency of up to 6 services against their objectives, and how fast their trainers ran.

    Each point is one window of requests.

    Example:
        >>> api = ts.Job("python serve.py", "api", objective=ts.Objective(latency_s=0.05))
        >>> run = ts.Lab().run([api, ts.Job("python train.py", "trainer")])
        >>> ts.widgets.latency_history(run.status())
    """
    windows = report.latencies()
    if windows.empty:
        return message("No service has reported a window of requests yet.")
    services, jobs = (frame.set_index("name") for frame in (report.services(), report.to_frame()))
    names = labels(windows.name)
    shown = list(names)[-MOST_SERVICES:]
    parts = []
    for name in shown:
        service = services.loc[name]
        heading = title(
            f"{names[name]}: {service.statistic} latency against its objective",
            f"Dashed: the objective, met in {service.windows_met:,} of {service.windows:,} windows.",
            f"Measured on {str(jobs.device[name]).partition(', ')[2]}"
            + f"; {len(shown)} of {len(names)} services" * (len(shown) < len(names)),
        )
        parts += _service(windows[windows.name == name], heading)
    return alt.VConcatChart(vconcat=parts, spacing=8)


def _service(windows: pd.DataFrame, heading: alt.TitleParams) -> list[alt.LayerChart]:
    unit, seconds = time_unit(windows.time_s.max())
    widths_s = windows.time_s.diff().bfill().fillna(windows.time_s.clip(upper=1))
    met, missed, missed_alone = _OUTCOMES
    frame = pd.DataFrame(
        {
            "start": (windows.time_s - widths_s) / seconds,
            "middle": (windows.time_s - widths_s / 2) / seconds,
            "end": windows.time_s / seconds,
            "ms": 1000 * windows.latency_s,
            "objective": 1000 * windows.objective_s,
            "requests": windows.requests,
            "share": windows.trainer_share,
            "outcome": windows.alone.map({True: missed_alone, False: missed}).where(
                windows.latency_s > windows.objective_s, met
            ),
        }
    )
    span = alt.Scale(domain=[frame.start.min(), frame.end.max()], nice=False, zero=False)
    base, along = alt.Chart(), alt.X("middle:Q", scale=span, axis=None)
    # One burst can be a hundred times the objective, and would flatten all else.
    wide = frame.ms.max() > 5 * frame.objective.max() and frame.ms.min() > 0
    up = alt.Y("ms:Q", title="ms", scale=alt.Scale(type="log") if wide else alt.Scale(zero=True))
    latency = [
        base.mark_rule(color=ORANGE, strokeDash=[5, 3], strokeWidth=1.5).encode(y="max(objective):Q"),
        base.mark_line(color=GREY).encode(x=along, y=up),
        base.mark_point(filled=True, opacity=1, size=45).encode(
            x=along,
            y=up,
            color=colours("outcome", _OUTCOMES),
            tooltip=[alt.Tooltip("ms:Q", format=".3r"), "requests:Q", alt.Tooltip("share:Q", format=".0%")],
        ),
    ]
    share = base.mark_rect(color=GREY, stroke="white", strokeWidth=0.5).encode(
        x=alt.X("start:Q", scale=span, title=f"{unit} since the run was submitted"),
        x2="end:Q",
        y=alt.Y(
            "share:Q",
            title=["trainer's share", "of its solo speed"],
            scale=alt.Scale(domain=[0, 1]),
            axis=alt.Axis(format="%", tickCount=2),
        ),
        y2=alt.datum(0),
    )
    return [
        alt.LayerChart(data=data(frame), layer=latency, title=heading, width=_WIDTH, height=130),
        alt.LayerChart(data=data(frame), layer=[share], width=_WIDTH, height=70),
    ]
