"""The table of chosen and refused pairs that `Lab.select_pairs` returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from tensorshare.core.table import Table, frame
from tensorshare.prediction.estimates import Estimates
from tensorshare.scheduling.selection import Verdict

if TYPE_CHECKING:
    import pandas

LIMITS = [round(1 + step / 20, 2) for step in range(41)]  # `least_limits` tries these: 1, 1.05, ... 3.
_COLUMNS = {
    "job": "str",
    "partner": "str",
    "chosen": "bool",
    "allowed": "bool",
    "throughput": "float64",
    "saved_s": "float64",
    "reason": "str",
    "device": "str",
}


class Pairs(Table):
    """A table with a row for each possible pair, the chosen ones first, each with its reason.

    Attributes:
        pairs: The chosen pairs, as the names of their jobs.
        alone: The names of the jobs that have no partner.

    Example:
        >>> choice = lab.select_pairs(jobs)
        >>> choice.pairs, choice.alone
        >>> choice.to_frame().query("not allowed")[["job", "partner", "reason"]]
    """

    def __init__(
        self,
        device_kind: str,
        names: Sequence[str],
        verdicts: Mapping[tuple[int, int], Verdict],
        chosen: Sequence[tuple[int, int]],
        pinned: Collection[str],
        least_limits: Callable[[Sequence[tuple[int, int]]], list[float]],
        estimates: Callable[[], Estimates],
    ) -> None:
        self._estimates = estimates
        self._names, self._judged, self._least_limits = names, list(verdicts), least_limits
        self.pairs = [(names[i], names[j]) for i, j in chosen]
        partner_of = {a: b for pair in self.pairs for a, b in (pair, pair[::-1])}
        self.alone = [name for name in names if name not in partner_of]
        rows = []
        for (i, j), verdict in verdicts.items():
            job, partner, reason = names[i], names[j], verdict.reason
            is_chosen = partner_of.get(job) == partner
            if verdict.allowed and not is_chosen and (job in pinned or partner in pinned):
                taken = job if job in pinned else partner
                reason = f"allowed, but {taken} is pinned to {partner_of[taken]}"
            elif verdict.allowed and not is_chosen:
                taken = job if job in partner_of else partner
                reason = (
                    f"allowed, but the batch saves as much or more with {taken} beside {partner_of[taken]}"
                )
            row = {"job": job, "partner": partner, "chosen": is_chosen, "device": device_kind}
            rows.append(row | verdict._asdict() | {"reason": reason})
        rows.sort(key=lambda row: (not row["chosen"], not row["allowed"]))

        if self.pairs:
            heading = (
                f"{len(self.pairs)} {'pair' if len(self.pairs) == 1 else 'pairs'} chosen on {device_kind}"
            )
        elif any(verdict.throughput is not None for verdict in verdicts.values()):
            heading = f"Sharing does not pay here within these limits, as estimated for {device_kind}"
        else:
            heading = f"No pair can be chosen in advance on {device_kind}"
        notes = [f"In no pair: {', '.join(self.alone)}."] if self.pairs and self.alone else []
        super().__init__(heading, _COLUMNS, rows, ["job", "partner", "chosen", "saved_s", "reason"], notes)

    def estimates(self) -> Estimates:
        """Return the estimates that the choice rests on, as `Lab.predict` returns them.

        Example:
            >>> lab.select_pairs(jobs).estimates().to_frame()
        """
        return self._estimates()

    def least_limits(self, names: Collection[str] | None = None) -> "pandas.DataFrame":
        """Return, for each pair, the lowest `max_slowdown` that would allow it if both jobs had that limit.

        The limits tried are 1, 1.05, ... 3. `least_limit` is NaN for a pair that none of them allows.

        Args:
            names: Give only the pairs among these jobs. The default is all jobs.

        Example:
            >>> lab.select_pairs(jobs).least_limits().sort_values("least_limit")
        """
        wanted = [names is None or name in names for name in self._names]
        pairs = [(i, j) for i, j in self._judged if wanted[i] and wanted[j]]
        values = {
            "job": [self._names[i] for i, _ in pairs],
            "partner": [self._names[j] for _, j in pairs],
            "least_limit": self._least_limits(pairs),
        }
        return frame({"job": "str", "partner": "str", "least_limit": "float64"}, values)
