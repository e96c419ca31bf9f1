"""A run's parameters and last metrics, as a table that needs no pandas."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorshare.api.metrics.ranking import Ranked
from tensorshare.api.metrics.results import Results
from tensorshare.core.table import Table, cell


class JobResults(Table):
    """What `Run.results` returns as a DataFrame, for the command line and the Run panel.

    Attributes:
        columns: The values of each column, by its name.
        parameters, metrics: The names of the columns of each kind.
        flaws: For each job, why its metrics cannot be taken for its result, or "" if they can.
        source: What the table was made from, unless it is a ranking.
    """

    def __init__(
        self,
        heading: str,
        columns: Mapping[str, Sequence[Any]],
        metrics: Sequence[str],
        flaws: Sequence[str],
        notes: Sequence[str] = (),
        source: Results | None = None,
    ) -> None:
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        super().__init__(heading, dict.fromkeys(columns, "object"), rows, notes=notes)
        self.columns, self.metrics, self.flaws = columns, list(metrics), flaws
        self.source = source
        self.parameters = [name for name in columns if name not in ("run", "name", "state", "out", *metrics)]

    @classmethod
    def of_ranking(cls, heading: str, ranked: Ranked, most: int | None = None) -> "JobResults":
        """Return a ranking, or its first rows."""
        columns = {name: values[:most] for name, values in ranked.columns.items()}
        return cls(heading, columns, [ranked.metric], ranked.flaws[:most], [ranked.note])

    @staticmethod
    def _cell_text(value: object) -> str:
        """Show five significant digits, since the best runs often differ only in the third or fourth."""
        if isinstance(value, float):
            return f"{value:.5g}" if math.isfinite(value) else str(value)
        return cell(value)
