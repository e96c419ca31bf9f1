"""The heatmap of how much each job slows beside each other job."""

from collections.abc import Iterable
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from tensorshare.api.results.pairs import LIMITS, Pairs
from tensorshare.core.arguments import check_limit
from tensorshare.core.errors import InputError
from tensorshare.prediction.estimates import Estimates
from tensorshare.scheduling.selection import WORTHWHILE
from tensorshare.widgets.drawing import SHORTENED, SLIDER_STEP, data, limit_slider, message, title
from tensorshare.widgets.heatmap_cells import as_pictures, as_rectangles, as_words

MOST_JOBS = 120  # Each axis shows at most this many jobs.
_MOST_LABELLED = 16  # With more columns than this, the cells are too small for their figures.
_MOST_RECTANGLES = 1000
_NEVER = 99.0  # This stands for the least limit of a pair that passes at no limit.


def heatmap(
    estimates: Estimates,
    pairs: Pairs | None = None,
    *,
    limit: float = 1.3,
    jobs: Iterable[str] | None = None,
    partners: Iterable[str] | None = None,
    picked: tuple[str, str] | None = None,
) -> alt.LayerChart:
    """Draw which jobs may share, why, and how much each row's job slows. A slider sets the limit.

    Args:
        estimates: What `predict` returns.
        pairs: What `select_pairs` returns for the same jobs. The chosen pairs are then outlined, and a pair
            passes if the lab would allow it. Without `pairs`, a pair passes if sharing pays and both
            upper bounds are within the limit.
        limit: The slowdown limit at which the slider starts.
        jobs: The names of the rows, in order. By default all jobs are drawn, up to 120.
        partners: The names of the columns, with the same default.
        picked: The job and the partner of a cell to mark as if it had been clicked.

    Example:
        >>> lab, jobs = ts.Lab(), ts.workloads.examples()
        >>> profiles = lab.profile(jobs)
        >>> ts.widgets.heatmap(lab.predict(jobs), lab.select_pairs(jobs), limit=1.5)
    """
    if not isinstance(estimates, Estimates) or not isinstance(pairs, Pairs | None):
        raise InputError("heatmap takes what predict returns, and then what select_pairs returns.")
    check_limit(limit)
    frame = estimates.to_frame()
    if frame.empty:
        return message("A heatmap needs at least two jobs.")
    known = list(dict.fromkeys([*frame.job.unique(), *frame.partner.unique()]))
    rows, columns = _axis(jobs, known), _axis(partners, known)
    cut = max(len(rows), len(columns)) > MOST_JOBS
    rows, columns = rows[:MOST_JOBS], columns[:MOST_JOBS]
    shown = frame[frame.job.isin(rows) & frame.partner.isin(columns)]
    if shown.empty:
        return message("These rows and columns make no pair.")

    small = len(shown) <= _MOST_RECTANGLES
    with_figures = small and len(columns) <= _MOST_LABELLED
    shown = _with_other_side(frame, shown)
    cells = _cells(shown, _least_limits(shown, pairs), pairs, with_figures)
    width = (72 if len(columns) <= 10 else 62) if with_figures else max(7, 680 // len(columns))
    height = 48 if with_figures else min(width, max(7, 680 // len(rows)))
    key = "Blue: yes. Orange: no. " + "Grey: unknown, or no room. " * (not with_figures)
    key += "Outlined: chosen. " * bool(pairs) + "The row's slowdown is ≈ predicted or " * with_figures
    cut_off = f" Only the first {MOST_JOBS} jobs are drawn." * cut
    chart = alt.LayerChart(
        layer=_layers(cells, rows, columns, min(width, height), picked),
        title=title(f"May these two jobs share {estimates.device}?{cut_off}", f"{key}* measured."),
        width=width * len(columns),
        height=height * len(rows),
        view=alt.ViewBackground(fill="white"),  # Black outlines would not show on a dark page.
        usermeta={"embedOptions": {"renderer": "svg" if small else "canvas"}},
    ).add_params(limit_slider(limit))
    # The data is attached last, since `add_params` would copy it.
    chart.data = data(cells.drop(columns=["once", "chosen", *([] if small else ["least"])]))
    return chart


def _axis(names: Iterable[str] | None, known: list[str]) -> list[str]:
    wanted = known if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))
    if missing := set(wanted) - set(known):
        raise InputError(f"The estimates have no job named {missing.pop()!r}.")
    return wanted


def _with_other_side(frame: pd.DataFrame, shown: pd.DataFrame) -> pd.DataFrame:
    """Add to each row the partner's upper bound as `back`, and whether sharing `pays`."""
    ends = ["job", "partner"]
    other = frame.rename(columns={"job": "partner", "partner": "job"}).set_index(ends)[["slowdown", "upper"]]
    both = shown.join(other.set_axis(["slowdown_back", "back"], axis=1), on=ends)
    return both.assign(pays=1 / both.slowdown + 1 / both.slowdown_back >= WORTHWHILE)


def _least_limits(shown: pd.DataFrame, pairs: Pairs | None) -> pd.Series:
    """Return, for each row of `shown`, the lowest limit at which its pair passes."""
    if not pairs:
        return (
            shown[["upper", "back"]].max(axis=1).where(shown.pays & shown.fits.fillna(True), _NEVER).round(4)
        )
    least, ends = pairs.least_limits(set(shown.job) | set(shown.partner)), ["job", "partner"]
    both_ways = pd.concat([least, least.rename(columns={"job": "partner", "partner": "job"})])
    return shown.join(both_ways.set_index(ends), on=ends).least_limit.fillna(_NEVER)


def _cells(shown: pd.DataFrame, least: pd.Series, pairs: Pairs | None, with_figures: bool) -> pd.DataFrame:
    chosen = {pair for a, b in (pairs.pairs if pairs else ()) for pair in ((a, b), (b, a))}
    ends = list(zip(shown.job.tolist(), shown.partner.tolist(), strict=True))
    source = shown.source.where(shown.fits.fillna(True), "does not fit")
    label = source.map({"measured": "*"}).fillna("")
    if with_figures:
        figure = source.map({"predicted": "≈"}).fillna("") + shown.slowdown.map("{:.2f}".format) + label
        label = figure.where(source.isin(["measured", "predicted"]), "")
    return shown[["job", "partner", "slowdown", "upper", *["basis", "back", "pays"] * with_figures]].assign(
        source=source,
        label=label,
        least=least,
        chosen=[pair in chosen for pair in ends],
        once=~pd.Series(map(frozenset, ends), shown.index).duplicated(),
    )


def _layers(
    cells: pd.DataFrame, rows: list[str], columns: list[str], side: int, picked: tuple[str, str] | None
) -> list[Any]:
    words: dict[str, Any] = {"labelExpr": SHORTENED, "labelLimit": 0, "labelFontSize": min(11, side + 1)}
    across = alt.Axis(labelAngle=-35 if side > 16 else -90, **words)
    base = alt.Chart().encode(
        x=alt.X("partner:N", title="beside this partner", scale=alt.Scale(domain=columns), axis=across),
        y=alt.Y("job:N", title="this job", scale=alt.Scale(domain=rows), axis=alt.Axis(**words)),
    )
    figures = [alt.Tooltip("slowdown:Q", format=".2f"), alt.Tooltip("upper:Q", format=".2f", title="up to")]
    tips: list[Any] = ["job:N", "partner:N", *figures, "source:N", *(["basis:N"] if "basis" in cells else [])]
    click = alt.selection_point(
        name="picked",
        fields=["job", "partner"],
        toggle=False,
        empty=False,
        value=[{"job": picked[0], "partner": picked[1]}] if picked else alt.Undefined,
    )
    outline: dict[str, Any] = {"aria": False, "filled": False, "strokeWidth": 3 if side > 16 else 1.5}
    least = np.sort(cells.least[cells.once].to_numpy())
    counts = np.searchsorted(least, np.array(LIMITS) + 1e-6).tolist()
    tally = alt.ExprRef(f"{counts}[{SLIDER_STEP}] + ' of {len(least)} pairs pass'")
    layers = as_rectangles(base) if len(cells) <= _MOST_RECTANGLES else as_pictures(cells, rows, columns)
    if "basis" in cells:
        layers += as_words(base)
    elif cells.label.ne("").any():
        text = base.mark_text(color="black", fontSize=min(12, side + 2), aria=False)
        layers.append(text.encode(text="label:N").transform_filter("datum.label != ''"))
    return [
        *layers,
        base.mark_rect(stroke="black", **outline).properties(
            data=data(cells.loc[cells.chosen, ["job", "partner"]])
        ),
        base.mark_rect(stroke="#b5179e", **outline).transform_filter(click),
        # Tooltips and clicks have an unseen layer of their own, which the slider does not touch.
        base.mark_rect(opacity=0, cursor="pointer", aria=side > 16).encode(tooltip=tips).add_params(click),
        alt.Chart(alt.InlineData(values=[{}])).mark_text(
            text=tally, x=0, y=-8, align="left", fontWeight="bold"
        ),
    ]
