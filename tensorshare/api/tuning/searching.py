"""`lab.search`, which queues a job for each trial. The run's agent gives each its values in turn."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensorshare.api import growing
from tensorshare.api.function_jobs import FunctionJobs, template_of
from tensorshare.api.joining import into
from tensorshare.api.metrics.names import checked_mode
from tensorshare.api.metrics.results import check_at
from tensorshare.api.submitting import Submission, submit
from tensorshare.api.sweep_commands import CommandWriter
from tensorshare.api.sweep_values import stored
from tensorshare.api.sweeps import arguments_for, marked, names_in, profiled_among
from tensorshare.api.tuning.plan import SearchPlan
from tensorshare.api.tuning.space import read_space
from tensorshare.core.arguments import check_count, check_flag
from tensorshare.core.errors import InputError
from tensorshare.core.functions import Function, plain
from tensorshare.core.job import Job, Word, changed
from tensorshare.runtime.store import JobRow, Store

MOST_TRIALS = 10_000
Command = str | Sequence[Word] | Callable[..., Any]


class NewSearch:
    """A search as its user has described it, checked. Its arguments are those of `Lab.search`.

    Attributes:
        plan: What the agent needs to know.
    """

    def __init__(
        self,
        cmd: Command,
        space: Mapping[str, Any],
        goal: tuple[str | None, str | None, str],
        prune: bool,
        seed: int | None,
        options: Mapping[str, Any],
    ) -> None:
        (metric, mode, at), options = goal, dict(options)
        if not isinstance(metric := "result" if metric is None and callable(cmd) else metric, str):
            raise InputError("Say which metric the search is to improve, with metric= (or --metric).")
        check_at(at)
        check_flag(prune=prune)
        check_count(0, 2**32 - 1, seed=seed or 0)
        ranges, self._choices = read_space(space)
        style, flags, lists, profile_by = (
            options.pop(k, None) for k in ("style", "flags", "lists", "profile_by")
        )
        if callable(cmd) and not (style is flags is lists is None):
            raise InputError(
                "style, flags and lists are for commands. A function gets its values as they are."
            )
        self._options = {"stops_early": bool(prune), **options}
        template = template_of(self._options, "lab.search")
        self.plan = SearchPlan(
            ranges,
            {
                k: [stored(plain(v) if callable(cmd) else v) for v in some]
                for k, some in self._choices.items()
            },
            *(metric, checked_mode(metric, mode), at, bool(prune), None if seed is None else int(seed)),
            *(profiled_among(ranges, profile_by), style, names_in(ranges, "flags", flags)),
            lists=names_in(ranges, "lists", lists),
            env={key: text for key, text in template.env.items() if any(f"{{{k}}}" in text for k in ranges)},
        )
        if callable(cmd):
            self._maker: FunctionJobs | None = FunctionJobs(Function(cmd, template.cwd), self._options)
            self._maker.function.check(ranges)
        else:
            self._maker, self._template = None, Job(cmd, **self._options)
            self._check_commands()

    def _check_commands(self) -> None:
        """Write each choice and each range's ends into the command, to refuse now what would fail later."""
        plan = self.plan
        values = {
            name: self._choices.get(name) or [(int if kind == "int" else float)(end) for end in (low, high)]
            for name, (kind, low, high, *_) in plan.ranges.items()
        }
        first = {name: some[0] for name, some in values.items()}
        writer = CommandWriter(self._template, [first], plan.style, plan.flags, plan.lists)
        for name, some in values.items():
            for value in some:
                writer.command(first | {name: value})
        self._example = changed(self._template, **arguments_for(self._template, writer, plan.profiled, first))

    def examples(self, trials: int) -> list[Job]:
        """Return jobs that stand for a command's trials in an estimate. Each has the first of all values."""
        check_count(most=MOST_TRIALS, trials=trials)
        return [changed(self._example, name=f"trial-{number}") for number in range(trials)]

    def jobs(self, numbers: Iterable[int]) -> list[Job]:
        """Return the trials of these numbers, which have no values yet."""
        jobs, choices = [], {key: list(map(marked, some)) for key, some in self._choices.items()}
        for number in numbers:
            name = f"trial-{number}"
            if maker := self._maker:
                call = maker.function.call((), {key: choices.get(key) for key in self.plan.ranges})
                jobs.append(changed(maker.job(call, name, {}, {"trial": number}), sweep=maker.function.name))
            else:
                job = self._template
                own = {"workload": job.profile_key, "owner": job.owner or job.name, "sweep": job.line}
                parameters = {"trial": number, **(job.parameters or {})}
                jobs.append(changed(job, name=name, parameters=parameters, **own))
        return jobs


def is_trial(row: JobRow) -> bool:
    """Tell whether a job of a search is one of its trials, and was not added to the run in another way."""
    return "sweep" in row.options and row.name == f"trial-{row.options.get('parameters', {}).get('trial')}"


def start(store: Store, search: NewSearch, trials: int, given: Submission) -> growing.Growth:
    """Queue a new search, or as many more trials as a named one lacks."""
    check_count(most=MOST_TRIALS, trials=trials)
    submission, had = replace(given, search=search.plan), list[JobRow]()
    if given.name and (run := store.runs.find(given.name)):
        had = list(filter(is_trial, store.jobs(run)))
        _check_is_same(store, run, search, had)
        submission = into(store, run, submission)
    jobs = search.jobs(range(len(had), int(trials)))
    if jobs:
        run = submit(store, jobs, submission)
    assert run is not None
    notes = [f"Run {given.name}: {len(jobs):,} queued, {len(had):,} skipped as trials that it already had."]
    return growing.Growth(run, jobs, [row.name for row in had], notes * bool(had))


def _check_is_same(store: Store, run: int, search: NewSearch, had: Sequence[JobRow]) -> None:
    """Raise `InputError` unless a named run is this search, since its trials would otherwise mislead it."""
    earlier, name = SearchPlan.of_run(store.folder, run), store.run(run).name
    with suppress(IndexError):
        is_same = json.dumps(earlier) == json.dumps(search.plan)
        if is_same and had[0].options["sweep"] == search.jobs([0])[0].sweep:
            return
    raise InputError(
        f"Run {name} is {'another search' if earlier else 'no search'}. To add trials, give the same "
        "command, space, metric and seed. Otherwise give another name."
    )
