"""A reader of CSV files as people and spreadsheets save them. Its errors name the file and the row."""

import csv
import io
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text, replace_files
from tensorshare.core.spreadsheets import FORMULA

_HEADER_WITHIN = 50  # The header may be in any of the first so many rows, since a title may be above it.
_MISSING = {"", "-", "na", "n/a", "#n/a", "[n/a]", "nan", "null", "none"}
_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


@dataclass(frozen=True)
class Row:
    """One row of a file, as text.

    Attributes:
        number: The row's number, as a spreadsheet would show it.
        cells: The text of each cell, by the name of its column.
    """

    file: str
    number: int
    cells: dict[str, str]

    @property
    def where(self) -> str:
        """The file's name and the row's number, as the start of an error message."""
        return f"{self.file}, row {self.number}: "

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
        if word not in _MISSING and word not in _TRUTH:
            raise InputError(
                f"{self.where}{column} must be True, False or empty, not {self.cells[column]!r}."
            )
        return _TRUTH.get(word)


class Sheet:
    """The rows of a CSV table, whose separator, header row and decimal mark are detected.

    Args:
        source: A path, an open text file or a DataFrame.
        label: The name that errors use for a source that is not a path.
        required: The columns that the header must have.
        numeric: The columns whose numbers show which decimal mark the file uses.
        first_row: The number of the source's first row.
    """

    def __init__(
        self, source: Any, label: str, required: Sequence[str], numeric: Sequence[str], first_row: int = 1
    ) -> None:
        self._first_row = first_row
        self.name, text = read_text(source, label)
        try:
            self.rows = list(self._parse(text, required, {*required, *numeric}))
        except csv.Error as error:
            raise InputError(f"{self.name} is not a CSV table: {error}.") from error
        marks = {_decimal_mark(row.cells.get(column, "")) for row in self.rows for column in numeric}
        self._marks = marks - {None}

    def _parse(self, text: str, required: Sequence[str], used: set[str]) -> Iterator[Row]:
        candidates = [
            (separator, number, [_column(cell) for cell in cells])
            for separator in ",;\t|"
            for number, cells in islice(_records(text, separator, self._first_row), _HEADER_WITHIN)
        ]
        if not candidates:
            raise InputError(f"{self.name} is empty. It needs the columns {', '.join(required)}.")
        separator, header_at, header = max(candidates, key=lambda c: len(set(required) & set(c[2])))
        if missing := [column for column in required if column not in header]:
            raise InputError(
                f"{self.name}, row {header_at}: missing column {', '.join(map(repr, missing))}. "
                f"The header needs {', '.join(required)}."
            )
        if twice := [column for column in used if header.count(column) > 1]:
            raise InputError(f"{self.name}, row {header_at}: the column {twice[0]!r} is there twice.")
        for number, cells in _records(text, separator, self._first_row):
            if number <= header_at or (
                _column(cells[0]) == header[0] and list(map(_column, cells)) == header
            ):
                continue
            row = Row(self.name, number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)))
            if any(cells[len(header) :]):
                raise InputError(
                    f"{row.where}{len(cells)} cells under {len(header)} columns. "
                    f"Put quotes around a value that holds {separator!r}."
                )
            yield row

    def number(self, row: Row, column: str) -> float | None:
        """Read a cell as a finite number, or as None if it is empty or marked as missing.

        Raises:
            InputError: The cell is not a number, or its decimal mark is ambiguous.
        """
        written = row.cells.get(column, "")
        if written.casefold() in _MISSING:
            return None
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", written).replace("\u2212", "-")
        text = text.removesuffix("%").strip() if column.endswith("_pct") else text
        mark = _decimal_mark(text) or ("," if self._marks == {","} else ".")
        # 1,234 is a decimal or a thousand. The file's other numbers must say which.
        if not _decimal_mark(text) and "," in text and len(self._marks) != 1:
            raise InputError(f"{row.where}{column} {written!r} is ambiguous. Write it with a decimal point.")
        whole, _, fraction = text.partition(mark)
        grouping = ".,".replace(mark, "")
        if _GROUPED[grouping].fullmatch(whole):
            # Only memory and steps run to thousands, so elsewhere this may be a slip of the other mark.
            if not fraction and not (column.endswith("_mib") or column == "steps"):
                raise InputError(f"{row.where}{column} {written!r} is ambiguous. Use one decimal mark.")
            whole = whole.replace(grouping, "")
        try:
            value = float(f"{whole}.{fraction}" if fraction else whole)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(f"{row.where}{column} must be a number, not {written!r}.")
        return value


def _decimal_mark(text: str) -> str | None:
    """Return the decimal mark that a number must be using, or None if it has none or there is doubt."""
    last = max(".,", key=text.rfind)
    return last if last in text and not _GROUPED[last].fullmatch(text) else None


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.casefold())


def _records(text: str, separator: str, first_row: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for number, record in enumerate(reader, first_row):
        if any(cells := [cell.strip() for cell in record]):
            yield number, cells


def write(paths: Sequence[str | os.PathLike[str]], texts: Sequence[str]) -> None:
    """Write each text to its path as UTF-8. If one cannot be written, existing files stay as they were."""
    replace_files([(path, text.encode()) for path, text in zip(paths, texts, strict=True)])
