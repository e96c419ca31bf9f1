"""The parameters and metrics of some jobs at one moment, each under the name of its column."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorshare.api.metrics import names
from tensorshare.api.metrics.best import field_of, flaw_of, is_finite
from tensorshare.api.metrics.ranking import Columns, Ranked, rank_jobs, rank_settings
from tensorshare.api.metrics.reading import JobMetrics, Key
from tensorshare.api.metrics.settings import comparable, settings_of
from tensorshare.core.arguments import as_list
from tensorshare.core.errors import InputError
from tensorshare.core.secrets import masked, masked_data
from tensorshare.runtime.store import JobRow


def check_at(at: object) -> None:
    """Raise `InputError` unless `at` says which of a metric's values counts."""
    if at not in ("last", "best"):
        raise InputError(f'at must be "last" or "best", not {at!r}.')


class Seen(NamedTuple):
    """One job, with what has been read of it.

    Attributes:
        run: Its run's name or number, if the jobs of several runs are compared.
        line: Its command, or that of its sweep, with secrets masked.
        out: Its output folder, unless that is on another machine.
    """

    row: JobRow
    metrics: JobMetrics
    run: str | None
    line: str
    out: str | None


class Results:
    """The table of some jobs.

    Attributes:
        columns: The values of each column.
        parameters: The names of the parameters' columns.
        column_of: By its name, the column of each metric that is shown.
        keys: For each job, the key of each of its metrics by name. A printed setting is in no column.
        flaws: For each job, why its metrics cannot be taken for its result, or "" if they can.
    """

    def __init__(self, jobs: Sequence[Seen]) -> None:
        self.jobs = jobs
        self._settings = settings_of([job.line for job in jobs], [job.row.options for job in jobs])
        self.keys, self._full_names = _named([job.metrics for job in jobs])
        lasts = [
            {name: _shown(name, job.metrics.summaries[key].last) for name, key in keys.items()}
            | ({} if job.row.pruned is None else {"pruned": job.row.pruned})
            for job, keys in zip(jobs, self.keys, strict=True)
        ]
        columns: Columns = {"run": [job.run for job in jobs]} if any(job.run for job in jobs) else {}
        columns |= {"name": [job.row.name for job in jobs], "state": [job.row.status.state for job in jobs]}
        columns["out"] = []
        self._parameter_of = _add_columns(columns, "parameter", [each.parameters for each in self._settings])
        hidden = self._printed_settings()
        shown = [{name: value for name, value in last.items() if name not in hidden} for last in lasts]
        self.column_of = _add_columns(columns, "metric", shown)
        del columns["out"]  # Its name was only being kept free, and it comes last.
        self.columns = columns | {"out": [job.out for job in jobs]}
        self.parameters, self._lasts = list(self._parameter_of.values()), lasts
        self.flaws = list(map(flaw_of, columns["state"], lasts))

    def _printed_settings(self) -> set[str]:
        """Return the printed numbers that are no results: an echo of a parameter, or the same in all."""
        values, results, echoes = defaultdict[str, list[Any]](list), set[str](), set[str]()
        for job, keys, (_, parameters) in zip(self.jobs, self.keys, self._settings, strict=True):
            given = set(map(comparable, parameters.values())) if job.metrics.printed else set()
            spelled = {names.words_of(name)[-1:] for name in parameters}
            for name, key in keys.items():
                if name in results:
                    continue
                summary = job.metrics.summaries[key]
                is_constant = summary.low and summary.high and summary.low[0] == summary.high[0]
                if key not in job.metrics.printed or not is_constant or names.is_well_known(name):
                    results.add(name)
                values[name].append(summary.last)
                if names.words_of(name)[-1:] in spelled and comparable(summary.last) in given:
                    echoes.add(name)
        alike = {name for name, found in values.items() if len(found) > 1 and len(set(found)) == 1}
        # With one job to go by, a whole number beside real metrics is taken for a count, as of parameters.
        if any(map(names.is_well_known, results)):
            alike |= {
                name
                for name, found in values.items()
                if name not in results and not found[1:] and not found[0] % 1
            }
        return (echoes | alike) - results

    def resolve(self, wanted: object) -> str:
        """Return the name of the metric that a user means, who may also give its column's."""
        by_column = {
            column: name for name, column in self.column_of.items() if column not in self._full_names
        }
        return by_column.get(str(wanted)) or names.resolve(wanted, self._full_names)

    def ranked(self, wanted: object, mode: object, over: str | Iterable[str] | None, at: object) -> Ranked:
        """Return the jobs in order, or the settings if `over` is given, as `Run.ranking` describes."""
        check_at(at)
        name = self.resolve(wanted)
        mode = names.checked_mode(name, mode or names.mode_of(name) or names.mode_of(str(wanted)))
        values = [last.get(name) for last in self._lasts]
        columns, metric = dict(self.columns), self.column_of.get(name)
        if metric is None:
            metric = _add_columns(columns, "metric", self._lasts, [name])[name]
        # A row has the metric under the name by which it was asked for, as well as under its own.
        alias = str(wanted) if wanted not in columns else metric
        if at == "best":
            peaks = [
                job.metrics.peak(keys[name], mode) if is_finite(last) else None
                for job, keys, last in zip(self.jobs, self.keys, values, strict=True)
            ]
            values = [peak[0] if peak else last for peak, last in zip(peaks, values, strict=True)]
            _add_columns(columns, "metric", [{"best_step": peak and peak[1]} for peak in peaks])
        columns[metric] = columns[alias] = values
        columns["out"] = columns.pop("out")
        field, what = field_of(name, values, self.flaws), "peak " * (at == "best") + name
        if over is None:
            return rank_jobs(columns, alias, mode, field, what)
        averaged = [self._parameter(each) for each in as_list(over)]
        kept = [column for name, column in self._parameter_of.items() if name not in averaged]
        settings = [self._setting(index, averaged) for index in range(len(self.jobs))]
        kept = ["run"] * bool(self.jobs[0].run) + kept
        return rank_settings(columns, alias, mode, field, what, settings, kept, " and ".join(averaged))

    def _parameter(self, wanted: object) -> str:
        """Return the parameter that has this name, or the only one that ends with it, as "data.seed" does."""
        known = self._parameter_of
        found = [name for name, column in known.items() if wanted in (name, column)]
        found = found or [name for name in known if re.split(r"[._-]", name)[-1].lower() == wanted]
        if len(found) != 1:
            has = f"The jobs have {', '.join(known)}." if known else "The jobs have none."
            raise InputError(f"over names {wanted!r}, which is not one of the parameters. {has}")
        return found[0]

    def _setting(self, index: int, averaged: Sequence[str]) -> Hashable:
        """Return what a job has in common with its other seeds. Two sweeps may differ only in `name`."""
        job, (program, parameters) = self.jobs[index], self._settings[index]
        own = frozenset(
            (k, comparable(v)) for k, v in parameters.items() if k not in averaged and v is not None
        )
        prefix = re.split(r"\S+=", job.row.name)[0] if "sweep" in job.row.options else ""
        return job.run, program, own, prefix


def _named(jobs: Sequence[JobMetrics]) -> tuple[list[dict[str, Key]], dict[str, str]]:
    """Name each job's metrics, and return those names' full forms too.

    A label becomes a part of a name only where lines of different labels have printed the same name.
    """
    labels, logged = defaultdict[str, dict[str, None]](dict), set[Key]()
    for job in jobs:
        logged.update(job.summaries.keys() - job.printed)
        for key in job.summaries:
            labels[key.name][key.label] = None
    name_of, full_names = {}, {}
    for name, having in labels.items():
        for label in having:
            key, full = Key(label, name), masked(f"{label} {name}".strip())
            is_plain = len(having) == 1 or key in logged
            name_of[key] = masked(name) if is_plain else full if label else f"other {full}"
            full_names[name_of[key]] = full if is_plain else name_of[key]
    keys = []
    for job in jobs:
        keys.append(own := dict[str, Key]())
        for key in job.summaries:
            own.setdefault(name_of[key], key)
    return keys, full_names


def _shown(name: str, value: Any) -> Any:
    return masked_data(value, name=name) if type(value) is str else value


def _add_columns(
    columns: Columns, kind: str, rows: Sequence[Mapping[str, Any]], only: Sequence[str] | None = None
) -> dict[str, str]:
    """Add a column for each key of the rows, and return the column's name by the key."""
    keys, column_of = dict.fromkeys(only or (key for row in rows for key in row)), {}
    for key in keys:
        column = key
        while column in columns or (column != key and column in keys):
            column = f"{kind}.{column}"
        columns[column], column_of[key] = [row.get(key) for row in rows], column
    return column_of
