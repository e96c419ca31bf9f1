"""What `Lab.predict` returns."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tensorshare.core.records import Estimate
from tensorshare.results.table import Table

MOST_JOBS_SHOWN = 12
_COLUMNS = {
    "job": "str",
    "partner": "str",
    "slowdown": "float64",
    "upper": "float64",
    "source": "str",
    "basis": "str",
    "device": "str",
}


class Estimates(Table):
    """A row for each ordered pair: how much `job` slows beside `partner`. Displays as a matrix."""

    def __init__(self, device_kind: str, names: Sequence[str], estimates: Mapping[tuple[str, str], Estimate]):
        self._names, self._estimates = names, estimates
        rows = [
            {"job": job, "partner": partner, **vars(estimate), "device": device_kind}
            for (job, partner), estimate in estimates.items()
        ]
        super().__init__(
            f"Slowdown of each row beside each column (upper bound), on {device_kind}", _COLUMNS, rows
        )

    def _grid(self) -> list[list[str]]:
        names = self._names[:MOST_JOBS_SHOWN]
        return [
            ["", *names],
            *([job, *(_text(self._estimates.get((job, p))) for p in names)] for job in names),
        ]

    def _footnotes(self) -> list[str]:
        bases = Counter((e.source, e.basis) for e in self._estimates.values() if e.source != "measured")
        notes = [f"{count:,} {source}: {basis}." for (source, basis), count in bases.items()]
        if measured := len(self._estimates) - bases.total():
            notes.append(f"{measured:,} measured in this lab, marked *.")
        if any(basis == "not profiled" for _, basis in bases):
            notes.append("Call lab.profile(jobs) first.")
        if len(self._names) > MOST_JOBS_SHOWN:
            notes.append(f"{len(self._names) - MOST_JOBS_SHOWN:,} more jobs are in .to_frame().")
        return notes


def _text(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    if estimate.slowdown is None:
        return "unknown"
    return f"{estimate.slowdown:.2f}{'*' if estimate.source == 'measured' else ''} ({estimate.upper:.2f})"
