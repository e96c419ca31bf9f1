"""The pandas objects in which a run's results are returned."""

from typing import Any

import pandas

from tensorshare.core.spreadsheets import as_text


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
        html = super()._repr_html_()  # type: ignore[misc]
        return html and f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


class NotedRow(pandas.Series):
    """A row that shows its `attrs["note"]` beneath its values."""

    def __repr__(self) -> str:
        # In a row that also has text, pandas would show 3e-07 as 0.0.
        return f"{self.to_string(float_format='{:.6g}'.format)}\n{self.attrs['note']}"
