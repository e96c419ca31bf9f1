"""The shape that all results share: a heading, rows, and notes."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas

MOST_ROWS_SHOWN = 60
Row = Mapping[str, Any]


class Table:
    """A result that shows itself as text or as HTML, and converts to a DataFrame.

    Args:
        heading: The line shown above the rows, which is also an attribute.
        columns: Each column's pandas type, so that a frame has the same types when it is empty.
        rows: The rows, each as a mapping from column names to values.
        shown: The columns to show. By default all are shown.
        notes: The lines shown below the rows, which are also an attribute.
    """

    def __init__(
        self,
        heading: str,
        columns: Mapping[str, str],
        rows: Sequence[Row],
        shown: Sequence[str] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.heading, self._columns, self._rows = heading, columns, rows
        self._shown, self.notes = list(shown or columns), notes

    def to_frame(self) -> "pandas.DataFrame":
        """Return all rows and columns as a DataFrame. A figure that is not known is missing, never 0.

        Example:
            >>> frame = ts.Lab().usage().to_frame()
        """
        return frame(self._columns, {name: [row[name] for row in self._rows] for name in self._columns})

    def cells(self) -> tuple[list[str], list[list[Any]]]:
        """Return all rows and columns as a header and plain lists, which needs no pandas.

        Example:
            >>> header, rows = ts.Lab().usage().cells()
        """
        return list(self._columns), [[row[name] for name in self._columns] for row in self._rows]

    def _grid(self) -> list[list[str]]:
        """Return the header and the cells that are shown, as text."""
        rows = self._rows[:MOST_ROWS_SHOWN]
        return [self._shown, *([self._cell_text(row[name]) for name in self._shown] for row in rows)]

    @staticmethod
    def _cell_text(value: object) -> str:
        return cell(value)

    def _footnotes(self) -> list[str]:
        hidden = len(self._rows) - MOST_ROWS_SHOWN
        more = [f"{hidden:,} more rows are in .to_frame() or --json."] if hidden > 0 else []
        return [*more, *self.notes[:MOST_ROWS_SHOWN]]

    def __repr__(self) -> str:
        grid = self._grid()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
        return "\n".join([self.heading, *lines, *self._footnotes()])

    def _repr_html_(self) -> str:
        header, *body = self._grid()
        style = 'style="text-align:left;padding:2px 10px;line-height:1.4"'
        # JupyterLab's HTML export shows the tags p, th, thead and tbody as text.
        head = "".join(f'<td role="columnheader" {style}><b>{html.escape(text)}</b></td>' for text in header)
        lines = ["".join(f"<td {style}>{html.escape(text)}</td>" for text in row) for row in body]
        rows = "".join(f"<tr>{line}</tr>" for line in [head, *lines])
        notes = "".join(note_html(note) for note in self._footnotes())
        # The classes keep MathJax from reading a name such as $LR_$SEED as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><div><b>{html.escape(self.heading)}</b></div>'
            f'<table style="margin-left:0">{rows}</table>{notes}</div>'
        )


def frame(columns: Mapping[str, str], values: Mapping[str, Any]) -> "pandas.DataFrame":
    """Return a DataFrame, given each column's pandas type and its values by the column's name."""
    import pandas

    return pandas.DataFrame({name: pandas.Series(values[name], dtype=t) for name, t in columns.items()})


def note_html(text: str) -> str:
    """Return a note as escaped HTML. A note of several lines is set in a monospace font."""
    font = "font-family:monospace;" if "\n" in text else ""
    style = f"white-space:pre-wrap;{font}font-size:90%;line-height:1.4;margin:4px 0"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{html.escape(text)}</div>'


def cell(value: object) -> str:
    """Return a value as a table shows it: a float is rounded, and a missing value is a dash."""
    if value is None or value != value:  # Only NaN differs from itself.
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and math.isfinite(value):
        size = abs(value)
        return f"{value:,.0f}" if size >= 100 else f"{value:.2g}" if 0 < size < 0.1 else f"{value:.2f}"
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "-"
    return str(value)


def roughly(seconds: float) -> str:
    """Return a time as a person would round it, such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
