"""Each workload's utilisation and memory when it runs alone, which is all that the packing policies know."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from tensorshare.core.errors import InputError
from tensorshare.datasets.tables.measurements import Measurements
from tensorshare.packing.demand import FULL, ROUNDING, demand_of, memory_frame
from tensorshare.packing.methods import checked_demand
from tensorshare.packing.rules import Load


class Given(NamedTuple):
    """The series, memory and device memory that the user gave a simulation. They are as for `ts.pack`."""

    series: Any = None
    memory: Any = None
    device_memory_mib: float | None = None


class Loads:
    """The load of each workload: its series if the user gave one, and otherwise the table's flat figures.

    Attributes:
        unknown: The workloads that have no utilisation. They count as fully busy.
        memory_mib: The memory of one device, which is infinite unless the user gave it.
        by_workload: Each workload's load, in the form that the packing rules take.
    """

    def __init__(self, truth: Measurements, workloads: Sequence[str], given: Given) -> None:
        figures = {row.job: row.figures for row in truth.solo}
        series = pd.DataFrame(index=[0]) if given.series is None else demand_of(given.series).frame()
        series = _with_table_names(series, truth, "series: ")
        flat = {job: figures[job].get("gpu_util_pct") for job in workloads if job not in series}
        self.unknown = [job for job, percent in flat.items() if percent is None]
        series = _with_flat_columns(
            series, {job: FULL if p is None else min(p, FULL) for job, p in flat.items()}
        )
        memory = given.memory
        if given.device_memory_mib is not None:
            memory = pd.DataFrame(index=[0]) if memory is None else memory_frame(memory)
            memory = _with_table_names(memory, truth, "memory: ")
            flat = {job: figures[job].get("memory_mib") for job in workloads if job not in memory}
            if lacking := [job for job, mib in flat.items() if mib is None]:
                raise InputError(f"The table has no memory_mib for {lacking[0]!r}. Give it in memory.")
            memory = _with_flat_columns(memory, flat)
        demand, self.memory_mib = checked_demand(series[list(workloads)], memory, given.device_memory_mib)
        self.by_workload: Mapping[str, Load] = dict(zip(workloads, Load.all_of(demand), strict=True))

    def of(self, *workloads: str) -> Load:
        """Return the load of these workloads together."""
        return functools.reduce(Load.plus, (self.by_workload[workload] for workload in workloads))

    def overflow(self, workloads: Sequence[str]) -> bool:
        """Tell whether these workloads together need more memory than a device has, at any sample."""
        limit_mib = self.memory_mib + ROUNDING
        return limit_mib < math.inf and bool(self.of(*workloads).memory.max() > limit_mib)


def _with_table_names(frame: pd.DataFrame, truth: Measurements, where: str) -> pd.DataFrame:
    return frame.rename(columns=lambda name: truth.jobs[truth.names.row(str(name), where)])


def _with_flat_columns(frame: pd.DataFrame, flat: Mapping[str, float | None]) -> pd.DataFrame:
    return pd.concat([frame, pd.DataFrame(dict(flat), frame.index)], axis=1)
