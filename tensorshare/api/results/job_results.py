"""A run's parameters and last metrics, as a table that needs no pandas."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorshare.core.table import Table, cell


class JobResults(Table):
    """What `Run.results` returns as a DataFrame, for the command line and the Run panel.

    Attributes:
        columns: The values of each column, by its name.
        parameters, metrics: The names of the columns of each kind.
        flaws: For each job, why its metrics cannot be taken for its result, or "" if they can.
    """

    def __init__(
        self,
        heading: str,
        columns: Mapping[str, Sequence[Any]],
        metrics: Sequence[str],
        flaws: Sequence[str],
        notes: Sequence[str] = (),
    ) -> None:
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        super().__init__(heading, dict.fromkeys(columns, "object"), rows, notes=notes)
        self.columns, self.metrics, self.flaws = columns, list(metrics), flaws
        self.parameters = [name for name in columns if name not in ("name", "state", "out", *metrics)]

    @staticmethod
    def _cell_text(value: object) -> str:
        """Show five significant digits, since the best runs often differ only in the third or fourth."""
        if isinstance(value, float):
            return f"{value:.5g}" if math.isfinite(value) else str(value)
        return cell(value)
