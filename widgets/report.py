"""A run's results and timings as one HTML page that stands alone."""

import os
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from tensorshare.api.results.report import Report
from tensorshare.api.standings import Standings, standings_of, text_of
from tensorshare.core.errors import InputError
from tensorshare.core.files import replace_files
from tensorshare.widgets import markup
from tensorshare.widgets.job_details import whereabouts
from tensorshare.widgets.job_table import job_table
from tensorshare.widgets.latency_chart import latency_history
from tensorshare.widgets.prediction_charts import predicted_vs_actual
from tensorshare.widgets.results_summary import answer, result_charts
from tensorshare.widgets.run_charts import slowdown_history
from tensorshare.widgets.timeline_chart import run_timeline
from tensorshare.widgets.view import svg_of

_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>tensorshare report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>body {{ font: 14px sans-serif; margin: 2em; color: #111; background: white; }}
svg {{ vertical-align: top; margin: 1em 2em 1em 0; max-width: 100%; height: auto; }}</style>
</head><body><h1>tensorshare report</h1>{}</body></html>
""")


def save_report(report: Report, path: str | os.PathLike[str]) -> None:
    """Write a run's best setting, results, curves and timings as one HTML file, with no script or link.

    A file that is already at `path` is replaced.

    Example:
        >>> report = ts.Lab().run(ts.workloads.examples()).wait()
        >>> ts.widgets.save_report(report, "report.html")
    """
    if not isinstance(report, Report):
        raise InputError(
            f"save_report takes what run.wait() or run.status() returns, not {type(report).__name__}."
        )
    replace_files([(path, page_of(standings_of(report), [report]))])


def page_of(standings: Standings | None, reports: Sequence[Report]) -> bytes:
    """Return the page of some runs: their results if they have any, and then how each ran."""
    parts = [*(_results(standings) if standings and standings.ranked else ())]
    parts += [part for report in reports for part in _timings(report)]
    return _PAGE.format(Markup().join(parts)).encode()


def _results(standings: Standings) -> Iterator[Markup]:
    yield Markup("<h2>Results of {}</h2>").format(standings.source.title)
    yield answer(standings)
    yield whereabouts(standings, standings.rows[0][0])
    yield from (Markup(svg_of(chart)) for chart in result_charts(standings, is_wide=True))
    for columns in (standings.shown(), *([standings.of_each_job()] if standings.choice.over else [])):
        rows = zip(*columns.values(), strict=True)
        yield markup.table(list(columns), (list(map(text_of, row)) for row in rows))


def _timings(report: Report) -> Iterator[Markup]:
    services = report.services()
    yield Markup("<h2>How the jobs ran</h2>") + markup.words(report.heading, bold=True)
    yield job_table(report, report.to_frame(), services)
    yield from (markup.log(note) if "\n" in note else markup.words(note) for note in report.notes)
    latency = [latency_history(report)] if len(services) else []
    for chart in (*latency, run_timeline(report), slowdown_history(report), predicted_vs_actual(report)):
        yield Markup(svg_of(chart))
