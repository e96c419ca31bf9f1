"""The scoring of held-out predictions, which gives the rows of an evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np

from tensorshare.core.errors import InputError
from tensorshare.datasets.tables.measurements import Floats, Mask, Measurements, Solo, checked
from tensorshare.prediction.evaluation import Scored
from tensorshare.prediction.learning.completion import PROBES
from tensorshare.prediction.learning.conformal import calibrate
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


def cross_calibrated(trials: Trials, predicted: Floats, coverage: float) -> Floats:
    """Return an upper bound for each trial, calibrated on the other folds alone.

    Calibrating on a trial's own fold would make the coverage right by construction.
    """
    upper = np.full(len(trials), np.nan)
    for fold in np.unique(trials.fold):
        for kind in (trials.probed, ~trials.probed):
            asked, seen = kind & (trials.fold == fold), kind & (trials.fold != fold)
            margin = calibrate(trials[seen], predicted[seen], coverage)
            upper[asked] = margin.upper(predicted[asked], trials.novelty[asked])
    return upper


@one_thread()
def unseen(
    fitted: Fitted, own: Measurements, jobs: Sequence[Solo], test: Measurements
) -> tuple[Trials, Floats, Floats]:
    """Return trials for the slowdowns in `test` that are not in `own`, with their estimates and bounds."""
    truth = test.matrix()
    for job, partner in own.slowdowns.keys() & test.slowdowns.keys():
        truth[test.names.row(job), test.names.row(partner)] = np.nan
    traits, asked = fitted.completion.describe(*inputs_of(own, jobs)), ~np.isnan(truth)
    slowdown = fitted.slowdown(traits, traits)
    trials = trials_of(fitted.completion, traits, truth, traits.partners <= PROBES, 0)
    return trials, slowdown[asked], fitted.upper(traits, traits, slowdown)[asked]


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
    admitted, chosen = _selected(trials, predicted[model], upper, max_slowdown)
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
        )
        for at in range(len(trials))
    ]


def _selected(trials: Trials, slowdown: Floats, upper: Floats, limit: float) -> tuple[Mask, Mask]:
    """Tell which trials `select_pairs` would admit, and which it would choose, for jobs of unknown length.

    Selection favours pairs that were predicted too low.
    """
    admitted, chosen = np.zeros((2, len(trials)), bool)
    for fold, kind in set(zip(trials.fold, trials.probed, strict=True)):
        within = np.flatnonzero((trials.fold == fold) & (trials.probed == kind) & (upper <= limit))
        row = {(int(trials.job[at]), int(trials.partner[at])): at for at in within}
        verdicts = {}
        for (a, b), at in row.items():
            if (b, a) in row and (rate := throughput(slowdown[at], slowdown[row[b, a]])) >= WORTHWHILE:
                admitted[at] = True
                if a < b:
                    verdicts[a, b] = Verdict(True, "", rate)
        for a, b in best_pairs(verdicts):
            chosen[[row[a, b], row[b, a]]] = True
    return admitted, chosen
