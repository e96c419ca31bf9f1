"""How to tell a row of totals or averages, which people add to a table, from a row of its data."""

import math
import re
from collections.abc import Iterable, Sequence

_TOTALS = ("total", "totals", "subtotal", "sum", "summe", "gesamt", "gesamtsumme", "gesamtergebnis")
_MEANS = ("average", "avg", "mean", "mittelwert", "durchschnitt")
_OTHERS = ("max", "maximum", "min", "minimum", "median", "count", "peak")
_STEMS = ("total", "sum", "gesamt", *_MEANS, "max", "min", "median", "count", "peak")
_LABEL = re.compile(
    rf"(?P<before>.*\s)?(?P<word>{'|'.join(_TOTALS + _MEANS + _OTHERS)})(?P<after>\s.*|:)?", re.IGNORECASE
)
_CLOSE = 0.002  # A sum may be this far off, as a share, since a spreadsheet shows its terms rounded.


def labelled(cells: Sequence[str]) -> list[int]:
    """Return the positions of the cells that could label a summary, such as "Total" or "GPU average"."""
    text = "\n".join(cells).casefold()
    if not any(stem in text for stem in _STEMS):
        return []
    labels = set(filter(_LABEL.fullmatch, set(cells)))
    return [at for at, cell in enumerate(cells) if cell in labels]


def _word(label: str) -> str:
    found = _LABEL.fullmatch(label)
    return found["word"].casefold() if found else ""


def says_total(label: str) -> bool:
    """Tell whether a label has a word for a sum."""
    return _word(label) in _TOTALS


def says_mean(label: str) -> bool:
    """Tell whether a label has a word for a mean."""
    return _word(label) in _MEANS


def is_plain(label: str) -> bool:
    """Tell whether a label says "Total", "Grand total" or "Average", and nothing more."""
    return label.casefold().removeprefix("grand ").rstrip(": ") in _TOTALS + _MEANS


def sums_up(label: str, columns: Iterable[tuple[float, Sequence[float]]]) -> bool:
    """Tell whether a row holds what its label says: one column's sum, or every column's mean.

    Args:
        columns: For each column in which the row has a number, that number and those of the data.
    """
    known = [(value, terms) for value, terms in columns if len(terms) > 1]
    if says_total(label):
        return any(
            math.isclose(value, math.fsum(terms), rel_tol=_CLOSE) and value > max(terms)
            for value, terms in known
        )
    means = [
        math.isclose(value, math.fsum(terms) / len(terms), rel_tol=_CLOSE, abs_tol=0.5 * (value % 1 == 0))
        for value, terms in known
    ]
    return says_mean(label) and all(means) and any(min(terms) < value < max(terms) for value, terms in known)
