"""A lab's measurements as a table, a table as a lab's measurements, and the model of them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorshare.core.records import DeviceInfo, Timing
from tensorshare.datasets.own import bundled_for
from tensorshare.learning.fitted import inputs_of
from tensorshare.learning.fitting import best_of
from tensorshare.learning.informative import most_informative
from tensorshare.learning.model import Model
from tensorshare.predictors.knowledge import IMPORTED, Knowledge
from tensorshare.store import Store
from tensorshare.tables.measurements import Measurements, Pair, Solo, solo_figures
from tensorshare.workloads import PROBES

MOST_JOBS_LEARNED = 200  # the most recent that have a measured pair
COVERAGE = 0.9
CANDIDATES = ("xgboost", "completion")  # importing torch would take longer than all the rest


class LabTables:
    """What a lab has on one kind of device, by workload."""

    def __init__(self, store: Store, knowledge: Knowledge, device: DeviceInfo) -> None:
        self._device, kind = device, device.kind
        self._imported = imported = store.imported(kind)
        self.solo: dict[str, Solo] = {}
        for workload, (name, family) in store.workloads().items():
            profile = knowledge.profile(kind, workload)
            if profile and profile.step_s:
                self.solo[workload] = Solo(name, family, solo_figures(profile), workload)
            elif workload in imported:
                self.solo[workload] = Solo(name, family, imported[workload][1], workload)
        measured = knowledge.measured(kind)
        self._has_own = any(estimate.basis != IMPORTED for estimate in measured.values())
        self._slowdowns = {
            pair: estimate.slowdown
            for pair, estimate in measured.items()
            if estimate.slowdown and pair[0] in self.solo and pair[1] in self.solo
        }

    def measurements(self) -> Measurements:
        return _named(self._device.kind, self.solo, self._slowdowns)

    def model(self) -> Model:
        """Of the lab's pairs, and of the bundled table if there is one for such a device."""
        paired = {workload for pair in self._slowdowns for workload in pair}
        recent = [workload for workload in self.solo if workload in paired][-MOST_JOBS_LEARNED:]
        solo = {workload: self.solo[workload] for workload in recent}
        slowdowns = {pair: value for pair, value in self._slowdowns.items() if solo.keys() >= set(pair)}
        origins = [self._device.kind] if self._has_own else []
        origins += [f"{o} (imported)" for w, (o, _) in self._imported.items() if w in solo]
        if bundled := bundled_for(self._device):
            # Only the probes are the same jobs here as there. They tie the two tables together.
            keys = {
                s.job: s.workload if s.family in PROBES and s.workload else f"\0{s.job}" for s in bundled.solo
            }
            for row in bundled.solo:
                name = row.job if row.family in PROBES else f"bundled {row.job}"
                solo.setdefault(keys[row.job], replace(row, job=name, workload=None))
            slowdowns = {(keys[a], keys[b]): value for (a, b), value in bundled.slowdowns.items()} | slowdowns
            origins.append(f"{bundled.device} (bundled table)")
        if self._device.core is not None:  # there it is the host's memory, which jobs do not take turns at
            solo = {key: replace(row, figures=_without_memory(row.figures)) for key, row in solo.items()}
        table = _named(" and ".join(dict.fromkeys(origins)) or self._device.kind, solo, slowdowns)
        return _fitted(_Training(tuple(table.csv_texts()), table))

    def as_known_to(self, model: Model, workloads: Sequence[str]) -> list[Solo]:
        """A workload with no measured pair is not in the model's table, and must not pass for one that is."""
        listed = {row.workload: row for row in model.table.solo}
        return [listed.get(workload) or replace(self.solo[workload], job="") for workload in workloads]

    def ranked(self, wanted: Sequence[Pair], worth: Sequence[float]) -> list[int]:
        """Positions in `wanted`, the most informative first."""
        workloads = dict.fromkeys(workload for pair in wanted for workload in pair)
        rows = {workload: row for row, workload in enumerate(workloads)}
        jobs = [self.solo.get(workload) or Solo("", workload) for workload in workloads]
        figures, _, family = inputs_of(Measurements("", [], {}), jobs)
        measured = dict.fromkeys(tuple(sorted(pair)) for pair in self._slowdowns if rows.keys() >= set(pair))
        done, open_ = (
            np.array([(rows[a], rows[b]) for a, b in pairs], np.intp).reshape(-1, 2)
            for pairs in (measured, wanted)
        )
        return [int(at) for at in most_informative(figures, family, done, open_, np.array(worth))]


def import_table(store: Store, table: Measurements, device_kind: str) -> None:
    keys = {row.job: row.workload or row.job for row in table.solo}
    with store.transaction():
        named = store.workloads()
        for row in table.solo:
            if keys[row.job] not in named:
                store.name_workload(keys[row.job], row.job, row.family)
            store.add_imported(device_kind, keys[row.job], table.device, row.figures)
        for (job, partner), slowdown in table.slowdowns.items():
            store.add_timing(Timing(device_kind, keys[job], keys[partner], slowdown, None))


def _without_memory(figures: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in figures.items() if name != "memory_mib"}


def _named(device: str, solo: Mapping[str, Solo], slowdowns: Mapping[Pair, float]) -> Measurements:
    """Jobs of different runs can share a name, and those of a table cannot."""
    names: dict[str, str] = {}
    taken: set[str] = set()
    for workload, row in solo.items():
        name, copy = row.job.strip(), 1
        while name in taken:
            copy += 1
            name = f"{row.job.strip()} ({copy})"
        names[workload] = name
        taken.add(name)
    rows = [replace(row, job=names[workload]) for workload, row in solo.items()]
    return Measurements(device, rows, {(names[a], names[b]): round(s, 4) for (a, b), s in slowdowns.items()})


@dataclass(frozen=True)
class _Training:
    texts: tuple[str, ...]
    table: Measurements = field(compare=False)


@functools.lru_cache(maxsize=8)
def _fitted(training: _Training) -> Model:
    return best_of(training.table, CANDIDATES, COVERAGE)
