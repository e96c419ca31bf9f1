"""The first half of reading a table: finding its separator and header, and cutting its text into cells.

`csv.Sniffer`, which pandas uses too, finds no separator in a single column under a title, and knows nothing
of the header's row. So each separator is tried, and the one that gives the best header wins. The csv module
cuts the cells, but like pandas it lets a stray quote swallow rows in silence, so that is checked here.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from tensorshare.core.errors import InputError

_HEADER_WITHIN = 50  # The header may be in any of the first so many rows, since a title may be above it.
_COMMAND = re.compile(r"(^|\s)(--[a-z]|-o\s)")  # A line with such an option is the command, not its output.
_RULE = re.compile(r"[-=:+|\s]*(---|===)[-=:+|\s]*|```\w*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SEPARATORS = ",;\t|"
FIXED = ""  # This separator stands for columns of fixed width, which a row of dashes marks out.
_OPEN_QUOTE = 'a quote (") is not closed, so the rows after it would be lost. Close it or remove it.'

Record = tuple[int, list[str]]  # It holds a row's number, as a spreadsheet would show it, and its cells.


class Grid(NamedTuple):
    """A table's cells, as text.

    Attributes:
        name: What errors call the file.
        place: That name and the word for a row, with which an error about a row starts.
        header_place: What errors call the header.
        rows: The rows under the header, without the blank ones. They can be read once.
    """

    name: str
    place: str
    separator: str
    header: list[str]
    header_place: str
    rows: Iterable[Record]

    @property
    def width(self) -> int:
        """The number of columns up to the last one with a name, since a line may end in a separator."""
        return max((at for at, cell in enumerate(self.header, 1) if cell), default=0)


def _by_csv(place: str, lines: list[str], separator: str) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = line = 0
    try:
        for number, cells in enumerate(reader, 1):
            if reader.line_num > line + 1 and _swallows(lines[line : reader.line_num], separator):
                raise InputError(f"{place} {number}: {_OPEN_QUOTE}")
            line = reader.line_num
            yield number, cells
    except csv.Error as error:
        cause = _OPEN_QUOTE if reader.line_num > line + 1 else f"this is not a CSV table: {error}."
        raise InputError(f"{place} {number + 1}: {cause}") from error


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


def split(
    name: str,
    text: str,
    rate: Callable[[list[str]], tuple[int, ...]],
    fields: Sequence[str] = (),
    *,
    row_word: str = "row",
    cut: Callable[[str, list[str], str], Iterator[Record]] = _by_csv,
) -> Grid:
    """Cut a text into a grid. If no row will do as the header, the header is `fields`, or else the best row.

    Args:
        rate: A function that rates a row as the header. Its first term is 0 if the row will do.
        fields: The names of the columns, for a text with no header.
        cut: The function that cuts lines into rows, given the grid's `place`, the lines and a separator.
    """
    # A log that was rotated while it was written has zero bytes, and joined files have byte-order marks.
    text = _COLOUR.sub("", text.replace("\0", "").replace("\ufeff", ""))
    lines, place = io.StringIO(text, newline="").readlines(), f"{name}, {row_word}"

    def rows(separator: str) -> Iterator[Record]:
        return _filled(_by_width(lines) if separator == FIXED else cut(place, lines, separator))

    top, broken = list[tuple[str, int, list[str]]](), None
    for separator in (*_SEPARATORS, FIXED):
        try:
            for number, cells in islice(rows(separator), _HEADER_WITHIN):
                if not _COMMAND.search(cells[0]):
                    top.append((separator, number, cells))
        except InputError as error:
            broken = broken or error
    if not top:
        raise broken or InputError(f"{name} is empty.")
    separator, header_at, header = max(top, key=lambda row: rate(row[2]))
    header_place = f"{place} {header_at}"
    if rate(header)[0] == 0:
        # Nothing separates a single column, so a comma in it that does not end a line is a number's.
        if len(header) == 1 and not any(line.rstrip().endswith(",") for line in lines):
            separator = ";"
    elif fields:
        (separator, header_at), header, header_place = _headless(top, len(fields)), list(fields), "fields"
    elif broken:
        raise broken
    below = (row for row in rows(separator) if row[0] > header_at)
    return Grid(name, place, separator, header, header_place, below)


def _headless(top: Sequence[tuple[str, int, list[str]]], width: int) -> tuple[str, int]:
    """Return the separator that best fills so many columns, and the number of the row above the data."""

    def filling(separator: str) -> tuple[int, int]:
        widths = [len(cells) for each, _, cells in top if each == separator and len(cells) > 1]
        return sum(min(each, width) for each in widths), widths.count(width)

    separator = max(_SEPARATORS, key=filling)
    data = (n for each, n, cells in top if each == separator and sum(map(bool, cells)) >= min(2, width))
    return separator, next(data, 1) - 1


def _filled(records: Iterable[Record]) -> Iterator[Record]:
    """Strip the cells, and leave out blank rows and ruled lines."""
    for number, record in records:
        cells = [cell.strip() for cell in record]
        first = next(filter(None, cells), None)
        if first and not (first[0] in "-=:`+" and _RULE.fullmatch(" ".join(cells).strip())):
            yield number, cells


def _by_width(lines: list[str]) -> Iterator[Record]:
    rule = next((line for line in lines[:_HEADER_WITHIN] if re.fullmatch(r"-+( +-+)+\s*", line)), "")
    spans = [dashes.span() for dashes in re.finditer("-+", rule)]
    for number, line in enumerate(lines if spans else (), 1):
        yield number, [line[start:end] for start, end in spans]
