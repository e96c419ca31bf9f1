"""The panel that follows a run as it goes, and then shows its report."""

import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import ipywidgets
import pandas as pd
from markupsafe import Markup

from tensorshare.api.lab import Lab
from tensorshare.api.results.report import Report
from tensorshare.api.run import Run
from tensorshare.core.errors import InputError
from tensorshare.core.records import ENDED, ENDED_EARLY
from tensorshare.widgets import markup
from tensorshare.widgets.group_chart import filled_sizes
from tensorshare.widgets.latency_chart import latency_history
from tensorshare.widgets.metric_charts import MOST_CURVES, filled_curves
from tensorshare.widgets.panel import Panel, labelled, row, set_options, set_visible
from tensorshare.widgets.prediction_charts import predicted_vs_actual
from tensorshare.widgets.report import job_table, save_report
from tensorshare.widgets.results_table import ResultsTable
from tensorshare.widgets.run_charts import MOST_HISTORIES, filled_histories, filled_timeline, latest
from tensorshare.widgets.view import Charts

EVERY_S, HIDDEN_EVERY_S, ARMED_S = 1.0, 4.0, 10.0
MOST_ROWS = 24
LOG_LINES, LOG_WIDTH = 8, 400
_URGENCY = {
    "running": 0,
    "suspended": 0,
    "failed": 1,
    "interrupted": 1,
    "queued": 2,
    "cancelled": 3,
    "done": 3,
}
_NO_RUNS = "Nothing has run in this lab yet. Press Run in the Plan panel, or call lab.run(jobs)."


class RunPanel(Panel):
    """A live view of a run: its progress, results and curves, slowdowns against their limits, and logs.

    Its buttons suspend, resume, move, cancel and retry a job, and export the report.

    Args:
        source: A run, or a lab. Given a lab, the panel follows its latest run and offers the earlier ones.

    Example:
        >>> run = ts.Lab().run(ts.workloads.examples())
        >>> ts.widgets.RunPanel(run)
    """

    # A busy kernel does not hear of a click on a tab, so a run is followed even while its tab is hidden.
    _live = _works_hidden = True

    def __init__(self, source: Run | Lab) -> None:
        if not isinstance(source, Run | Lab):
            raise InputError(f"RunPanel takes a run or a lab, not {type(source).__name__}.")
        super().__init__(source.path if isinstance(source, Lab) else source)
        self._source, self._runs = source, dict[int, Run]()
        # Once an ended run is drawn, this holds its id and the picked job, so that it is not drawn again.
        self._final: tuple[int, str] | None = None
        self._which, self._job = (
            ipywidgets.Dropdown(**labelled("Run")),
            ipywidgets.Dropdown(**labelled("Job", "320px")),
        )
        self._summary, self._table, self._log, self._saved = (ipywidgets.HTML() for _ in range(4))
        self._results, self._charts = ResultsTable(), Charts()
        self._cancel = self._button("Cancel job", lambda: self._act(Run.cancel), icon="stop")
        self._retry = self._button("Retry job", lambda: self._act(Run.retry), icon="redo")
        self._suspend = self._button("Suspend", lambda: self._act(Run.suspend), icon="pause")
        self._resume = self._button("Resume", lambda: self._act(Run.resume), icon="play")
        self._to = ipywidgets.Dropdown(**labelled("to"))
        self._move = self._button(
            "Move", lambda: self._act(lambda run, name: run.migrate(name, self._to.value)), icon="arrow-right"
        )
        self._cancel_all = self._button("Cancel all", self._cancel_run, icon="stop")
        self._exports = row(
            self._button("Export CSV", lambda: self._export("csv", Report.to_csv), icon="table"),
            self._button("Export HTML report", lambda: self._export("html", save_report), icon="file"),
            self._saved,
        )
        self._controls = row(
            self._job,
            self._suspend,
            self._resume,
            self._move,
            self._to,
            self._cancel,
            self._retry,
            self._cancel_all,
        )
        self._armed_until = 0.0
        for choice in (self._which, self._job):
            choice.observe(self._request, "value")
        for widget in (self._which, self._controls, self._exports, self._results):
            set_visible(widget, False)
        self._lay_out(
            [self._which, self._summary, self._table, self._controls],
            [self._log, self._results, self._exports, self._charts],
        )

    @property
    def run(self) -> Run | None:
        """The run that is shown, or None if the panel has found none in its lab yet."""
        return self._source if isinstance(self._source, Run) else self._runs.get(self._which.value)

    def _act(self, action: Callable[[Run, str], object]) -> None:
        if run := self.run:
            action(run, self._job.value)
            self._final = None
            self._request()

    def _cancel_run(self) -> None:
        """Cancel every job, but only on a second press, since days of work may be at stake."""
        sure = time.monotonic() < self._armed_until
        self._arm(not sure)
        if sure:
            self._act(lambda run, _: run.cancel())

    def _arm(self, armed: bool) -> None:
        self._armed_until = time.monotonic() + ARMED_S if armed else 0.0
        self._cancel_all.description = "Press again to cancel all" if armed else "Cancel all"

    def _export(self, suffix: str, save: Callable[[Report, Path], None]) -> None:
        if run := self.run:
            names = (f"tensorshare-run-{run.id}{f'-{n}' if n > 1 else ''}.{suffix}" for n in count(1))
            path = next(path for name in names if not (path := Path.cwd() / name).exists())
            save(run.status(), path)
            self._saved.value = markup.words(f"Saved {path}")

    def _list_runs(self, lab: Lab) -> None:
        newest = max(self._runs, default=None)
        self._runs = {run.id: self._runs.get(run.id, run) for run in lab.runs()}
        set_options(self._which, list(reversed(self._runs)))
        set_visible(self._which, len(self._runs) > 1)
        if max(self._runs, default=None) != newest:
            self._which.index = 0

    def _outcome(self) -> int | None:
        runs = self._source.runs() if isinstance(self._source, Lab) else [self._source]
        newest = max(runs, key=lambda run: run.id, default=None)
        # A run that the panel has not listed yet is the one that it is about to show.
        run = self.run if newest is not None and newest.id in self._runs else newest
        return run.id if run is not None and run.finished else None

    def _refresh(self) -> float | None:
        if 0 < self._armed_until < time.monotonic():
            self._arm(False)
        if isinstance(self._source, Lab):
            self._list_runs(self._source)
        if (run := self.run) is None:
            self._summary.value = markup.words(_NO_RUNS)
            return EVERY_S
        finished = run.finished
        if not finished or self._final != (run.id, self._job.value):
            picked = self._draw(run, finished)
            self._final = (run.id, picked) if finished else None
        return None if finished and run is self._source else EVERY_S if self._shown else HIDDEN_EVERY_S

    def _draw(self, run: Run, finished: bool) -> str:
        """Show the run's status, and return the name of the job whose log is shown."""
        report = run.status()
        jobs, services = report.to_frame(), report.services()
        self._summary.value = _summary(run.id, report, jobs, finished)
        urgent = jobs.loc[jobs.state.map(_URGENCY).nsmallest(MOST_ROWS).index].sort_index()
        more = f"{len(jobs) - len(urgent):,} more jobs are in the exports." * (len(jobs) > len(urgent))
        self._table.value = job_table(urgent, services) + markup.words(more)
        set_options(self._job, sorted(jobs.name.tolist()))
        picked = str(self._job.value)
        set_visible(self._controls, len(jobs))
        set_visible(self._exports, len(jobs))
        self._cancel_all.disabled = finished
        set_options(self._to, run.devices)
        for widget in (self._move, self._to):
            set_visible(widget, len(run.devices) > 1)
        for job in jobs[jobs.name == picked].itertuples():
            self._cancel.disabled = job.state in ENDED
            self._retry.disabled = job.state not in ENDED_EARLY
            unstarted = job.state == "queued" and pd.isna(job.launch_s)
            self._suspend.disabled = not (
                unstarted or (job.state in ("queued", "running") and job.suspends_by)
            )
            self._resume.disabled = job.state != "suspended"
            movable = job.workers == 1 and job.suspends_by in ("checkpoint", "signal")
            self._move.disabled = job.state in ENDED or not movable
            lines = [line[-LOG_WIDTH:] for line in run.logs(picked, LOG_LINES).split("\n")]
            error = (
                markup.warning(f"{picked} {str(job.error).partition(' Last output:')[0]}")
                if job.error
                else ""
            )
            self._log.value = error + markup.log("\n".join(lines) or "No output yet.")
        self._draw_charts(run, report, jobs, services, picked, finished)
        return picked

    def _draw_charts(
        self,
        run: Run,
        report: Report,
        jobs: pd.DataFrame,
        services: pd.DataFrame,
        picked: str,
        finished: bool,
    ) -> None:
        results, outlook = run._results_table(), run._group_outlook()
        self._results.show(results)
        set_visible(self._results, results.metrics)
        started = jobs.dropna(subset="launch_s")
        if started.empty:
            self._charts.draw()
            return
        recent = [latest(started, most) for most in (MOST_CURVES, MOST_HISTORIES)]
        curves, histories = ({*names, *[picked] * (picked in run)} for names in recent)
        trainers = started[~started.name.isin(services.name)] if len(services) else started
        charts = [
            filled_curves(run, results, curves, picked),
            latency_history(report) if len(services) else None,
            filled_sizes(outlook) if len(outlook.sizes) > 1 else None,
            filled_timeline(report, started),
            filled_histories(report, trainers, histories),
            predicted_vs_actual(report) if finished else None,
        ]
        self._charts.draw(*(chart for chart in charts if chart is not None))


def _summary(number: int, report: Report, jobs: pd.DataFrame, finished: bool) -> Markup:
    if finished:
        done = jobs[(jobs.state == "done") & ~jobs.name.isin(report.services().name)]
        over, unknown = int((done.slowdown > done.max_slowdown).sum()), int(done.slowdown.isna().sum())
        line: object = (
            f"Ended after {markup.duration(jobs.end_s.max() if jobs.end_s.notna().any() else 0)}. "
            f"Of {len(done):,} done, {len(done) - over - unknown:,} kept their limits"
            + f", {over:,} went over" * bool(over)
            + f", {unknown:,} could not be timed" * bool(unknown)
            + "."
        )
    else:
        ended = jobs.state.isin(ENDED)
        share = (jobs.steps_done / jobs.steps).fillna(0).clip(upper=1).where(~ended, 1).mean()
        if report.left_s is None:
            left = "The time left is unknown until a job shows its total steps, or a sibling has ended."
        else:
            sooner = ", or less if more jobs share" * bool((jobs.state == "queued").any())
            left = f"About {markup.duration(report.left_s)} left{sooner}."
        line = markup.progress(share, 1, left)
    return (
        markup.words(f"Run {number}: {report.heading}", bold=True)
        + markup.words(line)
        + Markup().join(map(markup.words, [*report.group_notes, *report.service_notes]))
        + Markup().join(map(markup.warning, report.holds))
    )
