"""Checks the regular expressions that find metrics in a log."""

import functools
import re
import time
from collections.abc import Mapping
from itertools import product

from tensorshare.core.errors import InputError

_FILLERS = ("a", "1", " ", "a ", "1 ", "1.", "a=1 ", "a: 1, ")
_LENGTHS = range(4, 70)
_SLOW_S, _MOST_OPENINGS = 0.1, 8  # A sound pattern takes some microseconds.
# These turn each part of a pattern into text: the ends of groups, classes, repeats, and escaped characters.
_EXAMPLES = (
    (r"\(\?(P<\w+>|[a-z]*[:)])|\\[bA]|(?<!\\)[()^]", ""),
    (r"\\d|\[[^\]]*(\\d|0-9)[^\]]*\]", "1"),
    (r"\\s", " "),
    (r"\\[wS]|(?<!\\)(\.|\[[^\]]*\])", "a"),
    (r"(?<!\\)([+*?]|\{[\d,]+\})", ""),
    (r"\\(.)", r"\1"),
)


class StoredPatterns(dict[str, str]):
    """The patterns of a stored job. They are not checked again, since an earlier release took more."""


def checked_patterns(metrics: object, where: str = "") -> dict[str, str] | None:
    """Return a user's patterns as text, or raise an `InputError` that begins with `where`."""
    if metrics is None or isinstance(metrics, StoredPatterns):
        return metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(key, str) and key for key in metrics):
        raise InputError(f"{where}metrics must map names to patterns, as in {{'loss': r'\\bloss=(\\S+)'}}.")
    patterns = {}
    for metric, given in metrics.items():
        which = f"{where}the pattern for {metric!r}"
        if not isinstance(text := getattr(given, "pattern", given), str):
            raise InputError(f"{which} must be text, not {given!r}.")
        # Only text can be stored, so a compiled pattern's flags are written into it.
        flags = "".join(flag for flag in "aisx" if getattr(given, "flags", 0) & getattr(re, flag.upper()))
        patterns[metric] = f"(?{flags}){text}" if flags else text
        try:
            compiled = re.compile(patterns[metric])
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"{which} is not a regular expression: {error}.") from None
        if "value" not in compiled.groupindex and compiled.groups - ("step" in compiled.groupindex) != 1:
            raise InputError(
                f"{which} needs one group around the value, as in r'\\bloss=(\\S+)'. "
                "If it has several, name that one with (?P<value>...)."
            )
        if _backtracks(patterns[metric]):
            raise InputError(
                f"{which} could take for ever on a line that it does not match. "
                "Do not repeat a group that itself repeats, as in (?:\\w+\\s*)+."
            )
    return patterns or None


@functools.lru_cache(maxsize=256)
def _backtracks(pattern: str) -> bool:
    """Tell whether a pattern's time explodes on ever longer lines that begin as a match would.

    A search cannot be interrupted, so the lines grow slowly, and the first that is slow ends the trial.
    """
    search = re.compile(pattern).search
    openings = {_example_of(pattern[: found.start()]) for found in re.finditer(r"^|(?<!\\)\(", pattern)}
    for opening, filler in product(sorted(openings)[:_MOST_OPENINGS], _FILLERS):
        for length in _LENGTHS:
            began = time.thread_time()
            search(f"{opening}{filler * length}\0")
            if time.thread_time() - began > _SLOW_S:
                return True
    return False


def _example_of(start: str) -> str:
    """Return text that the start of a pattern is likely to match."""
    for part, example in _EXAMPLES:
        start = re.sub(part, example, start)
    return start
