"""What `ts.simulate` returns."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorshare.core.power import Power
from tensorshare.core.table import Table, cell, frame

if TYPE_CHECKING:
    import pandas


class Setting(NamedTuple):
    policy: str
    devices: int
    max_slowdown: float
    seed: int


class Segment(NamedTuple):
    device: int
    slot: int
    launch_s: float
    start_s: float  # its first step there
    end_s: float


class Outcome(NamedTuple):
    name: str
    arrival_s: float
    start_s: float  # its first step
    end_s: float
    slowdown: float
    max_slowdown: float
    partners: list[str]
    job: str
    launch_s: float
    solo_s: float  # what its work from the first step takes alone
    paused_s: float
    device: int  # on which it ended
    slot: int
    workers: int
    owner: str | None
    suspensions: int
    suspended_s: float  # from each last step before to the first after
    rho: float  # its owner's finish-time fairness
    segments: list[Segment]


class Totals(NamedTuple):
    busy_s: float  # for which devices held any job
    worked_s: float  # the same, weighted by their utilisation
    power: Power
    overflows: int  # times that two jobs met and lacked the memory
    served_s: float
    missed_s: float  # of that, over the service's objective


RARE = ("out_of_memory_events", "objectives_missed_rate")  # shown where they are not 0
_COLUMNS = dict.fromkeys(Outcome._fields[:-1], "float64")
_SEGMENT_COLUMNS = {"row": "int64", "name": "str", "device": "int64", "slot": "int64"}
_SEGMENT_COLUMNS |= dict.fromkeys(Segment._fields[2:], "float64")
_COLUMNS |= {"name": "str", "partners": "object", "job": "str", "device": "int64", "slot": "int64"}
_COLUMNS |= {"workers": "int64", "owner": "object", "suspensions": "int64"}


class Simulation(Table):
    """A row for each job, in the trace's order. Displays its summary."""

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
        texts["kwh"] += f", if {totals.power}"
        rows = [{"figure": name, "value": text} for name, text in texts.items()]
        heading = f'Simulated: "{setting.policy}" on {setting.devices:,} x {device_kind}'
        super().__init__(heading, {"figure": "str", "value": "str"}, rows, notes=notes)

    def summary(self) -> dict[str, float]:
        """A job's completion time (JCT) runs from its arrival, and its wait ends at its first step."""
        return dict(self._summary)

    def to_frame(self) -> "pandas.DataFrame":
        return frame(
            _COLUMNS, {name: [row[at] for row in self._outcomes] for at, name in enumerate(_COLUMNS)}
        )

    def stays(self) -> "pandas.DataFrame":
        """A row for each time that a job was on a device. `row` is in `to_frame()`."""
        rows = [
            (at, outcome.name, *segment)
            for at, outcome in enumerate(self._outcomes)
            for segment in outcome.segments
        ]
        return frame(
            _SEGMENT_COLUMNS, {name: [row[at] for row in rows] for at, name in enumerate(_SEGMENT_COLUMNS)}
        )


def shown(figure: str, value: float) -> str:
    if figure.endswith(("_rate", "_saved", "utilisation")) and not math.isnan(value):
        return f"{round(value, 3) + 0:.1%}" if not 0 < value < 0.01 else f"{value:.2%}"
    return f"{value:,}" if isinstance(value, int) else cell(value)


def _summary(outcomes: Sequence[Outcome], totals: Totals, devices: int) -> dict[str, float]:
    rows = [
        (o.arrival_s, o.start_s, o.end_s, o.slowdown, o.max_slowdown, o.suspended_s, o.rho) for o in outcomes
    ]
    arrival, start, end, slowdown, limit, suspended, rho = np.array(rows or [(math.nan,) * 7]).T
    violations = int((slowdown > limit).sum())
    return {
        "jobs": len(outcomes),
        "violations": violations,
        "violation_rate": violations / max(1, len(outcomes)),
        "shared_rate": sum(bool(o.partners) for o in outcomes) / max(1, len(outcomes)),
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
        "utilisation": float(
            sum(o.solo_s * o.workers for o in outcomes) / (devices * (end.max() - arrival.min()))
        ),
        "mean_rho": float(rho.mean()),
        "worst_rho": float(rho.max()),
        "kwh": totals.power.kwh(totals.busy_s, totals.worked_s),
        "out_of_memory_events": totals.overflows,
        "objectives_missed_rate": min(1.0, totals.missed_s / (totals.served_s or 1.0)),
    }
