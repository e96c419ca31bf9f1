"""Checks of a caller's arguments. Each raises an `InputError` that names the argument at fault."""

import math
import numbers
from collections.abc import Iterable, Sized
from itertools import islice
from typing import Any, TypeGuard

from tensorshare.core.errors import InputError

MOST_ITEMS, MOST_FROM_ITERATOR = 100_000, 20_000


def is_number(value: object) -> TypeGuard[float]:
    """Tell whether a value is a real number. True and False do not count."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_positive(**arguments: object) -> None:
    """Raise `InputError` unless each keyword argument is a finite number above 0."""
    for argument, value in arguments.items():
        if not is_number(value) or not 0 < value < math.inf:
            raise InputError(f"{argument} must be a number above 0, not {value!r}.")


def check_count(least: int = 1, most: int = 2**63, **arguments: object) -> None:
    """Raise `InputError` unless each keyword argument is a whole number from `least` to `most`."""
    for argument, value in arguments.items():
        if not is_number(value) or not least <= value < math.inf or value % 1:
            raise InputError(f"{argument} must be a whole number of at least {least}, not {value!r}.")
        if value > most:
            raise InputError(f"{argument} is {value:,}; the limit is {most:,}.")


def check_flag(**arguments: object) -> None:
    """Raise `InputError` unless each keyword argument equals True or False."""
    for argument, value in arguments.items():
        if value not in (True, False):
            raise InputError(f"{argument} must be True or False, not {value!r}.")


def check_limit(max_slowdown: object, where: str = "", name: str = "max_slowdown") -> None:
    """Raise `InputError` unless a slowdown limit is a number of at least 1.

    The message begins with `where`, and calls the limit `name`.
    """
    if not is_number(max_slowdown) or not max_slowdown >= 1:  # Written this way, it also refuses NaN.
        raise InputError(
            f"{where}{name} must be a number of at least 1, not {max_slowdown!r}. "
            "1.3 means that the job may take 30% longer than it does alone."
        )


def as_list(value: Any, what: str = "values") -> list[Any]:
    """Return one value or several as a list. Text counts as one value.

    Raises:
        InputError: There are too many. An iterator has a lower limit, since it may be slow and endless.
    """
    if not isinstance(value, Iterable) or isinstance(value, str):
        return [value]
    most = MOST_ITEMS if isinstance(value, Sized) else MOST_FROM_ITERATOR
    if len(values := list(islice(value, most + 1))) > most:
        remedy = f" from an iterator, and {MOST_ITEMS:,} in a list" * (most < MOST_ITEMS)
        raise InputError(f"There are over {most:,} {what}; the limit is {most:,}{remedy}.")
    return values


def listed(name: str, value: Any) -> list[Any]:
    """Return one value or several as a list. An empty collection raises `InputError`."""
    values = as_list(value, f"values in {name[0].lower()}{name[1:]}")
    if not values:
        raise InputError(f"{name} is empty.")
    return values


def check_pipeline(stages: int, microbatches: int, chunks: int) -> None:
    """Raise `InputError` if a pipeline has invalid counts, is too large, or cannot be interleaved."""
    check_count(stages=stages, microbatches=microbatches, chunks=chunks)
    if 2 * stages * microbatches * chunks > (most := 100_000):
        raise InputError(f"That is over the limit of {most:,} passes in an iteration.")
    if chunks > 1 and microbatches % stages:
        raise InputError(
            f"To interleave, microbatches must divide by stages: {microbatches} does not by {stages}."
        )
