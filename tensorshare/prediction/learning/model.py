"""What `ts.fit` returns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorshare.core.arguments import check_limit
from tensorshare.core.errors import InputError
from tensorshare.core.table import note_html
from tensorshare.datasets.tables.measurements import Floats, Mask, Measurements, Solo
from tensorshare.prediction.estimates import Estimates
from tensorshare.prediction.evaluation import Evaluation
from tensorshare.prediction.explanation import Driver, Explanation
from tensorshare.prediction.learning import attribution, saving, scoring
from tensorshare.prediction.learning.completion import BUSY
from tensorshare.prediction.learning.conformal import LEAST_FAMILIES, Margin, calibrate, least_slowdowns
from tensorshare.prediction.learning.fitted import Fitted, completion_of, family_names, inputs_of
from tensorshare.prediction.learning.learners import Learner
from tensorshare.prediction.learning.threads import one_thread
from tensorshare.prediction.learning.trials import PROBED_FROM, Validation, probed
from tensorshare.prediction.predictor import TABLE_MARGIN

STRANGE_FROM = 0.75  # novelty
_DESCRIPTIONS = {
    "completion": "matrix completion",
    "xgboost": "matrix completion with XGBoost",
    "mlp": "matrix completion with a torch network",
    "ensemble": "matrix completion with XGBoost and a torch network",
}


@dataclass(frozen=True)
class Forecast:
    """The model's own answers, each job beside each. NaN where it has too little data."""

    slowdown: Floats
    upper: Floats
    basis: np.ndarray[tuple[int, ...], np.dtype[np.object_]]
    strange: Mask  # one of the two is unlike any job that the model knows well


class Model:
    """Predicts slowdowns among the jobs of one table.

    Attributes:
        name: "xgboost", "mlp", "ensemble" or "completion".
        coverage: What the upper bounds aim for.
        table: The measurements that it was fitted to.
    """

    def __init__(
        self,
        table: Measurements,
        name: str,
        coverage: float,
        learners: Mapping[str, Learner] | None = None,
        validation: Validation | None = None,
    ) -> None:
        self.table, self.name, self.coverage = table, name, coverage
        self._validation, self._fitted = validation, None
        self._margins = dict.fromkeys((True, False), Margin(None, 0, 0))
        if validation:
            for kind in self._margins:
                rows = validation.trials.probed == kind
                self._margins[kind] = calibrate(
                    validation.trials[rows], validation.predicted[name][rows], coverage
                )
            self._fitted = Fitted(completion_of(table), learners or {}, self._margins)

    def predict(self, names: str | Iterable[str] | None = None) -> Estimates:
        """Each of these jobs beside each, and beside a copy of itself. Default: all of the table's."""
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
        """Which inputs drove the estimate for `job` beside `partner`."""
        job, partner = (self.table.jobs[self.table.names.row(name)] for name in (job, partner))
        return self.predict([job, partner]).explain(job, partner)

    def evaluate(self, table: Measurements | None = None, *, max_slowdown: float = 1.5) -> Evaluation:
        """Error against trivial baselines, coverage and the worst families.

        Args:
            table: Score its slowdowns that the model has not seen. Default: hide each of the
                model's own families in turn.
            max_slowdown: The limit under which pairs are selected, for coverage among those.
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
            upper = scoring.cross_calibrated(trials, predicted[self.name], self.coverage)
            jobs, title = own.solo, f"{title}, each family held out in turn"
        else:
            jobs = [own.solo[own.names.row(s.job)] if s.job in own.families else s for s in table.solo]
            trials, slowdown, upper = scoring.unseen(self._fitted, own, jobs, table)
            predicted, title = {self.name: slowdown}, f"{title}, on slowdowns that it has not seen"
        names = ([solo.job for solo in jobs], family_names(own, jobs))
        rows = scoring.rows(trials, names, predicted, self.name, upper, max_slowdown)
        notes = [
            f"The bound aims to cover {self.coverage:.0%}. Admitted: sharing pays, and both bounds are "
            f"within {max_slowdown:g}. Chosen: the best matching of those.",
            *filter(None, dict.fromkeys([own.credit, (table or own).credit])),
        ]
        return Evaluation(title, own.device, self.name, rows, notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one zip file, which `ts.load_model` opens. Nothing in it is pickled."""
        learners = self._fitted.learners if self._fitted else {}
        saving.save(saving.ModelParts(self.table, self.name, self.coverage, learners, self._validation), path)

    def __repr__(self) -> str:
        lines = [f"Model {self.name!r}: {self._origin()}."]
        for kind, label in ((True, "Probed jobs"), (False, "Jobs with no probes")):
            margin = self._margins[kind]
            bound = (
                f"{self.coverage:.0%} bound from {margin.slowdowns:,} slowdowns of {margin.families} families"
            )
            lines.append(f"{label}: {self._shortage(kind) if margin.quantile is None else bound}.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return "".join(map(note_html, repr(self).splitlines()))

    def _drivers_by_name(self, job: str, partner: str) -> list[Driver]:
        return drivers(self, *(self.table.solo[self.table.names.row(name)] for name in (job, partner)))

    def _origin(self) -> str:
        return (
            f"{_DESCRIPTIONS[self.name]}, from {len(self.table.slowdowns):,} slowdowns on {self.table.device}"
        )

    def _shortage(self, kind: bool) -> str:
        margin = self._margins[kind]
        found = f", not {margin.slowdowns} of {margin.families}" if margin.slowdowns else ""
        return (
            f"too little data: a {self.coverage * 100:g}% bound needs {least_slowdowns(self.coverage)} "
            f"held-out slowdowns of {LEAST_FAMILIES} families{found}"
        )


def load_model(path: str | os.PathLike[str]) -> Model:
    """Open what `model.save` wrote."""
    return saving.load(path, Model)


@one_thread()
def forecast(model: Model, jobs: Sequence[Solo]) -> Forecast:
    """For jobs in the model's table or not. Measurements do not override it."""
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
        model._shortage(kind) if fitted.margins[kind].quantile is None else f"{model._origin()}{cold}{odd}"
        for kind, cold in ((False, "; no probes"), (True, ""))
        for odd in ("", "; a job is unlike any that it knows well")
    ]
    basis = np.array(texts, object)[2 * probed(traits, traits) + either]
    return Forecast(np.where(np.isnan(upper), np.nan, slowdown), upper, basis, either)


@one_thread()
def drivers(model: Model, job: Solo, partner: Solo) -> list[Driver]:
    """Of a slowdown that `forecast` knows."""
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
