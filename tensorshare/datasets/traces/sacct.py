"""A reader of the jobs that held a GPU, from Slurm's `sacct --parsable2` or its fixed-width output."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

import pandas as pd

from tensorshare.core.errors import InputError
from tensorshare.datasets.tables.sheets import Row
from tensorshare.datasets.traces.layout import Arrival, as_frame

COMMAND = "sacct --allocations --parsable2 --format=JobID,JobName,State,Submit,ElapsedRaw,AllocTRES"
_NEEDED = (("jobid", "jobidraw"), ("submit",), ("elapsedraw", "elapsed", "end"), ("alloctres", "allocgres"))
_HEADER = re.compile(r"\bJobID(Raw)?\b", re.IGNORECASE)
_GPUS = re.compile(r"(?:^|,)(?:gres/)?gpu(:[^=,]+)?[=:](\d+)(?=,|$)")
_ELAPSED = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def read_sacct(name: str, text: str, fields: str | Sequence[str] | None) -> pd.DataFrame:
    """Convert sacct's output to a trace, in order of arrival and timed from the first job's submission.

    Job steps and jobs that held no GPU are left out. A running job counts for as long as it has run.

    Args:
        name: The source's name, for errors and for the trace's origin.
        fields: What was passed to `sacct --format`, or None if `text` has a header.
    """
    jobs, tally = [], Counter[str]()
    for row in _rows(name, text, fields):
        job_id = row.text("jobid") or row.needed("jobidraw")
        if "." in job_id:  # This row is a step of a job.
            continue
        gpus = _gpus(row)
        duration_s = gpus and _duration_s(row)
        if not duration_s:
            tally["left out, having held no GPU"] += 1
            continue
        if row.text("state").upper() == "RUNNING":
            tally["still running, so cut short"] += 1
        label = f"{job_id} {row.text('jobname')}".strip()
        jobs.append(Arrival(_time(row, "submit"), duration_s=duration_s, workers=gpus, name=label))
    first_s = min((job.arrival_s for job in jobs), default=0.0)
    notes = "; ".join(f"{count:,} jobs {what}" for what, count in tally.items())
    ordered = sorted(
        (job._replace(arrival_s=job.arrival_s - first_s) for job in jobs), key=lambda job: job[0]
    )
    return as_frame(ordered, f"{name} ({notes})" if notes else name)


def _records(text: str, headed: bool) -> list[tuple[int, list[str]]]:
    """Split the text into numbered rows of cells, starting at the header if there is one.

    The header also shows which separator was chosen. The default is a bar.
    """
    lines, separator = list(enumerate(text.splitlines(), 1)), "|"
    at = next((at for at, (_, line) in enumerate(lines[:50]) if headed and _HEADER.search(line)), None)
    if at is not None:
        lines = lines[at:]
        separator = max("|,;\t", key=lines[0][1].count)
    rule = next((line for _, line in lines[1:2] if re.fullmatch(r"-[- ]+", line)), "")
    spans = [dashes.span() for dashes in re.finditer("-+", rule)]
    # sacct itself quotes nothing, so a quote in a job's name is just that. A spreadsheet does quote.
    quoting: Literal[0, 3] = (
        csv.QUOTE_NONE if separator == "|" and not text.startswith('"') else csv.QUOTE_MINIMAL
    )

    def cells(line: str) -> list[str]:
        return [line[a:b] for a, b in spans] or next(csv.reader([line], delimiter=separator, quoting=quoting))

    return [
        (number, [cell.strip() for cell in cells(line)]) for number, line in lines if re.search(r"\w", line)
    ]


def _rows(name: str, text: str, fields: str | Sequence[str] | None) -> Iterator[Row]:
    records = _records(text, headed=fields is None)
    given = re.split(r"[,|\s]+", fields.strip()) if isinstance(fields, str) else fields
    header = [
        str(field).partition("%")[0].casefold() for field in given or (records[0][1] if records else ())
    ]
    header = header if header[-1:] != [""] else header[:-1]  # `--parsable` ends each line with a bar.
    if missing := [choices[0] for choices in _NEEDED if not set(choices) & set(header)]:
        where = "fields lacks" if given else f"{name}, row 1: the header lacks"
        hint = "" if given else " If there is no header, give fields=."
        raise InputError(f"{where} {', '.join(missing)}.{hint} This gives all that is needed: {COMMAND}")
    for number, cells in records:
        if [cell.casefold() for cell in cells[: len(header)]] == header:
            continue
        if len(cells) > len(header) and not cells[-1]:
            cells.pop()
        if (extra := len(cells) - len(header)) > 0 and "jobname" in header:  # A job's name may hold bars.
            at = header.index("jobname")
            cells[at : at + extra + 1] = ["|".join(cells[at : at + extra + 1])]
        if len(cells) != len(header):
            raise InputError(f"{name}, row {number}: {len(cells)} fields, where {len(header)} are named.")
        yield Row(name, number, dict(zip(header, cells, strict=True)))


def _gpus(row: Row) -> int:
    resources = row.text("alloctres") or row.text("allocgres")
    if resources.endswith("+"):
        raise InputError(f"{row.where}sacct has cut {resources!r} short. Use: {COMMAND}")
    counts = _GPUS.findall(resources)
    # `gres/gpu=1` is the total, and `gres/gpu:a100=1` is the same GPU again.
    return sum(int(count) for kind, count in counts if not kind) or sum(int(count) for _, count in counts)


def _duration_s(row: Row) -> float:
    if "elapsedraw" in row.cells:
        if not re.fullmatch(r"\d+(\.0|\.\d+[eE]\+?\d+)?", seconds := row.text("elapsedraw")):
            raise InputError(f"{row.where}ElapsedRaw must be whole seconds, not {seconds!r}.")
        return float(seconds)
    if elapsed := _ELAPSED.fullmatch(row.text("elapsed")):
        return float(
            sum(int(n or 0) * unit for n, unit in zip(elapsed.groups(), (86400, 3600, 60, 1), strict=True))
        )
    if "start" not in row.cells or "end" not in row.cells:
        raise InputError(
            f"{row.where}the job's length cannot be read. It takes ElapsedRaw, Elapsed, or Start and End."
        )
    if row.text("end") == "Unknown":
        raise InputError(f"{row.where}the job has not ended, so its length needs the field ElapsedRaw.")
    return max(0.0, _time(row, "end") - _time(row, "start"))


def _time(row: Row, column: str) -> float:
    text = row.text(column)
    try:
        if text.isdecimal():
            return float(text)
        time = datetime.fromisoformat(text)
    except ValueError as error:
        raise InputError(
            f"{row.where}{column} is {text!r}, not a time such as 2025-09-12T14:06:12."
        ) from error
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
