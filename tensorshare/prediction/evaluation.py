"""What `Model.evaluate` returns."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorshare.core.table import Row, Table

if TYPE_CHECKING:
    import pandas

WORST_SHOWN = 5
_COUNT = {"probed": "bool", "slowdowns": "int64"}
_ERRORS = {"predictor": "str", **_COUNT, "error_pct": "float64"}
_BOUNDS = {"pairs": "str", **_COUNT, "coverage_pct": "float64", "width_pct": "float64"}
_FAMILIES = {"family": "str", **_COUNT, "error_pct": "float64", "coverage_pct": "float64"}
_PREDICTIONS = {
    **dict.fromkeys(("job", "partner", "family"), "str"),
    "probed": "bool",
    **dict.fromkeys(("measured", "slowdown", "upper", "median", "prior"), "float64"),
    **dict.fromkeys(("admitted", "chosen"), "bool"),
}


@dataclass(frozen=True)
class Scored:
    """One slowdown that the model had not seen."""

    job: str
    partner: str
    family: str  # the one that was new
    probed: bool
    measured: float
    guesses: Mapping[str, float]  # by model or baseline; NaN where one has none
    upper: float
    admitted: bool
    chosen: bool


class Evaluation(Table):
    """A row for each model and baseline, with probes and without. It displays bounds and families too."""

    def __init__(
        self, heading: str, device: str, model: str, scored: Sequence[Scored], notes: Sequence[str]
    ) -> None:
        self.device, self._model, self._scored = device, model, scored
        errors, bounds, families = list[Row](), list[Row](), list[Row]()
        for probed in (True, False):
            rows = [row for row in scored if row.probed == probed]
            if not rows:
                continue
            for name in sorted(rows[0].guesses, key=model.__ne__):
                if known := [row for row in rows if not math.isnan(row.guesses[name])]:
                    errors.append({"predictor": name, **_summary(known, name, probed)})
            subsets = {
                "all": rows,
                "admitted": [r for r in rows if r.admitted],
                "chosen": [r for r in rows if r.chosen],
            }
            bounds += [{"pairs": label, **_summary(some, model, probed)} for label, some in subsets.items()]
            by_family = defaultdict(list)
            for row in rows:
                by_family[row.family].append(row)
            summaries = [
                {"family": name, **_summary(some, model, probed)} for name, some in by_family.items()
            ]
            families += sorted(summaries, key=lambda row: -row["error_pct"])
        super().__init__(heading, _ERRORS, errors)
        self._bounds = Table(
            "The upper bound: how often it held, and how far above the estimate it was", _BOUNDS, bounds
        )
        self._families = Table("", _FAMILIES, families)
        self._worst = Table("The worst families", _FAMILIES, families[:WORST_SHOWN], notes=notes)

    def bounds(self) -> "pandas.DataFrame":
        """Coverage and mean width among all pairs, and among those that selection admits and chooses."""
        return self._bounds.to_frame()

    def families(self) -> "pandas.DataFrame":
        """Error and coverage for each family while it was new, the worst first."""
        return self._families.to_frame()

    def predictions(self) -> "pandas.DataFrame":
        """Each slowdown that was scored."""
        rows = [{**vars(row), **row.guesses, "slowdown": row.guesses[self._model]} for row in self._scored]
        return Table("", _PREDICTIONS, rows).to_frame()

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), repr(self._bounds), repr(self._worst)])

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self._bounds._repr_html_() + self._worst._repr_html_()


def _summary(rows: Sequence[Scored], predictor: str, probed: bool) -> Row:
    bounded = [row for row in rows if not math.isnan(row.upper)]
    return {
        "probed": probed,
        "slowdowns": len(rows),
        "error_pct": _percent(abs(row.guesses[predictor] / row.measured - 1) for row in rows),
        "coverage_pct": _percent(row.measured <= row.upper for row in bounded),
        "width_pct": _percent(row.upper / row.guesses[predictor] - 1 for row in bounded),
    }


def _percent(shares: Iterable[float]) -> float:
    listed = list(shares)
    return 100 * statistics.fmean(listed) if listed else math.nan
