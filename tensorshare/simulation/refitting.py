"""A lab refits its model when jobs are submitted. So does a simulation, from what its engine has measured."""

from collections.abc import Mapping

from tensorshare.core.records import Estimate
from tensorshare.learning.fitting import MOST_MEASURED_JOBS, best_of
from tensorshare.learning.model import Model
from tensorshare.predictors.knowledge import Knowledge
from tensorshare.tables.measurements import Measurements, Solo, solo_figures

GROWTH = 1.3  # of the number of measured pairs, between fits
FIRST_AT = 24


def adopt(knowledge: Knowledge, kind: str, estimates: Mapping[tuple[str, str], Estimate]) -> None:
    knowledge.adopt(
        {
            (kind, *pair): Estimate(max(1.0, e.slowdown), max(1.0, e.upper), e.source, e.basis)
            for pair, e in estimates.items()
            if e.source == "predicted" and e.slowdown and e.upper
        }
    )


class Refitter:
    """`families` is by workload. `start` is the model that the simulation began with, if any."""

    def __init__(
        self, knowledge: Knowledge, kind: str, families: Mapping[str, str], start: Model | None
    ) -> None:
        self._knowledge, self._kind, self._families = knowledge, kind, families
        self._table = start.table if start else Measurements(kind, [], {})
        self._coverage = start.coverage if start else 0.9
        self._next_at = max(FIRST_AT, GROWTH * knowledge.pairs_met)

    def on_arrival(self) -> None:
        if self._knowledge.pairs_met < self._next_at or len(self._families) > MOST_MEASURED_JOBS:
            return
        self._next_at = GROWTH * self._knowledge.pairs_met
        solo = {row.job: row for row in self._table.solo}
        for workload, family in self._families.items():
            if workload not in solo and (profile := self._knowledge.profile(self._kind, workload)):
                solo[workload] = Solo(workload, family, solo_figures(profile))
        measured = self._knowledge.measured(self._kind).items()
        slowdowns = {pair: e.slowdown for pair, e in measured if e.slowdown and solo.keys() >= set(pair)}
        table = Measurements(self._kind, list(solo.values()), self._table.slowdowns | slowdowns)
        model = best_of(table, ["completion"], self._coverage)
        adopt(
            self._knowledge, self._kind, model.predict(job for job in solo if job in self._families).by_pair()
        )
