"""The results of some runs in order, with a default for each choice that a reader has not made."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorshare.api.metrics.best import DIVERGED, is_finite
from tensorshare.api.metrics.names import by_interest, mode_of, words_of
from tensorshare.api.metrics.ranking import Columns, Ranked
from tensorshare.api.metrics.results import Results
from tensorshare.api.metrics.sources import Points
from tensorshare.api.metrics.tables import RunMetrics
from tensorshare.api.results.job_results import JobResults
from tensorshare.api.results.report import Report
from tensorshare.api.run import Run
from tensorshare.api.tuning.plan import SearchPlan
from tensorshare.core.errors import InputError
from tensorshare.runtime.store import Store

text_of = JobResults._cell_text


class Choice(NamedTuple):
    """The arguments of `Run.ranking`. None asks for the default, and `over=""` for no averaging."""

    metric: str | None = None
    mode: str | None = None
    over: str | None = None
    at: str | None = None


class Standings:
    """A row for each job, or for each setting over its seeds, with the best first.

    Attributes:
        metrics: The metrics that have a number, with the most telling first.
        varied: The columns of the parameters that differ between the jobs.
        wanted, choice: What was asked for, and what ranks the rows. With no metric, the latter's is None.
        ranked: The ranking, or None while there is no metric. The rows are then in the jobs' order.
        rows: For each row, the positions of its jobs in `results`, with the best first.
        parameters: The columns that set the rows apart, which may include "run".
        labels: For each row, its setting or else its job's name.
    """

    def __init__(self, source: RunMetrics, wanted: Choice | None = None) -> None:
        self.source, self.results = source, (results := source.read())
        goal, columns = source.goal(), results.columns
        numeric = [
            name
            for name, column in results.column_of.items()
            if any(is_finite(value) and not isinstance(value, bool) for value in columns[column])
        ]
        sought = _sought(results, goal)
        self.metrics = sorted(by_interest(numeric), key=lambda name: name != sought.metric)
        self.varied = [
            name
            for name in results.parameters
            if not (goal and name == "trial") and len(set(map(repr, columns[name]))) > 1
        ]
        self.wanted = wanted or Choice()
        self.choice = metric, mode, over, at = self._chosen(self.wanted, sought)
        self.ranked: Ranked | None = results.ranked(metric, mode, over or None, at) if metric else None
        self.columns = self.ranked.columns if self.ranked else columns
        self.rows = self.ranked.jobs if self.ranked else [[at] for at in range(len(results.jobs))]
        # A ranking of settings renames a parameter that is called like a column of its own, such as "n".
        renamed = {
            name.removeprefix("parameter."): name
            for name in self.columns.keys() - columns.keys()
            if "." in name
        }
        kept = (name for name in ("run", *self.varied) if name in self.columns and name != over)
        self.parameters = [renamed.get(name, name) for name in kept]
        self.labels, self._needs_names = self._labelled()

    def _chosen(self, wanted: Choice, of_search: Choice) -> Choice:
        """Fill in the defaults. A search's own hold only for its metric."""
        if not self.metrics:
            return Choice(over="")
        metric = wanted.metric if wanted.metric in self.metrics else self.metrics[0]
        default = of_search if metric == of_search.metric else Choice()
        seeds = [name for name in self.varied if words_of(name)[-1:] in (("seed",), ("fold",))]
        is_repeated = seeds and not of_search.mode and (len(self.varied) > 1 or "run" in self.results.columns)
        over = wanted.over if wanted.over in ("", *self.varied) else seeds[0] if is_repeated else ""
        mode = wanted.mode or default.mode or mode_of(str(metric)) or "max"
        return Choice(metric, mode, over, wanted.at or default.at or "last")

    def _labelled(self) -> tuple[list[str], bool]:
        """Return the rows' labels, and whether any needs a job's name because its parameters do not do."""
        settings = [
            [f"{name}={text_of(v)}" for name in self.parameters if (v := self.columns[name][row]) is not None]
            for row in range(len(self.rows))
        ]
        counts, labels, needs_names = Counter(map(tuple, settings)), [], False
        for words, jobs in zip(settings, self.rows, strict=True):
            job = self.results.jobs[jobs[0]]
            if words and counts[tuple(words)] == 1:
                labels.append(", ".join(words))
            else:
                labels.append(f"run={job.run}, " * bool(job.run) + job.row.name)
                needs_names = True
        return labels, needs_names

    @property
    def scores(self) -> list[tuple[Any, float | None]]:
        """Each row's value of the metric, and its standard deviation if it is a mean of several."""
        if not (ranked := self.ranked):
            return []
        spreads: list[Any] = self.columns[ranked.spread] if ranked.spread else [None] * len(self.rows)
        return list(zip(self.columns[ranked.metric], spreads, strict=True))

    @property
    def left_out(self) -> list[bool]:
        """Whether each row is less sound than the first, as a running job is beside one that is done."""
        flaws = self.ranked.flaws if self.ranked else []
        return [flaw not in ("", flaws[0]) for flaw in flaws]

    def shown(self) -> Columns:
        """Return the columns for a reader: what sets the rows apart, the metric, the state, and the rest."""
        names = [self.results.jobs[jobs[0]].row.name for jobs in self.rows]
        table: Columns = {"name": names} if self._needs_names else {}
        first = [*self.parameters, *([self.ranked.metric] if self.ranked else [])]
        rest = [self.results.column_of[name] for name in self.metrics]
        first += ["std", "n"] if self.choice.over else ["best_step"] * (self.choice.at == "best")
        table |= {name: self.columns[name] for name in first if name in self.columns}
        if self.choice.over:
            table["std"] = [spread and float(f"{spread:.2g}") for spread in table["std"]]
        table["state"] = list(map(self._state, self.rows))
        rest += self.results.column_of.values()
        return table | {name: self.columns[name] for name in rest if name in self.columns}

    def _state(self, jobs: Sequence[int]) -> str:
        flaws, states = self.results.flaws, [self.results.jobs[at].row.status.state for at in jobs]
        counts = Counter(
            flaws[at] if flaws[at] in (DIVERGED, "pruned") else state
            for at, state in zip(jobs, states, strict=True)
        )
        return ", ".join(f"{count} " * (len(counts) > 1) + state for state, count in counts.items())

    def of_each_job(self) -> Columns:
        """Return every column of every job, with its command, and with the best job first."""
        (metric, mode, _, at), jobs = self.choice, self.results.jobs
        ranked = self.results.ranked(metric, mode, None, at) if metric else None
        order = [row[0] for row in (ranked.jobs if ranked else self.rows)]
        lines = {job: line for run in self.source._runs for job, line in run.store.past.lines(run.id).items()}
        columns = ranked.columns if ranked else self.results.columns
        title = "job.command" if "command" in columns else "command"
        return columns | {title: [lines.get(jobs[at].row.id) for at in order]}

    def curves(self, at: int) -> dict[str, Points]:
        """Return the points of each metric of the job at this position."""
        return self.source.curves(self.results, at)

    def run_of(self, at: int) -> Run:
        """Return the run of the job at this position."""
        return Run(self.source._runs[0].store, self.results.jobs[at].row.run)


def _sought(results: Results, goal: SearchPlan | None) -> Choice:
    """Return what a search is to improve. Its metric is None until a job has shown that."""
    if goal is None:
        return Choice()
    with suppress(InputError):
        return Choice(results.resolve(goal.metric), goal.mode, at=goal.at)
    return Choice(mode=goal.mode)


def source_of(runs: Sequence[Run]) -> RunMetrics:
    """Return the reader of one run's metrics, or of several runs' side by side."""
    return runs[0]._metrics if len(runs) == 1 else RunMetrics([run._handle for run in runs], True)


def standings_of(report: Report) -> Standings | None:
    """Return the standings of a report's run as they are now, or None if no lab has that run any more."""
    if report._run and report._run[0].is_dir() and (store := Store(report._run[0])).runs.find(report._run[1]):
        return Standings(Run(store, report._run[1])._metrics)
    return None
