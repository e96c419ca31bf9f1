"""`ts.fit`, which hides each family in turn, learns from the errors, picks a model and calibrates it."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorshare.core.arguments import is_number
from tensorshare.core.errors import InputError
from tensorshare.datasets.tables.measurements import Floats, Ints, Measurements, checked
from tensorshare.prediction.learning import trials as hidden
from tensorshare.prediction.learning.baselines import answers, better_baseline, mean_error
from tensorshare.prediction.learning.conformal import LEAST_FAMILIES
from tensorshare.prediction.learning.fitted import corrected, inputs_of
from tensorshare.prediction.learning.learners import MODELS, MODULES, Library, library
from tensorshare.prediction.learning.model import Model
from tensorshare.prediction.learning.threads import one_thread
from tensorshare.prediction.learning.trials import Trials, Validation

MOST_MEASURED_JOBS = 500


def fit(table: Measurements, model: str | None = None, coverage: float = 0.9) -> Model:
    """Fit a model of slowdown on the table's device, with upper bounds calibrated on held-out families.

    The bounds are calibrated both on all pairs and on those that a scheduler would select. Where the median
    slowdown or the contention prior does better on held-out families, it answers in the model's place.
    With too little data for a bound, the model reports unmeasured pairs as "unknown".

    Args:
        table: Measurements from `ts.read_measurements`, `ts.datasets` or `lab.measurements()`. Up to 500 jobs
            may have measured pairs.
        model: "xgboost", "mlp" (torch), "ensemble" (both) or "completion" (neither). The default is the one
            that validates best, of those whose libraries are installed.
        coverage: The share of true slowdowns that should be within the bound, from 0.5 to under 1.

    Raises:
        InputError: An argument is invalid, or the named model's library is not installed.

    Example:
        >>> model = ts.fit(ts.datasets.bundled(), model="xgboost")
        >>> model.predict(["cnn wait 0 ms", "lstm wait 50 ms"])
    """
    checked(table)
    if model is not None and (not isinstance(model, str) or model not in MODELS):
        raise InputError(f"Unknown model {model!r}. Choose from: {', '.join(MODELS)}.")
    if not is_number(coverage) or not 0.5 <= coverage < 1:
        raise InputError(f"coverage must be at least 0.5 and under 1, such as 0.9, not {coverage!r}.")
    measured = len({job for pair in table.slowdowns for job in pair})
    if measured > MOST_MEASURED_JOBS:
        raise InputError(f"{measured:,} jobs have measured pairs; a model takes up to {MOST_MEASURED_JOBS}.")
    return _best_of(table, [model] if model else list(MODELS), float(coverage))


def fit_for_lab(table: Measurements, coverage: float = 0.9) -> Model:
    """Fit the model that a lab schedules by. It tries no network, since torch is slow to import."""
    return _best_of(table, ("xgboost", "completion"), coverage)


def _best_of(table: Measurements, candidates: Sequence[str], coverage: float) -> Model:
    """Fit the candidate models and return the one that validates best.

    A candidate whose library is missing is passed over. If it is the only candidate, InputError is raised.
    """
    libraries = {}
    for learner in (name for name in MODULES if any(name in MODELS[model] for model in candidates)):
        try:
            libraries[learner] = library(learner)
        except ImportError as error:
            if len(candidates) == 1:
                raise InputError(
                    f"model={candidates[0]!r} needs {error.name}, which is not installed."
                ) from error
    candidates = [name for name in candidates if set(MODELS[name]) <= set(libraries)]
    return _validated(table, candidates, libraries, coverage)


@one_thread()  # The limit reaches only libraries that are loaded, so the caller imports the learners first.
def _validated(
    table: Measurements, candidates: Sequence[str], libraries: Mapping[str, Library], coverage: float
) -> Model:
    (figures, _, family), slowdown = inputs_of(table, table.solo), table.matrix()
    parts = list(hidden.hidden_families(figures, family, slowdown))
    if len({part.fold[0] for part in parts}) < LEAST_FAMILIES:
        return Model(table, candidates[0], coverage)
    trials = hidden.joined(parts)
    errors = np.log(trials.measured / trials.completed)
    corrections = _out_of_fold(libraries, trials, errors, hidden.folds_of(family, slowdown))
    predicted = {
        name: corrected(trials.completed, _mean([corrections[each] for each in MODELS[name]]), trials.least)
        for name in candidates
    }
    name = min(candidates, key=lambda name: _score(trials, predicted[name]))
    learners = {each: libraries[each].train(trials.features, errors) for each in MODELS[name]}
    return Model(table, name, coverage, learners, Validation(trials, predicted))


def _out_of_fold(
    libraries: Mapping[str, Library], trials: Trials, errors: Floats, folds: Ints
) -> dict[str, Floats]:
    """Return each fold's corrections, from learners that saw no pair with a job of that fold."""
    corrections = {name: np.zeros(len(trials)) for name in libraries}
    for fold in np.unique(trials.fold):
        asked, seen = trials.fold == fold, (folds[trials.job] != fold) & (folds[trials.partner] != fold)
        for name in libraries if seen.any() else ():
            learner = libraries[name].train(trials.features[seen], errors[seen])
            corrections[name][asked] = learner.predict(trials.features[asked])
    return corrections


def _mean(corrections: Sequence[Floats]) -> Floats:
    return sum(corrections, np.zeros(1)) / max(1, len(corrections))


def _score(trials: Trials, predicted: Floats) -> float:
    """Return the mean error among probed pairs times that among the rest. Lower is better.

    In a product, a gain of a tenth counts the same with probes as without, where errors are larger. Where
    a baseline would answer in the model's place, its error is the one that counts.
    """
    score = 1.0
    for rows in (trials.probed, ~trials.probed):
        if rows.any():
            some, own = trials[rows], predicted[rows]
            score *= mean_error(some, answers(some, own, better_baseline(some, own)))
    return score
