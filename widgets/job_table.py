"""A run's progress in words, and its table of jobs."""

from typing import Any

import pandas as pd
from markupsafe import Markup

from tensorshare.api.results.phases import LOST
from tensorshare.api.results.report import Report
from tensorshare.api.results.services import in_words
from tensorshare.core.records import ENDED
from tensorshare.widgets import markup
from tensorshare.widgets.drawing import BLUE, ORANGE

_HEADER = ["job", "state", "steps", "time left", "slowdown, limit", *LOST, "shared with"]


def progress_of(title: str, report: Report, jobs: pd.DataFrame) -> Markup:
    """Say how far a run has got and when it will end, and what holds it up. `jobs` is the report's frame."""
    ended = jobs.state.isin(ENDED)
    states = ", ".join(f"{count:,} {state}" for state, count in jobs.state.value_counts(sort=False).items())
    line: object = f"Ended after {markup.duration(jobs.end_s.max() if jobs.end_s.notna().any() else 0)}."
    if not ended.all():
        share = (jobs.steps_done / jobs.steps).fillna(0).clip(upper=1).where(~ended, 1).mean()
        line = markup.progress(share, 1, _time_left(report, set(jobs.state[~ended])))
    words = Markup("<b>{}: {}.</b> {}").format(title, states or "no jobs", line)
    return markup.words(words) + Markup().join(map(markup.warning, report.holds))


def _time_left(report: Report, states: set[str]) -> str:
    if states == {"suspended"}:
        return "It goes on once a job is resumed."
    if report.left_s is not None:
        return (
            f"About {markup.duration(report.left_s)} left{', or less if more share' * ('queued' in states)}."
        )
    if left_s := report._likely_left_s():
        return f"About {markup.duration(left_s)} left, going by the jobs that are done."
    return "The time left will be known once a job is done."


def job_table(report: Report, jobs: pd.DataFrame, services: pd.DataFrame) -> Markup:
    """Return an HTML table of some rows of a report's `to_frame()`. Empty columns are left out."""
    served, rows = {service.name: service for service in services.itertuples()}, []
    for job in jobs.itertuples():
        cells = _cells(job, report._lost_s(str(job.name)))
        rows.append(_as_service(cells, job, served[job.name]) if job.name in served else cells)
    used = [at for at in range(len(_HEADER)) if any(row[at] for row in rows)]
    return markup.table([_HEADER[at] for at in used], ([row[at] for at in used] for row in rows))


def _as_service(cells: list[object], job: Any, service: Any) -> list[object]:
    """Return a service's row, which has requests in place of steps and latency in place of slowdown."""
    limit = in_words(service.objective_s)
    cells[2:5] = f"{service.requests:,} requests", "", f"{service.statistic} -, {limit}"
    if service.requests:
        spent = service.latency_s / service.objective_s
        words = f"{service.statistic} {in_words(service.latency_s)}, {'over ' * (spent > 1)}{limit}"
        cells[4] = markup.bar([(spent, ORANGE if spent > 1 else BLUE)], words)
        cells[1] = "serving" if job.state == "running" else cells[1]
    return cells


def _cells(job: Any, lost_s: dict[str, float]) -> list[object]:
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
    left = markup.duration(job.left_s) if job.state in ("running", "suspended") and job.left_s > 0 else ""
    if left and not pd.isna(job.left_error_s):
        left += f" ± {markup.duration(job.left_error_s)}"
    partners = list(dict.fromkeys(job.partners))
    beside = markup.counted(len(partners)) if partners[1:] else "".join(partners)
    return [
        job.name + f" ({job.workers} workers)" * (job.workers > 1),
        job.state + f" (attempt {job.attempt})" * (job.attempt > 1) + f": {job.reason}" * bool(job.reason),
        steps,
        left,
        against,
        *(markup.duration(seconds) if seconds > 0.5 else "" for seconds in lost_s.values()),
        beside,
    ]
