"""A reader of one `nvidia-smi --query-gpu` log, as people save them. Errors name the file and the row."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tensorshare.core.errors import InputError, warn_caller
from tensorshare.sheets.cells import MIB, PERCENT, Quantity, Scale, is_missing
from tensorshare.sheets.grid import Grid, Record
from tensorshare.sheets.sheet import Layout, Locale, NeedsArgument, Row, Sheet
from tensorshare.sheets.times import WHOLE_TIMES, times_of, without_hours

UNITS = {"utilization.gpu": PERCENT, "memory.used": MIB._replace(scale=Scale.WHOLE)}
MOST_GPUS = 32  # The timestamps alone can tell at most so many GPUs apart.
_IDS = ("index", "uuid", "pci.bus_id", "serial")
_HOSTS = ("hostname", "host", "node")
_SPELLINGS = {
    **dict.fromkeys(("utilization gpu", "utilisation gpu"), "utilization.gpu"),
    **dict.fromkeys(("pci bus id", "gpu bus id", "bus id"), "pci.bus_id"),
    "memory used": "memory.used",
}
# This matches the stump of a line, if any, and then the start of a new log: its header or its first stamp.
_GLUED = re.compile(r"(.*?)(timestamp|\d{4}/\d\d/\d\d \d\d:\d\d:\d\d(?:\.\d+)?)")


def layout_of(field: str) -> Layout:
    """Return the layout of a log from which to read a field, which is a key of `UNITS`."""
    return Layout(
        [field],
        {**UNITS, "index": Quantity(scale=Scale.SMALL)},
        ["timestamp"],
        (*_IDS, *_HOSTS),
        keys=("timestamp", "index"),
        name_of=_field,
        repeats=True,
        header_advice="Give all that followed --query-gpu.",
        number_advice="Are the fields in the log's order?",
    )


def without_cut_line(text: str) -> str:
    """Drop the last line of a log that is still being written, if it ends early, as "15" for "1541 MiB"."""
    text = text.rstrip("\0")
    lines = text[-10_000:].splitlines()[-2:]
    if len(lines) < 2 or text.endswith(("\n", "\r")):
        return text
    above, last = (re.sub(r"\d+", "0", re.split(r"[,;\t|]", line)[-1]).strip() for line in lines)
    shorter = last != above and above.startswith(last) and above[len(last)] not in '."'
    return text.removesuffix(lines[1]) if shorter or lines[1].count('"') % 2 else text


class Log:
    """One parsed log, from which one field is read. Rows and GPUs that are left out bring a warning."""

    def __init__(self, grid: Grid, field: str, locale: Locale) -> None:
        self.name, self._field = grid.name, field
        self._odd: list[Record] = []  # These rows are no readings.
        self._restarts: list[int] = []  # In these rows a new log begins, after a line that was cut short.
        self._sheet = sheet = Sheet(grid._replace(rows=self._whole_rows(grid)), layout_of(field), locale)
        odd = self._odd
        if not sheet and not odd:
            raise InputError(f"{self.name} has a header and no readings.")
        if not sheet or sum(len(cells) > 1 for _, cells in odd) > max(1, len(sheet) / 10):
            number, cells = max(odd, key=lambda row: len(row[1]) > 1)
            fields = ",".join(map(_field, grid.header[: grid.width]))
            raise InputError(f"{grid.place} {number}: {len(cells)} cells for {grid.width} fields ({fields}).")
        if len(odd) > 1 or (odd and odd[0][0] < sheet.row_numbers[-1]):  # The last line may just be cut.
            left_out = _first_few([number for number, _ in odd])
            warn_caller(f"{self.name}: rows that are no readings, left out: {left_out}.")
        self._cells = pd.DataFrame(sheet.columns, sheet.row_numbers)

    def readings(self, gpus: int | None) -> dict[str, pd.Series]:
        """Return each GPU's readings, indexed by time, or by the poll's number if the log has no times.

        Args:
            gpus: How many rows a poll has, or None to work that out. It is unused if a field names the GPUs.

        Raises:
            InputError: A cell is malformed, the GPUs cannot be told apart, or no GPU has a reading.
        """
        cells, times = self._cells, self._times()
        values = pd.Series(self._sheet.numbers(self._field), cells.index)
        found, names = {}, self._gpus(times, gpus)
        if (
            times is not None
            and times.dtype.kind == "m"
            and (names != names.shift()).sum() == names.nunique()
        ):
            # The rows are sorted by GPU, so the count of hours starts again with each.
            times = times - times.groupby(names).transform("min")
        for gpu, gpu_values in values.groupby(names, sort=False):
            if gpu_values.isna().all():
                warn_caller(f"{self.name} has no {self._field} for {gpu}, which is left out.")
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

    def _whole_rows(self, grid: Grid) -> Iterator[Record]:
        """Yield the rows that have a cell for each field, and take note of the others."""
        width = grid.width
        names = list(map(_field, grid.header[:width]))
        for number, cells in grid.rows:
            longer = any(cells[width:])
            tail = cells[-width:] if longer else cells[:width]
            glued = names[0] == "timestamp" and len(tail) == width and _GLUED.fullmatch(tail[0])
            if glued and (longer or glued[1]):
                self._restarts.append(number)
                yield number, [glued[2], *tail[1:]]
            elif longer and width > 1 and list(map(_field, tail[1:])) == names[1:]:
                self._restarts.append(number)
            elif longer or len(tail) < width:
                self._odd.append((number, cells))
            else:
                yield number, tail

    def _times(self) -> pd.Series | None:
        if "timestamp" not in self._cells:
            return None
        if hourless := without_hours(self._sheet.columns["timestamp"], self.name):
            warn_caller(hourless.warning)
            return pd.Series(pd.to_timedelta(hourless.seconds, unit="s"), self._cells.index)
        times = times_of(self._sheet, "timestamp")
        if None in times:
            row = Row(self._sheet, times.index(None))
            raise InputError(
                f"{row.where}timestamp must be a date and a time, as in 2026/04/25 16:06:06.780, "
                f"not {row.text('timestamp')!r}. {WHOLE_TIMES}"
            )
        return pd.Series(times, self._cells.index)

    def _gpus(self, times: pd.Series | None, count: int | None) -> pd.Series:
        """Return the name of each row's GPU."""
        cells = self._cells
        host = next((cells[name] + " " for name in _HOSTS if name in cells), "")
        for name in (name for name in _IDS if name in cells):
            if not any(map(is_missing, ids := cells[name].unique())):
                # A spreadsheet may write the index 1 as 1.0.
                names = {cell: re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in ids}
                return host + ("" if name == "uuid" else "GPU ") + cells[name].map(names)
        parts = pd.Series(np.searchsorted(self._restarts, cells.index, "right"), cells.index)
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
            raise NeedsArgument(
                f"{self.name} does not say which GPU each row is of, and its times do not show it. "
                "If each poll has a row for every GPU, give their number as gpus=."
            )
        return int(sizes[0])

    def _by_time(self, values: pd.Series, times: pd.Series) -> pd.Series:
        rows = pd.DataFrame({"time": times, "value": values}).drop_duplicates()
        if (twice := rows.time.duplicated()).any():
            raise InputError(
                f"{self.name}, row {twice.idxmax()}: a second reading of one GPU at "
                f"{rows.time[twice].iloc[0]}. Give each machine's log as a file of its own. {WHOLE_TIMES}"
            )
        return rows.set_index("time").value.sort_index()


def _field(cell: str) -> str:
    """Return a field's name without its unit, spelt as nvidia-smi's header spells it."""
    name = re.sub(r"\s*[\[(\uff08].*", "", cell).strip().lstrip("# ").lower()
    return _SPELLINGS.get(re.sub(r"[\s_.-]+", " ", name), name.removeprefix("gpu_"))


def _first_few(rows: Sequence[int]) -> str:
    return ", ".join(map(str, rows[:3])) + (f" and {len(rows) - 3:,} more" if len(rows) > 3 else "")
