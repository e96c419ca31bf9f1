"""Reads what a run's jobs have produced: logs, return values, metrics and output folders."""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorshare.api.handle import POLL_S, RunHandle
from tensorshare.api.metrics import JobMetrics
from tensorshare.api.results.job_results import JobResults
from tensorshare.api.results.outcomes import outcome
from tensorshare.core.arguments import as_list
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_log
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job
from tensorshare.core.records import ENDED
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import JobRow

if TYPE_CHECKING:
    import pandas

# A metric with one of these words in its name needs no `mode`.
_MODES = dict.fromkeys("loss error err perplexity ppl mse rmse mae nll wer cer fid".split(), "min")  # noqa: SIM905
_MODES |= dict.fromkeys("accuracy acc auc auroc f1 recall precision reward bleu iou".split(), "max")  # noqa: SIM905
_READING = threading.Lock()  # A panel reads metrics from a thread of its own.


def result(run: RunHandle, job: str | Job | None, timeout: float | None) -> Any:
    """Wait for a job that runs a function, and return its value or raise its exception."""
    if job is None:
        if len(rows := run.rows()) != 1:
            raise InputError(f"This run has {len(rows):,} jobs. Give the name of one.")
        job = rows[0].name
    name = job.name if isinstance(job, Job) else job
    if not is_call(run.store.described(run.job(name).id)[0].cmd):
        raise InputError(f"Job {name!r} is a command, so it returns nothing. See run.results().")
    run.wait_until(lambda _: run.job(name).status.state in ENDED, timeout)
    return outcome(run.store.folder, run.job(name))


def follow(run: RunHandle, name: str, lines: int) -> Iterator[str]:
    """Yield the last `lines` of a job's log, and then the rest as it comes, until this attempt ends."""
    job = run.job(name).id
    log = JobFolder.of(run.store.folder, job).log
    while job in run.open_ids() and not log.exists():
        time.sleep(POLL_S)
    if log.exists():
        with log.open(encoding="utf-8", errors="replace", newline="") as file:
            size = file.seek(0, os.SEEK_END)
            tail = read_log(log, lines, until=size)
            whole = tail and os.pread(file.fileno(), 1, size - 1) == b"\n"
            yield tail + "\n" * bool(whole)
            while True:
                still_open = job in run.open_ids()
                yield from iter(lambda: file.read(2**16), "")
                if not still_open:
                    return
                time.sleep(POLL_S)


class RunMetrics:
    """The metrics of a run's jobs. It keeps its place in their files, so that each line is read once."""

    def __init__(self, run: RunHandle) -> None:
        self._run, self._lab = run, run.store.folder
        self._readers: dict[tuple[int, bool], JobMetrics] = {}

    def frame(self) -> "pandas.DataFrame":
        """Return each job's state, parameters, last metrics and output folder."""
        return _frame(self._columns()[0])

    def best(self, metric: str, mode: str | None) -> "pandas.Series[Any]":
        """Return the row of `frame` that is best by a metric."""
        columns, column_of = self._columns()
        return _frame(columns).iloc[_best_row(columns, column_of, metric, mode)]

    def table(self, best: str | None, mode: str | None) -> JobResults:
        """Return `frame` as a table that needs no pandas, or only the row that is best by a metric."""
        (columns, column_of), heading = self._columns(), f"Results of run {self._run.id}"
        if best is not None:
            at, heading = _best_row(columns, column_of, best, mode), f"The best {best} of run {self._run.id}"
            columns = {name: values[at : at + 1] for name, values in columns.items()}
        return JobResults(heading, columns, list(column_of.values()))

    def points(self, names: str | Iterable[str] | None) -> "pandas.DataFrame":
        """Return every value of the named jobs, or of all, by step."""
        self._run.open_ids()
        rows = self._run.rows() if names is None else list(map(self._run.job, as_list(names)))
        with _READING:
            points = [(row.name, *point) for row in rows for point in self._read(row, True).points]
        kinds = {"name": "str", "metric": "str", "step": "int64", "value": "float64"}
        frame = _frame({column: [point[at] for point in points] for at, column in enumerate(kinds)})
        return frame if points else frame.astype(kinds)

    def curves(self, name: str) -> dict[str, Sequence[float]]:
        """Return a copy of a job's `JobMetrics.curves`."""
        with _READING:
            return {
                metric: curve[:] for metric, curve in self._read(self._run.job(name), True).curves.items()
            }

    def _columns(self) -> tuple[dict[str, list[Any]], dict[str, str]]:
        """Return the values of `frame` by column, and by each metric's name that of its column."""
        self._run.open_ids()
        rows, info = self._run.rows(), self._run.store.run(self._run.id).devices[0]
        columns: dict[str, list[Any]] = {"name": [row.name for row in rows], "out": []}
        columns["state"] = [row.status.state for row in rows]
        _add_columns(columns, "parameter", [row.options.get("parameters", {}) for row in rows])
        with _READING:
            column_of = _add_columns(columns, "metric", [self._read(row, False).last for row in rows])
        del columns["out"]  # Its name was only being kept free, and it comes last.
        columns["out"] = [
            None if info.cluster and not info.shared else _out(self._lab, row.id) for row in rows
        ]
        return columns, column_of

    def _read(self, row: JobRow, keep_points: bool) -> JobMetrics:
        if (reader := self._readers.get((row.id, keep_points))) is None:
            folder = JobFolder.of(self._lab, row.id)
            reader = JobMetrics(
                str(folder.metrics), str(folder.log), row.options.get("metrics", {}), keep_points
            )
            self._readers[row.id, keep_points] = reader
        if row.status.state != "queued" or row.status.on_device:
            reader.update(row.status.state in ENDED)
        return reader


@lru_cache(maxsize=4096)  # A live panel asks each second, and pathlib is slow.
def _out(lab: Path, job: int) -> str:
    return str(JobFolder.of(lab, job).out)


def _best_row(columns: dict[str, list[Any]], column_of: dict[str, str], metric: str, mode: str | None) -> int:
    """Return the position of the job with the best last value of a metric, as `Run.best` describes."""
    if not isinstance(metric, str) or (metric not in column_of and metric not in column_of.values()):
        known = f"It has {', '.join(column_of)}." if column_of else "Use ts.log or metrics=, and wait."
        raise InputError(f"This run has no metric {metric!r} so far. {known}")
    if mode is None:
        modes = {_MODES[word] for word in re.split(r"[\W_]+", metric.lower()) if word in _MODES}
        mode = modes.pop() if len(modes) == 1 else None
    if mode not in ("max", "min"):
        raise InputError(f'Say which {metric!r} is best, with mode="max" or mode="min".')
    values = columns[column_of.get(metric, metric)]
    rows = [at for at, value in enumerate(values) if isinstance(value, int | float) and value == value]
    if not rows:
        raise InputError(f"No job has a number for {metric!r}: its values are NaN or text.")
    rows = [at for at in rows if columns["state"][at] == "done"] or rows
    return (max if mode == "max" else min)(rows, key=values.__getitem__)


def _add_columns(columns: dict[str, list[Any]], kind: str, rows: Sequence[dict[str, Any]]) -> dict[str, str]:
    """Add a column for each key of the rows, and return the column's name by the key."""
    keys, column_of = dict.fromkeys(key for row in rows for key in row), {}
    for key in keys:
        column = key
        while column in columns or (column != key and column in keys):
            column = f"{kind}.{column}"
        columns[column], column_of[key] = [row.get(key) for row in rows], column
    return column_of


def _frame(columns: dict[str, list[Any]]) -> "pandas.DataFrame":
    import pandas

    from tensorshare.api.results.frames import TextFrame

    return TextFrame({name: pandas.Series(values) for name, values in columns.items()})
