"""A run as HTML: the table of jobs that the Run panel shows, and a standalone page to save."""

import os
from typing import Any

import pandas as pd
from markupsafe import Markup

from tensorshare.api.results.report import Report
from tensorshare.api.results.services import in_words
from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.widgets import markup
from tensorshare.widgets.drawing import BLUE, ORANGE
from tensorshare.widgets.latency_chart import latency_history
from tensorshare.widgets.prediction_charts import predicted_vs_actual
from tensorshare.widgets.run_charts import run_timeline, slowdown_history
from tensorshare.widgets.view import svg_of

_HEADER = ["job", "state", "steps", "time left", "slowdown, limit", "paused", "suspended", "waited"]
_HEADER += ["beside, or why it waits"]
_MOST_PARTNERS = 3
_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>tensorshare report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>body {{ font: 14px sans-serif; margin: 2em; color: #111; background: white; }}
svg {{ display: block; margin: 2em 0; max-width: 100%; height: auto; }}</style>
</head><body><h1>tensorshare report</h1>{}</body></html>
""")


def save_report(report: Report, path: str | os.PathLike[str]) -> None:
    """Write a run's jobs, charts and errors as one HTML file, with no script and no outside link.

    A file that is already at `path` is replaced.

    Example:
        >>> report = ts.Lab().run(ts.workloads.examples()).wait()
        >>> ts.widgets.save_report(report, "report.html")
    """
    if not isinstance(report, Report):
        raise InputError(
            f"save_report takes what run.wait() or run.status() returns, not {type(report).__name__}."
        )
    latency = [latency_history(report)] if len(report.services()) else []
    charts = (*latency, run_timeline(report), slowdown_history(report), predicted_vs_actual(report))
    parts = [
        markup.words(report.heading, bold=True),
        job_table(report.to_frame(), report.services()),
        *(markup.log(note) if "\n" in note else markup.words(note) for note in report.notes),
        *(Markup(svg_of(chart)) for chart in charts),
    ]
    replace_files([(path, _PAGE.format(Markup().join(parts)).encode())])


def job_table(jobs: pd.DataFrame, services: pd.DataFrame) -> Markup:
    """Return an HTML table with a row for each job, from a report's `to_frame()` and `services()`."""
    served = {service.name: service for service in services.itertuples()}
    rows = (_service_cells(j, served[j.name]) if j.name in served else _cells(j) for j in jobs.itertuples())
    return markup.table(_HEADER, rows)


def _service_cells(job: Any, service: Any) -> list[object]:
    """Return a service's row, which has requests in place of steps and latency in place of slowdown."""
    cells, limit = _cells(job), in_words(service.objective_s)
    cells[2:5] = f"{service.requests:,} requests", "", f"{service.statistic} -, {limit}"
    if service.requests:
        spent = service.latency_s / service.objective_s
        words = f"{service.statistic} {in_words(service.latency_s)}, {'over ' * (spent > 1)}{limit}"
        cells[4] = markup.bar([(spent, ORANGE if spent > 1 else BLUE)], words)
        cells[1] = "serving" if job.state == "running" else cells[1]
    return cells


def _cells(job: Any) -> list[object]:
    state = "starting" if job.state == "running" and not job.steps_done else job.state
    steps: object = f"{job.steps_done:,}"
    if not pd.isna(job.steps):
        steps = markup.progress(job.steps_done, job.steps, f"{steps} of {job.steps:,}")
    slowdown, limit = job.projected_slowdown, job.max_slowdown
    against: object = f"-, {limit:g}"
    if not pd.isna(slowdown):
        spent = (slowdown - 1) / max(limit - 1, 1e-9)
        over = slowdown > limit
        against = markup.bar(
            [(spent, ORANGE if over else BLUE)], f"{slowdown:.2f}, {'over ' * over}{limit:g}"
        )
    left = markup.duration(job.left_s) if job.state in ("running", "suspended") else ""
    if left and not pd.isna(job.left_error_s):
        left += f" ± {markup.duration(job.left_error_s)}"
    partners = list(dict.fromkeys(job.partners))
    beside = "…, " * (len(partners) > _MOST_PARTNERS) + ", ".join(partners[-_MOST_PARTNERS:])
    return [
        job.name + f" ({job.workers} workers)" * (job.workers > 1),
        state + (f" (attempt {job.attempt})" if job.attempt > 1 else ""),
        steps,
        left,
        against,
        markup.duration(job.paused_s),
        markup.duration(job.suspended_s) if job.suspensions else "",
        markup.duration(job.wait_s),
        job.reason or beside,
    ]
