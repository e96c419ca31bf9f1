"""The scoring of held-out predictions, which gives the rows of an evaluation."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorshare.core.errors import InputError
from tensorshare.datasets.tables.measurements import Floats, Mask, Measurements, Solo, checked
from tensorshare.prediction.evaluation import Scored
from tensorshare.prediction.learning.baselines import answers
from tensorshare.prediction.learning.completion import PROBES
from tensorshare.prediction.learning.conformal import Method, calibrate
from tensorshare.prediction.learning.fitted import Fitted, inputs_of
from tensorshare.prediction.learning.threads import one_thread
from tensorshare.prediction.learning.trials import Trials, trials_of
from tensorshare.scheduling.budget.feasibility import throughput
from tensorshare.scheduling.selection import WORTHWHILE, Verdict, best_pairs


def check_comparable(own: Measurements, other: Measurements) -> None:
    """Raise InputError unless `other` is from the same kind of device as `own`, and has a new slowdown."""
    if checked(other).device.casefold() != own.device.casefold():
        raise InputError(f"The model is for {own.device!r}, and the table was measured on {other.device!r}.")
    if not other.slowdowns.keys() - own.slowdowns.keys():
        raise InputError(
            "The model was fitted to all of that table's slowdowns. Call evaluate() with no table."
        )


def cross_calibrated(
    trials: Trials, predicted: Floats, coverage: float, method: Method
) -> tuple[Floats, Floats]:
    """Return an estimate and an upper bound for each trial, calibrated on the other folds alone.

    Calibrating on a trial's own fold would make the coverage right, and the model no worse than a baseline,
    by construction.
    """
    slowdown, upper = np.full((2, len(trials)), np.nan)
    for fold in np.unique(trials.fold):
        for kind in (trials.probed, ~trials.probed):
            asked, seen = kind & (trials.fold == fold), kind & (trials.fold != fold)
            calibration = calibrate(trials[seen], predicted[seen], coverage, method)
            slowdown[asked] = answers(trials[asked], predicted[asked], calibration.baseline)
            upper[asked] = calibration.upper(slowdown[asked], trials.novelty[asked])
    return slowdown, upper


@one_thread()
def unseen(
    fitted: Fitted, own: Measurements, jobs: Sequence[Solo], test: Measurements
) -> tuple[Trials, Floats, Floats, Floats]:
    """Return trials for the slowdowns in `test` that are not in `own`, and three arrays of answers to them.

    These are the model's estimates with no baseline in its place, the estimates given, and their bounds.
    """
    truth = test.matrix()
    for job, partner in own.slowdowns.keys() & test.slowdowns.keys():
        truth[test.names.row(job), test.names.row(partner)] = np.nan
    traits, asked = fitted.completion.describe(*inputs_of(own, jobs)), ~np.isnan(truth)
    slowdown = fitted.slowdown(traits, traits)
    trials = trials_of(fitted.completion, traits, truth, traits.partners <= PROBES, 0)
    alone = fitted.estimate(traits, traits, None)
    return trials, alone[asked], slowdown[asked], fitted.upper(traits, traits, slowdown)[asked]


def rows(
    trials: Trials,
    names: tuple[Sequence[str], Sequence[str]],
    predicted: Mapping[str, Floats],
    model: str,
    upper: Floats,
    max_slowdown: float,
) -> list[Scored]:
    """Return a scored row for each trial, with the predictions of every model and baseline.

    Args:
        names: The names of the jobs and of the families, indexed by their numbers in `trials`.
        model: The key in `predicted` of the model that is being evaluated.
    """
    admitted = _admitted(trials, predicted[model], upper, max_slowdown)
    chosen = _chosen(trials, predicted[model], admitted)
    good = _admitted(trials, trials.measured, trials.measured, max_slowdown)
    guesses = {
        **predicted,
        "median": trials.median,
        "prior": trials.prior,
        "no slowdown": np.ones(len(trials)),
    }
    jobs, families = names
    return [
        Scored(
            jobs[trials.job[at]],
            jobs[trials.partner[at]],
            families[trials.family[at]],
            bool(trials.probed[at]),
            float(trials.measured[at]),
            {name: float(values[at]) for name, values in guesses.items()},
            float(upper[at]),
            bool(admitted[at]),
            bool(chosen[at]),
            bool(good[at]),
        )
        for at in range(len(trials))
    ]


def _admitted(trials: Trials, slowdown: Floats, upper: Floats, limit: float) -> Mask:
    """Tell which trials `select_pairs` would admit, for jobs of unknown length."""
    admitted = np.zeros(len(trials), bool)
    for row in _batches(trials, upper <= limit):
        for (a, b), at in row.items():
            admitted[at] = (b, a) in row and throughput(slowdown[at], slowdown[row[b, a]]) >= WORTHWHILE
    return admitted


def _chosen(trials: Trials, slowdown: Floats, admitted: Mask) -> Mask:
    """Tell which of the admitted trials are in the best matching of their batch."""
    chosen = np.zeros(len(trials), bool)
    for row in _batches(trials, admitted):
        rates = {(a, b): throughput(slowdown[at], slowdown[row[b, a]]) for (a, b), at in row.items() if a < b}
        for a, b in best_pairs({pair: Verdict(True, "", rate) for pair, rate in rates.items()}):
            chosen[[row[a, b], row[b, a]]] = True
    return chosen


def _batches(trials: Trials, among: Mask) -> Iterator[dict[tuple[int, int], int]]:
    """Yield the rows of the marked trials by (job, partner), once for each fold and kind of pair."""
    for fold, kind in set(zip(trials.fold, trials.probed, strict=True)):
        within = np.flatnonzero((trials.fold == fold) & (trials.probed == kind) & among)
        yield {(int(trials.job[at]), int(trials.partner[at])): int(at) for at in within}
