"""A lab's estimates for a batch: a measurement, else a model of the lab's data, else the contention prior."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from tensorshare.budget.feasibility import throughput
from tensorshare.core.job import Job
from tensorshare.core.records import DeviceInfo, Estimate, Profile
from tensorshare.predictors import prior
from tensorshare.predictors.correction import prior_errors, prior_factor
from tensorshare.predictors.knowledge import PairKey
from tensorshare.results.explanation import Driver
from tensorshare.selection import WORTHWHILE
from tensorshare.store import Store

if TYPE_CHECKING:
    from tensorshare.lab_tables import LabTables

# What it is worth to measure a pair, by what its estimates say.
_UNDECIDED, _ADMITTED, _HOPELESS = 1.0, 0.3, 0.05


class Forecaster:
    """As of the moment that it is made.

    Attributes:
        knowledge: Answers for any pair, with `learned` in place of the prior.
        learned: What the supervisor, which loads no model, needs to be told.
    """

    def __init__(self, store: Store, device: DeviceInfo, workloads: Sequence[str]) -> None:
        self.knowledge, self._kind = store.knowledge(), device.kind
        self.learned: dict[PairKey, Estimate] = {}
        self._modelled: dict[tuple[str, str], Estimate] = {}
        self._drivers: Callable[[str, str], list[Driver]] | None = None
        self._errors = prior_errors(self.knowledge, self._kind)
        self._tables: LabTables | None = None
        distinct, missing = list(dict.fromkeys(workloads)), ""
        if not workloads:
            return
        try:
            self._ask_model(store, device, distinct)
        except ImportError as error:
            missing = f" ({error.name} is not installed)"
        factor = prior_factor(self._errors)
        for pair in product(distinct, distinct):
            estimate = self._modelled.get(pair)
            if estimate is None and (missing or factor > 1):
                estimate = self._raised(prior.contention_prior(*self._profiles(pair)), factor, missing)
            if estimate:
                self.learned[self._kind, *pair] = estimate
        self.knowledge.adopt(self.learned)

    def _ask_model(self, store: Store, device: DeviceInfo, workloads: Sequence[str]) -> None:
        from tensorshare.lab_tables import LabTables
        from tensorshare.learning.model import drivers, forecast

        self._tables = tables = LabTables(store, self.knowledge, device)
        known = [workload for workload in workloads if workload in tables.solo]
        if not known:
            return
        model = tables.model()
        jobs = dict(zip(known, tables.as_known_to(model, known), strict=True))
        self._drivers = lambda job, partner: drivers(model, jobs[job], jobs[partner])
        answers = forecast(model, list(jobs.values()))
        columns = (
            a.ravel().tolist() for a in (answers.slowdown, answers.upper, answers.basis, answers.strange)
        )
        for pair, slowdown, upper, basis, strange in zip(product(known, known), *columns, strict=True):
            if not math.isnan(upper):
                # Rare in a table, so a calibrated bound does not answer for them.
                least = prior.least_upper(*self._profiles(pair))
                if strange:
                    least = prior.contention_prior(*self._profiles(pair)).upper or 1.0
                self._modelled[pair] = Estimate(slowdown, max(upper, least), "predicted", basis)

    def _profiles(self, pair: tuple[str, str]) -> tuple[Profile | None, Profile | None]:
        return self.knowledge.profile(self._kind, pair[0]), self.knowledge.profile(self._kind, pair[1])

    def _raised(self, estimate: Estimate, factor: float, missing: str) -> Estimate | None:
        if estimate.slowdown is None or estimate.upper is None:
            return None
        raised = f", raised to fit {len(self._errors)} measured slowdowns" if factor > 1 else ""
        basis = f"{estimate.basis}{raised}{missing}"
        return replace(
            estimate, slowdown=estimate.slowdown * factor, upper=estimate.upper * factor, basis=basis
        )

    def drivers(self, job: str, partner: str) -> list[Driver]:
        """Of a predicted slowdown, by workload."""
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
        if (factor := prior_factor(self._errors)) > 1:
            found.append(Driver("this lab's co-runs", f"{len(self._errors)} measured", factor))
        return found

    def most_informative(self, pairs: Sequence[tuple[Job, Job]]) -> list[tuple[Job, Job]]:
        """The same pairs, in the order in which to measure them."""
        if self._tables is None or not pairs:
            return list(pairs)
        keys = [(a.profile_key, b.profile_key) for a, b in pairs]
        forward = self.knowledge.predict(self._kind, keys)
        backward = self.knowledge.predict(self._kind, [(b, a) for a, b in keys])
        worth = [_worth(*jobs, *both) for jobs, *both in zip(pairs, forward, backward, strict=True)]
        return [pairs[at] for at in self._tables.ranked(keys, worth)]


def _worth(a: Job, b: Job, a_by_b: Estimate, b_by_a: Estimate) -> float:
    """A measurement is worth most where it could change whether the two share."""
    if not (a_by_b.slowdown and a_by_b.upper and b_by_a.slowdown and b_by_a.upper):
        return _UNDECIDED
    # As far below the estimates as the bounds are above them.
    best_a, best_b = max(1, a_by_b.slowdown**2 / a_by_b.upper), max(1, b_by_a.slowdown**2 / b_by_a.upper)
    if throughput(best_a, best_b) < WORTHWHILE or (best_a > a.max_slowdown and best_b > b.max_slowdown):
        return _HOPELESS
    return _ADMITTED if a_by_b.upper <= a.max_slowdown and b_by_a.upper <= b.max_slowdown else _UNDECIDED
