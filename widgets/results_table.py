"""A table of results that the browser sorts by itself, so that sorting works while the kernel is busy."""

from pathlib import Path
from typing import Any

import anywidget
import traitlets
from markupsafe import Markup

from tensorshare.api.results.job_results import JobResults
from tensorshare.core.table import MOST_ROWS_SHOWN
from tensorshare.widgets import markup

MOST_RESULTS, MOST_COLUMNS, MOST_CHARACTERS = 1000, 24, 80
_CSS = """
.tensorshare-results { color: var(--jp-ui-font-color1); font-size: var(--jp-ui-font-size1); margin: 8px 2px; }
.tensorshare-results .scrolls { max-height: 300px; overflow: auto; width: fit-content; max-width: 100%; }
.tensorshare-results p { margin: 4px 0; }
.tensorshare-results table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.tensorshare-results tr { border-bottom: 1px solid #8884; }
.tensorshare-results :is(td, th) { text-align: left; padding: 2px 14px 2px 0; white-space: pre; }
.tensorshare-results th { position: sticky; top: 0; background: var(--jp-layout-color0, Canvas); }
.tensorshare-results button { all: unset; cursor: pointer; }
.tensorshare-results button:focus-visible { outline: 1px solid; }
.tensorshare-results button::after { content: " \\2195"; opacity: 0.4; }
.tensorshare-results [aria-sort=ascending] button::after { content: " \\2191"; opacity: 1; }
.tensorshare-results [aria-sort=descending] button::after { content: " \\2193"; opacity: 1; }
"""


class ResultsTable(anywidget.AnyWidget):
    """Each job's parameters and last metrics. A click on a column's name sorts by it.

    Attributes:
        table: The `header`, the `rows` and a `note`. A cell is a number, text, or None if it is missing.
            By one of the `metrics`, a row is sorted after the others if it has one of the `flaws`.
    """

    table: Any = traitlets.Dict({"header": [], "rows": [], "flaws": [], "metrics": [], "note": ""}).tag(
        sync=True
    )
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = _CSS

    def show(self, results: JobResults) -> None:
        """Show these results in place of the earlier ones. The reader's choice of order is kept."""
        header, rows = results.cells()
        parameters = results.parameters[: max(MOST_COLUMNS // 2, MOST_COLUMNS - len(results.metrics))]
        names = ["name", "state", *[*parameters, *results.metrics][:MOST_COLUMNS]]
        columns = [header.index(name) for name in names]
        states = results.columns["state"]
        started = [job for job, state in enumerate(states) if results.metrics and state != "queued"]
        for job in started:  # The state says why a job that is done is sorted after the others.
            if states[job] == "done" and results.flaws[job]:
                rows[job][header.index("state")] = f"done, {results.flaws[job]}"
        is_cut = len(started) > MOST_RESULTS or len(names) < len(header) - 1
        self.table = {
            "header": names,
            "rows": [[_cell(rows[job][at]) for at in columns] for job in started[:MOST_RESULTS]],
            "flaws": [results.flaws[job] for job in started[:MOST_RESULTS]],
            "metrics": results.metrics,
            "note": f"At most {MOST_RESULTS:,} jobs and {MOST_COLUMNS} columns are shown: see run.results()."
            * is_cut,
        }

    def as_html(self) -> Markup:
        """Return the first rows as plain HTML, for a saved notebook."""
        rows = [map(JobResults._cell_text, row) for row in self.table["rows"][:MOST_ROWS_SHOWN]]
        return markup.words("Results", bold=True) + markup.table(self.table["header"], map(list, rows))


def _cell(value: object) -> object:
    """Return a number that JavaScript can hold as it is, and anything else, such as NaN, as short text."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**53
    return value if value is None or is_number else str(value)[:MOST_CHARACTERS]
