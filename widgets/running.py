"""The panel that follows a run as it goes, and then shows its report."""

from collections.abc import Hashable

import ipywidgets
import pandas as pd
from markupsafe import Markup

from tensorshare.api.lab import Lab
from tensorshare.api.results.report import Report
from tensorshare.api.run import Run
from tensorshare.widgets import markup
from tensorshare.widgets.exports import Exports
from tensorshare.widgets.group_chart import filled_sizes
from tensorshare.widgets.job_details import log_of
from tensorshare.widgets.job_table import job_table, progress_of
from tensorshare.widgets.latency_chart import latency_history
from tensorshare.widgets.panel import Panel, set_visible
from tensorshare.widgets.prediction_charts import predicted_vs_actual
from tensorshare.widgets.report import page_of
from tensorshare.widgets.results import EVERY_S, HIDDEN_EVERY_S
from tensorshare.widgets.results_view import ResultsView
from tensorshare.widgets.run_charts import MOST_HISTORIES, filled_histories, latest
from tensorshare.widgets.run_picker import NO_RUNS, RunPicker, file_stem, outcome_of, title_of
from tensorshare.widgets.steering import Steering
from tensorshare.widgets.timeline_chart import filled_timeline
from tensorshare.widgets.view import Charts

MOST_ROWS = 24
_URGENCY = {"running": 0, "suspended": 0, "failed": 1, "interrupted": 1, "queued": 2}


class RunPanel(Panel):
    """A live view of a run: its progress, results and curves, slowdowns against their limits, and logs.

    Its buttons suspend, resume, move, cancel and retry a job, and export the results and the timings.

    Args:
        source: A run, or a lab. Given a lab, the panel follows its latest run and offers the earlier ones.

    Example:
        >>> run = ts.Lab().run(ts.workloads.examples())
        >>> ts.widgets.RunPanel(run)
    """

    # A busy kernel does not hear of a click on a tab, so a run is followed even while its tab is hidden.
    _live = _works_hidden = True

    def __init__(self, source: Run | Lab | RunPicker) -> None:
        self._picker = RunPicker.of(source, "RunPanel")
        super().__init__(self._picker.subject)
        self._drawn: tuple[Hashable, str] | None = None  # These are the outcome and the job on show.
        self._summary, self._notes, self._table, self._log = (ipywidgets.HTML() for _ in range(4))
        self._steering, self._charts = Steering(self), Charts()
        # A dashboard, which gives its own picker, has the results in a tab of their own.
        self._results = None if source is self._picker else ResultsView(self, needs_metric=True)
        self._exports = Exports(self, {"Export timings": self._timings})
        set_visible(self._exports, False)
        self._picker.observe(self._on_change, "value")
        self._picker.observe(self._exports.forget, "value")
        results = [self._results] if self._results else []
        self._lay_out(
            [self._picker, self._summary, *results, self._notes, self._table, self._steering],
            [self._log, self._charts, self._exports],
        )

    @property
    def run(self) -> Run | None:
        """The run that is shown, or None if the panel has found none in its lab yet."""
        return self._picker.run

    def _timings(self) -> dict[str, bytes]:
        assert self.run
        report, stem = self.run.status(), f"{file_stem([self.run])}-timings"
        return {f"{stem}.csv": report._csv(), f"{stem}.html": page_of(None, [report])}

    def _outcome(self) -> Hashable:
        self._picker.look_again()
        return outcome_of([run] if (run := self.run) else [])

    def _refresh(self) -> float | None:
        outcome = self._outcome()
        if (run := self.run) is None:
            self._summary.value = markup.words(NO_RUNS)
            return EVERY_S
        if self._results:
            self._results.show([run], outcome)
        if outcome is None or self._drawn != (outcome, self._steering.job.value):
            self._drawn = outcome, self._draw(run, outcome is not None)
        return None if outcome and not self._picker.lab else EVERY_S if self._shown else HIDDEN_EVERY_S

    def _draw(self, run: Run, finished: bool) -> str:
        """Show the run's status, and return the name of the job whose log is shown."""
        report = run.status()
        jobs, services = report.to_frame(), report.services()
        trainers = jobs[~jobs.name.isin(services.name)] if len(services) else jobs
        self._summary.value = progress_of(title_of(run), report, jobs)
        notes = [*[_limits_kept(trainers)] * finished, *report.group_notes, *report.service_notes]
        self._notes.value = Markup().join(map(markup.words, filter(None, notes)))
        urgent = jobs.loc[jobs.state.map(_URGENCY).fillna(3).nsmallest(MOST_ROWS).index].sort_index()
        more = f"Export timings has {len(jobs) - len(urgent):,} more." * (len(jobs) > len(urgent))
        self._table.value = job_table(report, urgent, services) + markup.note(more)
        self._steering.show(run, report)
        picked = str(self._steering.job.value)
        entry = report._entries.get(picked)
        self._log.value = log_of(run, picked, entry.status.error) if entry else ""
        set_visible(self._exports, len(jobs))
        self._draw_charts(run, report, jobs, trainers.dropna(subset="launch_s"), picked, finished)
        return picked

    def _draw_charts(
        self, run: Run, report: Report, jobs: pd.DataFrame, started: pd.DataFrame, picked: str, finished: bool
    ) -> None:
        """Draw the charts. `started` has the rows of the jobs that have started and are no services."""
        if not (timeline := filled_timeline(report, jobs)):
            self._charts.draw()
            return
        outlook, histories = run._group_outlook(), {*latest(started, MOST_HISTORIES), picked}
        charts = [
            latency_history(report) if report._services else None,
            timeline,
            filled_sizes(outlook) if len(outlook.sizes) > 1 else None,
            filled_histories(report, started, histories),
            predicted_vs_actual(report) if finished and report._coruns else None,
        ]
        self._charts.draw(*(chart for chart in charts if chart is not None))


def _limits_kept(jobs: pd.DataFrame) -> str:
    done = jobs[jobs.state == "done"]
    over, unknown = int((done.slowdown > done.max_slowdown).sum()), int(done.slowdown.isna().sum())
    counts = {
        "kept their limits": len(done) - over - unknown,
        "went over their limits": over,
        "could not be timed": unknown,
    }
    said = ", ".join(f"{count:,} {words}" for words, count in counts.items() if count)
    return said and f"Of {len(done):,} done, {said}."
