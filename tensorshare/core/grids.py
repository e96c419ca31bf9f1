"""The first half of reading a table: finding its separator and header, and cutting its text into cells."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from operator import itemgetter

from tensorshare.core.cells import Quantity, folded
from tensorshare.core.errors import InputError

_HEADER_WITHIN = 50  # The header may be in any of the first so many rows, since a title may be above it.
_COMMAND = re.compile(r"(^|\s)(--[a-z]|-o\s)")  # A line with such an option is the command, not its output.
_RULE = re.compile(r"[-=:+|\s]*(---|===)[-=:+|\s]*|```\w*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FIXED = ""  # This separator stands for columns of fixed width, which a row of dashes marks out.
_OPEN_QUOTE = 'a quote (") is not closed, so the rows after it would be lost. Close it or remove it.'

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """The columns that a reader wants. Any other column is ignored.

    Attributes:
        required: The columns that the header must have. "a|b" means either.
        numbers: The columns of numbers, with the kind of each.
        times: The columns of dates and times.
        texts: The other columns.
        keys: The columns that every row of data fills, and that a row of totals may not.
    """

    required: Sequence[str]
    numbers: Mapping[str, Quantity] = field(default_factory=dict)
    times: Sequence[str] = ()
    texts: Sequence[str] = ()
    keys: Sequence[str] = ()

    @cached_property
    def known(self) -> set[str]:
        """The names of all of the columns."""
        required = [name for choices in self.required for name in choices.split("|")]
        return {*required, *self.numbers, *self.times, *self.texts}

    def lacking(self, header: Sequence[str]) -> list[str]:
        """Return the required columns that a header does not have."""
        return [each.split("|")[0] for each in self.required if set(each.split("|")).isdisjoint(header)]


class Grid:
    """The cells of a table, as text. A format with habits of its own overrides the methods that say so.

    Args:
        name: What errors call the file.
        fields: The names of the columns, for use if the file has no header.
        first_row: The number of the text's first row.

    Attributes:
        columns: The cells of each wanted column that the file has.
        row_numbers: Each row's number, as a spreadsheet would show it.
        place: The file's name and the word for a row, with which errors start.
    """

    row_word = "row"

    def __init__(self, name: str, text: str, layout: Layout, fields: Sequence[str], first_row: int) -> None:
        self.name, self.layout, self._first_row = name, layout, first_row
        self.place = f"{name}, {self.row_word}"
        # A log that was rotated while it was written has zero bytes, and joined files have byte-order marks.
        text = _COLOUR.sub("", text.replace("\0", "").replace("\ufeff", ""))
        self._lines = io.StringIO(text, newline="").readlines()
        self.separator, header_at, self.header = self._find_header(self._names(fields))
        self._start(header_at)
        self._read(header_at)

    def _names(self, cells: Sequence[str]) -> list[str]:
        """Return the columns' names from the header's cells. A format may override this."""
        plain = (folded(cell).replace("%", " pct") for cell in cells)
        return [re.sub(r"[\s\-()\[\]#_]+", "_", cell).strip("_") for cell in plain]

    def _score(self, names: list[str]) -> tuple[int, ...]:
        """Rate a row as the header. The first term is 0 if it will do. A format may override this."""
        return -len(self.layout.lacking(names)), len(self.layout.known.intersection(names))

    def _no_header(self, number: int, names: list[str]) -> str:
        """Say what the best candidate for a header lacks. A format may override this."""
        return (
            f"{self.place} {number}: missing column {', '.join(map(repr, self.layout.lacking(names)))}. "
            f"The header needs {', '.join(self.layout.required)}."
        )

    def _start(self, header_at: int) -> None:
        """Prepare to read the rows, now that the header is known. A format may override this."""

    def _fit(self, number: int, cells: list[str]) -> list[str] | None:
        """Mend a row with too many or too few cells, or return None to skip it. A format may override it."""
        if any(cells[len(self.header) :]):
            raise InputError(
                f"{self.place} {number}: {len(cells)} cells under {len(self.header)} columns. "
                f"Put quotes around a value that holds {self.separator!r}."
            )
        return cells + [""] * (len(self.header) - len(cells))

    def _split(self, separator: str) -> Iterator[Record]:
        """Yield every row with its number, and never let a quote swallow rows. A format may override this."""
        reader = csv.reader(self._lines, delimiter=separator, skipinitialspace=True)
        number, line = self._first_row - 1, 0
        try:
            for number, cells in enumerate(reader, self._first_row):
                if reader.line_num > line + 1 and _swallows(self._lines[line : reader.line_num], separator):
                    raise InputError(f"{self.place} {number}: {_OPEN_QUOTE}")
                line = reader.line_num
                yield number, cells
        except csv.Error as error:
            cause = _OPEN_QUOTE if reader.line_num > line + 1 else f"this is not a CSV table: {error}."
            raise InputError(f"{self.place} {number + 1}: {cause}") from error

    def _records(self, separator: str) -> Iterator[Record]:
        for number, record in self._by_width() if separator == _FIXED else self._split(separator):
            cells = [cell.strip() for cell in record]
            first = next(filter(None, cells), None)
            if first and not (first[0] in "-=:`+" and _RULE.fullmatch(" ".join(cells).strip())):
                yield number, cells

    def _by_width(self) -> Iterator[Record]:
        rule = next(
            (line for line in self._lines[:_HEADER_WITHIN] if re.fullmatch(r"-+( +-+)+\s*", line)), ""
        )
        spans = [dashes.span() for dashes in re.finditer("-+", rule)]
        for number, line in enumerate(self._lines if spans else (), self._first_row):
            yield number, [line[start:end] for start, end in spans]

    def _find_header(self, fields: list[str]) -> tuple[str, int, list[str]]:
        """Return the separator, the number of the last row before the data, and the columns' names."""
        top: list[tuple[str, int, list[str]]] = []
        broken = None
        for separator in (*",;\t|", _FIXED):
            try:
                for number, cells in islice(self._records(separator), _HEADER_WITHIN):
                    top.append((separator, number, cells))
            except InputError as error:
                broken = broken or error
        commands = {number for _, number, cells in top if _COMMAND.search(cells[0])}
        if not top:
            raise broken or InputError(f"{self.name} is empty.")
        named = [(mark, number, self._names(cells)) for mark, number, cells in top]
        best = max(named, key=lambda row: self._score([] if row[1] in commands else row[2]))
        if self._score(best[2])[0] == 0 and best[1] not in commands:
            # Nothing separates a single column, so a comma in it that does not end a line is a number's.
            alone = len(best[2]) == 1 and not any(line.rstrip().endswith(",") for line in self._lines)
            return (";", *best[1:]) if alone else best
        if not fields:
            raise broken or InputError(self._no_header(*best[1:]))
        split = [(mark, len(cells)) for mark, n, cells in top if len(cells) > 1 and n not in commands]
        filled = {mark: sum(min(w, len(fields)) for each, w in split if each == mark) for mark in ",;\t|"}
        separator = max(filled, key=lambda mark: (filled[mark], split.count((mark, len(fields)))))
        data = (n for mark, n, cells in top if mark == separator and sum(map(bool, cells)) > 1)
        first = next((n for n in data if n not in commands), self._first_row) if len(fields) > 1 else 0
        return separator, first - 1, fields

    def _read(self, header_at: int) -> None:
        header, known = self.header, self.layout.known
        if twice := [name for name in header if name in known and header.count(name) > 1]:
            raise InputError(f"{self.place} {header_at}: the column {twice[0]!r} is there twice.")
        places = {name: at for at, name in enumerate(header) if name in known}
        # The first column is kept whatever its name, since it may hold the label of a row of totals.
        pick, width, rows = itemgetter(0, *places.values()), len(header), []
        probe = places[max(places, key=self.layout.numbers.__contains__)]  # A number is quickly no name.
        repeats: dict[str, bool] = {}
        self.row_numbers: list[int] = []
        for number, record in self._records(self.separator):
            if number <= header_at or not (
                cells := record if len(record) == width else self._fit(number, record)
            ):
                continue
            if (cell := cells[probe]) and not cell[0].isdecimal():  # Files that are joined repeat the header.
                if cell not in repeats:
                    repeats[cell] = self._names([cell]) == [header[probe]]
                if repeats[cell] and all(self._names([cells[at]]) == [name] for name, at in places.items()):
                    continue
            rows.append(pick(cells))
            self.row_numbers.append(number)
        self._first_cells = [row[0] for row in rows]
        self.columns = {name: [row[at] for row in rows] for at, name in enumerate(places, 1)}
        del self._lines


def _swallows(lines: list[str], separator: str) -> bool:
    """Tell whether a row of several lines comes from a stray quote, and not from a line break in a cell."""
    later = [line for line in lines[1:] if line.strip()]
    # A cell that spreadsheets or people have quoted properly ends just before a separator or a line's end.
    closed = re.sub(rf'" +(?={re.escape(separator)}|\s*$)', '"', "".join(lines))
    try:
        [cells] = csv.reader(
            io.StringIO(closed, newline=""), delimiter=separator, skipinitialspace=True, strict=True
        )
    except (csv.Error, ValueError):
        return bool(later)
    # Two stray quotes can pair up. The lines between them are then whole rows.
    return len(cells) > 2 and all(line.count(separator) >= len(cells) - 1 for line in (lines[0], *later))
