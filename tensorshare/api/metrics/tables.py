"""Reads the metrics of one run or of several, and returns them as the tables that a user gets."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorshare.api.handle import RunHandle
from tensorshare.api.metrics.names import by_interest
from tensorshare.api.metrics.ranking import Ranked
from tensorshare.api.metrics.reading import JobMetrics
from tensorshare.api.metrics.results import Results, Seen
from tensorshare.api.metrics.sources import Points
from tensorshare.api.results.job_results import JobResults
from tensorshare.api.tuning.plan import SearchPlan
from tensorshare.core.arguments import as_list, is_number
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.patterns import checked_patterns
from tensorshare.core.records import ENDED
from tensorshare.core.secrets import masked, masked_data
from tensorshare.hook._tensorshare_files import JobFiles
from tensorshare.runtime.store import JobRow

if TYPE_CHECKING:
    import pandas

_READING = threading.RLock()  # A panel reads metrics from a thread of its own.

Over = str | Iterable[str] | None
Patterns = Mapping[str, Any] | None


class RunMetrics:
    """The metrics of the jobs of some runs. It keeps its place in their files, so each line is read once.

    Args:
        side_by_side: Whether the tables are to say which run each job is from.
    """

    def __init__(self, runs: Sequence[RunHandle], side_by_side: bool = False) -> None:
        self._runs, self._side_by_side = runs, side_by_side
        self._readers: dict[int, JobMetrics] = {}
        self._lines: dict[tuple[int, bool], str] = {}  # A trial's command changes once it has been sampled.
        self._outs: dict[int, str] = {}

    def add_patterns(self, patterns: Patterns) -> None:
        """Store patterns for all of the runs' jobs, in place of any earlier ones of the same names."""
        if checked := checked_patterns(patterns):
            for run in self._runs:
                run.store.runs.add_patterns(run.id, checked)

    def read(self) -> Results:
        """Read what the jobs have added to their files, and return where they stand."""
        for run in self._runs:
            run.open_ids()
        with _READING:
            return Results([job for run in self._runs for job in self._seen(run)])

    def _seen(self, run: RunHandle) -> Iterator[Seen]:
        store, rows = run.store, run.rows()
        about, is_gone = store.run(run.id), False
        if any("sweep" not in row.options and (row.id, row.is_pending) not in self._lines for row in rows):
            lines = store.past.lines(run.id)
            self._lines |= {(row.id, row.is_pending): lines.get(row.id, "") for row in rows}
        is_elsewhere = about.devices[0].cluster and not about.devices[0].shared
        for row in rows:
            patterns = {**row.options.get("metrics", {}), **about.patterns}
            reader = self._readers.get(row.id)
            if reader is None or reader.patterns != patterns:
                files = JobFiles(f"{store.folder}/jobs/{row.id}")
                reader = self._readers[row.id] = JobMetrics(files, patterns)
                self._outs[row.id] = _out_of(files)
            if row.status.state != "queued" or row.status.on_device:
                reader.update(row.status.state in ENDED, row.status.state != "done" or bool(row.pruned))
                is_gone = is_gone or reader.is_missing
            line = row.options.get("sweep") or self._lines[row.id, row.is_pending]
            label = about.name or str(run.id) if self._side_by_side else None
            yield Seen(row, reader, label, line, None if is_elsewhere else self._outs[row.id])
        if is_gone:  # This waits for a call of `clean` that has moved the files, and raises if it went ahead.
            self._readers = {}
            with store.transaction():
                store.run(run.id)

    def frame(self, patterns: Patterns = None) -> "pandas.DataFrame":
        """Return each job's state, parameters, last metrics and output folder."""
        from tensorshare.api.results.frames import text_frame

        self.add_patterns(patterns)
        return text_frame(self.read().columns)

    def goal(self) -> SearchPlan | None:
        """Return the plan of the last run that is a search, which says what is best by default."""
        plans = (SearchPlan.of_run(run.store.folder, run.id) for run in reversed(self._runs))
        return next(filter(None, plans), None)

    def ranked(
        self, metric: str | None, mode: str | None, over: Over, at: str | None, patterns: Patterns = None
    ) -> Ranked:
        """Return the jobs or the settings in order. Warn if not even the best is a sound one."""
        self.add_patterns(patterns)
        if (plan := self.goal()) and metric in (None, plan.metric):
            metric, mode, at = plan.metric, mode or plan.mode, at or plan.at
        ranked = self.read().ranked(metric, mode, over, "last" if at is None else at)
        if ranked.flaws[0]:
            warn_caller(ranked.note)
        return ranked

    def table(self) -> JobResults:
        """Return `frame` as a table that needs no pandas."""
        results = self.read()
        metrics = list(results.column_of.values())
        return JobResults(f"Results of {self.title}", results.columns, metrics, results.flaws, source=results)

    @property
    def title(self) -> str:
        """The runs' names or numbers, as in "run 3"."""
        labels = [run.store.run(run.id).name or str(run.id) for run in self._runs]
        return f"run{'s' * (len(labels) != 1)} {', '.join(labels)}"

    def latest(self, rows: Iterable[JobRow]) -> dict[str, str]:
        """Return by name the most telling metric that each of these jobs has lately shown, as "loss=0.3"."""
        (run,), plan, found = self._runs, self.goal(), {}
        patterns = run.store.run(run.id).patterns
        for row in (row for row in rows if row.status.device):
            files = JobFiles(f"{run.store.folder}/jobs/{row.id}")
            reader = JobMetrics(files, {**row.options.get("metrics", {}), **patterns}, only_end=True)
            reader.update(row.status.state in ENDED, row.status.state != "done")
            lasts = {" ".join(key).strip(): each.last for key, each in reader.summaries.items()}
            if names := [name for name, value in lasts.items() if is_number(value)]:
                name = by_interest(names, plan and plan.metric)[0]
                found[row.name] = f"{masked(name)}={lasts[name]:.4g}"
        return found

    def curves(self, results: Results, at: int) -> dict[str, Points]:
        """Return the points of each metric that the results show, for the job at this position."""
        with _READING:
            points = results.jobs[at].metrics.points()
        keys = results.keys[at]
        return {
            name: points[key] for name, key in keys.items() if key in points and name in results.column_of
        }

    def points(self, names: str | Iterable[str] | None = None) -> dict[str, list[Any]]:
        """Return every value of the named jobs, or of all, by column."""
        results = self.read()
        columns: dict[str, list[Any]] = {name: [] for name in ("run", "name", "metric", "step", "value")}
        for at in self._positions(results, names):
            job = results.jobs[at]
            for metric, (steps, values) in self.curves(results, at).items():
                for column, value in (("run", job.run), ("name", job.row.name), ("metric", metric)):
                    columns[column] += [value] * len(steps)
                columns["step"] += steps
                columns["value"] += [masked_data(v, name=metric) if type(v) is str else v for v in values]
        return {name: values for name, values in columns.items() if name != "run" or self._side_by_side}

    def points_frame(self, names: str | Iterable[str] | None, patterns: Patterns) -> "pandas.DataFrame":
        """Return `points` as a DataFrame."""
        from tensorshare.api.results.frames import text_frame

        self.add_patterns(patterns)
        frame = text_frame(self.points(names))
        kinds = {"name": "str", "metric": "str", "step": "int64", "value": "float64"}
        return frame if len(frame) else frame.astype(kinds)

    def _positions(self, results: Results, names: str | Iterable[str] | None) -> list[int]:
        """Return where the named jobs are in the results. A name may have wildcards."""
        if names is None:
            return list(range(len(results.jobs)))
        rows: list[JobRow] = []
        for name in as_list(names):
            if not (found := [row for run in self._runs for row in run.matching(name)]):
                raise InputError(f"This run has no job named {name!r}.")
            rows += found
        place = {job.row.id: at for at, job in enumerate(results.jobs)}
        return [place[row.id] for row in rows if row.id in place]


def _out_of(files: JobFiles) -> str:
    """Return `JobFolder.out` as text, which takes a third of the time."""
    out = str(files.out_entry)
    is_plain = out.startswith(f"{files.path}/out") and not os.path.islink(out)  # noqa: PTH114
    return out if is_plain else os.path.realpath(out)
