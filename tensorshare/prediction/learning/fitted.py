"""The fitted parts of a model, and the conversion of a table's jobs to the arrays that those take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorshare.datasets.tables.measurements import Floats, Ints, Measurements, Solo, figures_of
from tensorshare.prediction.learning.baselines import baseline_slowdown
from tensorshare.prediction.learning.completion import Completion, Traits, prior_slowdown
from tensorshare.prediction.learning.conformal import Calibration
from tensorshare.prediction.learning.features import pair_features
from tensorshare.prediction.learning.learners import Learner
from tensorshare.prediction.learning.threads import one_thread
from tensorshare.prediction.learning.trials import pair_novelty, probed


@dataclass(frozen=True)
class Fitted:
    """A completion, its learners and its calibrations, which turn two jobs' traits into an estimate.

    Attributes:
        learners: The learners that correct the completion, by name. There may be none.
        calibrations: The choice of predictor and its margins, keyed by whether both jobs are probed.
    """

    completion: Completion
    learners: Mapping[str, Learner]
    calibrations: Mapping[bool, Calibration]

    def slowdown(self, jobs: Traits, partners: Traits) -> Floats:
        """Estimate the slowdown of each job beside each partner, by a baseline where that was better."""
        slowdown = self.estimate(jobs, partners, None)
        for kind, calibration in self.calibrations.items():
            if calibration.baseline:
                simple = self.estimate(jobs, partners, calibration.baseline)
                slowdown = np.where(probed(jobs, partners) == kind, simple, slowdown)
        return slowdown

    def estimate(self, jobs: Traits, partners: Traits, baseline: str | None) -> Floats:
        """Return the named baseline's estimates, or else the completion's with the learners' correction."""
        if baseline:
            prior = prior_slowdown(jobs, partners)
            return baseline_slowdown(baseline, self.completion.typical, prior, jobs.least[:, None])
        if not self.learners:
            return self.completion.slowdown(jobs, partners)
        completed, features = pair_features(self.completion, jobs, partners)
        rows = features.reshape(-1, features.shape[-1])
        correction = np.mean([learner.predict(rows) for learner in self.learners.values()], 0)
        return corrected(completed, correction.reshape(completed.shape), jobs.least[:, None])

    def upper(self, jobs: Traits, partners: Traits, slowdown: Floats) -> Floats:
        """Return the upper bound for each estimate in `slowdown`, or NaN where there is too little data."""
        novelty = pair_novelty(self.completion, jobs, partners)
        bounds = (self.calibrations[kind].upper(slowdown, novelty) for kind in (True, False))
        return np.where(probed(jobs, partners), *bounds)


def corrected(completed: Floats, correction: Floats, least: Floats) -> Floats:
    """Apply a correction, which is a log factor, to the completion's slowdowns, with `least` as a floor."""
    return np.maximum(completed * np.exp(correction), least)


def inputs_of(table: Measurements, jobs: Sequence[Solo]) -> tuple[Floats, Ints, Ints]:
    """Return the figures, rows and family numbers by which a completion of `table` knows these jobs.

    A job that is not in the table has the row -1.
    """
    rows = {name: row for row, name in enumerate(table.jobs)}
    numbers = {name: number for number, name in enumerate(family_names(table, jobs))}
    return (
        figures_of(jobs),
        np.array([rows.get(solo.job, -1) for solo in jobs], np.intp),
        np.array([numbers[solo.family] for solo in jobs], np.intp),
    )


def family_names(table: Measurements, jobs: Sequence[Solo] = ()) -> list[str]:
    """List the families of the table and then any others of `jobs`. A family's index is its number."""
    return list(dict.fromkeys(solo.family for solo in (*table.solo, *jobs)))


@one_thread()
def completion_of(table: Measurements) -> Completion:
    """Fit a completion to all of a table's measurements."""
    figures, _, family = inputs_of(table, table.solo)
    return Completion(figures, family, table.matrix())
