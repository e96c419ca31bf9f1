"""A reader of the jobs that held a GPU, from Slurm's `sacct --parsable2` or its fixed-width output."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

import pandas as pd

from tensorshare.core.cells import SECONDS, Quantity, Scale, time_of_day
from tensorshare.core.errors import InputError
from tensorshare.core.grids import Layout, Record
from tensorshare.core.sheets import Locale, Row, Sheet
from tensorshare.datasets.traces.layout import Arrival, as_frame

COMMAND = "sacct --allocations --parsable2 --format=JobID,JobName,State,Submit,ElapsedRaw,AllocTRES"
_LAYOUT = Layout(
    ("jobid|jobidraw", "submit", "elapsedraw|elapsed|end", "alloctres|allocgres"),
    {"elapsedraw": Quantity(Scale.WHOLE, SECONDS.units)},
    times=("submit", "start", "end"),
    texts=("jobname", "state"),
    keys=["submit"],
)
_GPUS = re.compile(r"(?:^|,)\s*(?:gres/)?gpu(:[^=,]+)?[=:](\d+)(?=,|$)", re.IGNORECASE)
_ELAPSED = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s'\u2019]\d{3})+([.,]0+)?")
_ROUNDED = re.compile(r"\d[.,]?\d*E\+?\d+", re.IGNORECASE)
_RUNS_AGAIN = ("REQUEUED", "PREEMPTED", "NODE_FAIL", "RESIZING")  # A row of the same job may follow these.
_UNIX_ZERO = datetime(1970, 1, 1)


class _Accounting(Sheet):
    """The table that sacct prints, which has one row on each line and quotes nothing."""

    def _names(self, cells: Sequence[str]) -> list[str]:
        return [re.sub(r"%.*|[\W_]", "", cell).casefold() for cell in cells]

    def _no_header(self, number: int, names: list[str]) -> str:
        return (
            f"{self.place} {number}: the header lacks {', '.join(self.layout.lacking(names))}. "
            f"If there is no header, give fields=. This gives all that is needed: {COMMAND}"
        )

    def _start(self, header_at: int) -> None:
        if missing := self.layout.lacking(self.header):
            raise InputError(f"fields lacks {', '.join(missing)}. This gives all that is needed: {COMMAND}")
        while not self.header[-1]:  # `--parsable` ends each line with a bar.
            self.header.pop()
        self.header = [name * (name not in self.header[:at]) for at, name in enumerate(self.header)]

    def _split(self, separator: str) -> Iterator[Record]:
        # Between bars, a quote in a job's name is just that, unless a spreadsheet has quoted the header too.
        quoted = separator != "|" or any(line.startswith('"') for line in self._lines[:50])
        for number, line in enumerate(self._lines, 1):
            try:
                reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
                yield number, next(reader) if quoted and '"' in line else line.split(separator)
            except csv.Error as error:
                raise InputError(f"{self.place} {number}: this is not sacct's output: {error}.") from error

    def _fit(self, number: int, cells: list[str]) -> list[str] | None:
        width = len(self.header)
        while len(cells) > width and not cells[-1]:
            cells.pop()
        if sum(map(bool, cells)) == 1 and not cells[0][:1].isdecimal():  # This is a prompt or a message.
            return None
        if (
            (extra := len(cells) - width) > 0
            and self.separator == ","
            and re.search(r",\w+=", ",".join(cells))
        ):
            raise InputError(f"{self.place} {number}: the commas in AllocTRES are not quoted. Use: {COMMAND}")
        if extra > 0 and "jobname" in self.header:  # A job's name may hold the separator.
            at = self.header.index("jobname")
            cells[at : at + extra + 1] = [self.separator.join(cells[at : at + extra + 1])]
        if len(cells) != width:
            raise InputError(f"{self.place} {number}: {len(cells)} fields, where {width} are named.")
        return cells


def read_sacct(name: str, text: str, fields: str | Sequence[str] | None, locale: Locale) -> pd.DataFrame:
    """Convert sacct's output to a trace, in order of arrival and timed from the first job's submission.

    Job steps and jobs that held no GPU are left out. A running job counts for as long as it has run.

    Args:
        name: The source's name, for errors and for the trace's origin.
        fields: What was passed to `sacct --format`, or None if `text` has a header.
    """
    given = re.split(r"[,|\s]+", fields.rpartition("=")[2].strip()) if isinstance(fields, str) else fields
    sheet = _Accounting(name, text, _LAYOUT, locale, list(map(str, given or ())))
    needed = ["submit"] if "elapsedraw" in sheet.columns else _LAYOUT.times
    times = {column: sheet.times(column, intervals_only=True) for column in needed if column in sheet.columns}
    jobs, tally = dict[object, Arrival](), Counter[str]()
    for at, job_id, row in _jobs(sheet):
        own = {column: cells[at] for column, cells in times.items()}
        gpus = _gpus(row)
        duration_s = gpus and _duration_s(sheet, row, own)
        if not duration_s:
            tally["left out, having held no GPU"] += 1
            continue
        if row.text("state").upper() == "RUNNING":
            tally["still running, so cut short"] += 1
        submit_s = _time_s(row, "submit", own)
        label = f"{job_id} {row.text('jobname')}".strip()
        # Exports that overlap list a job twice, and the later row knows more.
        once = _ROUNDED.fullmatch(job_id) or row.text("state").upper().startswith(_RUNS_AGAIN)
        if (key := at if once else (label, submit_s)) in jobs:
            tally["listed twice, and counted once"] += 1
        jobs[key] = Arrival(submit_s, duration_s=duration_s, workers=gpus, name=label)
    first_s = min((job.arrival_s for job in jobs.values()), default=0.0)
    notes = "; ".join(f"{count:,} jobs {what}" for what, count in tally.items())
    ordered = sorted(
        (job._replace(arrival_s=job.arrival_s - first_s) for job in jobs.values()), key=lambda job: job[0]
    )
    return as_frame(ordered, f"{name} ({notes})" if notes else name)


def _jobs(sheet: Sheet) -> Iterator[tuple[int, str, Row]]:
    """Yield the position, the id and the row of each job, and none of the jobs' steps.

    A spreadsheet takes ids for numbers. It may write job 1001 as 1001.0 or 1,001, and its step 1001.0 as
    1001. So a row with such an id is a step only if its job has been seen.
    """
    ids = sheet.columns.get("jobid") or sheet.columns.get("jobidraw", [])
    as_printed = sheet.separator in ("|", "") and any(map(str.isdecimal, ids))
    seen: dict[str, Row] = {}
    for at, row in enumerate(sheet):
        job_id = row.text("jobid") or row.needed("jobidraw" if "jobidraw" in row.cells else "jobid")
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
        yield at, job, row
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


def _duration_s(sheet: Sheet, row: Row, times: dict[str, datetime | None]) -> float:
    if "elapsedraw" in row.cells:
        seconds = sheet.number(row, "elapsedraw")
        if seconds is None or seconds < 0 or seconds % 1:
            raise InputError(f"{row.where}ElapsedRaw must be whole seconds, not {row.text('elapsedraw')!r}.")
        return seconds
    if elapsed := _ELAPSED.fullmatch(row.text("elapsed")):
        return float(
            sum(int(n or 0) * unit for n, unit in zip(elapsed.groups(), (86400, 3600, 60, 1), strict=True))
        )
    if (
        clock := time_of_day(row.text("elapsed"))
    ) is not None:  # A spreadsheet shows 00:01:40 as 12:01:40 AM.
        return clock.total_seconds()
    if "start" not in row.cells or "end" not in row.cells:
        raise InputError(
            f"{row.where}the job's length cannot be read. It takes ElapsedRaw, Elapsed, or Start and End."
        )
    if row.text("end").casefold() == "unknown":
        raise InputError(f"{row.where}the job has not ended, so its length needs the field ElapsedRaw.")
    return max(0.0, _time_s(row, "end", times) - _time_s(row, "start", times))


def _time_s(row: Row, column: str, times: dict[str, datetime | None]) -> float:
    if time := times[column]:
        return (time - _UNIX_ZERO).total_seconds()
    if row.text(column).isdecimal():
        return float(row.text(column))
    raise InputError(f"{row.where}{column} is {row.text(column)!r}, not a time such as 2025-09-12T14:06:12.")
