"""Puts jobs in order by a metric, or settings by the mean over their seeds."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorshare.api.metrics.best import DIVERGED, NOT_ENDED, Field, is_finite

Columns = dict[str, list[Any]]


class Ranked(NamedTuple):
    """A table in order, with the best row first.

    Attributes:
        metric, spread: The names of the metric's column, and of its standard deviation's if it has one.
        mode: "max" or "min".
        flaws: For each row, why it is not among the sound ones, or "".
        jobs: For each row, the positions of its jobs in the results, with the best first.
        note: The sentences that say what was compared.
    """

    columns: Columns
    metric: str
    spread: str | None
    mode: str
    flaws: list[str]
    jobs: list[list[int]]
    note: str


def rank_jobs(columns: Columns, metric: str, mode: str, field: Field, what: str) -> Ranked:
    """Sort the results by the column `metric`, with the jobs that are left out last. `what` describes it."""
    order = _in_order(columns[metric], mode, field)
    note = f"The {_heading(mode, what, field)}, of {len(field.compared):,} of {len(order):,} jobs."
    columns = {name: [values[at] for at in order] for name, values in columns.items()}
    flaws = [field.flaws[at] for at in order]
    return Ranked(
        columns, metric, None, mode, flaws, [[at] for at in order], note + _remarks(field, order[0])
    )


def rank_settings(
    columns: Columns,
    metric: str,
    mode: str,
    field: Field,
    what: str,
    settings: Sequence[Hashable],
    kept: Sequence[str],
    over: str,
) -> Ranked:
    """Average the compared jobs of each setting, and sort the settings by that.

    A setting of which any job has diverged comes after the others, since its mean is only that of its luck.

    Args:
        settings: For each job, a value that the other seeds of its setting have too.
        kept: The columns that describe a setting.
        over: The names of the parameters that are averaged over, in words.
    """
    values, compared = columns[metric], set(field.compared)
    groups = defaultdict[Hashable, list[int]](list)
    for at in _in_order(values, mode, field):
        if values[at] is not None or columns[kept[0] if kept else "name"][at] is not None:
            groups[settings[at]].append(at)
    rows = []
    for jobs in groups.values():
        numbers = [values[at] for at in jobs if at in compared]
        has_diverged = any(field.flaws[at] == DIVERGED for at in jobs)
        rows.append((jobs, numbers, DIVERGED if has_diverged else field.flaws[jobs[0]]))
    sign = -1 if mode == "max" else 1
    rows.sort(key=lambda row: (not row[1], row[2] == DIVERGED, sign * statistics.fmean(row[1] or [0])))
    table: Columns = {name: [columns[name][jobs[0]] for jobs, _, _ in rows] for name in kept}
    table[metric] = [statistics.fmean(numbers) if numbers else None for _, numbers, _ in rows]
    more: Mapping[str, list[Any]] = {
        "std": [statistics.stdev(numbers) if len(numbers) > 1 else None for _, numbers, _ in rows],
        "n": [len(numbers) for _, numbers, _ in rows],
        "best_job": [columns["name"][jobs[0]] for jobs, _, _ in rows],
        "out": [columns["out"][jobs[0]] for jobs, _, _ in rows],
    }
    if metric in more:
        table, metric = {**table, f"metric.{metric}": table.pop(metric)}, f"metric.{metric}"
    table = {f"parameter.{name}" if name in more else name: each for name, each in table.items()} | dict(more)
    counts = sorted({count for count in more["n"] if count})
    each = f"{counts[0]} to {counts[-1]} jobs" if counts[1:] else f"{counts[0]} job{'s' * (counts[0] > 1)}"
    with_number = sum(map(bool, more["n"]))
    among = f"{with_number:,} of " * (with_number < len(rows)) + f"{len(rows):,} settings"
    note = f"The {_heading(mode, what, field)}, averaged over {over}, of {among} with {each} each."
    note += _remarks(field, rows[0][0][0])
    if any(numbers and flaw == DIVERGED for _, numbers, flaw in rows):
        note += " A setting of which a job diverged comes after the others."
    return Ranked(table, metric, "std", mode, [row[2] for row in rows], [row[0] for row in rows], note)


def _in_order(values: Sequence[Any], mode: str, field: Field) -> list[int]:
    """Return the jobs' positions: the compared ones from the best, and then the others."""
    compared, sign = set(field.compared), -1 if mode == "max" else 1
    return sorted(
        range(len(values)),
        key=lambda at: (at not in compared, *((0, sign * values[at]) if is_finite(values[at]) else (1, 0))),
    )


def _heading(mode: str, what: str, field: Field) -> str:
    return ("highest" if mode == "max" else "lowest") + f" {what}" + " so far" * (NOT_ENDED in field.flaws)


def _remarks(field: Field, best: int) -> str:
    unsound = f" No job has finished soundly with a number for it, not even this one ({field.flaws[best]})."
    return f" Left out: {field.left_out}." * bool(field.left_out) + unsound * bool(field.flaws[best])
