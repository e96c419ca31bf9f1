"""Which columns of a wide table tell the time or count its rows, and which times they give.

What a column holds decides, since a job may be called "day" and a clock "Sample". A name only gives a count
its unit, and lets weaker signs of counting be enough.
"""

import re
from collections.abc import Collection, Hashable
from datetime import timedelta
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tensorshare.sheets.cells import PERCENT, is_missing, number_of
from tensorshare.sheets.times import is_hourless, orders_of, time_of, time_of_day, without_hours


class Unit(NamedTuple):
    """A unit of time, with its length if that is fixed, and the counts after which it starts again."""

    seconds: float | None = None
    cycles: tuple[int, ...] = ()


_DAY = Unit(86_400, (7, 28, 29, 30, 31, 365, 366))
_CALENDAR = Unit(cycles=(7, 12, 52, 53))
_UNITS = {
    "ms": Unit(0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "sekunde", "sekunden"), Unit(1, (60,))),
    **dict.fromkeys(("min", "mins", "minute", "minutes", "minuten"), Unit(60, (60,))),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours", "std", "stunde", "stunden"), Unit(3600, (24,))),
    **dict.fromkeys(("day", "days", "tag", "tage"), _DAY),
    **dict.fromkeys(("weekday", "week", "month", "year"), _CALENDAR),
}
_STAMPS = {"time", "timestamp", "date", "datetime", "zeit", "uhrzeit", "zeitstempel", "datum"}
_TIME_WORDS = {*_UNITS, *_STAMPS, "elapsed", "sample", "of", "local", "utc"}
_MOSTLY = 0.75  # So much of a count's steps must be alike. The rest may be skipped rows, or new starts.
_JITTER = 0.1  # Steps are alike if they differ by at most this share.
_LEAST_RISE = 6  # Fewer readings than this often rise all the way by chance.
_GLANCE = 50  # A column's first rows are tried first, which spares parsing all of a long job.


class Clocks(NamedTuple):
    """The columns that are no jobs, in the table's order, and warnings about those that could be either."""

    names: list[Hashable]
    suspicions: list[str]


def clocks_in(frame: pd.DataFrame, label: str, *, percent: bool, keep: Collection[Hashable] = ()) -> Clocks:
    """Find the columns that tell the time or count the rows. The cells may be values, or a file's text.

    The arguments are those of `wide.tidy`.
    """
    order, suspicions = list(frame.columns), []
    if len(order) < 2:  # A lone column of numbers can only be the job.
        keep = [*keep, *(name for name in order if frame[name].dtype.kind in "iuf")]
    open_ = [name for name in order if name not in keep]
    found = {name for name in open_ if _is_clock(name, frame[name], percent)}
    if frame.index.name is None and frame.index.dtype.kind in "iu":
        # The index does not label the rows, so a column that only rises does: the first, or one named so.
        for name in (name for name in open_ if name not in found):
            named = is_time_name(name) and not found
            if (named or name == order[0]) and _rises(values := _numbers(frame[name]), named):
                found.add(name)
                if not is_time_name(name) and not _by_one(np.diff(values)) and values.max() <= 100:
                    suspicions.append(
                        f"{label}, column {name!r} only counts up, so it is not taken for a job. "
                        "If it is one, put a column of times before it."
                    )
    # A day or a year that never changes belongs to the clock if it stands just before it, as in Day, Hour.
    for name, after in reversed(list(zip_longest(order, order[1:]))):
        if name in keep or name in found or not is_time_name(name) or np.diff(_numbers(frame[name])).any():
            continue
        if after in found:
            found.add(name)
        else:
            suspicions.append(
                f"{label}, column {name!r} counts as a job, since it does not count up. "
                f"If it is none, use .drop(columns={name!r})."
            )
    return Clocks([name for name in order if name in found], suspicions)


def is_time_name(name: Hashable) -> bool:
    """Tell whether a name, less what it has in brackets, is all words for time, as "Hour (local)" is."""
    words = _words(re.sub(r"[(\[].*", "", str(name)))
    return len("".join(words)) > 1 and _TIME_WORDS.issuperset(words)


def is_text(column: pd.Series) -> bool:
    """Tell whether a column may hold text."""
    return pd.api.types.is_string_dtype(column.dtype)


def is_time(cell: object) -> bool:
    """Tell whether a cell is written as a date or a time. A bare number is neither."""
    text = str(cell).strip()
    if re.fullmatch(r"[\d\s]*[.,]?\d*", text):
        return False
    dated = any(time_of(text, first) for first in (False, True))
    return dated or is_hourless(text) or time_of_day(text) is not None


def is_count_of_time(name: Hashable) -> bool:
    """Tell whether numbers under this name are so many seconds, minutes, hours or days."""
    return _unit(name).seconds is not None


def _words(name: Hashable) -> list[str]:
    return re.findall(r"[^\W_]+", str(name).casefold())


def _unit(name: Hashable) -> Unit:
    return next((_UNITS[word] for word in _words(name) if word in _UNITS), Unit())


def _numbers(column: pd.Series) -> NDArray[np.float64]:
    """Return the numbers in a column, without its gaps and its words."""
    if column.dtype.kind not in "iuf":
        texts = column.dropna().astype(str)
        column = texts.map({text: number_of(PERCENT.bare(text), None) for text in texts.unique()})
    values = column.to_numpy(float, na_value=np.nan)
    return np.asarray(values[np.isfinite(values)])


def _is_clock(name: Hashable, column: pd.Series, percent: bool) -> bool:
    """Tell whether a column is no job, whatever the other columns hold."""
    if column.dtype.kind in "mM" or name == "Unnamed: 0":
        return True
    if is_text(column):
        if any(map(is_time, column.iloc[:2])):
            return True
        if any(str(cell).endswith("%") for cell in column.iloc[:2]):
            return False
    if not is_time_name(name):
        return all(
            _by_one(np.diff(_numbers(rows)), _LEAST_RISE - 1) for rows in (column.iloc[:_GLANCE], column)
        )
    values = _numbers(column)
    filled = sum(not is_missing(str(cell).strip()) for cell in column.dropna())
    if 2 * len(values) <= filled or (percent and values.min() > 100):
        return True
    steps = _steps(values, _unit(name).cycles)
    # A day stays the same for many rows. Rows that were sorted by a job's load still hold each hour once.
    shuffled = len(values) >= _LEAST_RISE and _by_one(np.diff(np.sort(values)))
    strides = len(steps) > 1 and _unit(name) not in (_DAY, _CALENDAR) and _even(steps)
    return shuffled or strides or _by_one(steps[steps != 0])


def _steps(values: NDArray[np.float64], cycles: tuple[int, ...]) -> NDArray[np.float64]:
    """Return the step from each row to the next. From 23 to 0 is a step of 1, if the cycle is 24."""
    steps = np.diff(values)
    for cycle in cycles if (steps > 0).sum() >= (steps < 0).sum() - 1 else ():
        steps[(steps < 0) & (steps > -cycle) & (values.max() <= cycle)] += cycle
    return steps


def _by_one(steps: NDArray[np.float64], least: int = 1) -> bool:
    return len(steps) >= least and max((steps == 1).mean(), (steps == -1).mean()) >= _MOSTLY


def _even(steps: NDArray[np.float64]) -> bool:
    usual = np.median(steps)
    return bool(usual and (abs(steps - usual) <= _JITTER * abs(usual)).mean() >= _MOSTLY)


def _rises(values: NDArray[np.float64], named: bool) -> bool:
    """Tell whether values only rise. Under a name for time, they may also pause, or start again."""
    steps = np.diff(values)
    if named:
        moves = steps[steps != 0]
        return len(moves) >= max(1, min(2, len(steps))) and bool((moves > 0).mean() >= _MOSTLY)
    enough = len(values) >= _LEAST_RISE or (len(steps) > 1 and values[0] <= 1 and _even(steps))
    return enough and bool((steps > 0).all())


def index_of(columns: list[pd.Series], label: str) -> tuple[pd.Index | None, list[str]]:
    """Return the rows' times, or None if there are none, and any warning about how they were read.

    Args:
        columns: The table's index, and then its clocks. A date and an hour may be in separate columns.
    """
    own = columns[0]
    if own.empty:
        return None, []
    if own.dtype.kind in "mM" or (own.name == "time_s" and own.dtype.kind in "iuf"):
        return pd.Index(own), []
    read = [(column, times) for column in columns if (times := _times(column)) is not None]
    dates = next((times for _, times in read if isinstance(times, pd.DatetimeIndex)), None)
    if dates is not None and (dates != dates.normalize()).any():
        return dates, []
    for column in filter(is_text, columns):
        if hourless := without_hours([str(cell).strip() for cell in column], label):
            return pd.to_timedelta(hourless.seconds, unit="s").rename("time"), [hourless.warning]
    spans = {
        0.0 if is_time(column.iloc[0]) else _unit(column.name).seconds or 0.0: times
        for column, times in reversed(read)
        if isinstance(times, pd.TimedeltaIndex) and (dates is None or _unit(column.name) != _DAY)
    }
    if not spans:
        return dates, []
    since = _added_up(spans)
    if dates is not None:
        return dates + since, []
    midnights = np.cumsum(np.diff(since.total_seconds(), prepend=0) < -6 * 3600)
    # A clock that falls back by hours has passed midnight, unless these are one day's rows out of order.
    if since.max() <= timedelta(days=1) and (midnights[-1] == 1 or not since.is_unique):
        since += pd.to_timedelta(midnights, unit="D")
    return pd.Index(since.total_seconds(), name="time_s"), []


def _added_up(spans: dict[float, pd.TimedeltaIndex]) -> pd.TimedeltaIndex:
    """Add up spans, such as a day, an hour and a minute. The keys are their units, with 0 for a time of day.

    A unit is left out if the finer spans already run past it, or if a time of day holds it.
    """
    finest, *larger = sorted(spans)
    since = spans[finest]
    for unit_s in larger:
        if since.max().total_seconds() <= unit_s and (finest or unit_s == _DAY.seconds):
            since = since + spans[unit_s]
    return since


def _times(column: pd.Series) -> pd.Index | None:
    """Return a column as dates or as spans of time, or None if not every cell is one."""
    if column.dtype.kind in "mM":
        return None if column.hasnans else pd.Index(column)
    unit_s, stamped = _unit(column.name).seconds, not _STAMPS.isdisjoint(_words(column.name))
    if not (is_text(column) or unit_s or stamped):
        return None
    texts = [str(cell).strip() for cell in column]
    if unit_s and not is_time(texts[0]):
        counts = np.array([number_of(text) for text in texts])
        steps = _steps(counts, _DAY.cycles)
        if unit_s == _DAY.seconds and _by_one(steps[steps != 0]):  # Days go on into the next week or month.
            counts[1:] = counts[0] + steps.cumsum()
        counts *= unit_s
        return pd.to_timedelta(counts, unit="s") if (np.abs(counts) < 9e9).all() else None
    if time_of_day(texts[0]) is not None:
        spans = list(map(time_of_day, texts))
        return None if None in spans else pd.TimedeltaIndex(spans).rename(column.name)
    if not is_time(texts[0]) and not stamped:
        return None
    # Where the dates allow two orders, the one that covers less time warns when either would.
    readings = [[time_of(text, order) for text in texts] for order in orders_of(texts)]
    dates = [pd.DatetimeIndex(times, name=column.name) for times in readings if None not in times]
    return min(dates, key=lambda times: times.max() - times.min(), default=None)
