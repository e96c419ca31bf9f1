"""The second half of reading a table: picking its columns, leaving out its totals, and reading its cells."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from operator import eq, itemgetter
from typing import NamedTuple

from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.spreadsheets import FORMULA
from tensorshare.sheets.cells import (
    OTHER_MARK,
    Quantity,
    Scale,
    decimal_mark,
    doubtful_mark,
    folded,
    is_missing,
    number_of,
)
from tensorshare.sheets.grid import Grid
from tensorshare.sheets.summaries import Label, labels_in

_TRUE, _FALSE = ("true", "yes", "wahr", "vrai", "1", "1.0"), ("false", "no", "falsch", "faux", "0", "0.0")
_TRUTH = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_UNIT = re.compile(r"[(\[]?(|-|#|%|s|secs?|seconds|mib|\w*/s|x|pct|count|steps|gpus)[)\]]?", re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"\d+(\.(\d\d?|\d{4,}))?")  # Most cells are like this, and are read faster.
_BETWEEN_WORDS = re.compile(r"[\s\-()\[\]#_]+")
_MOST_LABELS = 200  # More rows than this with such a label are data, and checking each would be slow.


class NeedsArgument(InputError):
    """A file leaves something open. The message names the reader's argument that settles it."""


@dataclass(frozen=True)
class Locale:
    """The user's arguments that settle what a file's own contents leave open.

    Attributes:
        intervals_only: Whether only the time between rows matters, so that a file's one date can be any.
    """

    decimal: str | None = None
    dayfirst: bool | None = None
    intervals_only: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.dayfirst not in (None, True, False):
            raise InputError(f"dayfirst must be True or False, not {self.dayfirst!r}.")


def plain_name(cell: str) -> str:
    """Return the name of the column that a header's cell stands for, as `arrival_s` for `Arrival (s)`."""
    return _BETWEEN_WORDS.sub("_", folded(cell).replace("%", " pct")).strip("_")


@dataclass(frozen=True)
class Layout:
    """The columns that a reader wants. Any other column is ignored.

    Attributes:
        required: The columns that the header must have. "a|b" means either.
        numbers: The columns of numbers, with the kind of each.
        times: The columns of dates and times.
        texts: The other columns.
        keys: The columns that every row of data fills, and that a row of totals may not.
        name_of: The function from a header's cell to its column's name.
        repeats: Whether a column may be there twice, as when a program prints a field for each request.
        header_advice, number_advice: What to add to an error about a missing column, or about a number.
    """

    required: Sequence[str]
    numbers: Mapping[str, Quantity] = field(default_factory=dict)
    times: Sequence[str] = ()
    texts: Sequence[str] = ()
    keys: Sequence[str] = ()
    name_of: Callable[[str], str] = plain_name
    repeats: bool = False
    header_advice: str = ""
    number_advice: str = ""

    def rate(self, cells: Sequence[str]) -> tuple[int, int]:
        """Rate a row as the header, by the required columns that it lacks and the wanted ones that it has."""
        places = self._places(cells)
        return -len(self._lacking(places)), len(places)

    def places_in(self, grid: Grid) -> dict[str, int]:
        """Return the position of each wanted column in a grid, or raise InputError if the header is wrong."""
        places, names = self._places(grid.header), list(map(self.name_of, grid.header))
        if lacking := ", ".join(map(repr, self._lacking(places))):
            advice = self.header_advice or f"The header needs {', '.join(self.required)}."
            raise InputError(f"{grid.header_place}: missing column {lacking}. {advice}")
        if not self.repeats and (twice := [name for name in places if names.count(name) > 1]):
            raise InputError(f"{grid.header_place}: the column {twice[0]!r} is there twice.")
        return places

    def _places(self, header: Sequence[str]) -> dict[str, int]:
        wanted = {*"|".join(self.required).split("|"), *self.numbers, *self.times, *self.texts} - {""}
        names = list(map(self.name_of, header))
        return {name: names.index(name) for name in names if name in wanted}

    def _lacking(self, places: Mapping[str, int]) -> list[str]:
        return [each.split("|")[0] for each in self.required if places.keys().isdisjoint(each.split("|"))]


class Row(NamedTuple):
    """One row of a sheet, whose cells are read by the names of their columns."""

    sheet: "Sheet"
    at: int

    @property
    def position(self) -> int:
        """The row's number, as a spreadsheet would show it."""
        return self.sheet.row_numbers[self.at]

    @property
    def where(self) -> str:
        """The file's name and the row's number, as the start of an error message."""
        return f"{self.sheet.place} {self.position}: "

    def text(self, column: str) -> str:
        """Return a cell's text, or "" if it is absent. An apostrophe that guards a formula is removed."""
        text = self.sheet.columns[column][self.at] if column in self.sheet.columns else ""
        return text[1:] if text.startswith("'") and FORMULA.match(text) else text

    def needed(self, column: str) -> str:
        """Return a cell's text, or raise InputError if it is empty."""
        if not (text := self.text(column)):
            raise InputError(f"{self.where}{column} is empty.")
        return text

    def truth(self, column: str) -> bool | None:
        """Read a cell as True or False, or as None if it is missing. Any other text raises InputError."""
        text = self.text(column)
        if text.casefold() not in _TRUTH and not is_missing(text):
            raise InputError(f"{self.where}{column} must be True, False or empty, not {text!r}.")
        return _TRUTH.get(text.casefold())

    def optional(self, column: str) -> float | None:
        """Read a cell as `number` does, or as None if it is missing."""
        return (
            self.number(column)
            if column in self.sheet.columns and not is_missing(self.text(column))
            else None
        )

    def number(self, column: str) -> float:
        """Read a cell as a number of its column's kind.

        Raises:
            InputError: The cell holds no such number, or its decimal mark is ambiguous.
        """
        cell, layout = self.text(column), self.sheet.layout
        kind = layout.numbers[column]
        if _PLAIN_NUMBER.fullmatch(cell):
            value = float(cell)
        else:
            text = kind.bare(cell)
            value = number_of(text, self._decimal(column, text))
        if not kind.accepts(value):
            message = f"{self.where}{column} must be {kind.wanted}, not {cell[:40]!r}. {layout.number_advice}"
            raise InputError(message.strip())
        return value

    def _decimal(self, column: str, text: str) -> str | None:
        """Return the decimal mark by which to read a bare number, or raise InputError if that is in doubt."""
        if not (mark := doubtful_mark(text)):
            return None
        decimal, small = self.sheet.decimal, self.sheet.layout.numbers[column].scale is Scale.SMALL
        if (decimal in (None, mark)) if small else decimal:
            return decimal
        doubt = (
            f"{self.where}{column} {self.text(column)!r} is ambiguous: {number_of(text, mark):g} or "
            f"{text.replace(mark, '')}."
        )
        how = (
            "the file with one decimal mark, no thousands separators, and more or fewer than three decimals."
        )
        if decimal or not self.sheet.locale:
            raise InputError(f"{doubt} Save {how}")
        argument = f'decimal="{mark}" for the first or decimal="{OTHER_MARK[mark]}" for the second'
        raise NeedsArgument(f"{doubt} Give {argument}, or save {how}")


class Sheet:
    """The data in a grid, without its repeated headers, its row of units and its totals.

    Args:
        locale: The user's settings, or None where the caller takes no such arguments.

    Attributes:
        columns: The cells of each wanted column that the grid has.
        row_numbers: Each row's number, as a spreadsheet would show it.
    """

    def __init__(self, grid: Grid, layout: Layout, locale: Locale | None) -> None:
        self.name, self.place, self.layout, self.locale = grid.name, grid.place, layout, locale
        self._point_is_usual = grid.separator == "," or len(grid.header) == 1
        places = layout.places_in(grid)
        # The first column is kept whatever its name, since it may hold the label of a row of totals.
        pick, rows = itemgetter(0, *places.values()), list[tuple[str, ...]]()
        self.row_numbers: list[int] = []
        for number, cells in grid.rows:
            row = pick(cells if len(cells) == len(grid.header) else _padded(grid, number, cells))
            # Files that were joined repeat the header. A number is quickly seen to be no name.
            if row[1][:1].isdecimal() or not all(map(eq, map(layout.name_of, row[1:]), places)):
                rows.append(row)
                self.row_numbers.append(number)
        self.columns = {name: [row[at] for row in rows] for at, name in enumerate(places, 1)}
        if dropped := self._no_data([row[0] for row in rows]):
            kept = [at not in dropped for at in range(len(self))]
            self.row_numbers = list(compress(self.row_numbers, kept))
            self.columns = {name: list(compress(cells, kept)) for name, cells in self.columns.items()}

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __iter__(self) -> Iterator[Row]:
        return (Row(self, at) for at in range(len(self)))

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark that the user gave or that the numbers show, or None if there is neither."""
        if self.locale and self.locale.decimal:
            return self.locale.decimal
        columns = [(kind, self.columns.get(name, ())) for name, kind in self.layout.numbers.items()]
        return decimal_mark(columns, self._point_is_usual)

    def numbers(self, column: str) -> list[float]:
        """Read a whole column as numbers, with NaN for what is missing."""
        values: dict[str, float] = {}
        for at, cell in enumerate(self.columns[column]):
            if cell not in values:
                values[cell] = math.nan if is_missing(cell) else Row(self, at).number(column)
        return [values[cell] for cell in self.columns[column]]

    def _no_data(self, first_cells: list[str]) -> set[int]:
        """Return the positions of a row of units below the header, and of the rows of totals and averages."""
        labels: dict[int, Label] = {}
        for cells in (*self.columns.values(), first_cells):
            labels |= labels_in(cells)
        dropped = {0} if len(self) > 1 and self._has_units() else set[int]()
        for at, label in sorted(labels.items()):
            row, where = {name: cells[at] for name, cells in self.columns.items()}, Row(self, at).where
            if any(cell[:1].isalpha() and not is_missing(cell) for cell in {*row.values()} - {label.text}):
                continue
            claims = label.total or label.mean
            misplaced = any(
                row.get(name) == label.text for name in (*self.layout.numbers, *self.layout.times)
            )
            incomplete = any(row.get(name) == "" for name in self.layout.keys)
            if misplaced or (claims and incomplete):
                dropped.add(at)
            elif claims and len(labels) <= _MOST_LABELS and self._sums_up(label, at, dropped):
                dropped.add(at)
                if not label.plain:
                    doubt = "is left out, as it sums up other rows. If it is data, rename it."
                    warn_caller(f"{where}{label.text!r} {doubt}")
            elif label.total and label.plain:
                doubt = "is read as data, as its sums are off. If it is a total, delete it."
                warn_caller(f"{where}{label.text!r} {doubt}")
        return dropped

    def _has_units(self) -> bool:
        first = [cells[0] for cells in self.columns.values()]
        # In a lone column, a dash is a missing number.
        return all(map(_UNIT.fullmatch, first)) and first not in (["-"], [""])

    def _sums_up(self, label: Label, at: int, dropped: set[int]) -> bool:
        """Tell whether a row sums up all those above it, or those since the last such row, or those below."""
        since = max((each for each in dropped if each < at), default=-1) + 1
        for span in (range(at), range(since, at) if at > since else range(at + 1, len(self))):
            rows = [row for row in span if row not in dropped]
            if label.holds((column[at], [column[row] for row in rows]) for column in self._amounts):
                return True
        return False

    @cached_property
    def _amounts(self) -> list[list[float]]:
        """The columns of numbers, with NaN for other cells. Small ones add up by chance, so are absent."""
        return [
            [number_of(kind.bare(cell), self.decimal or OTHER_MARK.get(cell[-4:-3])) for cell in cells]
            for name, cells in self.columns.items()
            if (kind := self.layout.numbers.get(name)) and kind.scale is not Scale.SMALL
        ]


def _padded(grid: Grid, number: int, cells: list[str]) -> list[str]:
    """Return a row with a cell for each column, or raise InputError if it has values beyond the last."""
    if any(cells[len(grid.header) :]):
        raise InputError(
            f"{grid.place} {number}: {len(cells)} cells under {len(grid.header)} columns. "
            f"Put quotes around a value that holds {grid.separator!r}."
        )
    return cells + [""] * (len(grid.header) - len(cells))
