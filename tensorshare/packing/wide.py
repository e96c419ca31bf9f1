"""Wide tables, which have a column for each job, and often columns of times and of totals beside them."""

import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorshare.core.errors import InputError, warn_caller
from tensorshare.packing.clocks import (
    Clocks,
    clocks_in,
    index_of,
    is_count_of_time,
    is_text,
    is_time,
    is_time_name,
)
from tensorshare.sheets.cells import PERCENT, Quantity, Scale, is_missing, number_of
from tensorshare.sheets.grid import Grid, split
from tensorshare.sheets.sheet import Layout, Locale, Row, Sheet
from tensorshare.sheets.summaries import labels_in
from tensorshare.sheets.times import WHOLE_TIMES, times_of

NOTES = "tensorshare_notes"  # Under this key, a frame's `attrs` say how its file's columns were used.
_MOST_NAMED = 8
_OF_ALL = re.compile(r"\b(gpus?|all|util\w*|load|grand|memory|mib)\b|%", re.IGNORECASE)
# A table with such a column has a row for each GPU, or is nvidia-smi's log of other fields.
_NOT_A_JOB = re.compile(
    r"(gpu_?)?(id|index|uuid|name)|gpu|job|(utilization|memory|power|temperature|clocks|fan|pci)\..*"
)


class Tidy(NamedTuple):
    """A wide table with only its jobs as columns, and its times as the index.

    Attributes:
        notes: Sentences for the user that say which columns tell the time, and what was left out.
        suspicions: Warnings about columns that could be read in another way.
    """

    frame: pd.DataFrame
    notes: list[str]
    suspicions: list[str]


def read_wide(name: str, text: str, kind: Quantity, locale: Locale) -> pd.DataFrame | None:
    """Return a wide table of one kind of reading, or None if the text is no such table."""
    grid = split(name, text, _rate)
    if _rate(grid.header)[0]:
        return None
    header, rows = [cell or f"Unnamed: {at}" for at, cell in enumerate(grid.header)], list(grid.rows)
    cells = pd.DataFrame([row for _, row in rows if row != grid.header], dtype=object)
    cells = cells.reindex(columns=range(len(header))).fillna("").set_axis(header, axis=1)
    cells = cells.loc[:, ~cells.columns.duplicated()]
    clocks = clocks_in(cells, name, percent=kind == PERCENT)
    for column in header:
        key = "_".join(column.casefold().split())
        numbers_rows = key in ("id", "index") and column in clocks.names and cells[column].is_unique
        if _NOT_A_JOB.fullmatch(key) and not numbers_rows:
            return None
    sheet = _sheet(grid._replace(header=header, rows=rows), clocks, kind, locale)
    if not sheet:
        raise InputError(f"{name} has a header and no readings.")
    columns: dict[str, Any] = {}
    notes = []
    for column, texts in sheet.columns.items():
        if column.startswith("Unnamed: ") and not any(texts):
            continue
        if column in clocks.names:
            columns[column] = _clock(sheet, column)
        elif (words := [cell for cell in set(texts) if not is_missing(cell)]) and all(
            cell[0].isalpha() for cell in words
        ):
            notes.append(f"{name}: the column {column!r} holds words, and is left out.")
            warn_caller(notes[-1])
        else:
            columns[column] = sheet.numbers(column)
    clocks = clocks._replace(names=[column for column in clocks.names if column in columns])
    frame, more, suspicions = _tidy(pd.DataFrame(columns), name, clocks, kind == PERCENT)
    for suspicion in suspicions:
        warn_caller(suspicion)
    frame.attrs[NOTES] = [*more, *notes, *suspicions]
    return frame if len(frame.columns) else None


def _sheet(grid: Grid, clocks: Clocks, kind: Quantity, locale: Locale) -> Sheet:
    """Read a grid in which every column but the clocks is a job."""
    # A total may be over 100%, so the readings' range is checked only once the totals are left out.
    reading = Quantity(scale=Scale.SMALL if kind == PERCENT else Scale.ANY, units=kind.units)
    jobs = {column: reading for column in grid.header if column not in clocks.names}
    times = [column for column in grid.header if column in clocks.names]
    layout = Layout([], jobs, times, keys=times[:1], name_of=lambda cell: cell or "Unnamed: 0")
    return Sheet(grid, layout, locale)


def _clock(sheet: Sheet, column: str) -> Any:
    """Return a clock's cells as dates if they are dates, or else as their text."""
    texts = sheet.columns[column]
    written = any(map(is_time, texts[:2]))
    if not written and (is_count_of_time(column) or not is_time_name(column)):
        return texts
    times = times_of(sheet, column)
    if None in times and any(times) and written:
        row = Row(sheet, times.index(None))
        raise InputError(
            f"{row.where}{column} must be a date and a time, not {row.text(column)!r}. {WHOLE_TIMES}"
        )
    return texts if None in times else pd.to_datetime(pd.Series(times))


def _rate(cells: Sequence[str]) -> tuple[int, ...]:
    """Rate a row as a header of jobs' names, which is known by its look alone."""
    filled = [cell for cell in cells if cell and not cell.startswith("Unnamed: ")]
    words = sum(cell[0].isalpha() for cell in filled)
    timed = any(map(is_time_name, filled))
    return -(len(cells) < 2 or not (timed or 2 * words > len(filled))), timed, words


def tidy(frame: pd.DataFrame, label: str, *, percent: bool, keep: Collection[Hashable] = ()) -> Tidy:
    """Move a table's times into its index, and leave out its rows and columns of totals.

    Args:
        label: What messages call the table.
        percent: Whether the cells are percentages, which may then be text such as "45 %".
        keep: The columns that are known to be jobs, whatever they hold.
    """
    if frame.columns.has_duplicates:
        return Tidy(frame, [], [])
    earlier = list(frame.attrs.get(NOTES, ()))
    frame = frame.copy(deep=False)
    frame.attrs = {}  # pandas would copy them for each column that is looked at.
    found = _tidy(frame, label, clocks_in(frame, label, percent=percent, keep=keep), percent, keep)
    said = "\n".join(earlier)
    new = [each for each in found.suspicions if each.removeprefix(label) not in said]
    return Tidy(found.frame, earlier + found.notes, new)


def listing(columns: Sequence[Hashable]) -> str:
    """Return the names of some columns for a note, or the first few if there are many."""
    more = f" and {len(columns) - _MOST_NAMED:,} more" if len(columns) > _MOST_NAMED else ""
    return ", ".join(map(repr, columns[:_MOST_NAMED])) + more


def _tidy(
    frame: pd.DataFrame, label: str, clocks: Clocks, percent: bool, keep: Collection[Hashable] = ()
) -> Tidy:
    found = [frame.index.to_series(), *(frame[name] for name in clocks.names)]
    summary = np.zeros(len(frame), dtype=bool)
    for column in filter(is_text, found):
        summary[list(labels_in(list(map(str, column))))] = True
    found, frame = [column[~summary] for column in found], frame.drop(columns=clocks.names)[~summary]
    times, doubts = index_of(found, label)
    notes = []
    if clocks.names:
        use = "row numbers or labels" if times is None else "the time"
        notes.append(f"Read as {use} in {label}, and not as jobs: {listing(clocks.names)}.")
        # The index's name shows that the rows are labelled, so that no job is taken for a count later.
        times = pd.RangeIndex(len(frame), name="sample") if times is None else times
    if times is not None:
        frame = frame.set_axis(times)
    for name in [name for name in frame.columns if percent and is_text(frame[name])]:
        frame[name] = frame[name].map(_percentage)
    totals, suspicions = _totals(frame, label, keep)
    notes += [f"Rows of totals or averages in {label}, left out: {summary.sum():,}."] * bool(summary.any())
    notes += [f"Left out of {label}, as it sums up the other columns: {name!r}." for name in totals]
    return Tidy(frame.drop(columns=totals), notes, [*clocks.suspicions, *doubts, *suspicions])


def _percentage(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    if is_missing(cell.strip()):
        return np.nan
    value = number_of(PERCENT.bare(cell.strip()), None)
    return cell if np.isnan(value) else value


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
