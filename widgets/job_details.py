"""One job at close range: its command, folder, curves and log."""

import ipywidgets
from markupsafe import Markup

from tensorshare.api.run import Run
from tensorshare.api.standings import Standings
from tensorshare.widgets import markup
from tensorshare.widgets.metric_charts import MOST_CURVES, filled_curves, with_curves
from tensorshare.widgets.panel import labelled, row, set_choice, set_visible
from tensorshare.widgets.view import Charts

LOG_LINES, LOG_WIDTH = 30, 400


class JobDetails(ipywidgets.VBox):
    """The details of the job that was clicked.

    Attributes:
        seeds: A dropdown of the ids of the jobs in that job's row, which shows if there are several.
    """

    def __init__(self) -> None:
        self._title, self._where, self._log = (ipywidgets.HTML() for _ in range(3))
        self._charts, self.seeds = Charts(), ipywidgets.Dropdown(**labelled("Show"))
        self.seeds.layout.max_width, self._title.layout.margin = "320px", "2px 16px 2px 2px"
        super().__init__(
            [row(self._title, self.seeds), self._where, self._charts, self._log],
            layout={"border_top": "1px solid #8886", "margin": "8px 0 0", "padding": "4px 0 0"},
        )

    def show(self, standings: Standings, at: int) -> None:
        """Show the job at this position in the results."""
        seen = standings.results.jobs
        job, others = seen[at], next((jobs for jobs in standings.rows if at in jobs), [at])
        name, status = job.row.name, job.row.status
        title = Markup("<b>{}</b>{}: {}").format(name, f" of run {job.run}" * bool(job.run), status.state)
        self._title.value, self._where.value = markup.words(title), whereabouts(standings, at)
        set_choice(
            self.seeds, [(seen[each].row.name, seen[each].row.id) for each in sorted(others)], job.row.id
        )
        set_visible(self.seeds, len(others) > 1)
        jobs = list(dict.fromkeys([at, *others]))[:MOST_CURVES]
        words = "Its curves" + ", with the row's other jobs in grey" * (len(jobs) > 1)
        chart = filled_curves(standings, jobs, with_curves(standings, jobs), words, at, is_close_up=True)
        self._charts.draw(*filter(None, [chart]))
        self._log.value = log_of(standings.run_of(at), name, status.error)


def whereabouts(standings: Standings, at: int) -> Markup:
    """Return the command of the job at this position as it ran, and its folders."""
    job = standings.results.jobs[at]
    shown = standings.run_of(at).show(job.row.name)
    parts = {"Command": shown.command, "Run in": shown.cwd, "Output folder": job.out}
    lines = (Markup("{}: {}").format(label, markup.code(text)) for label, text in parts.items() if text)
    return markup.words(Markup("\n").join(lines))


def log_of(run: Run, name: str, error: str) -> Markup:
    """Return the end of a job's log, under its error if it has one."""
    lines = [line[-LOG_WIDTH:] for line in run.logs(name, LOG_LINES).split("\n")]
    failure = markup.warning(f"{name} {error.partition(' Last output:')[0]}") if error else Markup()
    return failure + markup.log("\n".join(lines) or "No output yet.")
