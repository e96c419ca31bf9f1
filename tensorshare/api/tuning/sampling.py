"""An agent's side of `lab.search`: it gives trials their values, tells Optuna their results, and prunes.

The study is kept in memory, and a new agent rebuilds it from the run's jobs and their metrics.
"""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import TrialState

from tensorshare.api.handle import RunHandle
from tensorshare.api.metrics.best import DIVERGED, is_finite
from tensorshare.api.metrics.results import Results
from tensorshare.api.metrics.tables import RunMetrics
from tensorshare.api.sweep_commands import CommandWriter, environment
from tensorshare.api.sweep_values import restored
from tensorshare.api.sweeps import arguments_for, shown_of
from tensorshare.api.tuning.plan import SearchPlan
from tensorshare.api.tuning.searching import is_trial
from tensorshare.core.errors import InputError
from tensorshare.core.functions import RUNNER, is_call, plain
from tensorshare.core.job import Job, changed
from tensorshare.core.records import ENDED
from tensorshare.core.secrets import masked_data
from tensorshare.hook._tensorshare_files import SAMPLED
from tensorshare.runtime.keeper.folder import JobFolder, Launch
from tensorshare.runtime.store import JobRow
from tensorshare.runtime.store.agents import TRIAL

_RANDOM_TRIALS = 10  # TPE samples its first trials at random, so nothing is lost by sampling those at once.


class Sampler:
    """The study of one search."""

    def __init__(self, run: RunHandle, plan: SearchPlan) -> None:
        self._run, self._plan, self._metrics = run, plan, RunMetrics([run])
        self._choices = {name: list(map(restored, values)) for name, values in plan.choices.items()}
        self._trials: dict[
            int, optuna.Trial
        ] = {}  # By its job's id, this has each trial that has not been told.
        self._told: set[int] = set()
        self._reported: dict[
            int, int
        ] = {}  # By its job's id, this counts a trial's values that have been seen.
        self._sampled = 0
        earlier = sum(is_trial(row) and row.pending != TRIAL for row in run.rows())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # With the same seed, a later agent would sample the first trials again.
        seed = None if plan.seed is None else (plan.seed + earlier) % 2**32
        self._study = optuna.create_study(
            direction="maximize" if plan.mode == "max" else "minimize",
            sampler=optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_RANDOM_TRIALS, constant_liar=True
            ),
            pruner=optuna.pruners.MedianPruner(),
        )

    def observe(self) -> None:
        """Tell the study all that the trials have done since the last call, and prune those that it would."""
        results = self._metrics.read()
        rows = {at: job.row for at, job in enumerate(results.jobs) if is_trial(job.row)}
        sampled = {at: row for at, row in rows.items() if row.pending != TRIAL}
        self._sampled = len(sampled)
        for job in self._trials.keys() - {row.id for row in sampled.values()}:  # A retry has taken its place.
            self._study.tell(self._trials.pop(job), state=TrialState.FAIL)
        if not any(row.status.state == "done" for row in sampled.values()):
            metric = None  # The name may yet turn out to fit another metric, and nothing could be pruned.
        elif (metric := self._metric_in(results)) is None:
            return
        for at, row in sorted(sampled.items(), key=lambda each: each[1].status.state not in ENDED):
            if row.id in self._told:
                continue
            trial = self._trials.get(row.id) or self._adopt(row)
            if metric and self._plan.prune and self._report(trial, results, at, metric) and not row.cancel:
                self._run.store.agents.prune(row.id)
            if row.status.state in ENDED:
                self._tell(row, results, at, metric)

    def _metric_in(self, results: Results) -> str | None:
        """Return the name of the search's metric. If it has none, the further trials would be in vain."""
        try:
            return results.resolve(self._plan.metric)
        except InputError as error:
            self._run.store.agents.refuse(self._run.id, f"the search cannot judge its trials. {error}")
            return None

    def _adopt(self, row: JobRow) -> optuna.Trial:
        """Begin the trial of a job that an earlier agent has sampled, or that has been retried."""
        values = {name: row.options["parameters"].get(name) for name in self._plan.ranges}
        for name, choices in self._choices.items():
            shown = [masked_data(plain(choice), name=name) for choice in choices]
            values[name] = shown.index(values[name]) if values[name] in shown else 0
        self._study.enqueue_trial(values)
        self._ask(row)
        return self._trials[row.id]

    def _ask(self, row: JobRow) -> dict[str, Any]:
        trial = self._trials[row.id] = self._study.ask()
        return {name: each.sample(trial, name) for name, each in self._plan.ranges.items()}

    def _report(self, trial: optuna.Trial, results: Results, at: int, metric: str) -> bool:
        """Report a trial's new values, and tell whether it should be pruned.

        Of a long curve, only those values are reported whose number has two significant digits.
        """
        job, key = results.jobs[at], results.keys[at].get(metric)
        seen = self._reported.get(job.row.id, 0)
        count = job.metrics.summaries[key].count if key else 0
        steps = [step for step in range(seen, count) if step < 100 or not step % 10 ** (len(str(step)) - 2)]
        self._reported[job.row.id] = count
        values = job.metrics.points().get(key, ([], []))[1] if key and steps else []
        steps = [step for step in steps if step < len(values) and not isinstance(values[step], str)]
        for step in steps:
            trial.report(float(values[step]), step)
        return bool(steps) and job.row.status.state not in ENDED and trial.should_prune()

    def _tell(self, row: JobRow, results: Results, at: int, metric: str | None) -> None:
        trial, key, read = (
            self._trials.pop(row.id),
            results.keys[at].get(metric or ""),
            results.jobs[at].metrics,
        )
        value = read.summaries[key].last if key else None
        if key and self._plan.at == "best" and (peak := read.peak(key, self._plan.mode)):
            value = peak[0]
        if row.pruned or (row.status.state == "done" and results.flaws[at] == DIVERGED):
            # Unlike a failure, this teaches the sampler to keep away from those values.
            self._study.tell(trial, state=TrialState.PRUNED)
        elif row.status.state == "done" and is_finite(value):
            self._study.tell(trial, float(value or 0))
        else:
            self._study.tell(trial, state=TrialState.FAIL)
        self._told.add(row.id)

    def room(self, rows: Sequence[JobRow], devices: int) -> int:
        """Count the trials to sample now. Only one waits for each device, so that it knows the results."""
        waiting = sum(
            is_trial(row) and not row.is_pending and row.status.state == "queued" and not row.status.on_device
            for row in rows
        )
        return max(devices - waiting, _RANDOM_TRIALS - self._sampled)

    def sample(self, row: JobRow, launch: Launch) -> Job:
        """Sample a pending trial, and return its job with those values."""
        store, plan, drawn = self._run.store, self._plan, self._ask(row)
        chosen = {name: self._choices[name][v] if name in self._choices else v for name, v in drawn.items()}
        stored, names = store.described(row.id)
        template = changed(stored, env={name: launch.env.get(name, "") for name in names} | plan.env)
        if not is_call(template.cmd):
            writer = CommandWriter(template, [chosen], plan.style, plan.flags, plan.lists, launch.snapshot)
            return changed(template, **arguments_for(template, writer, plan.profiled, chosen))
        (JobFolder.of(store.folder, row.id).products / SAMPLED).write_text(json.dumps(drawn))
        shown = {name: f"{name}={masked_data(value, name=name)}" for name, value in chosen.items()}
        start = 3 + len(RUNNER)
        return changed(
            template,
            cmd=[*template.cmd[:start], *(shown.get(w.partition("=")[0], w) for w in template.cmd[start:])],
            workload=" ".join([template.profile_key, *(shown[name] for name in plan.profiled)]),
            env=environment(template.env, chosen),
            parameters={**(template.parameters or {}), **shown_of(chosen)},
        )
