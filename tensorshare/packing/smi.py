"""A parser for one `nvidia-smi --query-gpu` log, as people save them. Errors name the file and the row."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from tensorshare.core.cells import MIB, MISSING, PERCENT, Quantity, Scale
from tensorshare.core.errors import InputError
from tensorshare.core.grids import Layout
from tensorshare.core.sheets import Locale, Sheet

UNITS = {"utilization.gpu": PERCENT, "memory.used": Quantity(Scale.WHOLE, MIB.units)}
MOST_GPUS = 32  # The timestamps alone can tell at most so many GPUs apart.
_IDS = ("index", "uuid", "pci.bus_id", "serial")
_HOSTS = ("hostname", "host", "node")
_SPELLINGS = {
    **dict.fromkeys(("utilization gpu", "utilisation gpu"), "utilization.gpu"),
    **dict.fromkeys(("pci bus id", "gpu bus id", "bus id"), "pci.bus_id"),
    "memory used": "memory.used",
}
_QUERY = "timestamp,index,utilization.gpu,memory.used"
_GLUED = re.compile(r".+(\d{4}/\d\d/\d\d \d\d:\d\d:\d\d(?:\.\d+)?)")  # A stamp follows a line's stump.
_STAMP_LENGTH = len("2026/04/25 16:06:06.780")


class NotALog(InputError):
    """A file has no header with the field, so it may be a table of another kind."""


class _Polls(Sheet):
    """The table that nvidia-smi prints, with its error messages and the lines that it left unfinished.

    Attributes:
        odd: The number of each row that is no reading, and how many cells it has.
        restarts: The rows in which a new log begins, appended to a line that was cut short.
    """

    def __init__(self, name: str, text: str, field: str, locale: Locale, fields: Sequence[str]) -> None:
        self._field, self._opening = field, text.lstrip()[:80]
        self.odd: list[tuple[int, int]] = []
        self.restarts: list[int] = []
        numbers = {**UNITS, "index": Quantity(Scale.SMALL)}
        layout = Layout([field], numbers, ["timestamp"], (*_IDS, *_HOSTS), keys=("timestamp", "index"))
        super().__init__(name, text, layout, locale, fields)
        stamps = self.columns.get("timestamp", [])
        for at, stamp in enumerate(stamps):
            if len(stamp) > _STAMP_LENGTH and (glued := _GLUED.fullmatch(stamp)):
                stamps[at] = glued[1]
                self.restarts.append(self.row_numbers[at])

    def _names(self, cells: Sequence[str]) -> list[str]:
        return [_field(cell) for cell in cells]

    def _no_header(self, number: int, names: list[str]) -> str:
        raise NotALog(
            f"{self.name} has no header with {self._field}; it starts {self._opening.splitlines()[0]!r}. "
            f'If it has no header, give what followed --query-gpu, as in fields="{_QUERY}".'
        )

    def _start(self, header_at: int) -> None:
        if self._field not in self.header:
            raise InputError(f"fields has no {self._field}: {','.join(self.header)}.")
        while not self.header[-1]:
            self.header.pop()
        self.header = [name * (name not in self.header[:at]) for at, name in enumerate(self.header)]
        if _is_cut(self._lines[-2:], self.separator):
            self._lines.pop()

    def _fit(self, number: int, cells: list[str]) -> list[str] | None:
        width = len(self.header)
        if len(cells) > width and not any(cells[width:]):
            return cells
        if len(cells) > width:
            tail = cells[-width:]
            if width > 1 and self._names(tail[1:]) == self.header[1:]:
                self.restarts.append(number)
                return None
            if self.header[0] == "timestamp" and (glued := _GLUED.fullmatch(f" {tail[0]}")):
                self.restarts.append(number)
                return [glued[1], *tail[1:]]
        self.odd.append((number, len(cells)))
        return None

    def _is_missing(self, cell: str) -> bool:
        return _is_missing(cell)


class Log:
    """One parsed log, from which one field is read.

    Args:
        name: What errors call the log.
        fields: The names of the columns, for a log with no header.
        field: The field to read, which is a key of `UNITS`.
        intervals_only: Whether only the time between readings matters, and not their date.

    Attributes:
        doubts: Warnings for the user that say which rows and GPUs were left out.
    """

    def __init__(
        self, name: str, text: str, fields: Sequence[str], field: str, locale: Locale, intervals_only: bool
    ) -> None:
        self.name, self._field, self._intervals_only = name, field, intervals_only
        self.doubts: list[str] = []
        self._sheet = sheet = _Polls(name, text, field, locale, fields)
        odd = sheet.odd
        if not sheet and not odd:
            raise InputError(f"{name} has a header and no readings.")
        if not sheet or sum(count > 1 for _, count in odd) > max(1, len(sheet) / 10):
            number, count = max(odd, key=lambda row: row[1] > 1)
            raise InputError(
                f"{name}, row {number}: {count} cells for {len(sheet.header)} fields "
                f"({','.join(sheet.header)})."
            )
        if len(odd) > 1 or (odd and odd[0][0] < sheet.row_numbers[-1]):  # The last line may just be cut.
            left_out = _first_few([number for number, _ in odd])
            self.doubts.append(f"{name}: rows that are no readings, left out: {left_out}.")
        self._cells = pd.DataFrame(sheet.columns, sheet.row_numbers)

    def readings(self, gpus: int | None) -> dict[str, pd.Series]:
        """Return each GPU's readings, indexed by time, or by the poll's number if the log has no times.

        Args:
            gpus: How many rows a poll has, or None to work that out. It is unused if a field names the GPUs.

        Raises:
            InputError: A cell is malformed, the GPUs cannot be told apart, or no GPU has a reading.
        """
        cells, times = self._cells, self._times()
        values = self._values()
        found = {}
        for gpu, gpu_values in values.groupby(self._gpus(times, gpus), sort=False):
            if gpu_values.isna().all():
                self.doubts.append(f"{self.name} has no {self._field} for {gpu}, which is left out.")
            elif times is None:
                found[str(gpu)] = gpu_values.reset_index(drop=True)
            else:
                found[str(gpu)] = self._by_time(gpu_values, times[gpu_values.index])
        if not found:
            raise InputError(
                f"{self.name} has no reading of {self._field}: the first is {cells[self._field].iloc[0]!r}. "
                "Some cards report none, nor does one with MIG on."
            )
        return found

    def _values(self) -> pd.Series:
        hint = "Are the fields in the log's order?"
        try:
            values = pd.Series(self._sheet.numbers(self._field), self._cells.index)
        except InputError as error:
            raise InputError(str(error) if "ambiguous" in str(error) else f"{error} {hint}") from error
        percent = UNITS[self._field] == PERCENT
        if (wrong := (values < 0) | (values > (100 if percent else math.inf))).any():
            wanted = "a percentage from 0 to 100" if percent else "a number of MiB"
            raise InputError(
                f"{self.name}, row {wrong.idxmax()}: {self._field} must be {wanted}, "
                f"not {self._cells[self._field][wrong].iloc[0]!r}. {hint}"
            )
        return values

    def _times(self) -> pd.Series | None:
        if "timestamp" not in self._cells:
            return None
        times = self._sheet.times("timestamp", self._intervals_only)
        if None in times:
            at = times.index(None)
            raise InputError(
                f"{self.name}, row {self._cells.index[at]}: timestamp must be a date and a time, as in "
                f"2026/04/25 16:06:06.780, not {self._cells.timestamp.iloc[at]!r}."
            )
        return pd.Series(times, self._cells.index)

    def _gpus(self, times: pd.Series | None, count: int | None) -> pd.Series:
        """Return the name of each row's GPU."""
        cells = self._cells
        host = next((cells[name] + " " for name in _HOSTS if name in cells), "")
        for name in (name for name in _IDS if name in cells):
            if not any(map(_is_missing, ids := cells[name].unique())):
                # A spreadsheet may write the index 1 as 1.0.
                names = {cell: re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in ids}
                return host + ("" if name == "uuid" else "GPU ") + cells[name].map(names)
        parts = pd.Series(np.searchsorted(sorted(self._sheet.restarts), cells.index, "right"), cells.index)
        machines = cells.groupby([host, parts] if isinstance(host, pd.Series) else parts)
        turn = machines.cumcount()
        for rows in machines.groups.values():
            turn[rows] %= count or (1 if times is None else self._rows_in_a_poll(times[rows]))
        return host + "GPU " + turn.astype(str)

    def _rows_in_a_poll(self, times: pd.Series) -> int:
        """Work out the number of GPUs from the times. A poll prints a row for each, within moments."""
        gaps = times.diff().dt.total_seconds().abs().fillna(math.inf)
        interval_s = gaps.iloc[1:].quantile(1 - 0.5 / MOST_GPUS) if len(gaps) > 1 else 0.0
        sizes = gaps.groupby((gaps > np.clip(interval_s / 3, 0.01, 0.5)).cumsum()).size().tolist()
        if 2 * sizes.count(1) > len(sizes) and sizes[0] == 1:
            return 1
        if max(sizes) > min(sizes[0], MOST_GPUS) or len(set(sizes[:-1])) > 1:
            raise InputError(
                f"{self.name} does not say which GPU each row is of, and its times do not show it. "
                "If each poll has a row for every GPU, give their number as gpus=."
            )
        return int(sizes[0])

    def _by_time(self, values: pd.Series, times: pd.Series) -> pd.Series:
        rows = pd.DataFrame({"time": times, "value": values}).drop_duplicates()
        if (twice := rows.time.duplicated()).any():
            raise InputError(
                f"{self.name}, row {twice.idxmax()}: a second reading of one GPU at "
                f"{rows.time[twice].iloc[0]}. Give each machine's log as a file of its own. If a "
                "spreadsheet has dropped the seconds, save it again with a format that shows them."
            )
        return rows.set_index("time").value.sort_index()


def _field(cell: str) -> str:
    """Return a field's name without its unit, spelt as nvidia-smi's header spells it."""
    name = re.sub(r"\s*[\[(\uff08].*", "", cell).strip().lstrip("# ").lower()
    name = _SPELLINGS.get(re.sub(r"[\s_.-]+", " ", name), name.removeprefix("gpu_"))
    return "timestamp" if name.endswith("timestamp") and name[0].isdecimal() else name


def _is_missing(cell: str) -> bool:
    """Tell whether a cell is a gap, as nvidia-smi's [N/A] and [Not Supported] are."""
    return cell.casefold() in MISSING or cell == "ERR!" or (cell.startswith("[") and cell.endswith("]"))


def _is_cut(last_lines: Sequence[str], separator: str) -> bool:
    """Tell whether the second of two lines is cut short.

    A log that is still being written can end inside a line's last cell, as in "15" for "1541 MiB".
    """
    if len(last_lines) < 2 or not separator or last_lines[1].endswith(("\n", "\r")):
        return False
    above, last = (re.sub(r"\d+", "0", line.rpartition(separator)[2]).strip() for line in last_lines)
    return last != above and above.startswith(last) and above[len(last)] not in ".,"


def _first_few(rows: Sequence[int]) -> str:
    return ", ".join(map(str, rows[:3])) + (f" and {len(rows) - 3:,} more" if len(rows) > 3 else "")
