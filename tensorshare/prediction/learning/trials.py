"""Predictions for families that were hidden from the model: what it learns from, and is judged on.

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
MOST_JOBS = 80  # of a larger table; bounds from a part of it err on the wide side
PROBED_FROM = 2  # partners that a job was measured with


@dataclass(frozen=True)
class Trials:
    """A row for each slowdown that was predicted without being seen."""

    job: Ints
    partner: Ints
    family: Ints  # that was new to the model
    fold: Ints
    probed: Mask
    novelty: Floats
    measured: Floats
    completed: Floats
    median: Floats  # of the slowdowns that the model did see
    prior: Floats
    least: Floats
    features: Features

    def __getitem__(self, rows: Mask) -> "Trials":
        return Trials(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.job)


def probed(jobs: Traits, partners: Traits) -> Mask:
    """Whether both jobs of each pair have co-runs to go by. Other pairs are calibrated apart."""
    return np.outer(jobs.partners >= PROBED_FROM, partners.partners >= PROBED_FROM)


def pair_novelty(completion: Completion, jobs: Traits, partners: Traits) -> Floats:
    return np.add.outer(completion.novelty(jobs), completion.novelty(partners))


def trials_of(completion: Completion, jobs: Traits, truth: Floats, new: Mask, fold: int) -> Trials:
    """The completion's answers for the cells of `truth` that are not NaN, among `jobs`."""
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
    return Trials(*(np.concatenate([getattr(p, field.name) for p in parts]) for field in fields(Trials)))


def folds_of(family: Ints, slowdown: Floats) -> Ints:
    """Each job's fold, or -1 if its family has no measured pair."""
    measured = ~np.isnan(slowdown)
    families = np.unique(family[measured.any(0) | measured.any(1)])
    return np.where(np.isin(family, families), np.searchsorted(families, family) % MOST_FOLDS, -1)


def hidden_families(figures: Floats, family: Ints, slowdown: Floats) -> Iterator[Trials]:
    """Each fold in turn is made new: once with its co-runs beside the probes, and once with none."""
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
    """The co-runs that the new jobs keep. One that has no others gives up one of these, to be tested on."""
    measured = ~np.isnan(slowdown)
    either = measured | measured.T
    company = np.where(new, 0, either[new].sum(0))
    # As well known to the new jobs as the third best known, or nearly.
    allowed = company >= max(1, 0.75 * np.sort(company)[-3:][0])
    kept = np.zeros_like(measured)
    kept[np.ix_(new, choose_probes(slowdown, family, allowed))] = True
    kept &= either
    for job in np.flatnonzero(new & kept.any(1) & (kept.sum(1) == either.sum(1))):
        partners = np.flatnonzero(kept[job])
        kept[job, partners[job % len(partners)]] = False
    return kept | kept.T


def _sample(family: Ints, slowdown: Floats) -> Floats:
    """The slowdowns among the probes and MOST_JOBS jobs: the best measured of each family in turn."""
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
