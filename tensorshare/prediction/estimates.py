"""The table of estimated slowdowns that `Lab.predict` and `Model.predict` return."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tensorshare.core.errors import InputError
from tensorshare.core.records import Estimate, bound_text
from tensorshare.core.table import Table, frame
from tensorshare.prediction.explanation import Driver, Explanation
from tensorshare.prediction.prior import NOT_PROFILED

if TYPE_CHECKING:
    import pandas

MOST_JOBS_SHOWN = 12
_COLUMNS = {
    "job": "str",
    "partner": "str",
    "slowdown": "float64",
    "upper": "float64",
    "source": "str",
    "basis": "str",
    "fits": "boolean",
    "device": "str",
}
_FIELDS = ("slowdown", "upper", "source", "basis")

# An explainer takes the names of a job and its partner, and returns the factors of the predicted slowdown.
Explainer = Callable[[str, str], Sequence[Driver]]


class Estimates(Table):
    """How much each `job` slows beside each `partner`, with a row for each ordered pair.

    The table displays as a matrix. It is stored as columns, since a few hundred jobs make a hundred thousand
    rows.

    Attributes:
        device: The kind of device that the estimates are for.

    Example:
        >>> estimates = ts.fit(ts.datasets.bundled()).predict(["cnn wait 0 ms", "lstm wait 50 ms"])
        >>> estimates.to_frame()
    """

    def __init__(
        self,
        device_kind: str,
        names: Sequence[str],
        columns: Mapping[str, Sequence[Any]],
        explainer: Explainer,
    ) -> None:
        self.device, self._names, self._explainer = device_kind, names, explainer
        self._values = {**columns, "device": [device_kind] * len(columns["job"])}
        super().__init__(f"Slowdown of each row beside each column (upper bound), on {device_kind}", {}, [])

    @classmethod
    def of(
        cls,
        device_kind: str,
        names: Sequence[str],
        estimates: Mapping[tuple[str, str], Estimate],
        explainer: Explainer,
        fits: Sequence[bool | None],
    ) -> "Estimates":
        """Build the table from estimates keyed by (job, partner). `fits` is in the same order."""
        columns = {name: [getattr(estimate, name) for estimate in estimates.values()] for name in _FIELDS}
        columns |= {"job": [job for job, _ in estimates], "partner": [partner for _, partner in estimates]}
        return cls(device_kind, names, {**columns, "fits": fits}, explainer)

    def to_frame(self) -> "pandas.DataFrame":
        """Return a DataFrame with a row for each ordered pair. An unknown figure is missing, never 0.

        Its columns are `job`, `partner`, `slowdown`, `upper`, `source`, `basis`, `fits` and `device`.

        Example:
            >>> estimates.to_frame().sort_values("upper")
        """
        return frame(_COLUMNS, self._values)

    def unfit_pairs(self) -> list[tuple[str, str]]:
        """List the ordered pairs that are known not to fit in memory."""
        rows = zip(self._values["job"], self._values["partner"], self._values["fits"], strict=True)
        return [(job, partner) for job, partner, fits in rows if fits is not None and not fits]

    def explain(self, job: str, partner: str) -> Explanation:
        """Show which inputs drove the estimate for the job named `job` beside the one named `partner`.

        Raises:
            InputError: The table has no row for that pair.

        Example:
            >>> estimates.explain("cnn wait 0 ms", "lstm wait 50 ms")
        """
        estimate = self._estimate(job, partner)
        if estimate is None:
            raise InputError(
                f"There is no estimate here for {job!r} beside {partner!r}. Give two jobs' names."
            )
        pair, basis = f"{job} beside {partner}", [f"Basis: {estimate.basis}."]
        if estimate.source == "unknown":
            return Explanation(f"{pair}: unknown", [], basis)
        assert estimate.slowdown is not None
        upper = bound_text(estimate.upper)
        heading = f"{pair}: {estimate.slowdown:.2f}x {estimate.source}, upper bound {upper}x"
        if estimate.source == "measured":
            return Explanation(
                heading, [Driver("this pair's shared runs", estimate.basis, estimate.slowdown)], []
            )
        return Explanation(
            heading, self._explainer(job, partner), ["The factors multiply to the estimate.", *basis]
        )

    def by_pair(self) -> dict[tuple[str, str], Estimate]:
        """Return the estimates, keyed by the names of the job and its partner."""
        estimates = map(Estimate, *(self._values[name] for name in _FIELDS))
        return dict(zip(self._places, estimates, strict=True))

    @cached_property
    def _places(self) -> dict[tuple[str, str], int]:
        """The row number of each (job, partner) pair."""
        return {
            pair: at for at, pair in enumerate(zip(self._values["job"], self._values["partner"], strict=True))
        }

    def _estimate(self, job: str, partner: str) -> Estimate | None:
        at = self._places.get((job, partner))
        return None if at is None else Estimate(*(self._values[name][at] for name in _FIELDS))

    def _grid(self) -> list[list[str]]:
        names = self._names[:MOST_JOBS_SHOWN]
        return [["", *names], *([job, *(self._text(job, p) for p in names)] for job in names)]

    def _text(self, job: str, partner: str) -> str:
        estimate = self._estimate(job, partner)
        if estimate is None:
            return ""
        if self._values["fits"][self._places[job, partner]] is False:
            return "does not fit"
        if estimate.source == "unknown":
            return "unknown"
        mark = "*" * (estimate.source == "measured")
        return f"{estimate.slowdown:.2f}{mark} ({bound_text(estimate.upper)})"

    def _footnotes(self) -> list[str]:
        sources = self._values["source"]
        bases = Counter(
            pair for pair in zip(sources, self._values["basis"], strict=True) if pair[0] != "measured"
        )
        notes = [f"{count:,} {source}: {basis}." for (source, basis), count in bases.items()]
        if measured := len(sources) - bases.total():
            notes.append(f"{measured:,} measured, marked *.")
        if any(basis == NOT_PROFILED for _, basis in bases):
            notes.append("Call lab.profile(jobs) first.")
        if len(self._names) > MOST_JOBS_SHOWN:
            notes.append(f"{len(self._names) - MOST_JOBS_SHOWN:,} more jobs are in .to_frame().")
        return notes
