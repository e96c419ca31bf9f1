"""A table of results that the browser sorts by itself, so that sorting works while the kernel is busy."""

import math
from pathlib import Path
from typing import Any

import traitlets
from markupsafe import Markup

from tensorshare.api.standings import Standings, text_of
from tensorshare.core.table import MOST_ROWS_SHOWN
from tensorshare.widgets import markup
from tensorshare.widgets.scripted import Scripted

MOST_RESULTS, MOST_COLUMNS, MOST_CHARACTERS = 1000, 24, 80
_CSS = """
.tensorshare-results { color: var(--jp-ui-font-color1); font-size: var(--jp-ui-font-size1); margin: 6px 2px; }
.tensorshare-results .scrolls { max-height: 250px; overflow: auto; width: fit-content; max-width: 100%; }
.tensorshare-results p { margin: 4px 0; opacity: 0.75; }
.tensorshare-results table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.tensorshare-results tr { border-bottom: 1px solid #8884; }
.tensorshare-results tbody tr { cursor: pointer; }
.tensorshare-results tbody tr:hover { background: #8882; }
.tensorshare-results tbody tr[aria-selected=true] { background: #3585c544; }
.tensorshare-results .flawed { color: var(--jp-ui-font-color2); }
.tensorshare-results .ranks { font-weight: bold; }
.tensorshare-results :is(td, th) { text-align: left; padding: 3px 12px 3px 6px; white-space: pre; }
.tensorshare-results th { position: sticky; top: 0; z-index: 1; background: var(--jp-layout-color1, Canvas); }
.tensorshare-results button { all: unset; cursor: pointer; }
.tensorshare-results button:focus-visible { outline: 1px solid; }
.tensorshare-results button::after { content: " \\2195"; opacity: 0.4; }
.tensorshare-results [aria-sort=ascending] button::after { content: " \\2191"; opacity: 1; }
.tensorshare-results [aria-sort=descending] button::after { content: " \\2193"; opacity: 1; }
"""


class ResultsTable(Scripted):
    """The rows of some standings. A click on a row picks it, and one on a column's name sorts by that.

    Attributes:
        table: The `header`, the `rows` and a `note`. A cell is a number, text, or None if it is missing.
            Each row has the ids of its `jobs`. By one of the `metrics`, of which one `ranks` the rows, a row
            is sorted after the others if it is `left_out` of the comparison.
        picked: The id of the job whose row is marked.
        clicked: The id of the best job of the row that was last clicked. The browser sets it.
    """

    table: Any = traitlets.Dict({"header": [], "rows": [], "note": ""}).tag(sync=True)
    picked, clicked = traitlets.Int().tag(sync=True), traitlets.Int().tag(sync=True)
    _script = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _css = _CSS

    def show(self, standings: Standings) -> None:
        """Show these standings in place of the earlier ones. The reader's choice of order is kept."""
        columns, ranked, results = standings.shown(), standings.ranked, standings.results
        spare = set(standings.parameters[MOST_COLUMNS // 2 :]) if len(columns) > MOST_COLUMNS else ()
        names = [name for name in columns if name not in spare][:MOST_COLUMNS]
        rows = standings.rows[:MOST_RESULTS]
        is_cut = len(rows) < len(standings.rows) or len(names) < len(columns)
        self.table = {
            "header": ["#", *names],
            "rows": [[row + 1, *(_cell(columns[name][row]) for name in names)] for row in range(len(rows))],
            "jobs": [[results.jobs[at].row.id for at in jobs] for jobs in rows],
            "left_out": standings.left_out[:MOST_RESULTS],
            "metrics": list(results.column_of.values()),
            "ranks": ranked and ranked.metric,
            "note": "Click a row to see its job."
            + f" Export CSV has more than these {len(rows):,} rows and {len(names)} columns." * is_cut,
        }

    def as_html(self) -> Markup:
        """Return the first rows as plain HTML, for a saved notebook."""
        rows = self.table["rows"][:MOST_ROWS_SHOWN]
        return markup.table(self.table["header"], (list(map(text_of, row)) for row in rows))


def _cell(value: object) -> object:
    """Return a number that JavaScript can hold as it is, and anything else, such as NaN, as short text."""
    is_number = (
        math.isfinite(value) if isinstance(value, float) else type(value) is int and abs(value) < 2**53
    )
    return value if value is None or is_number else str(value)[:MOST_CHARACTERS]
