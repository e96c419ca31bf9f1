"""Reads what a run's jobs have produced: logs, return values, metrics and output folders."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorshare.api.best import Choice, choose, flaw_of
from tensorshare.api.handle import POLL_S, RunHandle
from tensorshare.api.metrics import JobMetrics
from tensorshare.api.results.job_results import JobResults
from tensorshare.api.results.outcomes import outcome
from tensorshare.core.arguments import as_list
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.files import read_log
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job, secrets_of_job
from tensorshare.core.records import ENDED
from tensorshare.core.secrets import masked_data
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.secrets import as_variables, secrets_in, secrets_of_call, starred
from tensorshare.runtime.store import JobRow

if TYPE_CHECKING:
    import pandas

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


def hider(run: RunHandle, name: str, given: Mapping[str, Job]) -> Callable[[str], str]:
    """Return a function that takes a job's secrets out of its log, which its keeper does only at the end.

    Args:
        given: By name, the jobs whose `env` is still known.
    """
    row = run.job(name)
    job = given.get(row.name) or run.store.described(row.id)[0]
    secrets = secrets_in({**os.environ, **job.env, **as_variables(secrets_of_job(job))})
    secrets += secrets_of_call(JobFolder.of(run.store.folder, row.id))
    return lambda text: starred(text.encode(), secrets).decode()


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
        """Return the row of `frame` that is best by a metric. Warn if that job is not a sound one."""
        from tensorshare.api.results.frames import NotedRow

        columns, column_of, flaws = self._columns()
        choice = _choice(columns, column_of, flaws, metric, mode)
        if not choice.is_sound:
            warn_caller(choice.note)
        row = NotedRow(_frame(columns).iloc[choice.at])
        row.attrs["note"] = choice.note
        return row

    def table(self, best: str | None, mode: str | None) -> JobResults:
        """Return `frame` as a table that needs no pandas, or only the row that is best by a metric."""
        columns, column_of, flaws = self._columns()
        metrics = list(column_of.values())
        if best is None:
            return JobResults(f"Results of run {self._run.id}", columns, metrics, flaws)
        at, note, _ = _choice(columns, column_of, flaws, best, mode)
        columns = {name: [values[at]] for name, values in columns.items()}
        return JobResults(f"The best {best} of run {self._run.id}", columns, metrics, [flaws[at]], [note])

    def points(self, names: str | Iterable[str] | None) -> "pandas.DataFrame":
        """Return every value of the named jobs, or of all, by step."""
        self._run.open_ids()
        rows = self._run.rows() if names is None else list(map(self._run.job, as_list(names)))
        with _READING:
            points = [
                (row.name, metric, step, masked_data(value, name=metric) if type(value) is str else value)
                for row in rows
                for metric, step, value in self._read(row, True).points
            ]
        kinds = {"name": "str", "metric": "str", "step": "int64", "value": "float64"}
        frame = _frame({column: [point[at] for point in points] for at, column in enumerate(kinds)})
        return frame if points else frame.astype(kinds)

    def curves(self, name: str) -> dict[str, Sequence[float]]:
        """Return a copy of a job's `JobMetrics.curves`."""
        with _READING:
            return {
                metric: curve[:] for metric, curve in self._read(self._run.job(name), True).curves.items()
            }

    def _columns(self) -> tuple[dict[str, list[Any]], dict[str, str], list[str]]:
        """Return the values of `frame` by column, each metric's column by its name, and each job's flaw."""
        self._run.open_ids()
        rows, info = self._run.rows(), self._run.store.run(self._run.id).devices[0]
        columns: dict[str, list[Any]] = {"name": [row.name for row in rows], "out": []}
        columns["state"] = [row.status.state for row in rows]
        _add_columns(columns, "parameter", [row.options.get("parameters", {}) for row in rows])
        with _READING:
            lasts = [masked_data(self._read(row, False).last) for row in rows]
            column_of = _add_columns(columns, "metric", lasts)
            flaws = list(map(flaw_of, columns["state"], lasts))
        del columns["out"]  # Its name was only being kept free, and it comes last.
        columns["out"] = [
            None if info.cluster and not info.shared else _out(self._lab, row.id) for row in rows
        ]
        return columns, column_of, flaws

    def _read(self, row: JobRow, keep_points: bool) -> JobMetrics:
        if (reader := self._readers.get((row.id, keep_points))) is None:
            folder = JobFolder.of(self._lab, row.id)
            reader = JobMetrics(
                str(folder.metrics), str(folder.log), row.options.get("metrics", {}), keep_points
            )
            self._readers[row.id, keep_points] = reader
        if row.status.state != "queued" or row.status.on_device:
            reader.update(row.status.state in ENDED, was_cut=row.status.state != "done")
        return reader


@lru_cache(maxsize=4096)  # A live panel asks each second, and pathlib is slow.
def _out(lab: Path, job: int) -> str:
    return str(JobFolder.of(lab, job).out)


def _choice(
    columns: dict[str, list[Any]], column_of: dict[str, str], flaws: list[str], metric: str, mode: str | None
) -> Choice:
    """Choose the best job by a metric, which may be given by its own name or by its column's."""
    if not isinstance(metric, str) or (metric not in column_of and metric not in column_of.values()):
        known = f"It has {', '.join(column_of)}." if column_of else "Use ts.log or metrics=, and wait."
        raise InputError(f"This run has no metric {metric!r} so far. {known}")
    return choose(metric, mode, columns[column_of.get(metric, metric)], flaws)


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
