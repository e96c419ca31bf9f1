"""The pandas objects in which a run's results are returned."""

import html
import re
from collections.abc import Mapping
from typing import Any

import pandas

from tensorshare.api.metrics.best import is_finite
from tensorshare.api.metrics.ranking import Ranked
from tensorshare.core.spreadsheets import as_text
from tensorshare.core.table import MOST_ROWS_SHOWN, note_html

_PLOT_WIDTH, _DOT = 220, 8  # These are in pixels.


class TextFrame(pandas.DataFrame):
    """A DataFrame whose text stays text: neither a spreadsheet nor MathJax takes it for a formula."""

    @property
    def _constructor(self) -> type["TextFrame"]:
        return TextFrame

    def to_csv(self, *args: Any, **kwargs: Any) -> Any:
        """Write CSV as pandas does, with an apostrophe before any text that looks like a formula."""
        safe = pandas.DataFrame(self).rename(columns=as_text, index=as_text)
        for at, kind in enumerate(safe.dtypes):
            if kind.kind == "O":
                safe.isetitem(at, pandas.array(list(map(as_text, safe.iloc[:, at])), dtype=object))
        if kwargs.get("columns") is not None:
            kwargs["columns"] = list(map(as_text, kwargs["columns"]))
        # With CRLF the writer quotes a lone CR too, which would otherwise start a row of its own.
        kwargs.setdefault("lineterminator", "\r\n")
        return safe.to_csv(*args, **kwargs)

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()  # type: ignore[misc]
        if table is None:
            return None
        # JupyterLab's HTML export shows the tags style, p, th, thead and tbody as text.
        table = re.sub(r"(?s)<style.*?</style>|</?(thead|tbody|p)>", "", table)
        table = re.sub(r"(?s)<th\b([^>]*)>(.*?)</th>", r"<td\1><b>\2</b></td>", table)
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}</div>'


class NotedRow(pandas.Series):
    """A row that shows its `attrs["note"]` beneath its values."""

    def __repr__(self) -> str:
        # In a row that also has text, pandas would show 3e-07 as 0.0.
        return f"{self.to_string(float_format='{:.6g}'.format)}\n{self.attrs['note']}"


class Ranking(TextFrame):
    """A DataFrame with the best row first, which draws each row's value and spread beside its figures.

    What is derived from it, as by `head` or `query`, is a plain table again.
    """

    _metadata = ["_ranked"]  # noqa: RUF012
    _ranked: Ranked

    @classmethod
    def of(cls, ranked: Ranked) -> "Ranking":
        """Return a ranking as a DataFrame."""
        frame = cls(text_frame(ranked.columns))
        frame._ranked, frame.attrs["note"] = ranked, ranked.note
        return frame

    def to_frame(self) -> pandas.DataFrame:
        """Return the table without its picture."""
        return TextFrame(self)

    def best(self) -> "pandas.Series[Any]":
        """Return the first row, with the note."""
        row = NotedRow(self.iloc[0])
        row.attrs["note"] = self._ranked.note
        return row

    def __repr__(self) -> str:
        return f"{self.to_frame()!r}\n{self._ranked.note}"

    def _repr_html_(self) -> str | None:
        ranked, shown = self._ranked, self.head(MOST_ROWS_SHOWN).drop(columns="out", errors="ignore")
        if ranked.metric not in shown or (ranked.spread and ranked.spread not in shown):
            return super()._repr_html_()
        spreads = shown[ranked.spread].astype(float).fillna(0) if ranked.spread else [0.0] * len(shown)
        plots, scale = _plots(shown[ranked.metric].tolist(), list(spreads))
        beside = list(shown).index("n" if ranked.spread and "n" in shown else ranked.metric) + 1
        rows = [_row([f"<b>{_text(name)}</b>" for name in shown], beside, scale)]
        for values, plot in zip(shown.itertuples(index=False), plots, strict=True):
            rows.append(_row(list(map(_text, values)), beside, plot))
        more = f" The first {len(shown)} of {len(self):,} rows are shown." * (len(shown) < len(self))
        note = ranked.note + " A bar is one standard deviation each way." * any(spreads) + more
        table = f'<table style="margin-left:0">{"".join(rows)}</table>'
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{note_html(note)}</div>'


def _row(cells: list[str], beside: int, plot: str) -> str:
    cells, style = [*cells[:beside], plot, *cells[beside:]], 'style="text-align:left;white-space:nowrap"'
    return "<tr>" + "".join(f"<td {style}>{cell}</td>" for cell in cells) + "</tr>"


def _text(value: object) -> str:
    if value is None or value != value:  # Only NaN differs from itself.
        return "-"
    return html.escape(f"{value:.5g}" if isinstance(value, float) else str(value))


def _plots(values: list[Any], spreads: list[float]) -> tuple[list[str], str]:
    """Draw a dot and a bar for each row, and return them with their scale in words.

    They are boxes of HTML, which need no script and survive a notebook's export. The scale leaves out values
    that are so far off that the others could not be told apart.
    """
    finite = [value for value in values if is_finite(value)]
    if not finite:
        return [""] * len(values), ""
    reach = 8 * abs(finite[len(finite) // 2] - finite[0]) if len(finite) > 3 else 0
    near = [is_finite(v) and (not reach or abs(v - finite[0]) <= reach) for v in values]
    ends = [v + way * s for v, s, ok in zip(values, spreads, near, strict=True) if ok for way in (-1, 1)]
    low, high = min(ends), max(ends)
    pixels = (_PLOT_WIDTH - _DOT) / (high - low) if high > low else 0.0

    def box(width: float, height: int, colour: str = "#4c78a8") -> str:
        looks = f"width:{width:.0f}px;height:{height}px;background-color:{colour}"
        return f'<span style="display:inline-block;vertical-align:middle;{looks}"></span>'

    plots = []
    for value, spread, is_near in zip(values, spreads, near, strict=True):
        if is_near:
            bar = box(spread * pixels, 2)
            plots.append(box((value - spread - low) * pixels, 1, "transparent") + bar + box(_DOT, _DOT) + bar)
        else:
            plots.append("off the scale" * is_finite(value))
    return plots, f"from {low:.4g} to {high:.4g}"


def text_frame(columns: Mapping[str, list[Any]]) -> TextFrame:
    """Return a table of these columns, each with the type that suits its values."""
    return TextFrame({name: pandas.Series(values) for name, values in columns.items()})
