"""Decides which of a run's jobs may be compared by a metric, and says which are left out."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorshare.api.metrics.names import modes_in, words_of
from tensorshare.core.errors import InputError
from tensorshare.core.records import ENDED, State

DIVERGED, NOT_ENDED = "diverged", "not ended"


class Field(NamedTuple):
    """The jobs that are compared.

    Attributes:
        compared: Their positions.
        flaws: For each job, why it cannot be taken as it is, or "" if it can.
        left_out: The counts of the others, in words.
    """

    compared: list[int]
    flaws: list[str]
    left_out: str


def flaw_of(state: State, last: Mapping[str, Any]) -> str:
    """Say why a job's last metrics cannot be taken for its result, or return "" if they can."""
    # A script's "best loss" begins as infinity.
    if any(
        _is_not_finite(value) and "min" in modes_in(name) and "best" not in words_of(name)
        for name, value in last.items()
    ):
        return DIVERGED
    if state != "done":
        return state if state in ENDED else NOT_ENDED
    return "pruned" if last.get("pruned") is True else ""


def field_of(metric: str, values: Sequence[Any], flaws: Sequence[str]) -> Field:
    """Return the sound jobs or, if none has a number, the best that there are. Each job has a `flaw_of`."""
    usable = [at for at, value in enumerate(values) if is_finite(value)]
    ranks = {at: (flaws[at] == DIVERGED, bool(flaws[at])) for at in usable}
    first = min(ranks.values(), default=None)
    compared = dict.fromkeys(at for at in usable if ranks[at] == first)
    flaws = [
        DIVERGED if _is_not_finite(value) else flaw or ("" if at in ranks else "with no number for it")
        for at, (value, flaw) in enumerate(zip(values, flaws, strict=True))
    ]
    reasons = Counter(flaw for at, flaw in enumerate(flaws) if at not in compared)
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    if not compared:
        raise InputError(f"No job has a finite number for {metric!r}: {left_out}.")
    return Field(list(compared), flaws, left_out)


def is_finite(value: object) -> bool:
    """Tell whether a value is a number that can be compared."""
    return isinstance(value, int | float) and not _is_not_finite(value)


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
