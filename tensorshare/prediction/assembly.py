"""The assembly of the predictor from its sources, which a lab and a simulation share.

A pair's estimate is its measurement if it has one, else a model's answer, else the contention prior.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING

from tensorshare.core.records import Estimate, Profile
from tensorshare.prediction import prior
from tensorshare.prediction.correction import prior_factor
from tensorshare.prediction.explanation import Driver
from tensorshare.prediction.predictor import PairKey, SlowdownPredictor

if TYPE_CHECKING:  # These need numpy and scipy, which profiling and running do not.
    from tensorshare.datasets.tables.measurements import Solo
    from tensorshare.prediction.learning.model import Model

# Given some workloads, a source returns a model and the solo rows of those that it can describe, or None.
ModelSource = Callable[[Sequence[str]], "tuple[Model, Mapping[str, Solo]] | None"]


class LearnedEstimates:
    """The learned estimates for every pair of some workloads. Creating it hands them to `predictor`.

    An estimate comes from the model that `source` returns. Where no model answers, it is the contention
    prior, raised to fit the slowdowns that have been measured.

    Attributes:
        predictor: The predictor, which now answers with `learned` in place of the plain prior.
        learned: The estimates themselves, to be passed to a supervisor, which loads no model.
    """

    def __init__(
        self, predictor: SlowdownPredictor, kind: str, workloads: Sequence[str], source: ModelSource
    ) -> None:
        self.predictor, self._kind = predictor, kind
        self.learned: dict[PairKey, Estimate] = {}
        self._modelled: dict[tuple[str, str], Estimate] = {}
        self._drivers: Callable[[str, str], list[Driver]] | None = None
        self._factor, self._measured = prior_factor(predictor, kind)
        distinct, missing = list(dict.fromkeys(workloads)), ""
        try:
            if distinct and (found := source(distinct)):
                self._ask_model(*found)
        except ImportError as error:
            missing = f" ({error.name} is not installed)"
        for pair in product(distinct, distinct):
            estimate = self._modelled.get(pair)
            if estimate is None and (missing or self._factor > 1):
                estimate = self._raised_prior(pair, missing)
            if estimate:
                self.learned[kind, *pair] = estimate
        predictor.adopt(self.learned)

    def _ask_model(self, model: "Model", jobs: Mapping[str, "Solo"]) -> None:
        from tensorshare.prediction.learning.model import drivers, forecast

        self._drivers = lambda job, partner: drivers(model, jobs[job], jobs[partner])
        answers = forecast(model, list(jobs.values()))
        columns = (
            a.ravel().tolist() for a in (answers.slowdown, answers.upper, answers.basis, answers.strange)
        )
        for pair, slowdown, upper, basis, strange in zip(product(jobs, jobs), *columns, strict=True):
            if not math.isnan(upper):
                # Host overload and lockstep are rare in a table, so the model's bound does not cover them.
                least = prior.least_upper(*self._profiles(pair))
                if strange:
                    least = prior.contention_prior(*self._profiles(pair)).upper or 1.0
                self._modelled[pair] = Estimate(slowdown, max(upper, least), "predicted", basis)

    def _profiles(self, pair: tuple[str, str]) -> tuple[Profile | None, Profile | None]:
        return self.predictor.profile(self._kind, pair[0]), self.predictor.profile(self._kind, pair[1])

    def _raised_prior(self, pair: tuple[str, str], missing: str) -> Estimate | None:
        """Return the prior as the measurements raise it, with the reason in its basis, or None if unknown."""
        plain, factor = prior.contention_prior(*self._profiles(pair)), self._factor
        if plain.slowdown is None or plain.upper is None:
            return None
        raised = f", raised to fit {self._measured} measured slowdowns" if factor > 1 else ""
        return Estimate(
            plain.slowdown * factor, plain.upper * factor, "predicted", plain.basis + raised + missing
        )

    def drivers(self, job: str, partner: str) -> list[Driver]:
        """Return the factors behind the predicted slowdown of the workload `job` beside `partner`."""
        if self._drivers and (job, partner) in self._modelled:
            return self._drivers(job, partner)
        a, b = self._profiles((job, partner))
        assert a and b and a.busy_share is not None and b.busy_share is not None  # noqa: PT018
        on_device, on_host = 1 + prior.device_delay(a.busy_share, b.busy_share), 1 + prior.host_delay(a, b)
        found = [
            Driver("alone", "", 1.0),
            Driver("busy shares", f"{a.busy_share:.2f} and {b.busy_share:.2f}", on_device),
        ]
        if on_host > on_device:
            found.append(
                Driver("host shares", f"{a.host_share:.2f} and {b.host_share:.2f}", on_host / on_device)
            )
        if self._factor > 1:
            found.append(Driver("this lab's co-runs", f"{self._measured} measured", self._factor))
        return found
