"""Reads the metrics that a job has logged or printed, going on each time from where the last read ended."""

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
        self._patterns = {metric: re.compile(pattern) for metric, pattern in patterns.items()}
        self._keep_points, self._complete = keep_points, False
        self._counts: Counter[str] = Counter()
        self._returned: dict[str, Any] = {}
        self._drawn: dict[str, tuple[str, str | None]] = {}  # This is what the present line last showed.
        self.last: dict[str, Any] = {}
        self.points: list[Point] = []
        self.curves: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def update(self, has_ended: bool) -> None:
        """Read what is new. Once the job has ended and all is read, its files are never opened again."""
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
        for text in self._printed.read(has_ended) if self._patterns else ():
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


def _value_and_step(match: re.Match[str]) -> tuple[str, str | None]:
    groups = match.re.groupindex
    value = match[groups.get("value", 2 if groups.get("step") == 1 else 1)]
    return (value or "").strip(), match["step"] if "step" in groups else None


def _number(text: str) -> float | str:
    """Return printed text as a number if it is one. A full stop or comma after it is not part of it."""
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text.rstrip(".,;"))
    return text[:MOST_CHARACTERS]
