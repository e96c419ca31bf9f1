"""Numbers and times as people and spreadsheets write them in the cells of a table."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import NamedTuple

MISSING = frozenset(("", "-", "na", "n/a", "#na", "#n/a", "#nv", "[n/a]", "<na>", "nan", "null", "none"))
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # Such a mark may be for decimals or for thousands.
_SPACED = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_OTHER = {".": ",", ",": "."}

_MONTHS = {
    name: number % 12 + 1
    for number, name in enumerate(
        re.findall("...", "janfebmaraprmayjunjulaugsepoctnovdec" + "janfebmäraprmaijunjulaugsepoktnovdez")
    )
}
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?:\s*([ap])\.?m\.?)?"
_DATE = r"(\d{1,4}|[^\W\d]{3,9})([-/. ]) ?(\d\d?|[^\W\d]{3,9})[-/., ] ?(\d{1,4})"
_STAMP = re.compile(rf"{_DATE}(?:[T,\s]+{_CLOCK})?", re.IGNORECASE)
_TIME_OF_DAY = re.compile(_CLOCK, re.IGNORECASE)
_SERIAL_DAYS = (20_000, 80_000)  # A spreadsheet's own day numbers from 1954 to 2119 lie in this range.
_SERIAL_ZERO, _UNIX_ZERO = datetime(1899, 12, 30), datetime(1970, 1, 1)


class Scale(Enum):
    """What a column's numbers can be, which often tells what a point or a comma in them means."""

    ANY = "any"
    WHOLE = "whole"
    SMALL = "under a thousand"


class Quantity(NamedTuple):
    """The kind of number in a column.

    Attributes:
        units: What may be written after the number, in lower case.
    """

    scale: Scale = Scale.ANY
    units: tuple[str, ...] = ()

    def bare(self, cell: str) -> str:
        """Return a cell without its unit, and without spaces or apostrophes between its thousands."""
        cell = unicodedata.normalize("NFKC", cell)
        unit = next((unit for unit in self.units if cell.casefold().endswith(unit)), "")
        return _SPACED.sub("", cell[: len(cell) - len(unit)].strip()).replace("\u2212", "-")


SECONDS = Quantity(Scale.ANY, ("seconds", "secs", "sec", "s"))
PERCENT = Quantity(Scale.SMALL, ("%",))
FACTOR = Quantity(Scale.SMALL, ("x", "\N{MULTIPLICATION SIGN}"))
MIB = Quantity(Scale.ANY, ("mib",))
COUNT = Quantity(Scale.WHOLE)


def folded(name: str) -> str:
    """Return a name without what a reader would not see as a difference: case, and Unicode's variants."""
    return unicodedata.normalize("NFKC", name).casefold()


def is_doubtful(text: str) -> bool:
    """Tell whether a bare number depends on the decimal mark, as 1.200 and 1,312 do."""
    return bool(_DOUBTFUL.fullmatch(text))


def number_of(text: str, decimal: str = ".") -> float:
    """Return a bare number's value, or NaN if it is none. `decimal` counts only where there is doubt."""
    mark = _mark_shown(text) or decimal
    whole, _, fraction = text.partition(mark)
    if _GROUPED[_OTHER[mark]].fullmatch(whole):
        whole = whole.replace(_OTHER[mark], "")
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
        doubtful = set(filter(is_doubtful, texts))
        # A format that pads 1.2 to 1.200 would pad 600 too.
        unpadded = any(text.isdecimal() and len(text) < 4 for text in texts)
        unlikely = unpadded or quantity == MIB  # No job takes 10.240 MiB.
        for text in doubtful:
            if quantity.scale is Scale.SMALL:
                implied.add(text[-4])
            elif quantity.scale is Scale.WHOLE and (unpadded or not text.endswith("000")):
                implied.add(_OTHER[text[-4]])
            elif text[-4] == "," or quantity.scale is Scale.WHOLE or (text.endswith("0") and unlikely):
                point_is_usual = False
    marks = (shown - {None}) or implied or ({"."} if point_is_usual else set())
    return marks.pop() if len(marks) == 1 else None


def _mark_shown(text: str) -> str | None:
    """Return the decimal mark that a bare number must be using, or None if it does not show one."""
    last = max(".,", key=text.rfind)
    if last not in text or is_doubtful(text):
        return None
    return _OTHER[last] if _GROUPED[last].fullmatch(text) else last


def time_of(text: str, dayfirst: bool = False) -> datetime | None:
    """Return the time in a cell, in UTC if it has an offset, or None if it holds no time.

    Args:
        dayfirst: Whether 1/5/2026 is in May. It has no effect on other forms, such as 05.01.2026.
    """
    try:
        if text[4:5] in ("-", "/") or text[8:9] == "T":
            time = datetime.fromisoformat(text.replace("/", "-"))
            return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError):
        pass
    try:
        return _from_parts(found, dayfirst) if (found := _STAMP.fullmatch(text)) else _from_number(text)
    except (ValueError, KeyError, OverflowError):
        return None


def needs_order(text: str) -> bool:
    """Tell whether a cell's date may have either its day or its month first, as 1/5/2026 may."""
    return bool(re.match(r"\d\d?([-/])\d\d?\1\d", text))


def orders_of(cells: Iterable[str]) -> tuple[list[bool], int]:
    """Return the values of `dayfirst` that suit all of the cells' dates, and how many such dates there are.

    If the order of day and month makes no difference, the one value is False.
    """
    dates = {re.split(r"[T,\s]", cell, maxsplit=1)[0] for cell in cells if needs_order(cell)}
    read = {order: [time_of(date, order) for date in dates] for order in (False, True)}
    if read[False] == read[True]:
        return [False], len(dates)
    fewest = min(times.count(None) for times in read.values())
    return [order for order, times in read.items() if times.count(None) == fewest], len(dates)


def time_of_day(text: str) -> timedelta | None:
    """Return the time since midnight in a cell such as 13:05 or 1:05:00 PM, or None if it holds none."""
    found = _TIME_OF_DAY.fullmatch(text)
    return _since_midnight(*found.groups()) if found else None


def _since_midnight(hour: str, minute: str, second: str | None, half: str | None) -> timedelta | None:
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    seconds = float((second or "0").replace(",", "."))
    if hours > 24 or int(minute) > 59 or seconds > 60:
        return None
    return timedelta(hours=hours, minutes=int(minute), seconds=seconds)


def _from_parts(found: re.Match[str], dayfirst: bool) -> datetime | None:
    first, mark, second, year, *clock = found.groups()
    if first.isdecimal() and len(first) > 2:
        year, month, day = first, second, year
    elif first.isdecimal() and (dayfirst or mark == "." or not second.isdecimal()):
        month, day = second, first
    else:
        month, day = first, second
    number = int(month) if month.isdecimal() else _MONTHS[month[:3].lower()]
    since = _since_midnight(*clock) if clock[0] else timedelta()
    if since is None or len(year) not in (2, 4):
        return None
    return datetime(int(year) + 2000 * (len(year) == 2), number, int(day)) + since


def _from_number(text: str) -> datetime | None:
    """Read a spreadsheet's day number, or a Unix time in seconds or in milliseconds."""
    value = number_of(Quantity().bare(text), "," if "," in text else ".")
    if _SERIAL_DAYS[0] <= value < _SERIAL_DAYS[1]:
        return _SERIAL_ZERO + timedelta(milliseconds=round(value * 86_400_000))
    return _UNIX_ZERO + timedelta(seconds=value / 1000 if value > 1e11 else value) if value >= 1e8 else None
