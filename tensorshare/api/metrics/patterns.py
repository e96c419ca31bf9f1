"""Finds a metric in a line of a log by the user's own regular expression."""

import functools
import re

from tensorshare.api.metrics.numbers import NUMBER, OPENING, number_or_text

# The first splits a pattern into escapes, sets and brackets. The second matches a group that is for numbers.
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|(?P<group>\((?:\?P<\w+>|(?!\?)))|[()]", re.DOTALL)
_FOR_NUMBERS = re.compile(r"(?=.*(\\d|0-9))(\\[d.+-]|nan|inf|[-+\d.,eE?*|:(){}\[\]])+")


def matches_in(pattern: str, line: str) -> list[tuple[str, float | None, float | str]]:
    """Return "", the step if there is one, and the value of each match of a pattern in a line."""
    found = []
    for match in _reading_whole_numbers(pattern).finditer(line):
        group = _value_group(match.re)
        value, at = (match[group] or "").strip(), match.start(group)
        # What comes before the group, such as `\D+`, may have taken the minus sign.
        if value[:1].isdigit() and re.fullmatch(r"[\s=:(\[]-", line[max(0, at - 2) : at]):
            value = f"-{value}"
        if value:
            step = number_or_text(match["step"] or "") if "step" in match.re.groupindex else ""
            found.append(("", None if isinstance(step, str) else step, number_or_text(value)))
    return found


@functools.lru_cache(maxsize=256)
def _reading_whole_numbers(pattern: str) -> re.Pattern[str]:
    r"""Compile a pattern. If its value's group is for numbers, as `([\d.]+)` is, let it match any number.

    The group would otherwise take 4e-05 for 4, and pass over -1 and nan. `re` cannot say where a group is.
    """
    compiled, groups, opened = re.compile(pattern), 0, list[int | None]()
    for part in _PATTERN_PART.finditer(pattern):
        if part[0].startswith("("):
            groups += bool(part["group"])
            opened.append(part.end() if part["group"] and groups == _value_group(compiled) else None)
        elif part[0] == ")" and opened:
            at = opened.pop()
            if at and _FOR_NUMBERS.fullmatch(pattern[at : part.start()]):
                return re.compile(f"{pattern[:at]}{OPENING}{NUMBER}|{pattern[at:]}")
    return compiled


def _value_group(pattern: re.Pattern[str]) -> int:
    return pattern.groupindex.get("value", 2 if pattern.groupindex.get("step") == 1 else 1)
