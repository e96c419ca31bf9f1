"""The one reader of tables, as people and spreadsheets save them. Its errors name the file and the row."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

from tensorshare.core import cells as written
from tensorshare.core import summaries
from tensorshare.core.cells import MISSING, Scale
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.core.grids import Grid, Layout
from tensorshare.core.spreadsheets import FORMULA

_TRUE, _FALSE = ("true", "yes", "wahr", "vrai", "1", "1.0"), ("false", "no", "falsch", "faux", "0", "0.0")
_TRUTH = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_UNIT = re.compile(
    r"[(\[]?(|-|#|%|s|secs?|seconds|mib|1/s|\w*/s|x|pct|count|steps|gpus)[)\]]?", re.IGNORECASE
)
_MOST_LABELS = 200  # More rows than this with such a label are data, and checking each would be slow.


@dataclass(frozen=True)
class Locale:
    """The user's arguments that settle what a file's own contents leave open."""

    decimal: str | None = None
    dayfirst: bool | None = None
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.dayfirst not in (None, True, False):
            raise InputError(f"dayfirst must be True or False, not {self.dayfirst!r}.")


class Row(NamedTuple):
    """One row of a file, as text.

    Attributes:
        place: The file's name and the word for a row, as in "jobs.csv, row".
        number: The row's number, as a spreadsheet would show it.
        cells: The text of each cell, by the name of its column.
    """

    place: str
    number: int
    cells: dict[str, str]

    @property
    def where(self) -> str:
        """The file's name and the row's number, as the start of an error message."""
        return f"{self.place} {self.number}: "

    def text(self, column: str) -> str:
        """Return a cell's text, or "" if it is absent. An apostrophe that guards a formula is removed."""
        text = self.cells.get(column, "")
        return text[1:] if text.startswith("'") and FORMULA.match(text) else text

    def needed(self, column: str) -> str:
        """Return a cell's text, or raise InputError if it is empty."""
        if not (text := self.text(column)):
            raise InputError(f"{self.where}{column} is empty.")
        return text

    def truth(self, column: str) -> bool | None:
        """Read a cell as True or False, or as None if it is empty. Any other text raises InputError."""
        word = self.cells[column].casefold()
        if word not in MISSING and word not in _TRUTH:
            raise InputError(
                f"{self.where}{column} must be True, False or empty, not {self.cells[column]!r}."
            )
        return _TRUTH.get(word)


class Sheet(Grid):
    """The data in a table, whose separator, header row, decimal mark and order of dates are detected.

    Rows of totals are left out. A format with habits of its own subclasses this, as `Grid` describes.

    Args:
        locale: The user's settings, or None where the caller takes no such arguments.
    """

    def __init__(
        self,
        name: str,
        text: str,
        layout: Layout,
        locale: Locale | None = None,
        fields: Sequence[str] = (),
        first_row: int = 1,
    ) -> None:
        self._locale = locale
        super().__init__(name, text, layout, fields, first_row)
        self._drop_summaries()

    @classmethod
    def read(cls, source: Any, label: str, layout: Layout, locale: Locale) -> "Sheet":
        """Read a path, an open text file or a DataFrame. Errors call it `label` unless it is a path."""
        return cls(*read_text(source, label, locale.encoding), layout, locale)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __iter__(self) -> Iterator[Row]:
        names = list(self.columns)
        for number, cells in zip(self.row_numbers, zip(*self.columns.values(), strict=True), strict=True):
            yield Row(self.place, number, dict(zip(names, cells, strict=True)))

    def number(self, row: Row, column: str) -> float | None:
        """Read a cell as a finite number, or as None if it is empty or marked as missing.

        Raises:
            InputError: The cell is not a number, or its decimal mark is ambiguous.
        """
        cell = row.cells.get(column, "")
        if cell.isdecimal() and len(cell) < 20:
            return float(cell)
        if self._is_missing(cell):
            return None
        if not math.isfinite(value := self._value(cell, column, row.where)):
            raise InputError(f"{row.where}{column} must be a number, not {cell!r}.")
        return value

    def numbers(self, column: str) -> list[float]:
        """Read a whole column as `number` reads a cell, but with NaN for what is missing."""
        values = {}
        for number, cell in zip(self.row_numbers, self.columns[column], strict=True):
            if cell not in values:
                value = self.number(Row(self.place, number, {column: cell}), column)
                values[cell] = math.nan if value is None else value
        return [values[cell] for cell in self.columns[column]]

    def times(self, column: str, intervals_only: bool = False) -> list[datetime | None]:
        """Read a column as times, with None for a cell that holds none.

        Args:
            intervals_only: Whether only the time between cells matters, so that one date can be any.

        Raises:
            InputError: The dates could have either the day or the month first.
        """
        dayfirst = self._locale.dayfirst if self._locale else None
        if dayfirst is None:
            dated = [cell for name in self.layout.times for cell in self.columns.get(name, ())]
            (dayfirst, *other), dates = written.orders_of(dated)
            others = (cell for cell in dated if not written.needs_order(cell) and written.time_of(cell))
            if other and not (intervals_only and dates == 1 and not any(others)):
                at = next(at for at, cell in enumerate(dated) if written.needs_order(cell))
                raise InputError(
                    f"{self.place} {self.row_numbers[at % len(self)]}: the date in {dated[at]!r} is "
                    "ambiguous. Give dayfirst=False if the month comes first, as in the US, or dayfirst=True."
                )
        return [written.time_of(cell, dayfirst) for cell in self.columns[column]]

    def _is_missing(self, cell: str) -> bool:
        """Tell whether a cell says that it has no number. A format may override this."""
        return cell.casefold() in MISSING

    def _drop_summaries(self) -> None:
        """Leave out a row of units below the header, and the rows of totals and averages."""
        labels: dict[int, str] = {}
        for cells in (*self.columns.values(), self._first_cells):
            labels |= {at: cells[at] for at in summaries.labelled(cells)}
        dropped = {0} if len(self) > 1 and self._has_units() else set[int]()
        for at, label in sorted(labels.items()):
            row = {name: cells[at] for name, cells in self.columns.items()}
            if any(
                cell[:1].isalpha() and cell.casefold() not in MISSING for cell in {*row.values()} - {label}
            ):
                continue
            claims = summaries.says_total(label) or summaries.says_mean(label)
            misplaced = any(row.get(name) == label for name in (*self.layout.numbers, *self.layout.times))
            incomplete = any(row.get(name) == "" for name in self.layout.keys)
            if misplaced or (claims and incomplete):
                dropped.add(at)
            elif claims and len(labels) <= _MOST_LABELS and self._sums_up(label, at, dropped):
                dropped.add(at)
                if not summaries.is_plain(label):
                    self._warn(
                        at, f"{label!r} is left out, as it sums up other rows. If it is data, rename it."
                    )
            elif summaries.says_total(label) and summaries.is_plain(label):
                self._warn(
                    at, f"{label!r} is read as data, as its sums are off. If it is a total, delete it."
                )
        if dropped:
            kept = [at not in dropped for at in range(len(self))]
            self.row_numbers = list(compress(self.row_numbers, kept))
            self.columns = {name: list(compress(cells, kept)) for name, cells in self.columns.items()}

    def _warn(self, at: int, message: str) -> None:
        warnings.warn(f"{self.place} {self.row_numbers[at]}: {message}", stacklevel=2)

    def _has_units(self) -> bool:
        first = {name: cells[0] for name, cells in self.columns.items()}
        # In a lone column, a dash is a missing number.
        return all(map(_UNIT.fullmatch, first.values())) and list(first.values()) not in (["-"], [""])

    def _sums_up(self, label: str, at: int, dropped: set[int]) -> bool:
        """Tell whether a row sums up all those above it, or those since the last such row, or those below."""
        since = max((each for each in dropped if each < at), default=-1) + 1
        for rows in (range(at), range(since, at)) if at > since else (range(at), range(at + 1, len(self))):
            columns = [
                (
                    column[at],
                    [column[row] for row in rows if row not in dropped and math.isfinite(column[row])],
                )
                for column in self._amounts
                if math.isfinite(column[at])
            ]
            if summaries.sums_up(label, columns):
                return True
        return False

    @cached_property
    def _amounts(self) -> list[list[float]]:
        """The columns of numbers, with NaN for other cells. Small ones add up by chance, so are absent."""
        return [
            [written.number_of(kind.bare(cell), self._decimal or _other(cell[-4:-3])) for cell in cells]
            for name, cells in self.columns.items()
            if (kind := self.layout.numbers.get(name)) and kind.scale is not Scale.SMALL
        ]

    @cached_property
    def _decimal(self) -> str | None:
        if self._locale and self._locale.decimal:
            return self._locale.decimal
        columns = [(kind, self.columns.get(name, ())) for name, kind in self.layout.numbers.items()]
        return written.decimal_mark(columns, self.separator == "," or len(self.header) == 1)

    def _value(self, cell: str, column: str, where: str) -> float:
        if cell[-4:-3] != ".":
            try:
                return float(cell)
            except ValueError:
                pass
        kind = self.layout.numbers[column]
        if not written.is_doubtful(text := kind.bare(cell)):
            return written.number_of(text)
        if kind.scale is Scale.SMALL and self._decimal in (None, text[-4]):
            return written.number_of(text, text[-4])
        if self._decimal is None or kind.scale is Scale.SMALL:
            argument = (
                f'Give decimal="{text[-4]}" for the first or decimal="{_other(text[-4])}" for the second'
            )
            fix = f"{argument}, or save" if self._locale and self._decimal is None else "Save"
            raise InputError(
                f"{where}{column} {cell!r} is ambiguous: {written.number_of(text, text[-4]):g} or "
                f"{text.replace(text[-4], '')}. {fix} the file with one decimal mark, no thousands "
                "separators, and more or fewer than three decimals."
            )
        return written.number_of(text, self._decimal)


def _other(mark: str) -> str:
    return "," if mark == "." else "."
