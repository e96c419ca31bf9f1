"""CSV text that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# A spreadsheet would run such a cell as a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"['\s]*[=+\-@\t\r]")


def as_text(cell: object) -> object:
    """Return a cell, with an apostrophe before it if it is text that looks like a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def text_of(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a header and rows as CSV, with an apostrophe before any text that looks like a formula."""
    text = io.StringIO()
    # With CRLF the writer quotes a lone CR too, which would otherwise start a row of its own.
    csv.writer(text, lineterminator="\r\n").writerows(map(as_text, row) for row in (header, *rows))
    return text.getvalue()
