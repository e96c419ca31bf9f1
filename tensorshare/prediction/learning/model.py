"""The model that `ts.fit` returns, and the functions through which a lab asks it about any jobs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorshare.core.arguments import check_limit
from tensorshare.core.errors import InputError
from tensorshare.core.table import note_html
from tensorshare.datasets.tables.measurements import Floats, Mask, Measurements, Solo
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.evaluation import Evaluation
from tensorshare.prediction.explanation import Driver, Explanation
from tensorshare.prediction.learning import attribution, saving, scoring
from tensorshare.prediction.learning.baselines import BASELINES
from tensorshare.prediction.learning.completion import BUSY, prior_slowdown
from tensorshare.prediction.learning.conformal import LEAST_FAMILIES, Calibration, calibrate, least_slowdowns
from tensorshare.prediction.learning.fitted import Fitted, completion_of, family_names, inputs_of
from tensorshare.prediction.learning.learners import Learner
from tensorshare.prediction.learning.threads import one_thread
from tensorshare.prediction.learning.trials import PROBED_FROM, Validation, probed
from tensorshare.prediction.predictor import TABLE_MARGIN

STRANGE_FROM = 0.75  # From this novelty on, a job counts as unlike any that the model knows well.
_DESCRIPTIONS = {
    "completion": "matrix completion",
    "xgboost": "matrix completion with XGBoost",
    "mlp": "matrix completion with a torch network",
    "ensemble": "matrix completion with XGBoost and a torch network",
}


@dataclass(frozen=True)
class Forecast:
    """The model's own answers, as matrices with a row for each job and a column for each partner.

    Attributes:
        slowdown: The estimate, or NaN where the model has too little data.
        upper: The upper bound, which is NaN in the same cells.
        basis: What the estimate rests on, or why there is none, in words.
        strange: True where either job is unlike any that the model knows well.
    """

    slowdown: Floats
    upper: Floats
    basis: np.ndarray[tuple[int, ...], np.dtype[np.object_]]
    strange: Mask


class Model:
    """A model that predicts slowdowns among the jobs of one table. `ts.fit` and `ts.load_model` return one.

    Attributes:
        name: "xgboost", "mlp", "ensemble" or "completion".
        coverage: The share of true slowdowns that the upper bounds aim to cover.
        table: The measurements that it was fitted to.

    Example:
        >>> model = ts.fit(ts.datasets.bundled())
        >>> model.predict(["cnn wait 0 ms", "lstm wait 50 ms"])
    """

    def __init__(
        self,
        table: Measurements,
        name: str,
        coverage: float,
        learners: Mapping[str, Learner] | None = None,
        validation: Validation | None = None,
        version: int = saving.VERSION,
    ) -> None:
        self.table, self.name, self.coverage = table, name, coverage
        self._validation, self._fitted = validation, None
        self._version, self._method = version, saving.METHODS[version]
        self._calibrations = dict.fromkeys((True, False), Calibration())
        if validation:
            for kind in self._calibrations:
                rows = validation.trials.probed == kind
                self._calibrations[kind] = calibrate(
                    validation.trials[rows], validation.predicted[name][rows], coverage, self._method
                )
            self._fitted = Fitted(completion_of(table), learners or {}, self._calibrations)

    def predict(self, names: str | Iterable[str] | None = None) -> Estimates:
        """Estimate how much each named job slows beside each other one, and beside a copy of itself.

        A pair that the table has measured is given as measured. One that does not fit in memory is "unknown".

        Args:
            names: The names of jobs in the model's table. The default is all of them.

        Example:
            >>> model.predict(["cnn wait 0 ms", "lstm wait 50 ms"]).to_frame()
        """
        table = self.table
        rows = list(dict.fromkeys(map(table.names.row, _listed(names, table.jobs))))
        jobs = [table.solo[row] for row in rows]
        answers, measured = forecast(self, jobs), table.matrix()[np.ix_(rows, rows)]
        known, place = ~np.isnan(measured), {solo.job: at for at, solo in enumerate(jobs)}
        slowdown = np.where(known, measured, answers.slowdown)
        upper = np.where(known, np.maximum(measured, 1) * TABLE_MARGIN, answers.upper)
        basis, fits = answers.basis, np.array([None, True])[known.astype(int)]
        basis[known] = "in the table"
        for pair in (pair for pair in table.fits if pair not in table.slowdowns):
            if pair[0] in place and pair[1] in place:
                cell = (place[pair[0]], place[pair[1]])
                fits[cell] = table.fits[pair]
                if not table.fits[pair]:
                    slowdown[cell], upper[cell], basis[cell] = np.nan, np.nan, "does not fit in memory"
        source = np.array(["predicted", "measured", "unknown"], object)[
            np.where(np.isnan(slowdown), 2, known)
        ]
        labels = np.array(list(place), object)
        columns = {"job": labels.repeat(len(rows)), "partner": np.tile(labels, len(rows)), "fits": fits}
        columns |= {"slowdown": slowdown, "upper": upper, "source": source, "basis": basis}
        lists = {column: values.ravel().tolist() for column, values in columns.items()}
        return Estimates(table.device, list(place), lists, self._drivers_by_name)

    def explain(self, job: str, partner: str) -> Explanation:
        """Show which inputs drove the estimate for the job named `job` beside the one named `partner`.

        The factors say what the model leaned on, and not what causes the slowdown. A measured pair has only
        its measurement to show.

        Example:
            >>> table = ts.datasets.bundled().hold_out("lstm")
            >>> ts.fit(table).explain("cnn wait 0 ms", "lstm wait 50 ms")
        """
        job, partner = (self.table.jobs[self.table.names.row(name)] for name in (job, partner))
        return self.predict([job, partner]).explain(job, partner)

    def evaluate(self, table: Measurements | None = None, *, max_slowdown: float = 1.5) -> Evaluation:
        """Report the model's error against trivial baselines, its bound's coverage and its worst families.

        Args:
            table: A table from the same kind of device. Its slowdowns that the model has not seen are scored.
                The default is to hide each of the model's own families in turn.
            max_slowdown: The limit under which pairs are selected, to report coverage among those.

        Raises:
            InputError: `table` is from another kind of device, or has no slowdown that is new.

        Example:
            >>> model.evaluate(max_slowdown=1.3).bounds()
        """
        own, title = self.table, f"Model {self.name!r} on {self.table.device}"
        check_limit(max_slowdown)
        if table is not None:
            scoring.check_comparable(own, table)
        if not (self._fitted and self._validation):
            return Evaluation(
                f"{title}: nothing to evaluate", own.device, self.name, [], [self._shortage(False)]
            )
        if table is None:
            trials, predicted = self._validation.trials, self._validation.predicted
            alone = predicted[self.name]
            slowdown, upper = scoring.cross_calibrated(trials, alone, self.coverage, self._method)
            jobs, title = own.solo, f"{title}, each family held out in turn"
        else:
            jobs = [own.solo[own.names.row(s.job)] if s.job in own.families else s for s in table.solo]
            trials, alone, slowdown, upper = scoring.unseen(self._fitted, own, jobs, table)
            predicted, title = {}, f"{title}, on slowdowns that it has not seen"
        predicted, replaced = {**predicted, self.name: slowdown}, slowdown != alone
        if replaced.any():
            predicted[f"{self.name} alone"] = np.where(
                np.isin(trials.probed, trials.probed[replaced]), alone, np.nan
            )
        names = ([solo.job for solo in jobs], family_names(own, jobs))
        rows = scoring.rows(trials, names, predicted, self.name, upper, max_slowdown)
        notes = [
            f"The bound aims to cover {self.coverage:.0%}. Admitted: sharing pays, and both bounds are "
            f"within {max_slowdown:g}. Chosen: the best matching of those.",
            *filter(None, dict.fromkeys([own.credit, (table or own).credit])),
        ]
        if replaced.any():
            notes.insert(0, f"{self.name} alone: with no baseline answering where it beats the model.")
        return Evaluation(title, own.device, self.name, rows, notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and its table to one zip file, which `ts.load_model` opens. Nothing is pickled.

        Example:
            >>> model.save("model.zip")
        """
        saving.save(self._parts(), path)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. One from the release with format 1, as in a stored policy, keeps its bounds."""
        if "_version" not in state:
            learners = state["_fitted"] and state["_fitted"].learners
            parts = (state["table"], state["name"], state["coverage"], learners, state["_validation"])
            state = vars(Model(*parts, version=1))
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"Model {self.name!r}: {self._origin()}."]
        for kind, label in ((True, "Probed jobs"), (False, "Jobs with no probes")):
            found = self._calibrations[kind]
            text = (
                f"{self.coverage:.0%} bound from {found.slowdowns:,} slowdowns of {found.families} families"
            )
            if found.baseline:
                text = f"{BASELINES[found.baseline]}, which beat the model on held-out families; {text}"
            lines.append(f"{label}: {self._shortage(kind) if found.quantile is None else text}.")
        if not self._method.selective:
            lines.append("Its bounds are not calibrated for selected pairs: ts.fit(model.table) renews them.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return "".join(map(note_html, repr(self).splitlines()))

    def _parts(self) -> saving.ModelParts:
        learners = self._fitted.learners if self._fitted else {}
        return saving.ModelParts(
            self.table, self.name, self.coverage, learners, self._validation, self._version
        )

    def _drivers_by_name(self, job: str, partner: str) -> list[Driver]:
        return drivers(self, *(self.table.solo[self.table.names.row(name)] for name in (job, partner)))

    def _origin(self, baseline: str | None = None) -> str:
        predictor = f"{BASELINES[baseline]}, as the model did worse" if baseline else _DESCRIPTIONS[self.name]
        return f"{predictor}, from {len(self.table.slowdowns):,} slowdowns on {self.table.device}"

    def _shortage(self, kind: bool) -> str:
        """Say what data a bound lacks, for pairs of probed jobs if `kind` is true and else for the rest."""
        has = self._calibrations[kind]
        found = f", not {has.slowdowns} of {has.families}" if has.slowdowns else ""
        return (
            f"too little data: a {self.coverage * 100:g}% bound needs {least_slowdowns(self.coverage)} "
            f"held-out slowdowns of {LEAST_FAMILIES} families{found}"
        )


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open a model that `Model.save` wrote. No code from the file is run.

    Raises:
        InputError: The file is unreadable, damaged or of a later format, or needs a missing library.

    Example:
        >>> model = ts.load_model("model.zip")
    """
    return saving.load(path, Model)


@one_thread()
def forecast(model: Model, jobs: Sequence[Solo]) -> Forecast:
    """Estimate the slowdown of each of these jobs beside each, whether or not they are in the model's table.

    Unlike `Model.predict`, this gives the model's own answer for a measured pair too.
    """
    fitted, shape = model._fitted, (len(jobs), len(jobs))
    if fitted is None or not jobs:
        nothing, basis = np.full(shape, np.nan), np.full(shape, model._shortage(False), object)
        return Forecast(nothing, nothing, basis, np.ones(shape, bool))
    figures, row, family = inputs_of(model.table, jobs)
    traits = fitted.completion.describe(figures, row, family)
    slowdown = fitted.slowdown(traits, traits)
    upper = fitted.upper(traits, traits, slowdown)
    # Where the model relies on utilisation, a job with neither that nor probes may be busy all the time.
    if (
        fitted.completion.used[BUSY]
        and (blind := np.isnan(traits.busy) & (traits.partners < PROBED_FROM)).any()
    ):
        figures[blind, BUSY] = 100
        busiest = fitted.completion.describe(figures, row, family)
        upper = np.maximum(upper, fitted.upper(busiest, busiest, fitted.slowdown(busiest, busiest)))
    strange = fitted.completion.novelty(traits) >= STRANGE_FROM
    either = np.logical_or.outer(strange, strange)
    texts = [
        model._shortage(kind) if found.quantile is None else f"{model._origin(baseline)}{cold}{odd}"
        for kind, cold in ((False, "; no probes"), (True, ""))
        for found in [fitted.calibrations[kind]]
        for baseline in (found.baseline, found.baseline and "median")  # The second is for an unknown prior.
        for odd in ("", "; a job is unlike any that it knows well")
    ]
    no_prior = np.isnan(prior_slowdown(traits, traits))
    basis = np.array(texts, object)[4 * probed(traits, traits) + 2 * no_prior + either]
    return Forecast(np.where(np.isnan(upper), np.nan, slowdown), upper, basis, either)


@one_thread()
def drivers(model: Model, job: Solo, partner: Solo) -> list[Driver]:
    """Return the factors behind the model's estimate for a pair that `forecast` has an answer for."""
    assert model._fitted
    return attribution.drivers(model._fitted, model.table, job, partner)


def _listed(names: object, default: list[str]) -> list[object]:
    if names is None:
        return list(default)
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable):
        raise InputError(f"Expected the names of jobs in the model's table, got {names!r}.")
    return list(names)
