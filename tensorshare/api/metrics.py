"""Reads the metrics that a job has logged or printed, going on each time from where the last read ended."""

import functools
import json
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tensorshare.hook._tensorshare_metrics import MOST_CHARACTERS, RETURNED

_CHUNK = 2**22  # So many bytes are read at a time. A longer line is skipped.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# This matches a whole number in any of the ways in which one is printed, but no part of a date, time or list.
_NUMBER = (
    r"(?>(?:(?<![^\W_])[-+\u2212])?"
    r"(?:(?:(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|\d+)(?:\.\d+|\.(?=[eE][-+]?\d))?|\.\d+)(?:[eE][-+]?\d+)?"
    r"|[-+\u2212]?(?<![A-Za-z])(?i:nan|inf(?:inity)?)(?![A-Za-z]))(?![-.:]\d)"
)
# A number may be printed in quotes or as a library's scalar, as in "tensor(0.5)" and "np.float32(0.5)".
_OPENING = r"""(?:(?:tensor|tf\.Tensor|[Aa]rray|np\.\w+)\(|['"])?"""
# A wide group such as `(\S+)` also catches what follows a number, as in "0.5]" and "0.5,lr=0.1".
_NUMBER_AND_MORE = re.compile(rf"""{_OPENING}({_NUMBER})[.,;:%|)\]}}'"]*(?:(?<=[,;|])[A-Za-z].*)?""")
# The first splits a pattern into escapes, sets and brackets. The second matches a group that is for numbers.
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|(?P<group>\((?:\?P<\w+>|(?!\?)))|[()]", re.DOTALL)
_FOR_NUMBERS = re.compile(r"(?=.*(\\d|0-9))(\\[d.+-]|nan|inf|[-+\d.,eE?*|:(){}\[\]])+")

Point = tuple[str, float, Any]  # A point is a metric's name, a step and a value.


class _Tail:
    """A file that grows, of which each line is read once."""

    def __init__(self, path: str, line_ends: bytes) -> None:
        self._path, self._line_ends, self._at = path, line_ends, 0

    def read(self, is_complete: bool) -> Iterator[str]:
        """Yield the new lines, many at a time. A last line with no end waits until the file is complete."""
        with suppress(FileNotFoundError), open(self._path, "rb", buffering=0) as file:  # noqa: PTH123
            while True:
                unread = max(0, file.seek(0, os.SEEK_END) - self._at)
                data = os.pread(file.fileno(), min(unread, _CHUNK), self._at)
                is_last, end = len(data) < _CHUNK, 1 + max(map(data.rfind, self._line_ends))
                end = len(data) if is_last and is_complete else end
                self._at += end if end or is_last else _CHUNK
                if end:
                    yield data[:end].decode(errors="replace")
                if is_last:
                    return


class JobMetrics:
    """The metrics of one attempt of a job.

    Args:
        logged, log: The paths of the file to which `ts.log` writes, and of the job's log.
        patterns: By a metric's name, the regular expression that finds it in the log.
        keep_points: Whether to keep every value, and not just the last of each metric.

    Attributes:
        last: The last value of each metric.
        points: Every value that was logged or printed, if those are kept.
        curves: By metric, the steps and values of those points that can be drawn, alternately.
    """

    def __init__(self, logged: str, log: str, patterns: Mapping[str, str], keep_points: bool) -> None:
        self._logged, self._printed = _Tail(logged, b"\n"), _Tail(log, b"\n\r")
        self._patterns = {metric: _reading_whole_numbers(pattern) for metric, pattern in patterns.items()}
        self._keep_points, self._complete = keep_points, False
        self._counts: Counter[str] = Counter()
        self._returned: dict[str, Any] = {}
        self._drawn: dict[str, tuple[str, str | None]] = {}  # This is what the present line last showed.
        self.last: dict[str, Any] = {}
        self.points: list[Point] = []
        self.curves: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def update(self, has_ended: bool, was_cut: bool = False) -> None:
        """Read what is new. Once the job has ended and all is read, its files are never opened again.

        Args:
            was_cut: True if the job did not finish, so that a last line with no end may hold half a number.
        """
        if self._complete:
            return
        for text in self._logged.read(has_ended):
            for step, values in _records(text):
                if step == RETURNED:
                    self._returned |= values
                elif self._keep_points:
                    for metric, value in values.items():
                        self._add(metric, step, value)
                else:
                    self.last |= values
        for text in self._printed.read(has_ended and not was_cut) if self._patterns else ():
            self._search(_TERMINAL_CODE.sub("", text))
        self.last |= self._returned
        self._complete = has_ended

    def _search(self, text: str) -> None:
        """Find values in lines of the log. A progress bar that is redrawn with the same value adds none."""
        for line in re.findall(r"[^\r\n]*[\r\n]|[^\r\n]+", text):
            for metric, pattern in self._patterns.items():
                found = [_value_and_step(match) for match in pattern.finditer(line.rstrip("\r\n"))]
                if not (found := [(value, step) for value, step in found if value]):
                    continue
                if found[-1] != self._drawn.get(metric):
                    for value, step in found:
                        position = _number(step or "")
                        self._add(metric, None if isinstance(position, str) else position, _number(value))
                self._drawn[metric] = found[-1]
            if line.endswith("\n"):
                self._drawn.clear()

    def _add(self, metric: str, step: float | None, value: Any) -> None:
        self.last[metric] = value
        if self._keep_points:
            step = self._counts[metric] if step is None else step
            self.points.append((metric, step, value))
            if not isinstance(value, str) and abs(value) < 1e300 and abs(step) < 1e300:
                self.curves[metric].extend((step, value))
            self._counts[metric] += 1


def _records(text: str) -> list[Any]:
    """Parse the lines that `ts.log` wrote. One that a full disk cut short is left out."""
    lines = text.rstrip("\n").split("\n")
    with suppress(ValueError):
        return list(json.loads(f"[{','.join(lines)}]"))
    records = []
    for line in lines:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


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
                return re.compile(f"{pattern[:at]}{_OPENING}{_NUMBER}|{pattern[at:]}")
    return compiled


def _value_group(pattern: re.Pattern[str]) -> int:
    return pattern.groupindex.get("value", 2 if pattern.groupindex.get("step") == 1 else 1)


def _value_and_step(match: re.Match[str]) -> tuple[str, str | None]:
    group = _value_group(match.re)
    value, at = (match[group] or "").strip(), match.start(group)
    # What comes before the group, such as `\D+`, may have taken the minus sign.
    if value[:1].isdigit() and re.fullmatch(r"[\s=:(\[]-", match.string[max(0, at - 2) : at]):
        value = f"-{value}"
    return value, match["step"] if "step" in match.re.groupindex else None


def _number(text: str) -> float | str:
    """Return printed text as a number if it is one. Punctuation around it is not part of it."""
    found = _NUMBER_AND_MORE.fullmatch(text)
    number = found[1].replace(",", "").replace("\N{MINUS SIGN}", "-") if found else text
    for convert in (int, float):
        with suppress(ValueError):
            return convert(number)
    return text[:MOST_CHARACTERS]
