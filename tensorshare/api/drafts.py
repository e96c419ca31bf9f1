"""Turns what was typed into a form, as commands and the values to try, into jobs or a search."""

import io
from dataclasses import fields
from typing import Any, NamedTuple

from tensorshare.api.commands import read_jobs
from tensorshare.api.metrics.names import mode_of
from tensorshare.api.metrics.settings import settings_of
from tensorshare.api.sweep_text import configurations_of, is_space, read_axes, space_of
from tensorshare.api.sweeps import sweep
from tensorshare.api.tuning.searching import MOST_TRIALS, NewSearch
from tensorshare.core.arguments import check_limit
from tensorshare.core.batch_checks import check_queue_size
from tensorshare.core.errors import InputError
from tensorshare.core.job import MAX_SLOWDOWN, Job, options_of


class Draft(NamedTuple):
    """The contents of the form.

    Attributes:
        commands: One command on each line, as for `read_jobs`.
        values: One parameter on each line, with its values or its distribution.
        metric, mode, trials, prune: These are for a search, as in `Lab.search`. The mode may be "".
    """

    commands: str = ""
    values: str = ""
    limit: float = MAX_SLOWDOWN
    metric: str = ""
    mode: str = ""
    trials: int = 30
    prune: bool = False

    @property
    def is_search(self) -> bool:
        """Whether any parameter has a distribution."""
        try:
            return is_space(read_axes(self.values))
        except InputError:
            return False

    def read(self) -> tuple[list[Job], NewSearch | None]:
        """Return the jobs, and the search if this is one. A search's jobs only stand for its trials."""
        check_limit(self.limit, name="The limit")
        jobs, axes = read_jobs(io.StringIO(self.commands), max_slowdown=self.limit), read_axes(self.values)
        if not (jobs and axes):
            return jobs, None
        if not is_space(axes):
            configurations = configurations_of(axes)
            check_queue_size(len(jobs) * len(configurations))
            named = [{"name": job.name} if len(jobs) > 1 else {} for job in jobs]
            swept = zip(jobs, named, strict=True)
            return [j for job, n in swept for j in sweep(job.cmd, configurations, **_given(job), **n)], None
        if len(jobs) > 1:
            raise InputError(f"A search takes one command, and there are {len(jobs):,}.")
        if not (metric := self.metric.strip()):
            raise InputError("Type the name of the metric that the search is to improve.")
        if not (self.mode or mode_of(metric)):
            raise InputError(f"Choose whether the highest or the lowest {metric} is best.")
        if not 1 <= self.trials <= MOST_TRIALS:
            raise InputError(f"A search takes 1 to {MOST_TRIALS:,} trials.")
        goal = (metric, self.mode or None, "last")
        search = NewSearch(jobs[0].cmd, space_of(axes), goal, self.prune, None, _given(jobs[0]))
        return search.examples(self.trials), search


def parameters_of(jobs: list[Job]) -> list[dict[str, Any]]:
    """Return the parameters that each job will have in the results."""
    settings = settings_of([job.sweep or job.line for job in jobs], list(map(options_of, jobs)))
    return [each.parameters for each in settings]


def _given(job: Job) -> dict[str, Any]:
    """Return the arguments that a job was given, other than its command and its name."""
    plain, names = Job(job.cmd), [field.name for field in fields(job) if field.init and field.name != "name"]
    return {name: getattr(job, name) for name in names if getattr(job, name) != getattr(plain, name)}
