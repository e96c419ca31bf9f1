"""The completion, its learners and its margins, as one function from two jobs' traits to an estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorshare.datasets.tables.measurements import Floats, Ints, Measurements, Solo, figures_of
from tensorshare.prediction.learning.completion import Completion, Traits
from tensorshare.prediction.learning.conformal import Margin
from tensorshare.prediction.learning.features import pair_features
from tensorshare.prediction.learning.learners import Learner
from tensorshare.prediction.learning.threads import one_thread
from tensorshare.prediction.learning.trials import pair_novelty, probed


@dataclass(frozen=True)
class Fitted:
    completion: Completion
    learners: Mapping[str, Learner]
    margins: Mapping[bool, Margin]  # by whether both jobs are probed

    def slowdown(self, jobs: Traits, partners: Traits) -> Floats:
        if not self.learners:
            return self.completion.slowdown(jobs, partners)
        completed, features = pair_features(self.completion, jobs, partners)
        rows = features.reshape(-1, features.shape[-1])
        correction = np.mean([learner.predict(rows) for learner in self.learners.values()], 0)
        return corrected(completed, correction.reshape(completed.shape), jobs.least[:, None])

    def upper(self, jobs: Traits, partners: Traits, slowdown: Floats) -> Floats:
        """NaN where there is too little data."""
        novelty = pair_novelty(self.completion, jobs, partners)
        bounds = (self.margins[kind].upper(slowdown, novelty) for kind in (True, False))
        return np.where(probed(jobs, partners), *bounds)


def corrected(completed: Floats, correction: Floats, least: Floats) -> Floats:
    return np.maximum(completed * np.exp(correction), least)


def inputs_of(table: Measurements, jobs: Sequence[Solo]) -> tuple[Floats, Ints, Ints]:
    """The figures, rows and family numbers by which a completion of `table` knows any jobs."""
    rows = {name: row for row, name in enumerate(table.jobs)}
    numbers = {name: number for number, name in enumerate(family_names(table, jobs))}
    return (
        figures_of(jobs),
        np.array([rows.get(solo.job, -1) for solo in jobs], np.intp),
        np.array([numbers[solo.family] for solo in jobs], np.intp),
    )


def family_names(table: Measurements, jobs: Sequence[Solo] = ()) -> list[str]:
    return list(dict.fromkeys(solo.family for solo in (*table.solo, *jobs)))


@one_thread()
def completion_of(table: Measurements) -> Completion:
    figures, _, family = inputs_of(table, table.solo)
    return Completion(figures, family, table.matrix())
