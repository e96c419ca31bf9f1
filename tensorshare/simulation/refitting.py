"""The refitting of the predictor during a simulation, as a lab does it whenever jobs are submitted."""

from collections.abc import Mapping, Sequence

from tensorshare.datasets.tables.measurements import Measurements, Solo, solo_figures
from tensorshare.prediction.assembly import LearnedEstimates
from tensorshare.prediction.correction import MIN_MEASURED
from tensorshare.prediction.learning.fitting import MOST_MEASURED_JOBS, fit_for_lab
from tensorshare.prediction.learning.model import Model
from tensorshare.prediction.predictor import SlowdownPredictor

GROWTH = 1.3  # A fit takes about a second, so it is repeated only once the measured pairs have grown so much.


class Refitter:
    """A helper that gives a simulation's predictor the estimates of a lab with the same measurements.

    Args:
        families: The family of each workload.
        start: The model that the simulation begins with, if any. Its table counts as imported.
    """

    def __init__(
        self, predictor: SlowdownPredictor, kind: str, families: Mapping[str, str], start: Model | None
    ) -> None:
        self._predictor, self._kind, self._families = predictor, kind, families
        self._table = start.table if start else Measurements(kind, [], {})
        self._coverage = start.coverage if start else 0.9
        self._next_at = max(MIN_MEASURED, GROWTH * predictor.pairs_met)
        if start:
            self._learn(start)

    def on_arrival(self) -> None:
        """Fit the model again, if enough pairs have been measured since the last fit."""
        if self._predictor.pairs_met < self._next_at or len(self._families) > MOST_MEASURED_JOBS:
            return
        self._next_at = GROWTH * self._predictor.pairs_met
        solo = {row.job: row for row in self._table.solo}
        for workload, family in self._families.items():
            if workload not in solo and (profile := self._predictor.profile(self._kind, workload)):
                solo[workload] = Solo(workload, family, solo_figures(profile))
        measured = self._predictor.measured(self._kind).items()
        slowdowns = {pair: e.slowdown for pair, e in measured if e.slowdown and solo.keys() >= set(pair)}
        table = Measurements(self._kind, list(solo.values()), self._table.slowdowns | slowdowns)
        self._learn(fit_for_lab(table, self._coverage))

    def _learn(self, model: Model) -> None:
        def model_of(workloads: Sequence[str]) -> tuple[Model, dict[str, Solo]]:
            return model, {row.job: row for row in model.table.solo if row.job in workloads}

        LearnedEstimates(self._predictor, self._kind, list(self._families), model_of)
