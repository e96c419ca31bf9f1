"""Reads the values in one growing file of a job's, and keeps an index so that no process reads them again.

An index is a cache, which may be deleted at any time. `NAME.json` has how far the file has been read, a
summary of each metric, and the names of the files that have its points. Those never change, and the first is
replaced whole, so any number of processes may read and extend an index at once.
"""

import json
import math
import operator
import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from tensorshare.hook._tensorshare_metrics import RETURNED

_CHUNK = 2**22  # So many bytes are read at a time. A longer line is skipped.
# An index is stored once this much has been read beyond it, or once the job has ended.
_SAVE_EVERY, _LEAST_WORTH_SAVING = 2**19, 2**11
_END = 2**16  # A file's end is so many bytes.
_MOST_FOUND = 200  # A log with more names than this holds data, and its further names are passed over.
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")

Finder = Callable[[str], Sequence[tuple[str, float | None, Any]]]  # It gives a line's keys, steps and values.
Points = tuple[list[float], list[Any]]  # These are a metric's steps and its values.


@dataclass(slots=True)
class Summary:
    """What one metric's values come to.

    Attributes:
        low, high: The least and the greatest of its finite numbers, or None if it has had none. Each is
            followed by its step, and by how many values came before it.
        step: The step of its last value.
        in_order: True if each value had a greater step than the one before.
    """

    last: Any = None
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    count: int = 0
    step: float = -math.inf
    in_order: bool = True

    def add(self, steps: Sequence[float], values: Sequence[Any]) -> None:
        """Take in further points."""
        if numbers := [v for v in values if isinstance(v, int | float) and v - v == 0]:
            low, high = values.index(min(numbers)), values.index(max(numbers))
            if not self.low or values[low] < self.low[0]:
                self.low = values[low], steps[low], self.count + low
            if not self.high or values[high] > self.high[0]:
                self.high = values[high], steps[high], self.count + high
        self.in_order = self.in_order and all(map(operator.lt, [self.step, *steps], steps))
        self.last, self.count, self.step = values[-1], self.count + len(values), steps[-1]


class Source:
    """The metrics in one file, each under a key.

    Args:
        index: The path of the index, without its suffix, or None to read only the file's end.
        finder: The function that finds values in a line of a log, or None for the JSON that `ts.log` writes.

    Attributes:
        summaries: The summary of each metric.
        returned: The values that the job's function has returned.
    """

    def __init__(self, file: str, index: str | None, finder: Finder | None) -> None:
        self._file, self._index, self._finder = file, index, finder
        self._forget()
        if index is None:
            self._at, self._saved_at = _start_of_end(file), sys.maxsize
        elif os.access(f"{index}.json", os.F_OK):
            self._load()

    def _forget(self) -> None:
        self._at = self._saved_at = 0
        self.summaries: dict[str, Summary] = {}
        self.returned: dict[str, Any] = {}
        self._drawn: dict[str, Any] = {}  # This has the values that the present line last showed.
        self._parts: list[str] = []
        self._unsaved: dict[str, Points] = {}

    def _load(self) -> None:
        with suppress(OSError, ValueError), open(f"{self._index}.json", "rb") as stored:  # noqa: PTH123
            self._at, summaries, self.returned, self._drawn, self._parts = json.load(stored)
            self.summaries = {key: Summary(*values) for key, values in summaries.items()}
            self._saved_at = self._at

    def update(self, has_ended: bool, is_whole: bool) -> None:
        """Read what is new.

        Args:
            is_whole: True if a last line with no end is all there is. Otherwise it may hold half a number.
        """
        for text in self._new_text(is_whole):
            found: dict[str, Points] = {}
            for key, step, value in self._in_log(text, self._finder) if self._finder else self._in_json(text):
                if (points := found.get(key)) is None:
                    if key not in self.summaries and self._finder and len(self.summaries) >= _MOST_FOUND:
                        continue
                    points = found[key] = [], []
                    self.summaries.setdefault(key, Summary())
                points[0].append(self.summaries[key].count + len(points[0]) if step is None else step)
                points[1].append(value)
            for key, (steps, values) in found.items():
                self.summaries[key].add(steps, values)
                unsaved = self._unsaved.setdefault(key, ([], []))
                unsaved[0].extend(steps)
                unsaved[1].extend(values)
            if self._at >= self._saved_at + _SAVE_EVERY:
                self._save()
        if has_ended and self._at >= self._saved_at + _LEAST_WORTH_SAVING:
            self._save()

    def points(self) -> dict[str, Points]:
        """Return every value that has been read, with its step."""
        try:
            parts = [json.loads(Path(f"{self._index}-{part}").read_bytes()) for part in self._parts]
        except (OSError, ValueError):  # The index has been deleted, or a crash has cut it short.
            end = self._at
            self._forget()
            self.update(has_ended=False, is_whole=end == _size_of(self._file))
            return self.points()
        whole: dict[str, Points] = {key: ([], []) for key in self.summaries}
        for part in (*parts, self._unsaved):
            for key, (steps, values) in part.items():
                whole[key][0].extend(steps)
                whole[key][1].extend(values)
        return whole

    def _new_text(self, is_whole: bool) -> Iterator[str]:
        """Yield the new lines, many at a time."""
        if _size_of(self._file) <= self._at:
            return
        with suppress(FileNotFoundError), open(self._file, "rb", buffering=0) as file:  # noqa: PTH123
            while True:
                data = os.pread(file.fileno(), _CHUNK, self._at)
                is_last, end = len(data) < _CHUNK, 1 + max(data.rfind(b"\n"), data.rfind(b"\r"))
                end = len(data) if is_last and is_whole else end
                self._at += end if end or is_last else _CHUNK
                if end:
                    yield data[:end].decode(errors="replace")
                if is_last:
                    return

    def _in_log(self, text: str, finder: Finder) -> Iterator[tuple[str, float | None, Any]]:
        """Yield the values in lines of a log. A bar that is redrawn with the same value adds none."""
        for at, row in enumerate(_TERMINAL_CODE.sub("", text).split("\n")):
            if at:
                self._drawn = {}
            for line in row.split("\r"):
                found = finder(line) if line else ()
                if self._drawn:
                    yield from (each for each in found if self._drawn.get(each[0]) != repr(each[1:]))
                else:
                    yield from found
                if line is not row:
                    self._drawn |= {each[0]: repr(each[1:]) for each in found}

    def _in_json(self, text: str) -> Iterator[tuple[str, float | None, Any]]:
        """Yield the values in lines that `ts.log` wrote. One that a full disk cut short is left out."""
        lines, records = text.rstrip("\n").split("\n"), []
        try:
            records = json.loads(f"[{','.join(lines)}]")
        except ValueError:
            for line in lines:
                with suppress(ValueError):
                    records.append(json.loads(line))
        for step, values in records:
            if step == RETURNED:
                self.returned |= values
            else:
                for name, value in values.items():
                    yield name, step, value

    def _save(self) -> None:
        """Extend the index. If that fails, as on a full disk, the points stay in memory."""
        part, self._saved_at = secrets.token_hex(6), self._at
        points, draft = Path(f"{self._index}-{part}"), Path(f"{self._index}-{part}.new")
        summaries = {key: astuple(summary) for key, summary in self.summaries.items()}
        try:
            points.parent.mkdir(mode=0o700, exist_ok=True)
            points.write_text(json.dumps(self._unsaved, separators=(",", ":")))
            draft.write_text(
                json.dumps([self._at, summaries, self.returned, self._drawn, [*self._parts, part]])
            )
            draft.replace(f"{self._index}.json")
        except OSError:
            for path in (points, draft):
                with suppress(OSError):
                    path.unlink()
        else:
            self._parts, self._unsaved = [*self._parts, part], {}


def _start_of_end(file: str) -> int:
    """Return where the first whole line of a file's end begins."""
    if (at := _size_of(file) - _END) <= 0:
        return 0
    with open(file, "rb") as opened:  # noqa: PTH123
        found = re.search(rb"[\r\n]", os.pread(opened.fileno(), _END, at))
    return at + (found.end() if found else _END)


def _size_of(file: str) -> int:
    try:
        return os.stat(file).st_size  # noqa: PTH116
    except OSError:
        return 0
