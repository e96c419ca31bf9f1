"""The methods of `Run` that give what its jobs produced."""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorshare.api.metrics import JobMetrics
from tensorshare.api.results.job_results import JobResults
from tensorshare.api.results.outcomes import outcome
from tensorshare.core.errors import InputError
from tensorshare.core.functions import is_call
from tensorshare.core.job import Job
from tensorshare.core.records import ENDED
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.store import JobRow, Store

if TYPE_CHECKING:
    import pandas

# A metric with one of these words in its name needs no `mode`.
_MODES = dict.fromkeys("loss error err perplexity ppl mse rmse mae nll wer cer fid".split(), "min")  # noqa: SIM905
_MODES |= dict.fromkeys("accuracy acc auc auroc f1 recall precision reward bleu iou".split(), "max")  # noqa: SIM905
_READING = threading.Lock()  # A panel reads metrics from a thread of its own.


class ResultMethods:
    """The part of `Run` that reads return values, metrics and output folders."""

    _store: Store
    id: int

    if TYPE_CHECKING:  # `Run` defines these.

        def _job(self, name: str) -> JobRow: ...
        def _rows(self) -> list[JobRow]: ...
        def _open_ids(self) -> set[int]: ...
        def _wait_until(self, done: Callable[[set[int]], bool], timeout: float | None) -> None: ...

    def result(self, name: str | Job | None = None, timeout: float | None = None) -> Any:
        """Wait for a job that runs a function, and return its value or raise its exception.

        Args:
            name: The job, or its name. It may be left out if the run has only one.

        Raises:
            JobFailed: If the job was cancelled or killed, or its outcome cannot be pickled or loaded.
            TimeoutError: If the job has not ended after `timeout` seconds. It goes on.

        Example:
            >>> run.result("lr=0.1 seed=0")
        """
        if name is None:
            if len(rows := self._store.jobs(self.id)) != 1:
                raise InputError(f"This run has {len(rows):,} jobs. Give the name of one.")
            name = rows[0].name
        wanted = name.name if isinstance(name, Job) else name
        if not is_call(self._store.described(self._job(wanted).id)[0].cmd):
            raise InputError(f"Job {wanted!r} is a command, so it returns nothing. See run.results().")
        self._wait_until(lambda _: self._job(wanted).status.state in ENDED, timeout)
        return outcome(self._store.folder, self._job(wanted))

    def results(self) -> "pandas.DataFrame":
        """Return a row for each job, as it stands now: name, state, parameters, last metrics and `out`.

        A parameter or metric whose name is taken gets a column such as "parameter.name" or "metric.lr".

        Example:
            >>> run.results().groupby("lr").accuracy.mean()
        """
        return _frame(self._result_columns()[0])

    def best(self, metric: str, mode: str | None = None) -> "pandas.Series[Any]":
        """Return the row of `results()` with the best last value of a metric.

        Jobs that are not done count only if no job that is done has a value. NaN is never the best.

        Args:
            mode: "max" or "min". It may be left out for a name such as "val_loss" or "accuracy".

        Raises:
            InputError: If no job has a number for the metric.

        Example:
            >>> run.best("accuracy", mode="max")["lr"]
        """
        columns, column_of = self._result_columns()
        return _frame(columns).iloc[_best_row(columns, column_of, metric, mode)]

    def metrics(self, names: str | Iterable[str] | None = None) -> "pandas.DataFrame":
        """Return every value logged or printed so far, as `name`, `metric`, `step` and `value`.

        Args:
            names: One job's name or several. The default is all jobs.

        Example:
            >>> run.metrics().query("metric == 'loss'").pivot_table("value", "step", "name").plot()
        """
        self._open_ids()
        wanted = [names] if isinstance(names, str) else names
        rows = self._store.jobs(self.id) if wanted is None else list(map(self._job, wanted))
        with _READING:
            points = [(row.name, *point) for row in rows for point in self._read(row, True).points]
        kinds = {"name": "str", "metric": "str", "step": "int64", "value": "float64"}
        frame = _frame({column: [point[at] for point in points] for at, column in enumerate(kinds)})
        return frame if points else frame.astype(kinds)

    def _curves(self, name: str) -> dict[str, Sequence[float]]:
        """Return a copy of a job's `JobMetrics.curves`."""
        with _READING:
            return {metric: curve[:] for metric, curve in self._read(self._job(name), True).curves.items()}

    def _results_table(self, best: str | None = None, mode: str | None = None) -> JobResults:
        """Return `results()` as a table, or only the row that is best by the metric named `best`."""
        (columns, column_of), heading = self._result_columns(), f"Results of run {self.id}"
        if best is not None:
            at, heading = _best_row(columns, column_of, best, mode), f"The best {best} of run {self.id}"
            columns = {name: values[at : at + 1] for name, values in columns.items()}
        return JobResults(heading, columns, list(column_of.values()))

    def _result_columns(self) -> tuple[dict[str, list[Any]], dict[str, str]]:
        """Return the values of `results()` by column, and by each metric's name that of its column."""
        self._open_ids()
        rows, info = self._rows(), self._store.run(self.id).devices[0]
        columns: dict[str, list[Any]] = {"name": [row.name for row in rows], "out": []}
        columns["state"] = [row.status.state for row in rows]
        _add_columns(columns, "parameter", [row.options.get("parameters", {}) for row in rows])
        with _READING:
            column_of = _add_columns(columns, "metric", [self._read(row, False).last for row in rows])
        del columns["out"]  # Its name was only being kept free, and it comes last.
        columns["out"] = [
            None if info.cluster and not info.shared else _out(self._store.folder, row.id) for row in rows
        ]
        return columns, column_of

    @cached_property
    def _readers(self) -> dict[tuple[int, bool], JobMetrics]:
        return {}

    def _read(self, row: JobRow, keep_points: bool) -> JobMetrics:
        if (reader := self._readers.get((row.id, keep_points))) is None:
            folder = JobFolder.of(self._store.folder, row.id)
            reader = JobMetrics(
                str(folder.products), str(folder.log), row.options.get("metrics", {}), keep_points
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
