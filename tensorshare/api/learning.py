"""The conversion between a lab's store and tables of measurements, and the model that is fitted to them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorshare.api.commands import unused
from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.core.records import DeviceInfo, Estimate, Timing
from tensorshare.datasets.own import bundled_for
from tensorshare.datasets.tables.measurements import Measurements, Pair, Solo, solo_figures
from tensorshare.prediction.learning.fitted import inputs_of
from tensorshare.prediction.learning.fitting import fit_for_lab
from tensorshare.prediction.learning.informative import most_informative
from tensorshare.prediction.learning.model import Model
from tensorshare.prediction.predictor import IMPORTED, SlowdownPredictor
from tensorshare.runtime.store import Store
from tensorshare.scheduling.budget.feasibility import throughput
from tensorshare.scheduling.selection import WORTHWHILE
from tensorshare.workloads import PROBES

MOST_JOBS_LEARNED = 200  # The model learns from the most recent so many workloads that have a measured pair.
# Measuring a pair has one of these values, depending on what its estimates say.
_UNDECIDED, _ADMITTED, _HOPELESS = 1.0, 0.3, 0.05


class LabTables:
    """A lab's own and imported measurements on one kind of device.

    Attributes:
        solo: The figures of each workload alone, from its profile or else from an imported table.
    """

    def __init__(self, store: Store, predictor: SlowdownPredictor, device: DeviceInfo) -> None:
        self._device, self._predictor, kind = device, predictor, device.kind
        self._imported = imported = store.measurements.imported(kind)
        self.solo: dict[str, Solo] = {}
        for workload, (name, family) in store.measurements.workloads().items():
            profile = predictor.profile(kind, workload)
            if profile and profile.step_s:
                self.solo[workload] = Solo(name, family, solo_figures(profile), workload)
            elif workload in imported:
                self.solo[workload] = Solo(name, family, imported[workload][1], workload)
        measured = predictor.measured(kind)
        self._has_own = any(estimate.basis != IMPORTED for estimate in measured.values())
        self._slowdowns = {
            pair: estimate.slowdown
            for pair, estimate in measured.items()
            if estimate.slowdown and pair[0] in self.solo and pair[1] in self.solo
        }

    def measurements(self) -> Measurements:
        """Return the solo figures and the measured pairs as a table."""
        return _with_unique_names(self._device.kind, self.solo, self._slowdowns)

    def model(self) -> Model:
        """Return a model of the lab's pairs, and of the bundled table if this kind of device has one."""
        paired = {workload for pair in self._slowdowns for workload in pair}
        recent = [workload for workload in self.solo if workload in paired][-MOST_JOBS_LEARNED:]
        solo = {workload: self.solo[workload] for workload in recent}
        slowdowns = {pair: value for pair, value in self._slowdowns.items() if solo.keys() >= set(pair)}
        origins = [self._device.kind] if self._has_own else []
        origins += [f"{o} (imported)" for w, (o, _) in self._imported.items() if w in solo]
        if bundled := bundled_for(self._device):
            # Only the probes are the same jobs in the lab as in the bundled table. They tie the two together.
            keys = {
                s.job: s.workload if s.family in PROBES and s.workload else f"\0{s.job}" for s in bundled.solo
            }
            for row in bundled.solo:
                name = row.job if row.family in PROBES else f"bundled {row.job}"
                solo.setdefault(keys[row.job], replace(row, job=name, workload=None))
            slowdowns = {(keys[a], keys[b]): value for (a, b), value in bundled.slowdowns.items()} | slowdowns
            origins.append(f"{bundled.device} (bundled table)")
        # On a CPU core the memory figure is the host's memory, which jobs do not take turns at.
        if self._device.core is not None:
            solo = {key: replace(row, figures=_without_memory(row.figures)) for key, row in solo.items()}
        table = _with_unique_names(" and ".join(dict.fromkeys(origins)) or self._device.kind, solo, slowdowns)
        return _fitted(_Training(tuple(table.csv_texts()), table))

    def model_of(self, workloads: Sequence[str]) -> tuple[Model, dict[str, Solo]] | None:
        """Return the lab's model, and the rows of those workloads that have solo figures, if any has."""
        known = [workload for workload in workloads if workload in self.solo]
        if not known:
            return None
        model = self.model()
        listed = {row.workload: row for row in model.table.solo}
        # A workload with no measured pair is not in the model's table, and must not pass for one that is.
        return model, {key: listed.get(key) or replace(self.solo[key], job="") for key in known}

    def most_informative(self, pairs: Sequence[tuple[Job, Job]]) -> list[tuple[Job, Job]]:
        """Return the same pairs, in the order in which to measure them."""
        wanted = [(a.profile_key, b.profile_key) for a, b in pairs]
        forward = self._predictor.predict(self._device.kind, wanted)
        backward = self._predictor.predict(self._device.kind, [(b, a) for a, b in wanted])
        worth = [_measuring_value(*jobs, *both) for jobs, *both in zip(pairs, forward, backward, strict=True)]
        workloads = dict.fromkeys(workload for pair in wanted for workload in pair)
        rows = {workload: row for row, workload in enumerate(workloads)}
        jobs = [self.solo.get(workload) or Solo("", workload) for workload in workloads]
        figures, _, family = inputs_of(Measurements("", [], {}), jobs)
        measured = dict.fromkeys(tuple(sorted(pair)) for pair in self._slowdowns if rows.keys() >= set(pair))
        done, candidates = (
            np.array([(rows[a], rows[b]) for a, b in some], np.intp).reshape(-1, 2)
            for some in (measured, wanted)
        )
        return [pairs[at] for at in most_informative(figures, family, done, candidates, np.array(worth))]


def _measuring_value(a: Job, b: Job, a_by_b: Estimate, b_by_a: Estimate) -> float:
    """Return the value of measuring a pair, which is highest if that could change whether the two share."""
    if not (a_by_b.slowdown and a_by_b.upper and b_by_a.slowdown and b_by_a.upper):
        return _UNDECIDED
    # At best, the truth is as far below the estimates as the bounds are above them.
    best_a, best_b = max(1, a_by_b.slowdown**2 / a_by_b.upper), max(1, b_by_a.slowdown**2 / b_by_a.upper)
    if throughput(best_a, best_b) < WORTHWHILE or (best_a > a.max_slowdown and best_b > b.max_slowdown):
        return _HOPELESS
    return _ADMITTED if a_by_b.upper <= a.max_slowdown and b_by_a.upper <= b.max_slowdown else _UNDECIDED


def kind_of(table: Measurements, devices: Sequence[DeviceInfo]) -> str:
    """Return the kind of these devices on which a table was measured, or raise `InputError` if none is."""
    kinds = {device.kind.casefold(): device.kind for device in devices}
    if table.device.casefold() not in kinds:
        raise InputError(
            f"The table was measured on {table.device!r}, not on {' or '.join(kinds.values())}. "
            f"If that is the same hardware, say so with device={devices[0].name!r}."
        )
    return kinds[table.device.casefold()]


def import_table(store: Store, table: Measurements, device_kind: str) -> None:
    """Store a table's solo figures and slowdowns under `device_kind`, in one transaction."""
    keys = {row.job: row.workload or row.job for row in table.solo}
    with store.transaction():
        named = store.measurements.workloads()
        for row in table.solo:
            if keys[row.job] not in named:
                store.measurements.name_workload(keys[row.job], row.job, row.family)
            store.measurements.add_imported(device_kind, keys[row.job], table.device, row.figures)
        for (job, partner), slowdown in table.slowdowns.items():
            store.measurements.add_timing(Timing(device_kind, keys[job], keys[partner], slowdown, None))


def _without_memory(figures: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if name != "memory_mib"}


def _with_unique_names(
    device: str, solo: Mapping[str, Solo], slowdowns: Mapping[Pair, float]
) -> Measurements:
    """Return a table in which repeated names are numbered.

    Jobs of different runs can share a name, but those of a table cannot.
    """
    taken: set[str] = set()
    names = {workload: unused(row.job.strip(), taken) for workload, row in solo.items()}
    rows = [replace(row, job=names[workload]) for workload, row in solo.items()]
    return Measurements(device, rows, {(names[a], names[b]): round(s, 4) for (a, b), s in slowdowns.items()})


@dataclass(frozen=True)
class _Training:
    """A training table as a cache key. Two are equal if their CSV texts are, so a model is fitted once."""

    texts: tuple[str, ...]
    table: Measurements = field(compare=False)


@functools.lru_cache(maxsize=8)
def _fitted(training: _Training) -> Model:
    return fit_for_lab(training.table)
