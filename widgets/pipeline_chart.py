"""The chart of a pipeline's schedule, with the formula for its bubble and what a profile measured."""

import altair as alt

from tensorshare.api.results.pipeline import PipelineSchedule
from tensorshare.core.errors import InputError
from tensorshare.prediction.profiles import Profiles
from tensorshare.widgets.drawing import BLUE, ORANGE, colours, data, title

MOST_PASSES = 5000
_WIDTH = 720


def pipeline_timeline(schedule: PipelineSchedule, profile: Profiles | None = None) -> alt.LayerChart:
    """Draw each stage's forward and backward passes in one iteration. The gaps are the pipeline's bubble.

    Args:
        schedule: What `ts.pipeline_schedule` returns. It may have up to 5,000 passes.
        profile: What `lab.profile` returns for one job with as many workers as there are stages. Its
            measured bubbles are then shown too.

    Example:
        >>> ts.widgets.pipeline_timeline(ts.pipeline_schedule(stages=4, microbatches=8))
    """
    if not isinstance(schedule, PipelineSchedule):
        raise InputError(f"Give what ts.pipeline_schedule returns, not a {type(schedule).__name__}.")
    frame, p, m, v = schedule.to_frame(), schedule.stages, schedule.microbatches, schedule.chunks
    if len(frame) > MOST_PASSES:
        raise InputError(f"{len(frame):,} passes are too many to draw; the limit is {MOST_PASSES:,}.")
    lanes = [f"stage {stage}" for stage in range(p)]
    formula = f"(p - 1) / (v m + p - 1) = {p - 1} / {v * m + p - 1} = {(p - 1) / (v * m + p - 1):.1%}"
    lines = [
        f"Computed for p = {p} stages, m = {m} microbatches and v = {v}. Idle share of the time: {formula}."
    ]
    if profile is not None:
        ranks = profile.ranks().dropna(subset="comm_share")
        if len(ranks) != p:
            raise InputError(
                f"Give what lab.profile returns for one job of {p} workers, on one kind of device."
            )
        lanes = [f"{lane}: {share:.0%} idle" for lane, share in zip(lanes, ranks.comm_share, strict=True)]
        lines.append(f"On the left, each stage's wait for the others, measured on {ranks.device.iloc[0]}.")
    frame = frame.assign(
        lane=frame.stage.map(dict(enumerate(lanes))),
        middle=(frame.start + frame.end) / 2,
        shade=1 - 0.55 * frame.chunk / max(1, v - 1),
        roomy=(frame.end - frame.start) * _WIDTH / schedule.iteration > 2 + 6 * len(str(m - 1)),
    )
    base = alt.Chart().encode(y=alt.Y("lane:N", title=None, sort=lanes))
    span = alt.Scale(domain=[0, schedule.iteration], nice=False)
    layers = [
        base.mark_bar(stroke="white", strokeWidth=0.5).encode(
            x=alt.X("start:Q", scale=span, title="time", axis=alt.Axis(grid=False)),
            x2="end:Q",
            color=colours("direction", {"forward": BLUE, "backward": ORANGE}),
            opacity=alt.Opacity("shade:Q", scale=None),
            tooltip=["direction:N", "microbatch:O", "chunk:O"],
        ),
        base.mark_text(fontSize=9).encode(x="middle:Q", text="microbatch:N").transform_filter("datum.roomy"),
    ]
    lines.append("Numbers are microbatches." + " Later chunks of the model are fainter." * (v > 1))
    heading = title(
        f"{'Interleaved' if v > 1 else 'Plain'} 1F1B: an iteration takes {schedule.iteration:g}", *lines
    )
    return alt.LayerChart(data=data(frame), layer=layers, title=heading, width=_WIDTH, height=alt.Step(26))
