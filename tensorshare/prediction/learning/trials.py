"""Predictions for families that were hidden from the model, which it learns from and is judged on.

Pairs within a family are near copies of each other. Hiding rows at random would leave those copies in
view, and promise a new model an accuracy that it never gets.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from tensorshare.datasets.tables.measurements import Floats, Ints, Mask
from tensorshare.prediction.learning.completion import Completion, Traits, choose_probes, prior_slowdown
from tensorshare.prediction.learning.features import Features, pair_features

MOST_FOLDS = 8
MOST_JOBS = 80  # Trials use only so many jobs of a larger table. Their bounds then err on the wide side.
PROBED_FROM = 2  # A job counts as probed once it has been measured with this many partners.


@dataclass(frozen=True)
class Trials:
    """Slowdowns that were predicted without being seen. Each array has a row for each of them.

    Attributes:
        job: The row number of the job that was slowed.
        partner: The row number of its partner.
        family: The number of the family that was new to the model.
        fold: The number of the set of families that were hidden together.
        probed: True if both jobs had co-runs to go by.
        novelty: The sum of the two jobs' novelties.
        measured: The true slowdown.
        completed: The completion's estimate, before any learner's correction.
        median: The median of the slowdowns that the model did see.
        prior: The contention prior's estimate, or NaN where a busy share is unknown.
        least: The floor of the job's estimates.
        features: What the learners see of the pair.
    """

    job: Ints
    partner: Ints
    family: Ints
    fold: Ints
    probed: Mask
    novelty: Floats
    measured: Floats
    completed: Floats
    median: Floats
    prior: Floats
    least: Floats
    features: Features

    def __getitem__(self, rows: Mask) -> "Trials":
        return Trials(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.job)


def probed(jobs: Traits, partners: Traits) -> Mask:
    """Tell whether both jobs of each pair have co-runs to go by. Other pairs are calibrated separately."""
    return np.outer(jobs.partners >= PROBED_FROM, partners.partners >= PROBED_FROM)


def pair_novelty(completion: Completion, jobs: Traits, partners: Traits) -> Floats:
    """Return the sum of the two jobs' novelties, from 0 to 2, for each job beside each partner."""
    return np.add.outer(completion.novelty(jobs), completion.novelty(partners))


def trials_of(completion: Completion, jobs: Traits, truth: Floats, new: Mask, fold: int) -> Trials:
    """Return a trial for each cell of `truth` that is not NaN, with the completion's answer for it.

    Both axes of `truth` go by `jobs`, and `new` marks those that are new to the model.
    """
    asked = ~np.isnan(truth)
    job, partner = np.nonzero(asked)
    completed, features = pair_features(completion, jobs, jobs)
    return Trials(
        job,
        partner,
        jobs.family[np.where(new[partner] & ~new[job], partner, job)],
        np.full(len(job), fold),
        probed(jobs, jobs)[asked],
        pair_novelty(completion, jobs, jobs)[asked],
        truth[asked],
        completed[asked],
        np.full(len(job), completion.typical),
        prior_slowdown(jobs, jobs)[asked],
        jobs.least[job],
        features[asked],
    )


def joined(parts: Sequence[Trials]) -> Trials:
    """Concatenate several sets of trials into one."""
    return Trials(*(np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(Trials)))


def folds_of(family: Ints, slowdown: Floats) -> Ints:
    """Return each job's fold, or -1 if its family has no measured pair. A family is never split."""
    measured = ~np.isnan(slowdown)
    families = np.unique(family[measured.any(0) | measured.any(1)])
    return np.where(np.isin(family, families), np.searchsorted(families, family) % MOST_FOLDS, -1)


def hidden_families(figures: Floats, family: Ints, slowdown: Floats) -> Iterator[Trials]:
    """Hide each fold in turn and yield its trials: once with its probe co-runs kept, and once with none."""
    slowdown = _sample(family, slowdown)
    measured, folds = ~np.isnan(slowdown), folds_of(family, slowdown)
    for fold in range(folds.max(initial=-1) + 1):
        new = folds == fold
        touched = measured & np.logical_or.outer(new, new)
        for hidden in (touched & ~_probe_runs(slowdown, family, new), touched):
            if (measured & ~hidden).any() and hidden.any():
                completion = Completion(figures, family, np.where(hidden, np.nan, slowdown))
                yield trials_of(completion, completion.traits, np.where(hidden, slowdown, np.nan), new, fold)


def _probe_runs(slowdown: Floats, family: Ints, new: Mask) -> Mask:
    """Mark the co-runs beside the probes, which the new jobs keep while their other pairs are hidden.

    A job that has no other co-runs gives up one of these, so that it can be tested on it.
    """
    measured = ~np.isnan(slowdown)
    either = measured | measured.T
    corun_counts = np.where(new, 0, either[new].sum(0))
    # A probe must have nearly as many co-runs with the new jobs as the job that has the third most.
    allowed = corun_counts >= max(1, 0.75 * np.sort(corun_counts)[-3:][0])
    kept = np.zeros_like(measured)
    kept[np.ix_(new, choose_probes(slowdown, family, allowed))] = True
    kept &= either
    for job in np.flatnonzero(new & kept.any(1) & (kept.sum(1) == either.sum(1))):
        partners = np.flatnonzero(kept[job])
        kept[job, partners[job % len(partners)]] = False
    return kept | kept.T


def _sample(family: Ints, slowdown: Floats) -> Floats:
    """Keep only the slowdowns among the probes and `MOST_JOBS` jobs, and set the rest to NaN.

    The jobs are taken from each family in turn, the most measured first.
    """
    counts = (~np.isnan(slowdown)).sum(0) + (~np.isnan(slowdown)).sum(1)
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    turn = [np.count_nonzero(family[order[:at]] == family[job]) for at, job in enumerate(order)]
    kept = np.zeros(len(family), bool)
    kept[order[np.argsort(turn, kind="stable")][:MOST_JOBS]] = True
    kept[choose_probes(slowdown, family)] = True
    return np.where(np.outer(kept, kept), slowdown, np.nan)


@dataclass(frozen=True)
class Validation:
    """A model's held-out trials, and what each model that was tried predicted for them, by its name."""

    trials: Trials
    predicted: Mapping[str, Floats]
