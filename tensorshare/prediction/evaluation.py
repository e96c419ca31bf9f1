"""The report on a model's accuracy that `Model.evaluate` returns."""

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
    **dict.fromkeys(("admitted", "chosen", "good"), "bool"),
}


@dataclass(frozen=True)
class Scored:
    """One measured slowdown that the model had not seen, and what was predicted for it.

    Attributes:
        family: The family that was new to the model.
        probed: True if both jobs had co-runs for the model to go by.
        guesses: The prediction of each model and baseline, by its name. It is NaN where one has none.
        upper: The model's upper bound, or NaN if there was too little data for one.
        admitted: True if selection would allow the pair to share.
        chosen: True if the pair is in the best matching of those admitted.
        good: True if selection would allow the pair, given its true slowdowns.
    """

    job: str
    partner: str
    family: str
    probed: bool
    measured: float
    guesses: Mapping[str, float]
    upper: float
    admitted: bool
    chosen: bool
    good: bool


class Evaluation(Table):
    """The mean error of each model and baseline, for pairs of probed jobs and for the rest.

    The display also shows how the upper bound did, and the families with the largest errors.

    Example:
        >>> evaluation = ts.fit(ts.datasets.bundled()).evaluate()
        >>> evaluation.to_frame()
    """

    def __init__(
        self, heading: str, device: str, model: str, scored: Sequence[Scored], notes: Sequence[str]
    ) -> None:
        self.device, self._model, self._scored = device, model, scored
        errors, bounds, families, cleared = list[Row](), list[Row](), list[Row](), list[str]()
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
            if good := [row.admitted for row in rows if row.good]:
                cleared.append(
                    f"{'With' if probed else 'Without'} probes, the bound admits {sum(good):,} of the "
                    f"{len(good):,} slowdowns of pairs that would truly pay within the limit."
                )
        super().__init__(heading, _ERRORS, errors)
        title = "The upper bound: how often it held, and how far above the estimate it was"
        self._bounds = Table(title, _BOUNDS, bounds, notes=cleared)
        self._families = Table("", _FAMILIES, families)
        self._worst = Table("The worst families", _FAMILIES, families[:WORST_SHOWN], notes=notes)

    def bounds(self) -> "pandas.DataFrame":
        """Return the upper bound's coverage and mean width, in percent.

        The rows are for all pairs, for those that selection admits, and for those that it chooses.

        Example:
            >>> evaluation.bounds()
        """
        return self._bounds.to_frame()

    def families(self) -> "pandas.DataFrame":
        """Return the error and coverage, in percent, for each family while it was new to the model.

        Pairs of probed jobs come before the rest, and within each part the worst family is first.

        Example:
            >>> evaluation.families().head()
        """
        return self._families.to_frame()

    def predictions(self) -> "pandas.DataFrame":
        """Return a row for each slowdown that was scored, with its measurement, estimate and bound.

        `admitted` and `chosen` say what selection did with the pair, and `good` whether it would have been
        admitted on its true slowdowns.

        Example:
            >>> evaluation.predictions().query("measured > upper")
        """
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
