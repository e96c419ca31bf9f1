"""Names and numbers as people and spreadsheets write them in the cells of a table.

Babel and `pandas.read_csv` must be told the decimal mark, and finding it is most of the work here. Given the
wrong one, Babel reads 0.5 as 5, and it refuses 1 200,5 under both an English and a German locale.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple

_MISSING = frozenset(("", "-", "na", "n/a", "#na", "#n/a", "#nv", "<na>", "nan", "null", "none", "err!"))
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SPACED = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
OTHER_MARK = {".": ",", ",": "."}
# The limit on any time is later than any Unix time so far, and early enough to count ticks in a float.
_MOST_S = 1e10


class Scale(Enum):
    """What a column's numbers are like, which often tells what a point or a comma in them means."""

    ANY = "any"
    WHOLE = "whole"
    SMALL = "under a thousand"


class Quantity(NamedTuple):
    """The kind of number in a column.

    Attributes:
        wanted: The words for a valid number, as an error says them.
        accepts: The test of a valid number. It must refuse NaN.
        units: What may be written after the number, in lower case.
    """

    wanted: str = "a number"
    accepts: Callable[[float], bool] = math.isfinite
    scale: Scale = Scale.ANY
    units: tuple[str, ...] = ()

    def bare(self, cell: str) -> str:
        """Return a cell without its unit, and without spaces or apostrophes between its thousands."""
        cell = unicodedata.normalize("NFKC", cell)
        unit = next((unit for unit in self.units if cell.casefold().endswith(unit)), "")
        return _SPACED.sub("", cell[: len(cell) - len(unit)].strip()).replace("\u2212", "-")


POSITIVE = Quantity("a number above 0", lambda value: 0 < value < math.inf)
FACTOR = POSITIVE._replace(scale=Scale.SMALL, units=("x", "\N{MULTIPLICATION SIGN}"))
PERCENT = Quantity("a percentage from 0 to 100", lambda pct: 0 <= pct <= 100, Scale.SMALL, ("%",))
MIB = Quantity("a number of MiB", lambda mib: 0 <= mib < math.inf, units=("mib",))
SECONDS = Quantity(
    f"seconds from 0 to {_MOST_S:.0e}", lambda s: 0 <= s <= _MOST_S, units=("seconds", "secs", "sec", "s")
)


def folded(name: str) -> str:
    """Return a name without what a reader would not see as a difference: case, and Unicode's variants."""
    return unicodedata.normalize("NFKC", name).casefold()


def is_missing(cell: str) -> bool:
    """Tell whether a cell is empty, or says that it has no value, as nvidia-smi's [Not Supported] does."""
    return cell.casefold() in _MISSING or (cell[0] == "[" and bool(re.fullmatch(r"\[\D*\]", cell)))


def doubtful_mark(text: str) -> str | None:
    """Return a bare number's mark if that could be for decimals or for thousands, as in 1.200 and 1,312."""
    found = _DOUBTFUL.fullmatch(text)
    return found[1] if found else None


def number_of(text: str, decimal: str | None = ".") -> float:
    """Return a bare number's value, or NaN if it is none.

    Args:
        decimal: The decimal mark, which counts only where there is doubt. None takes either mark for one.
    """
    mark = _mark_shown(text) or decimal or doubtful_mark(text) or "."
    whole, _, fraction = text.partition(mark)
    if _GROUPED[OTHER_MARK[mark]].fullmatch(whole):
        whole = whole.replace(OTHER_MARK[mark], "")
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        return math.nan


def decimal_mark(columns: Iterable[tuple[Quantity, Sequence[str]]], point_is_usual: bool) -> str | None:
    """Return the decimal mark that a table's numbers show, or None if they leave it open or use both.

    Args:
        columns: The kind and the cells of each column of numbers.
        point_is_usual: Whether to take a point for the decimal mark unless the numbers speak against it.
    """
    shown, implied = set[str | None](), set[str]()
    for quantity, cells in columns:
        texts = {quantity.bare(cell) for cell in set(cells)}
        shown |= set(map(_mark_shown, texts))
        # A format that pads 1.2 to 1.200 would pad 600 too.
        unpadded = any(text.isdecimal() and len(text) < 4 for text in texts)
        unlikely = unpadded or quantity.units == MIB.units  # No job takes 10.240 MiB.
        for text in texts:
            if not (mark := doubtful_mark(text)):
                continue
            if quantity.scale is Scale.SMALL:
                implied.add(mark)
            elif quantity.scale is Scale.WHOLE and (unpadded or not text.endswith("000")):
                implied.add(OTHER_MARK[mark])
            elif mark == "," or quantity.scale is Scale.WHOLE or (text.endswith("0") and unlikely):
                point_is_usual = False
    marks = (shown - {None}) or implied or ({"."} if point_is_usual else set())
    return marks.pop() if len(marks) == 1 else None


def _mark_shown(text: str) -> str | None:
    """Return the decimal mark that a bare number must be using, or None if it does not show one."""
    last = max(".,", key=text.rfind)
    if last not in text or doubtful_mark(text):
        return None
    return OTHER_MARK[last] if _GROUPED[last].fullmatch(text) else last
