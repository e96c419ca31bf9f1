"""The table of simulations that `ts.compare`, `ts.devices_needed` and `Lab.forecast` return."""

import math
from collections.abc import Mapping, Sequence

from tensorshare.core.table import MOST_ROWS_SHOWN, Table
from tensorshare.simulation.result import DTYPES, RARE, Setting, Simulation, shown

_SHOWN = (
    "violation_rate",
    "gpu_hours_saved",
    "largest_group",
    "makespan_s",
    "mean_jct_s",
    "p99_jct_s",
    "p95_wait_s",
    "worst_rho",
)
_KEY = (
    "jct is the time from a job's arrival to its end. rho is the time that an owner's jobs took, over their "
    "time on a fair share of the devices, so 1 is fair."
)


class Comparison(Table):
    """A table with a row for each simulation, which holds its setting, its summary and `gpu_hours_saved`.

    The saving is a share of the GPU-hours that the "dedicated" policy takes with the same seed.

    Attributes:
        results: The simulations, in the order of the rows.

    Example:
        >>> comparison = ts.compare(ts.synthetic_trace(20), ts.datasets.gavel("v100"), devices=4)
        >>> comparison.to_frame()[["policy", "violation_rate", "gpu_hours_saved"]]
        >>> comparison.results[0].summary()
    """

    def __init__(
        self, title: str, results: Sequence[Simulation], dedicated_hours: Mapping[int, float]
    ) -> None:
        self.results, rows = list(results), []
        for result in results:
            summary, hours = result.summary(), dedicated_hours[result.setting.seed]
            saved = 1 - summary["gpu_hours"] / hours if hours else math.nan
            rows.append({**result.setting._asdict(), **summary, "gpu_hours_saved": saved})
        columns = {name: DTYPES.get(type(value), "float64") for name, value in rows[0].items()}
        varied = [name for name in Setting._fields[2:] if len({str(row[name]) for row in rows}) > 1]
        heading, first = f"{title} on {results[0].device}", ["policy", "devices", *varied]
        rare = [name for name in RARE if any(row[name] for row in rows)]
        super().__init__(heading, columns, rows, [*first, *_SHOWN, *rare], [_KEY, *results[0].notes])

    def _grid(self) -> list[list[str]]:
        rows = self._rows[:MOST_ROWS_SHOWN]
        return [self._shown, *([shown(name, row[name]) for name in self._shown] for row in rows)]
