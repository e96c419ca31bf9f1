"""The result that `ts.pack` returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tensorshare.core.power import Power
from tensorshare.core.table import Table, frame
from tensorshare.packing.demand import DAY_S, FULL, ROUNDING, Demand, Floats, demand_of, overloaded

_DEVICES = {
    "device": "int64",
    "jobs": "object",
    "mean_pct": "float64",
    "peak_pct": "float64",
    "overload": "float64",
    "peak_memory_mib": "float64",
    "out_of_memory": "float64",
}


class Hardware(NamedTuple):
    """The memory, price and power draw of one device."""

    memory_mib: float
    cost: float
    power: Power


class Packing(Table):
    """Which job goes on which device, and the load that adding up the jobs' series gives each device.

    Attributes:
        method: The name of the packing method.
        series: The utilisation that the figures rest on, with its gaps filled.

    Example:
        >>> packing = ts.pack(ts.read_gpu_log("gpus.csv"))
        >>> packing.to_frame()[["job", "device"]]
    """

    def __init__(
        self, method: str, places: Sequence[int], demand: Demand, hardware: Hardware, notes: Sequence[str]
    ) -> None:
        self.method, self._demand, self._hardware = method, demand, hardware
        self.series = demand.frame()
        # Devices are numbered in the order of their first jobs.
        self._places = pd.factorize(np.array(places, int))[0]
        self._loads = self._summed(demand.utilisation)
        jobs, origin = self.series.columns, "Replayed by adding up the series: no job was run."
        peaks_mib = [None] * len(jobs) if demand.memory is None else demand.peak_memory.tolist()
        columns = {
            "job": "str" if all(isinstance(job, str) for job in jobs) else "object",
            "device": "int64",
            **dict.fromkeys(("mean_pct", "peak_pct", "peak_memory_mib"), "float64"),
        }
        rows = [
            dict(zip(columns, (job, int(place), float(pct.mean()), float(pct.max()), mib), strict=True))
            for job, place, pct, mib in zip(jobs, self._places, demand.utilisation, peaks_mib, strict=True)
        ]
        shown = list(columns)[: -1 if demand.memory is None else None]
        heading = f'"{method}" puts {_counted(len(jobs), "job")} on {_counted(len(self._loads), "GPU")}'
        super().__init__(heading, columns, rows, shown, [*self._figures(), *notes, *demand.notes, origin])

    def summary(self) -> dict[str, Any]:
        """Return the figures of the whole packing, by name.

        `overload` is the share of the samples in which a device is overloaded, averaged over the devices.

        Example:
            >>> packing.summary()["gpus"]
        """
        devices, count = self.devices(), len(self._loads)
        busy = float(np.minimum(self._loads, FULL).sum() / FULL / max(1, self._loads.shape[1]))
        return {
            "method": self.method,
            "jobs": len(self._places),
            "gpus": count,
            "cost": count * self._hardware.cost,
            "overload": float(devices.overload.mean()),
            "worst_overload": float(devices.overload.max()),
            "out_of_memory": float(devices.out_of_memory.mean()),
            "kwh_per_day": self._hardware.power.kwh(count * DAY_S, busy * DAY_S),
        }

    def devices(self) -> pd.DataFrame:
        """Return a row for each device. `overload` and `out_of_memory` are shares of the samples.

        Example:
            >>> packing.devices().sort_values("overload")
        """
        loads, memory = self._loads, self._demand.memory
        used_mib = np.full((len(loads), 1), np.nan) if memory is None else self._summed(memory)
        over = np.where(np.isnan(used_mib), np.nan, used_mib > self._hardware.memory_mib + ROUNDING)
        values = {
            "device": range(len(loads)),
            "jobs": [self.series.columns[self._places == at].tolist() for at in range(len(loads))],
            "mean_pct": [load.mean() for load in loads],
            "peak_pct": [load.max() for load in loads],
            "overload": [overloaded(load).mean() for load in loads],
            "peak_memory_mib": [each.max() for each in used_mib],
            "out_of_memory": [each.mean() for each in over],
        }
        return frame(_DEVICES, values)

    def judge(self, series: Any, memory: Any = None) -> "Packing":
        """Return the same jobs on the same devices, with the figures that other series give.

        The arguments are as for `ts.pack`, and must cover every job of this packing.

        Example:
            >>> packing.judge(ts.read_gpu_log("tomorrow.csv")).summary()["overload"]
        """
        demand = demand_of(series, memory, self._demand.jobs)
        note = "Judged on series given after it was packed."
        return Packing(self.method, self._places.tolist(), demand, self._hardware, [note])

    def _summed(self, rows: Floats) -> Floats:
        sums = np.zeros((self._places.max(initial=-1) + 1, rows.shape[1]))
        np.add.at(sums, self._places, rows)
        return sums

    def _figures(self) -> list[str]:
        if not len(self._loads):
            return []
        summary = self.summary()
        memory = f" Out of memory {summary['out_of_memory']:.2%} of the time."
        return [
            f"Devices are overloaded {summary['overload']:.2%} of the time, and the worst one "
            f"{summary['worst_overload']:.2%}." + memory * (summary["out_of_memory"] > 0),
            f"They cost ${summary['cost']:,.0f} at ${self._hardware.cost:,g} each, and use "
            f"{summary['kwh_per_day']:,.1f} kWh a day if {self._hardware.power}.",
        ]


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
