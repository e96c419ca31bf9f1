"""The table of factors that `Model.explain` and `Estimates.explain` return."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.table import Table

_COLUMNS = {"input": "str", "value": "str", "factor": "float64"}


class Driver(NamedTuple):
    """One input to an estimate: its name, its value in words, and the factor that it multiplies by."""

    input: str
    value: str
    factor: float


class Explanation(Table):
    """An estimate broken into a starting point and a factor for each input, the strongest first.

    The product of the `factor` column is the estimate.

    Example:
        >>> model.explain("cnn wait 0 ms", "lstm wait 50 ms").to_frame()
    """

    def __init__(self, heading: str, drivers: Sequence[Driver], notes: Sequence[str]) -> None:
        ordered = [*drivers[:1], *sorted(drivers[1:], key=lambda driver: -abs(math.log(driver.factor)))]
        super().__init__(heading, _COLUMNS, [driver._asdict() for driver in ordered], notes=notes)
