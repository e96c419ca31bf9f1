"""A parser for one `nvidia-smi --query-gpu` log, as people save them. Errors name the file and the row."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text

UNITS = {"utilization.gpu": "%", "memory.used": "MiB"}
MOST_GPUS = 32  # The timestamps alone can tell at most so many GPUs apart.
_IDS = ("index", "uuid", "pci.bus_id", "serial")
_HOSTS = ("hostname", "host", "node")
_HEADER_WITHIN = 50  # The header is sought in so many rows, since a title may stand above it.
_MISSING = re.compile(r"|-|#?n/?a|nan|null|none|err!|\[.*\]", re.IGNORECASE)
_QUERY = "timestamp,index,utilization.gpu,memory.used"


class Log:
    """One parsed log, from which one field is read.

    Args:
        label: What errors call a source that has no name of its own.
        fields: The names of the columns, for a log with no header.
        field: The field to read, which is a key of `UNITS`.

    Attributes:
        doubts: Warnings for the user that say which rows and GPUs were left out.
    """

    def __init__(self, source: Any, label: str, fields: Sequence[str], field: str) -> None:
        self.name, text = read_text(source, label)
        self.doubts: list[str] = []
        self._field = field
        try:  # A log that was rotated while it was written has a run of zero bytes.
            self._cells = self._parse(text.replace("\0", ""), [_field(each) for each in fields])
        except csv.Error as error:
            raise InputError(f"{self.name} is not a CSV log: {error}.") from error

    def readings(self, gpus: int | None) -> dict[str, pd.Series]:
        """Return each GPU's readings, indexed by time, or by the poll's number if the log has no times.

        Args:
            gpus: How many rows a poll has, or None to work that out. It is unused if a field names the GPUs.

        Raises:
            InputError: A cell is malformed, the GPUs cannot be told apart, or no GPU has a reading.
        """
        cells, times = self._cells, self._times()
        values = cells[self._field].map({cell: self._number(cell) for cell in cells[self._field].unique()})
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

    def _parse(self, text: str, fields: list[str]) -> pd.DataFrame:
        separator, header_at, header = self._header(text, fields)
        used = [name for name in (self._field, "timestamp", *_IDS, *_HOSTS) if name in header]
        places, rows, odd = [header.index(name) for name in used], {}, []
        for number, cells in _records(_without_cut_line(text, separator), separator):
            if number <= header_at:
                continue
            if len(cells) < len(header) or any(cells[len(header) :]):
                odd.append((number, len(cells)))
            elif not cells[places[0]].lower().startswith(self._field):  # A loop repeats the header.
                rows[number] = [cells[place].strip() for place in places]
        if not rows and not odd:
            raise InputError(f"{self.name} has a header and no readings.")
        if not rows or sum(count > 1 for _, count in odd) > max(1, len(rows) / 10):
            number, count = max(odd, key=lambda row: row[1] > 1)
            raise InputError(
                f"{self.name}, row {number}: {count} cells for {len(header)} fields ({','.join(header)})."
            )
        if len(odd) > 1 or (odd and odd[0][0] < max(rows)):  # The last line may just be cut short.
            left_out = _first_few([number for number, _ in odd])
            self.doubts.append(f"{self.name}: rows that are no readings, left out: {left_out}.")
        return pd.DataFrame(list(rows.values()), list(rows), used)

    def _header(self, text: str, fields: list[str]) -> tuple[str, int, list[str]]:
        """Return the separator, the number of the header's row (0 if there is none), and the fields."""
        start = [(mark, *row) for mark in ",;\t|" for row in islice(_records(text, mark), _HEADER_WITHIN)]
        if not start:
            raise InputError(f"{self.name} is empty.")
        for separator, number, cells in start:
            header = [_field(cell) for cell in cells]
            if self._field in header and not any("--query" in cell for cell in cells):
                return separator, number, header[: max(at for at, name in enumerate(header) if name) + 1]
        if self._field in fields:
            return max(start, key=lambda row: len(row[2]))[0], 0, fields
        if fields:
            raise InputError(f"fields has no {self._field}: {','.join(fields)}.")
        opening = text.lstrip()[:80].splitlines()[0]
        raise InputError(
            f"{self.name} has no header with {self._field}; it starts {opening!r}. "
            f'If it has no header, give what followed --query-gpu, as in fields="{_QUERY}".'
        )

    def _number(self, cell: str) -> float:
        if _MISSING.fullmatch(cell):
            return math.nan
        unit = UNITS[self._field]
        # Three digits after a mark could be thousands, so they are refused.
        found = re.fullmatch(rf"(\d+(?:[.,](?:\d\d?|\d{{4,}}))?)\s*(?:{unit})?", cell)
        value = float(found[1].replace(",", ".")) if found else math.inf
        if value == math.inf or (unit == "%" and value > 100):
            row = (self._cells[self._field] == cell).idxmax()
            wanted = "a percentage from 0 to 100" if unit == "%" else "a plain number of MiB"
            raise InputError(
                f"{self.name}, row {row}: {self._field} must be {wanted}, not {cell!r}. "
                "Are the fields in the log's order?"
            )
        return value

    def _times(self) -> pd.Series | None:
        if "timestamp" not in self._cells:
            return None
        stamps = self._cells.timestamp
        times = pd.to_datetime(stamps, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
        if times.isna().any():
            row = times.isna().idxmax()
            raise InputError(
                f"{self.name}, row {row}: timestamp must be as in 2026/04/25 16:06:06.780, "
                f"not {stamps[times.isna()].iloc[0]!r}."
            )
        return times

    def _gpus(self, times: pd.Series | None, count: int | None) -> pd.Series:
        """Return the name of each row's GPU."""
        cells = self._cells
        host = next((cells[name] + " " for name in _HOSTS if name in cells), "")
        for name in (name for name in _IDS if name in cells):
            if not any(_MISSING.fullmatch(cell) for cell in cells[name].unique()):
                return host + ("" if name == "uuid" else "GPU ") + cells[name]
        machines = cells.groupby(host if isinstance(host, pd.Series) else np.zeros(len(cells)))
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
                f"{rows.time[twice].iloc[0]}. Give each machine's log as a file of its own, with whole "
                "timestamps."
            )
        return rows.set_index("time").value.sort_index()


def _field(cell: str) -> str:
    """Return a field's name without its unit, spelt as nvidia-smi's header spells it."""
    name = re.sub(r"\s*[\[(].*", "", cell).strip().lstrip("# ").lower().removeprefix("gpu_")
    return "pci.bus_id" if name == "bus_id" else name


def _without_cut_line(text: str, separator: str) -> str:
    """Drop the last line if it is cut short.

    A log that is still being written can end inside a line's last cell, as in "15" for "1541 MiB".
    """
    before, _, line = text.rpartition("\n")
    last, above = (re.sub(r"\d+", "0", each.rpartition(separator)[2]).strip() for each in (line, before))
    return before if line and last != above and above.startswith(last) else text


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((number, cells) for number, cells in enumerate(reader, 1) if any(cells))


def _first_few(rows: Sequence[int]) -> str:
    return ", ".join(map(str, rows[:3])) + (f" and {len(rows) - 3:,} more" if len(rows) > 3 else "")
