"""Charts of a lab's devices, profiles and forecasts."""

import altair as alt
import pandas as pd

from tensorshare.api.results.usage import DeviceUsage
from tensorshare.prediction.profiles import Profiles
from tensorshare.simulation.comparison import Comparison
from tensorshare.widgets.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    colours,
    data,
    labels,
    message,
    thinned,
    time_unit,
    title,
)
from tensorshare.widgets.markup import duration

USAGE_FIGURES = ["busy_share", "our_busy_share", "memory_mib", "our_memory_mib", "total_memory_mib"]
OWNERS = {"our jobs": BLUE, "other programs": ORANGE, "unknown": GREY}
POLICY_NAMES = {"dedicated": "one per GPU", "blind": "blind sharing"}
MOST_COMPARED, MOST_TRACED = 120, 24
_MOST_READINGS = 1200  # All devices together are thinned to about this many readings.
_SHARE = alt.Axis(format="%", tickCount=2)


def device_usage(readings: DeviceUsage | pd.DataFrame) -> Chart:
    """Draw each device's utilisation and memory over time, split between our jobs and other programs.

    A long series is thinned in a way that keeps its peaks.

    Args:
        readings: What `lab.usage()` returns, or the frames of several such calls, concatenated.

    Example:
        >>> ts.widgets.device_usage(ts.Lab().usage())
    """
    frame = readings.to_frame() if isinstance(readings, DeviceUsage) else readings
    if frame.empty:
        return message("There are no readings yet.")
    kinds, devices = " and ".join(frame.kind.unique()), list(frame.device.unique())
    frame = frame[["device", "at", *USAGE_FIGURES]]
    began = frame["at"].min() - 1
    frame = thinned(frame, ["device"], "at", max(20, _MOST_READINGS // len(devices))).sort_values("at")
    # Each device's first reading is repeated at the start, since a step of the area needs two points.
    frame = pd.concat([frame.drop_duplicates("device").assign(at=began), frame])
    unit, seconds = time_unit(frame["at"].max() - began)
    shares = pd.DataFrame(
        {
            "device": frame.device,
            "ago": (frame["at"].max() - frame["at"]) / seconds,
            "utilisation": frame.busy_share,
            "memory": frame.memory_mib / frame.total_memory_mib,
            "our utilisation": frame.our_busy_share,
            "our memory": frame.our_memory_mib / frame.total_memory_mib,
        }
    )
    ours, others, unknown = OWNERS
    parts = {
        ours: "isValid(datum.ours) ? min(datum.ours, datum.all) : 0",
        others: "isValid(datum.ours) ? max(0, datum.all - datum.ours) : 0",
        # A missing reading is drawn at full height, so that the device does not look idle.
        unknown: "isValid(datum.ours) ? 0 : isValid(datum.all) ? datum.all : 1",
    }
    chart: Chart = (
        alt.Chart(data(shares), width=340, height=56)
        .transform_fold(["utilisation", "memory"], as_=["figure", "all"])
        .transform_calculate(ours="datum['our ' + datum.figure]")
        .transform_calculate(**parts)
        .transform_fold(list(OWNERS), as_=["owner", "share"])
        .transform_calculate(place=f"indexof({list(OWNERS)}, datum.owner)")
        .mark_area(interpolate="step-after", clip=True)
        .encode(
            x=alt.X("ago:Q", title=f"{unit} ago", scale=alt.Scale(reverse=True, nice=False)),
            y=alt.Y("share:Q", title=None, scale=alt.Scale(domain=[0, 1]), axis=_SHARE),
            color=colours("owner", OWNERS),
            order="place:Q",
        )
        .facet(
            row=alt.Row("device:N", title=None, sort=devices),
            column=alt.Column("figure:N", title=None, sort="descending"),
            title=title("Use of each device", f"Measured on {kinds}"),
            spacing=14,
        )
    )
    return chart


def profile_comparison(profiles: Profiles) -> Chart:
    """Draw the busy share, step time, peak memory and start-up time of up to 120 jobs, side by side.

    Example:
        >>> profiles = ts.Lab().profile(ts.workloads.examples())
        >>> ts.widgets.profile_comparison(profiles)
    """
    frame = profiles.to_frame()
    if frame.empty:
        return message("There are no profiles yet.")
    subtitle, frame = _origin(frame, MOST_COMPARED), _labelled(frame).head(MOST_COMPARED)
    figures = {
        "busy share (%)": 100 * frame.busy_share,
        "step (ms)": 1000 * frame.step_s,
        "peak memory (MiB)": frame.peak_memory_mib,
        "start-up (s)": frame.startup_s,
    }
    values = pd.DataFrame({"name": frame.name, **figures}).melt("name", var_name="figure").dropna()
    chart: Chart = (
        alt.Chart(data(values), width=150, height=alt.Step(18))
        .mark_bar(color=BLUE)
        .encode(
            x=alt.X("value:Q", title=None, axis=alt.Axis(tickCount=3)),
            y=alt.Y("name:N", title=None, scale=alt.Scale(domain=list(frame.name)), axis={"labelLimit": 0}),
            tooltip=["name:N", "figure:N", alt.Tooltip("value:Q", format=",.1f")],
        )
        .facet(
            column=alt.Column("figure:N", title=None, sort=list(figures)),
            title=title("Each job alone", subtitle),
        )
        .resolve_scale(x="independent")
    )
    return chart


def utilisation_traces(profiles: Profiles) -> Chart:
    """Draw the busy share of up to 24 jobs from their launch, with a line at each one's first step.

    Example:
        >>> profiles = ts.Lab().profile(ts.workloads.examples())
        >>> ts.widgets.utilisation_traces(profiles)
    """
    jobs, traces = profiles.to_frame(), profiles.utilisation()
    if traces.empty:
        return message("No utilisation was recorded.")
    subtitle, key = _origin(jobs, MOST_TRACED), ["name", "device"]
    jobs = jobs.assign(label=_labelled(jobs).name).head(MOST_TRACED)
    frame = thinned(traces.merge(jobs[[*key, "label", "startup_s"]], on=key), key, "time_s", 100)
    base = alt.Chart(width=180, height=56)
    trace = base.mark_area(color=BLUE, interpolate="step-before").encode(
        x=alt.X("time_s:Q", title="seconds since launch"),
        y=alt.Y("busy_share:Q", title=None, scale=alt.Scale(domain=[0, 1]), axis=_SHARE),
    )
    first_step = base.mark_rule(color=ORANGE, strokeWidth=2).encode(x="max(startup_s):Q")
    return alt.LayerChart(data=data(frame.drop(columns=key)), layer=[trace, first_step]).facet(
        alt.Facet("label:N", title=None, sort=list(jobs.label), header=alt.Header(labelLimit=180)),
        columns=4,
        title=title("Utilisation while profiled", f"{subtitle}. The line is the first step."),
    )


def finish_times(forecast: Comparison) -> alt.LayerChart:
    """Draw when the last job ends under each policy, and how many jobs break their limits.

    Example:
        >>> lab, jobs = ts.Lab(), ts.workloads.examples()
        >>> profiles = lab.profile(jobs)
        >>> ts.widgets.finish_times(lab.forecast(jobs))
    """
    frame = forecast.to_frame().dropna(subset="makespan_s")
    if frame.empty:
        return message("No jobs were simulated.")
    unit, seconds = time_unit(frame.makespan_s.max())
    bars = pd.DataFrame(
        {
            "policy": frame.policy.replace(POLICY_NAMES),
            "time": frame.makespan_s / seconds,
            "limits": frame.violations.map(lambda count: "some broken" if count else "all kept"),
            "text": [
                duration(s) + (f", {count} over the limit" if count else "")
                for s, count in zip(frame.makespan_s, frame.violations, strict=True)
            ],
        }
    )
    base = alt.Chart().encode(
        x=alt.X("time:Q", title=f"{unit} until the last job ends", axis=alt.Axis(grid=False)),
        y=alt.Y("policy:N", title=None, sort=None),
    )
    fill = alt.when("datum.limits == 'all kept'").then(alt.value(BLUE)).otherwise(alt.value(ORANGE))
    return alt.LayerChart(
        data=data(bars),
        layer=[base.mark_bar().encode(color=fill), base.mark_text(align="left", dx=5).encode(text="text:N")],
        title=title("Forecast finish time", f"Simulated from profiles on {forecast.results[0].device}"),
        width=420,
        height=alt.Step(26),
        view=alt.ViewBackground(stroke=None),
    )


def _labelled(profiles: pd.DataFrame) -> pd.DataFrame:
    names = profiles.name.map(labels(profiles.name))
    return profiles.assign(name=names if profiles.device.nunique() == 1 else names + ", " + profiles.device)


def _origin(profiles: pd.DataFrame, most: int) -> str:
    cut = f"; the first {most} of {len(profiles):,}" if len(profiles) > most else ""
    return f"Measured on {' and '.join(profiles.device.unique())}{cut}"
