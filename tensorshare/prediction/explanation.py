"""The table of factors that `Model.explain` and `Estimates.explain` return."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.table import Table

_COLUMNS = {"input": "str", "value": "str", "factor": "float64"}
# These are the plain name and the unit of each input that a table or the prior calls otherwise.
_PLAIN = {
    "steps_per_s": ("speed alone", " steps/s"),
    "gpu_util_pct": ("GPU use", "%"),
    "core_busy_pct": ("use of the core", "%"),
    "host_util_pct": ("CPU use", "%"),
    "memory_util_pct": ("memory traffic", "%"),
    "memory_mib": ("memory", " MiB"),
    "family": ("kind of model", ""),
    "co-runs": ("shared runs", ""),
    "busy shares": ("shares of the time on the device", ""),
    "host shares": ("shares of the CPU", ""),
}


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
        super().__init__(heading, _COLUMNS, [_plain(driver)._asdict() for driver in ordered], notes=notes)


def _plain(driver: Driver) -> Driver:
    whose, mark, figure = driver.input.rpartition("'s ")
    name, unit = _PLAIN.get(figure, (figure, ""))
    return Driver(whose + mark + name, driver.value + unit, driver.factor)
