"""Wide tables, which have a column for each job, and often columns of times and of totals beside them."""

import re
from collections.abc import Collection, Hashable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorshare.core import cells, summaries
from tensorshare.core.errors import InputError
from tensorshare.core.grids import Layout
from tensorshare.core.sheets import Locale, Sheet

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


class _Wide(Sheet):
    """A table whose header names jobs, so that it is known by its look alone."""

    quantity = cells.PERCENT

    def _names(self, cells: Sequence[str]) -> list[str]:
        return [cell or f"Unnamed: {at}" for at, cell in enumerate(cells)]

    def _score(self, names: list[str]) -> tuple[int, ...]:
        filled = [name for name in names if not name.startswith("Unnamed: ")]
        words = sum(name[0].isalpha() for name in filled)
        timed = any(_key(name) in _CLOCKS for name in filled)
        return -(len(names) < 2 or not (timed or 2 * words > len(filled))), timed, words

    def _no_header(self, number: int, names: list[str]) -> str:
        raise _NoHeader

    def _start(self, header_at: int) -> None:
        if any(_NOT_A_JOB.fullmatch(re.sub(r"\s+", "_", name).casefold()) for name in self.header):
            raise _NoHeader
        self.layout = Layout(
            [], texts=self.header, keys=[name for name in self.header if _key(name) in _CLOCKS][:1]
        )

    def _drop_summaries(self) -> None:
        clocks = [
            name
            for name, column in self.columns.items()
            if _key(name) in _CLOCKS or any(_is_time(cell) for cell in column[:2])
        ]
        jobs = {name: self.quantity for name in self.header if name not in clocks}
        self.layout = Layout([], jobs, clocks, keys=self.layout.keys)
        super()._drop_summaries()


class _WideMemory(_Wide):
    """A wide table of MiB."""

    quantity = cells.MIB


class _NoHeader(Exception):
    """No row of the file looks like the names of jobs."""


def read_wide(
    name: str, text: str, memory: bool, locale: Locale, intervals_only: bool
) -> tuple[pd.DataFrame, list[str]] | None:
    """Return a wide table and the warnings about it, or None if the text is no such table.

    Args:
        memory: Whether the cells are MiB, and not percentages.
        intervals_only: Whether only the time between rows matters, and not their date.
    """
    try:
        sheet = (_WideMemory if memory else _Wide)(name, text, Layout([]), locale)
    except _NoHeader:
        return None
    if not sheet:
        raise InputError(f"{name} has a header and no readings.")
    columns: dict[str, Any] = {}
    doubts = []
    for column, texts in sheet.columns.items():
        if column.startswith("Unnamed: ") and not any(texts):
            continue
        words = [cell for cell in set(texts) if cell.casefold() not in cells.MISSING]
        if column in sheet.layout.numbers and words and all(cell[0].isalpha() for cell in words):
            doubts.append(f"{name}: the column {column!r} holds words, and is left out.")
        elif column in sheet.layout.numbers:
            columns[column] = sheet.numbers(column)
        elif _key(column) in _SECONDS_IN and not any(map(_is_time, texts[:2])):
            columns[column] = texts
        else:
            times = sheet.times(column, intervals_only)
            if None in times and any(times) and any(map(_is_time, texts[:2])):
                at = times.index(None)
                where, cell = f"{sheet.place} {sheet.row_numbers[at]}", texts[at]
                raise InputError(f"{where}: {column} must be a date and a time, not {cell!r}.")
            columns[column] = texts if None in times else pd.to_datetime(pd.Series(times))
    frame, _, suspicions = tidy(pd.DataFrame(columns), name, percent=not memory)
    return (frame, doubts + suspicions) if len(frame.columns) else None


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
        summary[summaries.labelled(list(map(str, column)))] = True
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
    return cells.time_of_day(text) is not None or any(cells.time_of(text, first) for first in (False, True))


def _is_clock(name: Hashable, column: pd.Series) -> bool:
    written = _is_text(column) and any(map(_is_time, column.iloc[:2]))
    return _key(name) in _CLOCKS or column.dtype.kind in "mM" or written


def _percentage(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    if cell.strip().casefold() in cells.MISSING:
        return np.nan
    value = cells.number_of(cells.PERCENT.bare(cell.strip()), "," if "," in cell else ".")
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
        counts = np.array([cells.number_of(text) for text in texts]) * unit_s
        return pd.to_timedelta(counts, unit="s") if (np.abs(counts) < 9e9).all() else None
    if cells.time_of_day(texts[0]) is not None:
        spans = list(map(cells.time_of_day, texts))
        return None if None in spans else pd.TimedeltaIndex(spans).rename(column.name)
    if not _is_time(texts[0]) and _key(column.name) not in _STAMPS:
        return None
    # Where the dates allow two orders, the one that covers less time warns when either would.
    readings = [[cells.time_of(text, order) for text in texts] for order in cells.orders_of(texts)[0]]
    dates = [pd.DatetimeIndex(times, name=column.name) for times in readings if None not in times]
    return min(dates, key=lambda times: times.max() - times.min(), default=None)


def _totals(frame: pd.DataFrame, label: str, keep: Collection[Hashable]) -> tuple[list[Hashable], list[str]]:
    """Return the columns that sum up the others, and warnings about those that are only named so."""
    words = [re.sub(r"[_()\[\]]+", " ", str(name)).strip() for name in frame.columns]
    named = {
        frame.columns[at]: words[at] for at in summaries.labelled(words) if frame.columns[at] not in keep
    }
    if not named or len(named) == len(words):
        return [], []
    others = frame.drop(columns=list(named)).apply(pd.to_numeric, errors="coerce")
    totals, suspicions = list[Hashable](), list[str]()
    for name, text in named.items():
        is_sum = summaries.says_total(text)
        if not is_sum and not summaries.says_mean(text):
            continue
        column, expected = (
            pd.to_numeric(frame[name], errors="coerce"),
            others.agg("sum" if is_sum else "mean", axis=1),
        )
        rounding = 0.5 + 0.5 * np.sqrt(others.shape[1]) * is_sum
        agrees = others.shape[1] > 1 and expected.any() and ((column - expected).abs() <= rounding).all()
        if agrees or (is_sum and _OF_ALL.search(text)):
            totals.append(name)
        elif is_sum and summaries.is_plain(text):
            suspicions.append(
                f"{label}, column {name!r} counts as a job, since it is not the sum of the others. "
                f"If it is a total, use .drop(columns={name!r})."
            )
    return totals, suspicions
