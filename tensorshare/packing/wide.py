"""Wide tables, which have a column for each job, and often columns of times and of totals beside them."""

import re
from collections.abc import Collection, Hashable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorshare.core.errors import InputError, warn_caller
from tensorshare.sheets.cells import PERCENT, Quantity, Scale, is_missing, number_of
from tensorshare.sheets.grid import Grid, split
from tensorshare.sheets.sheet import Layout, Locale, Row, Sheet
from tensorshare.sheets.summaries import labels_in
from tensorshare.sheets.times import orders_of, time_of, time_of_day, times_of

# A column of numbers under one of these names counts time, in so many seconds each.
_SECONDS_IN = {
    **dict.fromkeys(("time_s", "elapsed_s", "second", "seconds", "sekunde"), 1),
    **dict.fromkeys(("time_min", "minute", "minutes"), 60),
    **dict.fromkeys(("time_h", "hour", "hours", "hour_of_day", "stunde"), 3600),
    **dict.fromkeys(("day", "days", "tag"), 86_400),
}
_STAMPS = ("time", "timestamp", "date", "datetime", "date_time", "zeit", "uhrzeit", "zeitstempel", "datum")
_CLOCKS = {*_SECONDS_IN, *_STAMPS, "weekday", "week", "month", "year", "unnamed_0"}
_OF_ALL = re.compile(r"\b(gpus?|all|util\w*|load|grand|memory|mib)\b|%", re.IGNORECASE)
# A table with such a column has a row for each GPU, or is nvidia-smi's log of other fields.
_NOT_A_JOB = re.compile(
    r"(gpu_?)?(id|index|uuid|name)|gpu|job|(utilization|memory|power|temperature|clocks|fan|pci)\..*"
)


class Tidy(NamedTuple):
    """A wide table with only its jobs as columns, and its times as the index.

    Attributes:
        notes: Sentences for the user that say what was left out.
        suspicions: Warnings about what may be a total, but was kept.
    """

    frame: pd.DataFrame
    notes: list[str]
    suspicions: list[str]


def read_wide(name: str, text: str, kind: Quantity, locale: Locale) -> pd.DataFrame | None:
    """Return a wide table of one kind of reading, or None if the text is no such table."""
    grid = split(name, text, _rate)
    keys = ["_".join(cell.casefold().split()) for cell in grid.header]
    if _rate(grid.header)[0] or any(map(_NOT_A_JOB.fullmatch, keys)):
        return None
    sheet = _sheet(grid, kind, locale)
    if not sheet:
        raise InputError(f"{name} has a header and no readings.")
    columns: dict[str, Any] = {}
    for column, texts in sheet.columns.items():
        if column.startswith("Unnamed: ") and not any(texts):
            continue
        words = [cell for cell in set(texts) if not is_missing(cell)]
        is_job, timed = column in sheet.layout.numbers, any(map(_is_time, texts[:2]))
        if is_job and words and all(cell[0].isalpha() for cell in words):
            warn_caller(f"{name}: the column {column!r} holds words, and is left out.")
        elif is_job:
            columns[column] = sheet.numbers(column)
        elif _key(column) in _SECONDS_IN and not timed:
            columns[column] = texts
        else:
            times = times_of(sheet, column)
            if None in times and any(times) and timed:
                row = Row(sheet, times.index(None))
                raise InputError(f"{row.where}{column} must be a date and a time, not {row.text(column)!r}.")
            columns[column] = texts if None in times else pd.to_datetime(pd.Series(times))
    frame, _, suspicions = tidy(pd.DataFrame(columns), name, percent=kind == PERCENT)
    for suspicion in suspicions:
        warn_caller(suspicion)
    return frame if len(frame.columns) else None


def _sheet(grid: Grid, kind: Quantity, locale: Locale) -> Sheet:
    """Read a grid in which every column is a job, unless its name or its first cells tell the time."""
    header, rows = [cell or f"Unnamed: {at}" for at, cell in enumerate(grid.header)], list(grid.rows)
    named = [column for column in header if _key(column) in _CLOCKS]
    top = (pair for _, cells in rows[:2] for pair in zip(header, cells, strict=False))
    timed = {*named, *(column for column, cell in top if _is_time(cell))}
    # A total may be over 100%, so the readings' range is checked only once the totals are left out.
    reading = Quantity(scale=Scale.SMALL if kind == PERCENT else Scale.ANY, units=kind.units)
    jobs = {column: reading for column in header if column not in timed}
    clocks = [column for column in header if column in timed]
    layout = Layout([], jobs, clocks, keys=named[:1], name_of=lambda cell: cell or "Unnamed: 0")
    return Sheet(grid._replace(header=header, rows=rows), layout, locale)


def _rate(cells: Sequence[str]) -> tuple[int, ...]:
    """Rate a row as a header of jobs' names, which is known by its look alone."""
    filled = [cell for cell in cells if cell and not cell.startswith("Unnamed: ")]
    words = sum(cell[0].isalpha() for cell in filled)
    timed = any(_key(cell) in _CLOCKS for cell in filled)
    return -(len(cells) < 2 or not (timed or 2 * words > len(filled))), timed, words


def tidy(frame: pd.DataFrame, label: str, *, percent: bool, keep: Collection[Hashable] = ()) -> Tidy:
    """Move a table's times into its index, and leave out its rows and columns of totals.

    Args:
        label: What messages call the table.
        percent: Whether the cells are percentages, which may then be text such as "45 %".
        keep: The columns that are known to be jobs, whatever their names.
    """
    if frame.columns.has_duplicates:
        return Tidy(frame, [], [])
    clocks = [name for name in frame.columns if name not in keep and _is_clock(name, frame[name])]
    found = [frame.index.to_series(), *(frame[name] for name in clocks)]
    summary = np.zeros(len(frame), dtype=bool)
    for column in filter(_is_text, found):
        summary[list(labels_in(list(map(str, column))))] = True
    notes = [f"Rows of totals or averages in {label}, left out: {summary.sum():,}."] * bool(summary.any())
    frame = frame.drop(columns=clocks)[~summary]
    if (times := _index([column[~summary] for column in found])) is not None:
        frame = frame.set_axis(times)
    for name in [name for name in frame.columns if percent and _is_text(frame[name])]:
        frame[name] = frame[name].map(_percentage)
    totals, suspicions = _totals(frame, label, keep)
    notes += [f"Left out of {label}, as it sums up the other columns: {name!r}." for name in totals]
    return Tidy(frame.drop(columns=totals), notes, suspicions)


def _key(name: Hashable) -> str:
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_").removesuffix("_utc")


def _is_text(column: pd.Series) -> bool:
    return pd.api.types.is_string_dtype(column.dtype)


def _is_time(cell: object) -> bool:
    """Tell whether a cell is written as a date or a time of day. A bare number is neither."""
    text = str(cell).strip()
    if re.fullmatch(r"[\d\s]*[.,]?\d*", text):
        return False
    return time_of_day(text) is not None or any(time_of(text, first) for first in (False, True))


def _is_clock(name: Hashable, column: pd.Series) -> bool:
    written = _is_text(column) and any(map(_is_time, column.iloc[:2]))
    return _key(name) in _CLOCKS or column.dtype.kind in "mM" or written


def _percentage(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    if is_missing(cell.strip()):
        return np.nan
    value = number_of(PERCENT.bare(cell.strip()), None)
    return cell if np.isnan(value) else value


def _index(columns: list[pd.Series]) -> pd.Index | None:
    """Return the rows' times from the index and the columns of times, or None to keep the index.

    A date and a time of day, or a day and an hour, may be in separate columns.
    """
    own = columns[0]
    if own.empty or own.dtype.kind in "mM" or (own.name == "time_s" and own.dtype.kind in "iuf"):
        return None
    read = [(column.name, times) for column in columns if (times := _times(column)) is not None]
    dates = next((times for _, times in read if isinstance(times, pd.DatetimeIndex)), None)
    if dates is not None and (dates != dates.normalize()).any():
        return dates
    spans = [(name, times) for name, times in read if isinstance(times, pd.TimedeltaIndex)]
    # A time of day makes an hour beside it redundant, and a date does so for a day.
    whole = [times for name, times in spans if _SECONDS_IN.get(_key(name), 1) == 1][:1]
    parts = whole or [times for name, times in spans if dates is None or _SECONDS_IN[_key(name)] < 86_400]
    if not parts:
        return dates
    since = sum(parts[1:], parts[0])
    if dates is not None:
        moments: pd.Index = dates + since
        return moments
    if since.max() <= timedelta(days=1):  # A clock that falls back by hours has passed midnight.
        midnights = np.cumsum(np.diff(since.total_seconds(), prepend=0) < -6 * 3600)
        since += pd.to_timedelta(midnights, unit="D")
    seconds: pd.Index = pd.Index(since.total_seconds(), name="time_s")
    return seconds


def _times(column: pd.Series) -> pd.Index | None:
    """Return a column as dates or as spans of time, or None if not every cell is one."""
    if column.dtype.kind in "mM":
        return None if column.hasnans else pd.Index(column)
    if not _is_text(column) and _key(column.name) not in (*_SECONDS_IN, *_STAMPS):
        return None
    texts = [str(cell).strip() for cell in column]
    if (unit_s := _SECONDS_IN.get(_key(column.name))) and not _is_time(texts[0]):
        counts = np.array([number_of(text) for text in texts]) * unit_s
        return pd.to_timedelta(counts, unit="s") if (np.abs(counts) < 9e9).all() else None
    if time_of_day(texts[0]) is not None:
        spans = list(map(time_of_day, texts))
        return None if None in spans else pd.TimedeltaIndex(spans).rename(column.name)
    if not _is_time(texts[0]) and _key(column.name) not in _STAMPS:
        return None
    # Where the dates allow two orders, the one that covers less time warns when either would.
    readings = [[time_of(text, order) for text in texts] for order in orders_of(texts)]
    dates = [pd.DatetimeIndex(times, name=column.name) for times in readings if None not in times]
    return min(dates, key=lambda times: times.max() - times.min(), default=None)


def _totals(frame: pd.DataFrame, label: str, keep: Collection[Hashable]) -> tuple[list[Hashable], list[str]]:
    """Return the columns that sum up the others, and warnings about those that are only named so."""
    words = [re.sub(r"[_()\[\]]+", " ", str(name)).strip() for name in frame.columns]
    named = {
        frame.columns[at]: each for at, each in labels_in(words).items() if frame.columns[at] not in keep
    }
    if not named or len(named) == len(words):
        return [], []
    others = frame.drop(columns=list(named)).apply(pd.to_numeric, errors="coerce")
    totals, suspicions = list[Hashable](), list[str]()
    for name, said in named.items():
        expected = others.sum(axis=1) if said.total else others.mean(axis=1)
        rounding = 0.5 + 0.5 * np.sqrt(others.shape[1]) * said.total
        close = (pd.to_numeric(frame[name], errors="coerce") - expected).abs() <= rounding
        agrees = others.shape[1] > 1 and expected.any() and close.all()
        if (agrees and (said.total or said.mean)) or (said.total and _OF_ALL.search(said.text)):
            totals.append(name)
        elif said.total and said.plain:
            suspicions.append(
                f"{label}, column {name!r} counts as a job, since it is not the sum of the others. "
                f"If it is a total, use .drop(columns={name!r})."
            )
    return totals, suspicions
