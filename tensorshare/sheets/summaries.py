"""How to tell the totals and averages that people add to a table from its data."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_TOTALS = ("total", "totals", "subtotal", "sum", "summe", "gesamt", "gesamtsumme", "gesamtergebnis")
_MEANS = ("average", "avg", "mean", "mittelwert", "durchschnitt")
_WORDS = (*_TOTALS, *_MEANS, "max", "maximum", "min", "minimum", "median", "count", "peak")
_LABEL = re.compile(rf"(?:.*\s)?({'|'.join(_WORDS)})(?:\s.*|:)?")
_CLOSE = 0.002  # A sum may be this far off, as a share, since a spreadsheet shows its terms rounded.


class Label(NamedTuple):
    """A cell that could label a summary, such as "Total", "GPU average" or "Max".

    Attributes:
        total, mean: Whether it has a word for a sum, or one for a mean.
        plain: Whether it says "Total", "Grand total" or "Average", and nothing more.
    """

    text: str
    total: bool
    mean: bool
    plain: bool

    def holds(self, columns: Iterable[tuple[float, Sequence[float]]]) -> bool:
        """Tell whether a row holds what this label says: one column's sum, or every column's mean.

        Args:
            columns: For each column, the row's number and those of the data. NaN stands for no number.
        """
        known = [
            (value, list(filter(math.isfinite, data))) for value, data in columns if math.isfinite(value)
        ]
        known = [(value, terms) for value, terms in known if len(terms) > 1]
        if self.total:
            return any(
                math.isclose(value, math.fsum(terms), rel_tol=_CLOSE) and value > max(terms)
                for value, terms in known
            )
        means = [
            math.isclose(value, math.fsum(terms) / len(terms), rel_tol=_CLOSE, abs_tol=0.5 * (value % 1 == 0))
            for value, terms in known
        ]
        return self.mean and all(means) and any(min(terms) < value < max(terms) for value, terms in known)


def labels_in(cells: Sequence[str]) -> dict[int, Label]:
    """Return the labels among some cells, by their positions."""
    text = "\n".join(cells).casefold()
    if not any(word in text for word in _WORDS):  # This spares a long column of numbers the search.
        return {}
    labels = {}
    for cell in set(cells):
        if found := _LABEL.fullmatch(lower := cell.casefold()):
            plain = lower.removeprefix("grand ").rstrip(": ") in _TOTALS + _MEANS
            labels[cell] = Label(cell, found[1] in _TOTALS, found[1] in _MEANS, plain)
    return {at: labels[cell] for at, cell in enumerate(cells) if cell in labels}
