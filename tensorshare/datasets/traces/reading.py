"""`ts.read_trace`, and its readers for the formats that are plain tables."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.datasets.traces.layout import Arrival, as_frame
from tensorshare.datasets.traces.sacct import read_sacct
from tensorshare.sheets.cells import FACTOR, SECONDS, Quantity, Scale
from tensorshare.sheets.grid import Record, split
from tensorshare.sheets.sheet import Layout, Locale, Row, Sheet

FORMATS = ("csv", "gavel", "itp", "sacct")
_GAVEL_FIELDS = ("job", "steps", "arrival_s", "workers")
# Gavel has written three layouts with no header. These are the positions of those fields, by a line's length.
_GAVEL_COLUMNS = {7: (0, 4, 5, 6), 9: (0, 4, 8, 5), 10: (0, 5, 9, 6)}
_STEPS = Quantity("a whole number from 1 to 1e+11", lambda n: 1 <= n <= 1e11 and not n % 1, Scale.WHOLE)
_WORKERS = _STEPS._replace(scale=Scale.SMALL)
_LIMIT = FACTOR._replace(wanted="at least 1", accepts=lambda limit: limit >= 1)
_PLAIN = Layout(
    ["arrival_s"],
    {
        "arrival_s": SECONDS,
        "duration_s": SECONDS,
        "steps": _STEPS,
        "workers": _WORKERS,
        "max_slowdown": _LIMIT,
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
    locale = Locale(decimal, dayfirst, intervals_only=True)
    name, text = read_text(source, "trace", encoding)
    if format == "sacct":
        return read_sacct(name, text, fields, locale)
    if format == "itp":
        return as_frame(map(_itp_job, Sheet(split(name, text, _ITP.rate), _ITP, locale)), name)
    if format == "gavel":
        sheet = Sheet(
            split(name, text, _PLAIN.rate, _GAVEL_FIELDS, cut=_gavel_rows), _PLAIN, Locale(decimal or ".")
        )
    else:
        sheet = Sheet(split(name, text, _PLAIN.rate), _PLAIN, locale)
    origin = source.attrs.get("origin", "a table") if isinstance(source, pd.DataFrame) else name
    return as_frame(map(_plain_job, sheet), origin)


def read_arrivals(source: Any) -> tuple[list[Arrival], str]:
    """Read a trace, and return its jobs and a description of where they came from."""
    frame = read_trace(source)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [Arrival(**record) for record in records], frame.attrs["origin"]  # type: ignore[arg-type]


def _plain_job(row: Row) -> Arrival:
    job, steps, duration_s = row.text("job") or None, row.optional("steps"), row.optional("duration_s")
    if duration_s is None and not (job and steps):
        raise InputError(f"{row.where}a job needs its length: the columns job and steps, or duration_s.")
    return Arrival(
        row.number("arrival_s"),
        job,
        int(steps) if steps else None,
        duration_s,
        int(row.optional("workers") or 1),
        row.text("name") or None,
        row.optional("max_slowdown"),
        row.text("owner") or None,
        row.truth("service"),
    )


def _itp_job(row: Row) -> Arrival:
    return Arrival(
        row.number("submission_time"),
        duration_s=row.number("duration"),
        workers=int(row.number("num_gpu")),
        name=row.text("job_id") or None,
    )


def _gavel_rows(place: str, lines: list[str], separator: str) -> Iterator[Record]:
    """Yield the `_GAVEL_FIELDS` of each line. They are between tabs, whatever else a job's command holds."""
    for number, line in enumerate(lines, 1):
        cells = line.strip().split("\t")
        if any(cells) and len(cells) not in _GAVEL_COLUMNS:
            raise InputError(
                f"{place} {number}: a Gavel trace has 7, 9 or 10 fields between tabs, not {len(cells)}."
            )
        yield number, [cells[at] for at in _GAVEL_COLUMNS.get(len(cells), ())]
