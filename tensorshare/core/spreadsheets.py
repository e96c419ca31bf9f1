"""CSV text that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# A spreadsheet would run such a cell as a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"['\s]*[=+\-@\t\r]")


def text_of(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a header and rows as CSV, with an apostrophe before any text that looks like a formula."""
    text = io.StringIO()
    # With CRLF the writer quotes a lone CR too, which would otherwise start a row of its own.
    csv.writer(text, lineterminator="\r\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]
        for row in (header, *rows)
    )
    return text.getvalue()
