"""The results of some runs: the best setting, its pictures, the table, one job's details, and the exports."""

import threading
from collections.abc import Sequence
from typing import Any

import ipywidgets

from tensorshare.api.metrics.ranking import Columns
from tensorshare.api.metrics.tables import RunMetrics
from tensorshare.api.run import Run
from tensorshare.api.standings import Choice, Standings, source_of
from tensorshare.core.spreadsheets import text_of
from tensorshare.widgets.exports import Exports
from tensorshare.widgets.job_details import JobDetails
from tensorshare.widgets.panel import Panel, labelled, row, set_choice, set_visible
from tensorshare.widgets.report import page_of
from tensorshare.widgets.results_summary import answer, result_charts
from tensorshare.widgets.results_table import ResultsTable
from tensorshare.widgets.run_picker import file_stem
from tensorshare.widgets.view import Charts

_LABELS = {"metric": "Metric", "mode": "Best is", "over": "Average over", "at": "Value"}
_MODES, _ATS = [("highest", "max"), ("lowest", "min")], [("last", "last"), ("best", "best")]


class ResultsView(ipywidgets.VBox):
    """The body of a panel that shows results. That panel calls `show` whenever it refreshes.

    Args:
        needs_metric: Whether to stay hidden while no job has a metric.

    Attributes:
        standings: What is on show, or None before the first `show`.
    """

    def __init__(self, host: Panel, needs_metric: bool = False) -> None:
        self._host, self._needs_metric, self._wanted = host, needs_metric, Choice()
        self._runs: Sequence[Run] = ()
        self._source: RunMetrics | None = None
        self.standings: Standings | None = None
        self._picked: int | None = None  # This is the id of the job that was clicked.
        self._drawn: tuple[object, ...] = ()
        self._filling = threading.RLock()
        self._filler: int | None = None  # What this thread does to a control is no choice of the reader's.
        self._choices = {field: ipywidgets.Dropdown(**labelled(label)) for field, label in _LABELS.items()}
        for field, control in self._choices.items():
            control.layout.max_width = "280px"
            control.observe(lambda change, field=field: self._on_choice(field, change.new), "value")
        self._controls, self._answer = row(*self._choices.values()), ipywidgets.HTML()
        self._charts, self._table, self._details = Charts(), ResultsTable(), JobDetails()
        self._charts.on_click(lambda clicked: self._pick(int(clicked[0])))
        self._table.observe(self._on_row, "clicked")
        self._details.seeds.observe(lambda change: self._pick(change.new), "value")
        self._exports = Exports(
            host, {"Export CSV": self._tables, "Export curves": self._curves, "Export report": self._page}
        )
        parts = [self._answer, self._controls, self._charts, self._table, self._exports, self._details]
        super().__init__(parts)
        set_visible(self._controls, False)
        set_visible(self, False)

    def show(self, runs: Sequence[Run], outcome: object) -> None:
        """Show the results of these runs. While their `outcome` is the same and not None, none is read."""
        if self._source is None or [run.id for run in runs] != [run.id for run in self._runs]:
            self._runs, self._source, self._picked, self._drawn = runs, source_of(runs), None, ()
            self._exports.forget()
        standings, about = self.standings, (outcome, self._wanted, self._picked)
        if standings is None or outcome is None or about[:2] != self._drawn[:2]:
            standings = Standings(self._source, self._wanted)
            self._answer.value = answer(standings)
            self._table.show(standings)
            set_visible(self, standings.ranked if self._needs_metric else standings.rows)
        elif about == self._drawn:
            return
        self._fill(standings)
        picked = self._position(standings)
        self._charts.draw(*result_charts(standings, picked))
        self._drawn = about

    def _position(self, standings: Standings) -> int | None:
        return next((at for at, job in enumerate(standings.results.jobs) if job.row.id == self._picked), None)

    def _fill(self, standings: Standings | None) -> None:
        """Set the controls, and show the clicked job or else the best. None keeps the present standings."""
        with self._filling:
            self.standings = standings = standings or self.standings
            if not (standings and standings.rows):
                return
            self._filler = threading.get_ident()
            try:
                overs = [("nothing", ""), *((name, name) for name in standings.varied)]
                lists: list[Sequence[Any]] = [standings.metrics, _MODES, overs, _ATS]
                offers = zip(_LABELS, lists, standings.choice, strict=True)
                is_current = standings.ranked and standings.wanted == self._wanted
                for field, options, value in offers if is_current else ():
                    set_choice(self._choices[field], options, value)
                set_visible(self._controls, standings.ranked)
                set_visible(self._choices["over"], standings.varied)
                at = standings.rows[0][0] if (clicked := self._position(standings)) is None else clicked
                self._table.picked = standings.results.jobs[at].row.id
                self._details.show(standings, at)
            finally:
                self._filler = None

    def _on_choice(self, field: str, value: Any) -> None:
        if self._filler != threading.get_ident():
            changes: dict[str, Any] = {"mode": None} if field == "metric" else {}  # Each has its own.
            self._wanted, self._picked = self._wanted._replace(**changes, **{field: value}), None
            self._exports.forget()
            self._host._on_change()

    def _on_row(self, change: Any) -> None:
        if change.new:
            self._pick(change.new)
            self._table.clicked = 0  # Otherwise the same row could not be clicked again.

    def _pick(self, job: int) -> None:
        """Show a job at once, and leave it to the next refresh to thicken its curve."""
        if self._filler != threading.get_ident():
            self._picked = job
            with self._host._acting():
                self._fill(None)
            self._host._request()

    def _now(self) -> Standings:
        """Return the standings by the reader's latest choices, which may not have been drawn yet."""
        return Standings(source_of(self._runs), self._wanted)

    def _tables(self) -> dict[str, bytes]:
        standings, stem = self._now(), file_stem(self._runs)
        settings = {f"{stem}-settings.csv": _csv(standings.columns)} if standings.choice.over else {}
        return settings | {f"{stem}-results.csv": _csv(standings.of_each_job())}

    def _curves(self) -> dict[str, bytes]:
        return {f"{file_stem(self._runs)}-curves.csv": _csv(source_of(self._runs).points())}

    def _page(self) -> dict[str, bytes]:
        return {f"{file_stem(self._runs)}.html": page_of(self._now(), [run.status() for run in self._runs])}


def _csv(columns: Columns) -> bytes:
    return text_of(list(columns), zip(*columns.values(), strict=True)).encode("utf-8-sig")
