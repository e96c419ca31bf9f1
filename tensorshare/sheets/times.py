"""Dates and times as people and spreadsheets write them in the cells of a table.

dateutil, which pandas falls back on too, does not serve, as it misreads in silence. It swaps a day and a
month that do not fit, reads 2026/01/05 as May under `dayfirst`, and takes 1,5 or a damaged stamp for a date.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import accumulate, pairwise
from typing import NamedTuple

from tensorshare.sheets.cells import Quantity, number_of
from tensorshare.sheets.sheet import Locale, NeedsArgument, Row, Sheet

_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?(?:\s*([ap])\.?m\.?)?"
_TIME_OF_DAY = re.compile(_CLOCK, re.IGNORECASE)
_DATE = r"(\d{1,4}|[^\W\d]{3,9})([-/. ]) ?(\d\d?|[^\W\d]{3,9})[-/., ] ?(\d{4}|\d\d?)"
_STAMP = re.compile(rf"{_DATE}(?:[T,\s]+({_CLOCK}))?", re.IGNORECASE)
_EITHER_ORDER = re.compile(r"\d\d?([-/])\d\d?\1\d+")
_ENGLISH = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: number for number, name in enumerate(_ENGLISH, 1)} | {
    "mär": 3,
    "mai": 5,
    "okt": 10,
    "dez": 12,
}
_SERIAL_DAYS = (20_000, 80_000)  # A spreadsheet's own day numbers from 1954 to 2119 lie in this range.
_SERIAL_ZERO, UNIX_ZERO = datetime(1899, 12, 30), datetime(1970, 1, 1)
# Excel shows a time that has a fraction of a second as mm:ss.0, and saves only what it shows.
_HOURLESS = re.compile(r"([0-5]\d):([0-5]\d[.,]\d+)")
_HOUR_S = 3600
WHOLE_TIMES = (
    "If a spreadsheet has cut the times short, use the original file, or give the column the format "
    "yyyy-mm-dd hh:mm:ss.000 in the workbook and save it again."
)


class Hourless(NamedTuple):
    """Times that had only minutes and seconds, as seconds since the earliest, and what to tell the user."""

    seconds: list[float]
    warning: str


def times_of(sheet: Sheet, column: str) -> list[datetime | None]:
    """Read a sheet's column as times, with None for a cell that holds none.

    Raises:
        NeedsArgument: The sheet's dates could have either the day or the month first.
    """
    locale = sheet.locale or Locale()
    dayfirst = locale.dayfirst
    if dayfirst is None:
        cells = [cell for name in sheet.layout.times for cell in sheet.columns.get(name, ())]
        dayfirst, *other = orders_of(cells)
        if other and not (locale.intervals_only and len({t.date() for t in map(time_of, cells) if t}) == 1):
            at = next(at for at, cell in enumerate(cells) if _EITHER_ORDER.match(cell))
            raise NeedsArgument(
                f"{Row(sheet, at % len(sheet)).where}the date in {cells[at]!r} is ambiguous. "
                "Give dayfirst=False if the month comes first, as in the US, or dayfirst=True."
            )
    return [time_of(cell, dayfirst) for cell in sheet.columns[column]]


def orders_of(cells: Iterable[str]) -> list[bool]:
    """Return the values of `dayfirst` that suit the most dates, or just False if it makes no difference."""
    dates = {found[0] for found in map(_EITHER_ORDER.match, cells) if found}
    read = {order: [time_of(date, order) for date in dates] for order in (False, True)}
    if read[False] == read[True]:
        return [False]
    fewest = min(times.count(None) for times in read.values())
    return [order for order, times in read.items() if times.count(None) == fewest]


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


def time_of_day(text: str) -> timedelta | None:
    """Return the time since midnight in a cell such as 13:05 or 1:05:00 PM, or None if it holds none."""
    if not (found := _TIME_OF_DAY.fullmatch(text)):
        return None
    hour, minute, second, half = found.groups("")
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    seconds = float(second.replace(",", ".") or 0)
    if hours > 24 or int(minute) > 59 or seconds > 60:
        return None
    return timedelta(hours=hours, minutes=int(minute), seconds=seconds)


def is_hourless(text: str) -> bool:
    """Tell whether a cell is in Excel's format mm:ss.0, as 06:05.8 is."""
    return bool(_HOURLESS.fullmatch(text))


def without_hours(cells: Sequence[str], name: str) -> Hourless | None:
    """Read times in the format mm:ss.0 by counting the hours that pass, or return None if any is not.

    Args:
        cells: The times, with the oldest or the newest first.
        name: What the warning calls the file.
    """
    marks = []
    for cell in cells:
        if not (found := _HOURLESS.fullmatch(cell)):
            return None
        marks.append(60 * int(found[1]) + float(found[2].replace(",", ".")))
    steps = [(later - earlier) % _HOUR_S for earlier, later in pairwise(marks)]
    if sum(step > _HOUR_S / 2 for step in steps) > sum(0 < step <= _HOUR_S / 2 for step in steps):
        steps = [-(-step % _HOUR_S) for step in steps]
    seconds = list(accumulate(steps, initial=0.0))
    earliest = min(seconds)
    return Hourless(
        [round(each - earliest, 3) for each in seconds],
        f"{name} has times such as {cells[0]!r}, with no date or hour. They are read as minutes and seconds, "
        f"with under an hour between rows. {WHOLE_TIMES}",
    )


def _from_parts(found: re.Match[str], dayfirst: bool) -> datetime | None:
    first, mark, second, year, clock = found.group(1, 2, 3, 4, 5)
    if first.isdecimal() and len(first) > 2:
        year, month, day = first, second, year
    elif first.isdecimal() and (dayfirst or mark == "." or not second.isdecimal()):
        month, day = second, first
    else:
        month, day = first, second
    number = int(month) if month.isdecimal() else _MONTHS[month[:3].lower()]
    since = time_of_day(clock or "0:00")
    if since is None or len(year) not in (2, 4):
        return None
    return datetime(int(year) + 2000 * (len(year) == 2), number, int(day)) + since


def _from_number(text: str) -> datetime | None:
    """Read a spreadsheet's day number, or a Unix time in seconds or in milliseconds."""
    value = number_of(Quantity().bare(text), None)
    if _SERIAL_DAYS[0] <= value < _SERIAL_DAYS[1]:
        return _SERIAL_ZERO + timedelta(milliseconds=round(value * 86_400_000))
    return UNIX_ZERO + timedelta(seconds=value / 1000 if value > 1e11 else value) if value >= 1e8 else None
