"""The panel that shows the slowdown heatmap, and explains the cell that was clicked."""

from collections.abc import Iterable
from dataclasses import dataclass

import ipywidgets
import pandas as pd
from markupsafe import Markup

from tensorshare.api.lab import Lab
from tensorshare.api.results.pairs import Pairs
from tensorshare.core.job import Job
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.prior import NOT_PROFILED
from tensorshare.widgets import markup
from tensorshare.widgets.activity import Activity
from tensorshare.widgets.batch import NO_JOBS, Batch
from tensorshare.widgets.drawing import message
from tensorshare.widgets.heatmap_chart import heatmap
from tensorshare.widgets.panel import Panel, checked, labelled, row, set_visible
from tensorshare.widgets.start_row import startable
from tensorshare.widgets.view import Charts

_ONLY_PAIRS = "A run may share more than this, as Plan says."
_ORDERS = ["as given", "by name", "least slowed first", "least slowing first", "chosen pairs first"]


@dataclass(frozen=True)
class _Predictions:
    """The lab's estimates and chosen pairs, which are cached until their inputs, held in `about`, change."""

    about: tuple[object, ...]
    estimates: Estimates
    pairs: Pairs
    frame: pd.DataFrame


class HeatmapPanel(Panel):
    """A panel of each job's slowdown beside each other one. Click a cell to see why, or to measure the pair.

    Example:
        >>> ts.widgets.HeatmapPanel(ts.Lab(), ts.workloads.examples())
    """

    def __init__(self, lab: Lab, jobs: Job | Iterable[Job] | Batch) -> None:
        self._lab, self._batch = checked(lab), Batch.of(jobs)
        super().__init__(lab.path)
        self._predictions: _Predictions | None = None
        self._drawn: tuple[object, ...] = ()
        self._order = ipywidgets.Dropdown(options=_ORDERS, **labelled("Sort"))
        self._rows, self._columns = (
            ipywidgets.Text(placeholder="part of a name", **labelled(label, "220px"))
            for label in ("Jobs", "Partners")
        )
        self._device = ipywidgets.Dropdown(options=lab.devices, **labelled("On"))
        set_visible(self._device, len(lab.devices) > 1)
        self._apply = self._button("Give every job the slider's limit", self._apply_limit)
        self._controls = row(self._order, self._rows, self._columns, self._device, self._apply)
        self._status, self._details = ipywidgets.HTML(markup.words("Predicting…")), ipywidgets.HTML()
        self._measure = self._button("Measure this pair now", self._measure_pair, icon="play")
        self._activity, self._charts = (
            Activity(),
            Charts(layout={"flex": "100 1 400px", "max_width": "max-content"}),
        )
        set_visible(self._measure, False)
        for control in (self._order, self._rows, self._columns, self._device):
            control.observe(self._on_change, "value")
        self._batch.observe(self._on_change, ["jobs", "picked"])
        self._batch.observe(self._activity.forget, ["jobs", "picked"])
        self._batch.observe(self._request, ["pin", "forbid", "learned"])
        self._batch.observe(self._draw_ahead, "profiled")
        self._charts.on_click(lambda pair: self._batch.set_trait("picked", tuple(pair)))
        sidebar = ipywidgets.VBox(
            [self._details, self._measure, self._activity],
            layout={"flex": "1 1 280px", "max_width": "560px", "margin": "0 0 0 16px"},
        )
        both = ipywidgets.HBox(
            [self._charts, sidebar], layout={"flex_flow": "row wrap", "align_items": "flex-start"}
        )
        self._lay_out([self._controls], [self._status, both])

    @property
    def jobs(self) -> list[Job]:
        """The jobs, with any limit that the panel has given them."""
        return list(self._batch.jobs)

    def _set_shown(self, shown: bool) -> None:
        self._predictions = None  # A run may have measured more pairs meanwhile.
        super()._set_shown(shown)

    def _draw_ahead(self, _: object) -> None:
        """Draw the hidden heatmap while the user reads the profiles, so that its tab opens at once."""
        self._works_hidden = True
        self._request()

    def _slider(self) -> float:
        return self._charts.view.limit or min(job.max_slowdown for job in self._batch.jobs)

    def _apply_limit(self) -> None:
        self._batch.set_limits(round(self._slider(), 4))

    def _measure_pair(self) -> None:
        a, b = map(self._batch.named, self._batch.picked)
        try:
            with self._activity.running(self._measure, "Cancelled.") as progress:
                timings = self._lab.measure_pairs([(a, b)], device=self._device.value, progress=progress)
                if timings.to_frame().empty:
                    self._error.value = markup.warning(" ".join(timings.notes))
        finally:
            self._batch.note_measurements()

    def _refresh(self) -> None:
        jobs, picked, self._works_hidden = self._batch.jobs, self._batch.picked, False
        set_visible(self._controls, len(jobs) > 1)
        set_visible(self._measure, picked)
        if len(jobs) < 2:
            self._status.value = markup.words("A heatmap needs a second job." if jobs else NO_JOBS)
            self._details.value, self._drawn = "", ()
            self._charts.draw()
            return
        predictions = self._predict()
        self._details.value = (
            _explanation(predictions, *picked)
            if picked
            else markup.words("Click a cell to see what decided it, or to measure the pair.")
        )
        view = (predictions, self._order.value, self._rows.value, self._columns.value)
        if not self._drawn or self._drawn[0] is not predictions or self._drawn[1:] != view[1:]:
            names = _sorted(predictions, self._order.value)
            rows, columns = (
                [name for name in names if box.value.strip().casefold() in name.casefold()]
                for box in (self._rows, self._columns)
            )
            marked = (picked[0], picked[1]) if picked else None
            self._charts.draw(
                heatmap(
                    predictions.estimates,
                    predictions.pairs,
                    limit=self._slider(),
                    jobs=rows,
                    partners=columns,
                    picked=marked,
                )
            )
            self._drawn = view
        sound = predictions.frame[["job", "partner"]].isin(
            [job.name for job in startable(self._lab, self._batch)]
        )
        lacking = (predictions.frame.basis[sound.all(axis=1)] == NOT_PROFILED).any()
        hint = " Press Profile in Jobs to fill in the unknown cells." if lacking else ""
        self._status.value = markup.words(f"{predictions.pairs.heading}.{hint} {_ONLY_PAIRS}")

    def _predict(self) -> _Predictions:
        batch, device, predictions = self._batch, self._device.value, self._predictions
        jobs, pin, forbid, *_ = about = (batch.jobs, batch.pin, batch.forbid, batch.learned, device)
        if predictions is None or predictions.about != about:
            if not self._drawn:  # An empty chart lets the browser load Vega while the lab predicts.
                self._charts.draw(message(""))
            pairs = self._lab.select_pairs(jobs, pin=pin, forbid=forbid, device=device)
            estimates = pairs.estimates()
            self._predictions = predictions = _Predictions(about, estimates, pairs, estimates.to_frame())
        return predictions


def _sorted(predictions: _Predictions, order: str) -> list[str]:
    frame = predictions.frame
    given = list(frame.job.unique())
    if order == "by name":
        return sorted(given, key=str.casefold)
    if order == "chosen pairs first":
        return [name for pair in predictions.pairs.pairs for name in pair] + predictions.pairs.alone
    if order == "as given":
        return given
    side = "job" if order == "least slowed first" else "partner"
    return list(frame.groupby(side, sort=False).slowdown.mean().sort_values(kind="stable").index)


def _explanation(predictions: _Predictions, job: str, partner: str) -> Markup:
    verdicts = predictions.pairs.to_frame()
    [verdict] = verdicts[
        verdicts.job.isin([job, partner]) & verdicts.partner.isin([job, partner])
    ].itertuples()
    outcome = "Chosen" if verdict.chosen else "Not chosen" if verdict.allowed else "Refused"
    forward, back = predictions.estimates.explain(job, partner), predictions.estimates.explain(partner, job)
    drivers = [(d.input, d.value, f"{d.factor:.2f}") for d in forward.to_frame().itertuples()]
    return Markup().join(
        [
            markup.words(forward.heading, bold=True),
            markup.words(back.heading),
            markup.words(Markup("<b>{}:</b> {}.").format(outcome, verdict.reason)),
            markup.table(["what drove it", "value", "factor"], drivers) if drivers else "",
            *map(markup.words, forward.notes),
        ]
    )
