"""`ts.read_trace`, and its readers for the formats that are plain tables."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from tensorshare.core.cells import COUNT, FACTOR, SECONDS, Quantity, Scale
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.core.grids import Layout
from tensorshare.core.sheets import Locale, Row, Sheet
from tensorshare.core.spreadsheets import text_of
from tensorshare.datasets.traces.layout import MOST_S, MOST_STEPS, Arrival, as_frame
from tensorshare.datasets.traces.sacct import read_sacct

FORMATS = ("csv", "gavel", "itp", "sacct")
# Gavel has written three layouts with no header, which differ in their number of fields. These are the
# positions of the job, its steps, its arrival and its workers. The other fields are about how to run the job.
_GAVEL_COLUMNS = {7: (0, 4, 5, 6), 9: (0, 4, 8, 5), 10: (0, 5, 9, 6)}
_WORKERS = Quantity(Scale.SMALL)
_PLAIN = Layout(
    ["arrival_s"],
    {
        "arrival_s": SECONDS,
        "duration_s": SECONDS,
        "steps": COUNT,
        "workers": _WORKERS,
        "max_slowdown": FACTOR,
    },
    texts=("job", "name", "owner", "service"),
    keys=["arrival_s"],
)
_ITP = Layout(
    ("job_id", "submission_time", "duration", "num_gpu"),
    {"submission_time": SECONDS, "duration": SECONDS, "num_gpu": _WORKERS},
    keys=["submission_time"],
)


def read_trace(
    source: Any,
    format: str | None = None,
    *,
    fields: str | Sequence[str] | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read a trace of jobs into the DataFrame that `ts.simulate` takes.

    A CSV trace needs the column `arrival_s`, and either `job` and `steps` or else `duration_s`.

    Args:
        source: A path, an open text file or a DataFrame.
        format: "csv", "gavel", "itp" (Microsoft's) or "sacct" (Slurm's). The default is "sacct" if `fields`
            is given, "gavel" for a `.trace` file, and otherwise "csv".
        fields: What was passed to `sacct --format`, if its output has no header.
        decimal: The decimal mark, "." or ",", for a file whose own numbers leave it open, as 86.400 does.
        dayfirst: Whether 1/5/2026 is in May, for sacct's output if its own dates leave that open.
        encoding: The file's encoding, such as "utf-16" or "cp1252".

    Raises:
        InputError: The source cannot be read, or a row is invalid or ambiguous.

    Example:
        >>> trace = ts.read_trace("jobs.txt", "sacct")
    """
    if format is None:
        is_gavel = isinstance(source, str | os.PathLike) and str(source).lower().endswith(".trace")
        format = "sacct" if fields is not None else "gavel" if is_gavel else "csv"
    if format not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Choose from: {', '.join(FORMATS)}.")
    if fields is not None and format != "sacct":
        raise InputError(f"fields is for sacct output, not for {format!r}.")
    locale = Locale(decimal, dayfirst, encoding)
    name, text = read_text(source, "trace", encoding)
    if format == "sacct":
        return read_sacct(name, text, fields, locale)
    if format == "itp":
        return as_frame(_itp(Sheet(name, text, _ITP, locale)), name)
    if format == "gavel":
        sheet = Sheet(name, _gavel(name, text), _PLAIN, Locale(decimal or "."), first_row=0)
    else:
        sheet = Sheet(name, text, _PLAIN, locale)
    return as_frame(
        _plain(sheet),
        source.attrs.get("origin", "a table") if isinstance(source, pd.DataFrame) else sheet.name,
    )


def read_arrivals(source: Any) -> tuple[list[Arrival], str]:
    """Read a trace, and return its jobs and a description of where they came from."""
    frame = read_trace(source)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [Arrival(**record) for record in records], frame.attrs["origin"]  # type: ignore[arg-type]


def _plain(sheet: Sheet) -> Iterator[Arrival]:
    for row in sheet:
        job, steps = row.text("job") or None, _whole_number(sheet, row, "steps")
        duration_s = _seconds(sheet, row, "duration_s", needed=False)
        if duration_s is None and not (job and steps):
            raise InputError(f"{row.where}a job needs its length: the columns job and steps, or duration_s.")
        limit = (
            math.inf if row.text("max_slowdown").casefold() == "inf" else sheet.number(row, "max_slowdown")
        )
        if limit is not None and limit < 1:
            raise InputError(f"{row.where}max_slowdown must be at least 1, not {limit:g}.")
        workers = _whole_number(sheet, row, "workers") or 1
        arrival_s = _seconds(sheet, row, "arrival_s") or 0.0
        yield Arrival(
            arrival_s,
            job,
            steps,
            duration_s,
            workers,
            row.text("name") or None,
            limit,
            row.text("owner") or None,
            row.truth("service") if "service" in row.cells else None,
        )


def _itp(sheet: Sheet) -> Iterator[Arrival]:
    for row in sheet:
        row.needed("num_gpu")
        yield Arrival(
            _seconds(sheet, row, "submission_time") or 0.0,
            duration_s=_seconds(sheet, row, "duration"),
            workers=_whole_number(sheet, row, "num_gpu") or 1,
            name=row.text("job_id") or None,
        )


def _gavel(name: str, text: str) -> str:
    """Convert a Gavel trace to CSV text in which each job keeps its row."""
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = line.strip().split("\t")
        if line.strip() and len(cells) not in _GAVEL_COLUMNS:
            raise InputError(
                f"{name}, row {number}: a Gavel trace has 7, 9 or 10 fields between tabs, not {len(cells)}."
            )
        rows.append([cells[at] for at in _GAVEL_COLUMNS.get(len(cells), ())])
    return text_of(("job", "steps", "arrival_s", "workers"), rows)


def _seconds(sheet: Sheet, row: Row, column: str, needed: bool = True) -> float | None:
    value = sheet.number(row, column)
    if (needed or value is not None) and not (value is not None and 0 <= value <= MOST_S):
        raise InputError(
            f"{row.where}{column} must be seconds from 0 to {MOST_S:.0e}, not {row.text(column)!r}."
        )
    return value


def _whole_number(sheet: Sheet, row: Row, column: str) -> int | None:
    value = sheet.number(row, column)
    if value is not None and (not 1 <= value <= MOST_STEPS or value % 1):
        raise InputError(
            f"{row.where}{column} must be a whole number from 1 to {MOST_STEPS:.0e}, not {value:g}."
        )
    return None if value is None else int(value)
