"""What `explain` returns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.table import Table

_COLUMNS = {"input": "str", "value": "str", "factor": "float64"}


class Driver(NamedTuple):
    input: str
    value: str
    factor: float


class Explanation(Table):
    """A starting point, then a factor for each input, the strongest first. Their product is the estimate."""

    def __init__(self, heading: str, drivers: Sequence[Driver], notes: Sequence[str]) -> None:
        ordered = [*drivers[:1], *sorted(drivers[1:], key=lambda driver: -abs(math.log(driver.factor)))]
        super().__init__(heading, _COLUMNS, [driver._asdict() for driver in ordered], notes=notes)
