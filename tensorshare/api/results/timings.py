"""The table of measured slowdowns that `Lab.measure_pairs` returns."""

from collections.abc import Mapping, Sequence

from tensorshare.core.records import Timing
from tensorshare.core.table import Table

_COLUMNS = {"job": "str", "partner": "str", "slowdown": "float64", "seconds": "float64", "device": "str"}


class Timings(Table):
    """A table with two rows for each pair that was timed: each job's slowdown beside the other.

    Args:
        names: The name of the job to show for each workload.

    Example:
        >>> lab.measure_pairs(jobs).to_frame()[["job", "partner", "slowdown"]]
    """

    def __init__(
        self, device_kind: str, names: Mapping[str, str], timings: Sequence[Timing], notes: Sequence[str]
    ) -> None:
        rows = [
            vars(t) | {"job": names[t.workload], "partner": names[t.partner_workload], "device": device_kind}
            for t in timings
        ]
        count = len(timings) // 2
        heading = f"{count or 'No'} {'pair' if count == 1 else 'pairs'} measured on {device_kind}"
        super().__init__(heading, _COLUMNS, rows, ["job", "partner", "slowdown"], notes)
