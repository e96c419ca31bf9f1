"""Checks the regular expressions that find metrics in a log."""

import re
from collections.abc import Mapping

from tensorshare.core.errors import InputError


def checked_patterns(metrics: object, where: str = "") -> dict[str, str] | None:
    """Return a user's patterns as text, or raise an `InputError` that begins with `where`."""
    if metrics is None:
        return None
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
    return patterns or None
