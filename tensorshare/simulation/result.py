"""The result that `ts.simulate` returns, and the records from which it is made."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorshare.core.power import Power
from tensorshare.core.table import Table, cell, frame

if TYPE_CHECKING:
    import pandas


class Setting(NamedTuple):
    """The arguments that tell one simulation of a scenario from another."""

    policy: str
    devices: int
    max_slowdown: float
    seed: int


class Segment(NamedTuple):
    """One stretch of time that a job spent on one device.

    Attributes:
        slot: The job's place in the group on that device, counted from 0.
        start_s: The time of its first step in this segment.
    """

    device: int
    slot: int
    launch_s: float
    start_s: float
    end_s: float


class Outcome(NamedTuple):
    """What became of one simulated job. Its fields but `segments` are the columns of `to_frame()`.

    Attributes:
        start_s: The time of the job's first step.
        job: The job's workload.
        launch_s: When it was first launched, before its start-up.
        solo_s: The time that its work from the first step takes alone.
        device: The index of the device on which it ended.
        suspended_s: The time from the last step before each suspension to the first step after it, in all.
        rho: Its owner's finish-time fairness.
        put_back_s: The time after its first step for which it was put back. That is waiting, and no slowdown.
    """

    name: str
    arrival_s: float
    start_s: float
    end_s: float
    slowdown: float
    max_slowdown: float
    partners: list[str]
    job: str
    launch_s: float
    solo_s: float
    paused_s: float
    device: int
    slot: int
    workers: int
    owner: str | None
    suspensions: int
    suspended_s: float
    rho: float
    put_back_s: float
    segments: list[Segment]


class Totals(NamedTuple):
    """What all of the devices did over one simulation.

    Attributes:
        busy_s: The time for which devices had any job on them, summed over the devices.
        worked_s: The same time, weighted by their utilisation.
        overflows: How often two jobs met and lacked the memory.
        served_s: The time for which services ran, summed over the services.
        missed_s: The part of `served_s` in which a service was over its objective.
    """

    busy_s: float
    worked_s: float
    power: Power
    overflows: int
    served_s: float
    missed_s: float
    largest_group: int


# These figures are shown only where they are not 0.
RARE = ("out_of_memory_events", "objectives_missed_rate")
_MEANINGS = {
    "violations": "Jobs that ended over their limits",
    "shared_rate": "Jobs that ever had a partner",
    "largest_group": "The most jobs on one device at once",
    "gpu_hours": "Time with any job on a device, over all devices",
    "makespan_s": "From the first arrival to the last end",
    "mean_jct_s": "Job completion time, from arrival to end",
    "mean_wait_s": "Time queued or put back",
    "throughput": "Work per device. One job after another is 1, and sharing can beat that.",
    "mean_rho": "Time taken over the time on a fair share of the devices. 1 is fair.",
    "worst_rho": "The same, for the owner or job that fared worst",
}
DTYPES: dict[object, str] = {str: "str", int: "int64", float: "float64"}
_COLUMNS = {name: DTYPES.get(Outcome.__annotations__[name], "object") for name in Outcome._fields[:-1]}
_SEGMENT_COLUMNS = {
    name: DTYPES[kind] for name, kind in ({"row": int, "name": str} | Segment.__annotations__).items()
}


class Simulation(Table):
    """The result of one simulation. It displays its summary, and `to_frame()` has a row for each job.

    Attributes:
        setting: The policy, number of devices, limit and seed that were simulated.
        device: The kind of device.

    Example:
        >>> result = ts.simulate(ts.synthetic_trace(20), ts.datasets.gavel("v100"), devices=4)
        >>> result.summary()["gpu_hours"]
    """

    def __init__(
        self,
        setting: Setting,
        device_kind: str,
        outcomes: Sequence[Outcome],
        totals: Totals,
        notes: Sequence[str],
    ) -> None:
        self.setting, self.device, self._outcomes = setting, device_kind, outcomes
        self._summary = _summary(outcomes, totals, setting.devices)
        texts = {name: shown(name, v) for name, v in self._summary.items() if v or name not in RARE}
        meanings = _MEANINGS | {"kwh": f"Energy, if {totals.power}"}
        rows = [
            {"figure": name, "value": text, "meaning": meanings.get(name, "")} for name, text in texts.items()
        ]
        heading = f'Simulated: "{setting.policy}" on {setting.devices:,} x {device_kind}'
        super().__init__(heading, dict.fromkeys(rows[0], "str"), rows, notes=notes)

    def summary(self) -> dict[str, float]:
        """Return the figures of the whole simulation, by name.

        A job's completion time (JCT) runs from its arrival to its end, and its wait ends at its first step.
        Time put back is added to that wait. `throughput` is the time that the jobs' steps take alone, over
        all devices' time until the last end. It has the second name `utilisation`, though it can pass 1.

        Example:
            >>> result.summary()["violation_rate"]
        """
        return self._summary | {"utilisation": self._summary["throughput"]}

    def to_frame(self) -> "pandas.DataFrame":
        """Return a row for each job, in the trace's order.

        The figures are the simulated devices' own records, and not the guard's accounts.

        Example:
            >>> result.to_frame().query("slowdown > max_slowdown")
        """
        return _frame(_COLUMNS, self._outcomes)

    def stays(self) -> "pandas.DataFrame":
        """Return a row for each segment of a job on each of its devices.

        The column `row` is the job's position in `to_frame()`.

        Example:
            >>> result.stays().query("device == 0")
        """
        rows = [
            (at, outcome.name, *segment)
            for at, outcome in enumerate(self._outcomes)
            for segment in outcome.segments
        ]
        return _frame(_SEGMENT_COLUMNS, rows)


def _frame(columns: dict[str, str], rows: Sequence[Sequence[object]]) -> "pandas.DataFrame":
    return frame(columns, {name: [row[at] for row in rows] for at, name in enumerate(columns)})


def shown(figure: str, value: float) -> str:
    """Format a figure's value for display. Rates and savings become percentages."""
    if figure.endswith(("_rate", "_saved")) and not math.isnan(value):
        return f"{round(value, 3) + 0:.1%}" if not 0 < value < 0.01 else f"{value:.2%}"
    return f"{value:,}" if isinstance(value, int) else cell(value)


def _summary(outcomes: Sequence[Outcome], totals: Totals, devices: int) -> dict[str, float]:
    rows = [
        (o.arrival_s, o.start_s + o.put_back_s, o.end_s, o.slowdown, o.max_slowdown, o.suspended_s, o.rho)
        for o in outcomes
    ]
    arrival, start, end, slowdown, limit, suspended, rho = np.array(rows or [(math.nan,) * 7]).T
    violations = int((slowdown > limit).sum())
    return {
        "jobs": len(outcomes),
        "violations": violations,
        "violation_rate": violations / max(1, len(outcomes)),
        "shared_rate": sum(bool(o.partners) for o in outcomes) / max(1, len(outcomes)),
        "largest_group": totals.largest_group,
        "gpu_hours": totals.busy_s / 3600,
        "makespan_s": float(end.max() - arrival.min()),
        "mean_jct_s": float((end - arrival).mean()),
        "p99_jct_s": float(np.percentile(end - arrival, 99)),
        "mean_wait_s": float((start - arrival).mean()),
        "p95_wait_s": float(np.percentile(start - arrival, 95)),
        "mean_slowdown": float(slowdown.mean()),
        "slowdown_std": float(slowdown.std()),
        "worst_slowdown": float(slowdown.max()),
        "longest_wait_s": float((start - arrival + suspended).max()),
        "suspensions": sum(o.suspensions for o in outcomes),
        "throughput": float(
            sum(o.solo_s * o.workers for o in outcomes) / (devices * (end.max() - arrival.min()))
        ),
        "mean_rho": float(rho.mean()),
        "worst_rho": float(rho.max()),
        "kwh": totals.power.kwh(totals.busy_s, totals.worked_s),
        "out_of_memory_events": totals.overflows,
        "objectives_missed_rate": min(1.0, totals.missed_s / (totals.served_s or 1.0)),
    }
