"""A reader of the jobs that held a GPU, from Slurm's `sacct --parsable2` or its fixed-width output."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

import pandas as pd

from tensorshare.core.errors import InputError
from tensorshare.datasets.traces.layout import Arrival, as_frame
from tensorshare.sheets.cells import SECONDS, Quantity, Scale
from tensorshare.sheets.grid import FIXED, Grid, Record, split
from tensorshare.sheets.sheet import Layout, Locale, Row, Sheet
from tensorshare.sheets.times import UNIX_ZERO, time_of_day, times_of

COMMAND = "sacct --allocations --parsable2 --format=JobID,JobName,State,Submit,ElapsedRaw,AllocTRES"
_LAYOUT = Layout(
    ("jobid|jobidraw", "submit", "elapsedraw|elapsed|end", "alloctres|allocgres"),
    {"elapsedraw": Quantity("whole seconds", lambda s: s >= 0 and s % 1 == 0, Scale.WHOLE, SECONDS.units)},
    times=("submit", "start", "end"),
    texts=("jobname", "state"),
    keys=["submit"],
    name_of=lambda cell: re.sub(r"%.*|[\W_]", "", cell).casefold(),  # `JobName%40` asks for a width.
    repeats=True,
    header_advice=f"If there is no header, give fields=. This gives all that is needed: {COMMAND}",
)
_GPUS = re.compile(r"(?:^|,)\s*(?:gres/)?gpu(:[^=,]+)?[=:](\d+)(?=,|$)", re.IGNORECASE)
_ELAPSED = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s'\u2019]\d{3})+([.,]0+)?")
_ROUNDED = re.compile(r"\d[.,]?\d*E\+?\d+", re.IGNORECASE)
_RUNS_AGAIN = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")  # A row of the same job may follow these.

_Times = dict[str, list[datetime | None]]  # It holds each row's time, by the name of its column.


def read_sacct(name: str, text: str, fields: str | Sequence[str] | None, locale: Locale) -> pd.DataFrame:
    """Convert sacct's output to a trace, in order of arrival and timed from the first job's submission.

    Job steps and jobs that held no GPU are left out. A running job counts for as long as it has run.

    Args:
        name: The source's name, for errors and for the trace's origin.
        fields: What was passed to `sacct --format`, or None if `text` has a header.
    """
    given = re.split(r"[,|\s]+", fields.rpartition("=")[2].strip()) if isinstance(fields, str) else fields
    grid = split(name, text, _LAYOUT.rate, list(map(str, given or ())), cut=_by_line)
    sheet = Sheet(grid._replace(rows=_mended(grid)), _LAYOUT, locale)
    needed = ["submit"] if "elapsedraw" in sheet.columns else _LAYOUT.times
    times = {column: times_of(sheet, column) for column in needed if column in sheet.columns}
    jobs, tally = dict[object, Arrival](), Counter[str]()
    for job_id, row in _jobs(sheet, grid.separator):
        gpus = _gpus(row)
        duration_s = gpus and _duration_s(row, times)
        if not duration_s:
            tally["left out, having held no GPU"] += 1
            continue
        if row.text("state").upper() == "RUNNING":
            tally["still running, so cut short"] += 1
        submit_s = _time_s(row, "submit", times)
        label = f"{job_id} {row.text('jobname')}".strip()
        # Exports that overlap list a job twice, and the later row knows more.
        once = _ROUNDED.fullmatch(job_id) or row.text("state").upper().startswith(_RUNS_AGAIN)
        if (key := row.at if once else (label, submit_s)) in jobs:
            tally["listed twice, and counted once"] += 1
        jobs[key] = Arrival(submit_s, duration_s=duration_s, workers=gpus, name=label)
    first_s = min((job.arrival_s for job in jobs.values()), default=0.0)
    notes = "; ".join(f"{count:,} jobs {what}" for what, count in tally.items())
    ordered = sorted(
        (job._replace(arrival_s=job.arrival_s - first_s) for job in jobs.values()), key=lambda job: job[0]
    )
    return as_frame(ordered, f"{name} ({notes})" if notes else name)


def _by_line(place: str, lines: list[str], separator: str) -> Iterator[Record]:
    """Make a row of each line. Between bars a quote is plain text, unless a spreadsheet quoted the cells."""
    quoted = separator != "|" or any(line.startswith('"') for line in lines[:50])
    for number, line in enumerate(lines, 1):
        try:
            reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
            yield number, next(reader) if quoted and '"' in line else line.split(separator)
        except csv.Error as error:
            raise InputError(f"{place} {number}: this is not sacct's output: {error}.") from error


def _mended(grid: Grid) -> Iterator[Record]:
    """Yield the rows with a cell for each field, and leave out prompts and messages."""
    names, width = list(map(_LAYOUT.name_of, grid.header)), grid.width
    for number, cells in grid.rows:
        while len(cells) > width and not cells[-1]:  # `--parsable` ends each line with a bar.
            cells.pop()
        if sum(map(bool, cells)) == 1 and not cells[0][:1].isdecimal():
            continue
        extra = len(cells) - width
        if extra > 0 and grid.separator == "," and re.search(r",\w+=", ",".join(cells)):
            raise InputError(f"{grid.place} {number}: the commas in AllocTRES are not quoted. Use: {COMMAND}")
        if extra > 0 and "jobname" in names:  # A job's name may hold the separator.
            at = names.index("jobname")
            cells[at : at + extra + 1] = [grid.separator.join(cells[at : at + extra + 1])]
        if len(cells) != width:
            raise InputError(f"{grid.place} {number}: {len(cells)} fields, where {width} are named.")
        yield number, cells


def _jobs(sheet: Sheet, separator: str) -> Iterator[tuple[str, Row]]:
    """Yield the id and the row of each job, and none of the jobs' steps.

    A spreadsheet takes ids for numbers. It may write job 1001 as 1001.0 or 1,001, and its step 1001.0 as
    1001. So a row with such an id is a step only if its job has been seen.
    """
    ids = sheet.columns.get("jobid") or sheet.columns.get("jobidraw", [])
    as_printed = separator in ("|", FIXED) and any(map(str.isdecimal, ids))
    seen: dict[str, Row] = {}
    for row in sheet:
        job_id = row.text("jobid") or row.needed("jobidraw" if "jobidraw" in sheet.columns else "jobid")
        job, _, step = job_id.replace(",", ".").partition(".")
        if _ROUNDED.fullmatch(job_id):  # Many jobs can share an id such as 1.88E+06.
            job = job_id
        elif as_printed and step:
            continue
        elif not as_printed:
            if (grouped := _THOUSANDS.fullmatch(job_id)) and job not in seen:
                job, step = re.sub(r"\D", "", job_id.removesuffix(grouped[2] or "")), ""
            if step.strip("0") or (job in seen and _is_step(row, seen[job])):
                continue
        seen[job] = row
        yield job, row
    if len(sheet) and not seen:
        raise InputError(f"{sheet.name} has only steps of jobs, such as {ids[0]!r}. Use: {COMMAND}")


def _is_step(row: Row, job: Row) -> bool:
    """Tell whether a row with the number of an earlier job is its step 0, and not another run of it."""
    if any(row.text(column) != job.text(column) for column in ("jobid", "jobidraw")):
        return True
    if "billing=" in job.text("alloctres").casefold():  # Slurm bills jobs, and not their numbered steps.
        return "billing=" not in row.text("alloctres").casefold()
    return not job.text("state").upper().startswith(_RUNS_AGAIN)


def _gpus(row: Row) -> int:
    resources = row.text("alloctres") or row.text("allocgres")
    if resources.endswith("+"):
        raise InputError(f"{row.where}sacct has cut {resources!r} short. Use: {COMMAND}")
    counts = _GPUS.findall(resources)
    # `gres/gpu=1` is the total, and `gres/gpu:a100=1` is the same GPU again.
    return sum(int(count) for kind, count in counts if not kind) or sum(int(count) for _, count in counts)


def _duration_s(row: Row, times: _Times) -> float:
    if "elapsedraw" in row.sheet.columns:
        return row.number("elapsedraw")
    if elapsed := _ELAPSED.fullmatch(row.text("elapsed")):
        return float(
            sum(int(n or 0) * unit for n, unit in zip(elapsed.groups(), (86400, 3600, 60, 1), strict=True))
        )
    # A spreadsheet shows 00:01:40 as 12:01:40 AM.
    if (clock := time_of_day(row.text("elapsed"))) is not None:
        return clock.total_seconds()
    if "start" not in times or "end" not in times:
        raise InputError(
            f"{row.where}the job's length cannot be read. It takes ElapsedRaw, Elapsed, or Start and End."
        )
    if row.text("end").casefold() == "unknown":
        raise InputError(f"{row.where}the job has not ended, so its length needs the field ElapsedRaw.")
    return max(0.0, _time_s(row, "end", times) - _time_s(row, "start", times))


def _time_s(row: Row, column: str, times: _Times) -> float:
    if time := times[column][row.at]:
        return (time - UNIX_ZERO).total_seconds()
    if row.text(column).isdecimal():
        return float(row.text(column))
    raise InputError(f"{row.where}{column} is {row.text(column)!r}, not a time such as 2025-09-12T14:06:12.")
