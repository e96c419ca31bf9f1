"""`ts.read_gpu_log`, which puts the GPUs of one or more logs side by side on one clock."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tensorshare.core.arguments import check_count, listed
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.packing.smi import UNITS, Log, layout_of, without_cut_line
from tensorshare.packing.wide import NOTES, read_wide
from tensorshare.sheets.grid import split
from tensorshare.sheets.sheet import Locale, NeedsArgument

_QUERY = "timestamp,index,utilization.gpu,memory.used"


def read_gpu_log(
    source: Any,
    fields: str | Sequence[str] | None = None,
    *,
    field: str = "utilization.gpu",
    gpus: int | None = None,
    align: str = "clock",
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read what `nvidia-smi --query-gpu=... --format=csv` printed, and return a column for each GPU.

    Error messages among the rows, and GPUs with no reading, are left out with a warning. A table that
    already has a column for each job is read too.

    Args:
        source: A path or an open text file. For several logs, give a list of paths or a dict by job name.
        fields: What followed `--query-gpu`, for a log with no header.
        field: The field to read: "utilization.gpu", in percent, or "memory.used", in MiB.
        gpus: How many rows a poll has, where neither a field nor the times tell the GPUs apart.
        align: Whether to line up several logs by the "clock", or each from its "start". Only the stretch of
            time that they all cover is kept.
        decimal: The decimal mark, "." or ",", for a log whose own numbers leave it open.
        dayfirst: Whether 1/5/2026 is in May, for a log whose own dates leave that open.
        encoding: The log's encoding, such as "utf-16" if PowerShell wrote it.

    Raises:
        InputError: A log cannot be read or has no readings, or the logs cannot be lined up.

    Example:
        >>> series = ts.read_gpu_log("gpus.csv")
        >>> memory = ts.read_gpu_log("gpus.csv", field="memory.used")
        >>> ts.pack(series, memory=memory, device_memory_mib=81920)
    """
    if not isinstance(field, str) or field not in UNITS:
        raise InputError(f"field must be {' or '.join(map(repr, UNITS))}, not {field!r}.")
    if align not in ("clock", "start"):
        raise InputError(f"align must be 'clock' or 'start', not {align!r}.")
    if gpus is not None:
        check_count(gpus=gpus)
    query = "" if fields is None else ",".join(map(str, listed("fields", fields)))
    names = [name for name in query.rpartition("=")[2].split(",") if name.strip()]
    locale, logs = Locale(decimal, dayfirst), []
    for name, each in _named(source).items():
        log = _read(*read_text(each, name or "the log", encoding), field, locale, names, gpus and int(gpus))
        alone = name and len(log.columns) == 1
        logs.append(log.set_axis([name if alone else f"{name} {gpu}".strip() for gpu in log], axis=1))
    return _joined(logs, align)


def read_series(path: str | os.PathLike[str], field: str) -> pd.DataFrame:
    """Read a log or a wide table for `ts.pack`, to which a single date means nothing."""
    try:
        return _read(*read_text(path, "the log"), field, Locale(intervals_only=True))
    except NeedsArgument as error:
        raise InputError(f"{error} Give that to ts.read_gpu_log, and pass on its result.") from error


def _read(
    name: str, text: str, field: str, locale: Locale, fields: Sequence[str] = (), gpus: int | None = None
) -> pd.DataFrame:
    """Read one file as a log or else as a wide table, and warn of what was left out."""
    layout = layout_of(field)
    grid = split(name, without_cut_line(text), layout.rate, fields)
    if fields or layout.rate(grid.header)[0] == 0:
        return _side_by_side(Log(grid, field, locale).readings(gpus))
    if (wide := read_wide(name, text, UNITS[field], locale)) is not None:
        return wide
    raise NeedsArgument(
        f"{name} has no header with {field}; it starts {text.lstrip()[:80].splitlines()[0]!r}. "
        f'If it has no header, give what followed --query-gpu, as in fields="{_QUERY}".'
    )


def _named(source: Any) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return {str(name): source[name] for name in listed("source", source)}
    if not isinstance(source, list | tuple):
        return {"": source}
    if not all(isinstance(path, str | os.PathLike) for path in listed("source", source)):
        raise InputError("A list of logs must hold paths. Give open files as a dict by job name.")
    by_stem = {Path(path).stem: path for path in source}
    return by_stem if len(by_stem) == len(source) else {str(path): path for path in source}


def _joined(logs: list[pd.DataFrame], align: str) -> pd.DataFrame:
    if align == "clock" and len(logs) > 1 and any(log.index.dtype.kind == "m" for log in logs):
        raise InputError('Some of these logs have lost their hours. align="start" lines up their beginnings.')
    if len({log.index.dtype.kind in "mM" for log in logs}) > 1:
        raise InputError("Some of these logs have timestamps and some have none, so they cannot be lined up.")
    if align == "start":
        logs = [log.set_axis(log.index - log.index[0]) for log in logs]
    if len(logs) == 1:
        return logs[0]
    begin, end = max(log.index[0] for log in logs), min(log.index[-1] for log in logs)
    clock = max((log.loc[begin:end].index for log in logs), key=len)
    if clock.empty:
        raise InputError('These logs share no stretch of time. align="start" lines up their beginnings.')
    joined = pd.DataFrame({name: _nearest(log[name], clock) for log in logs for name in log})
    joined.attrs[NOTES] = [note for log in logs for note in log.attrs.get(NOTES, ())]
    return joined


def _side_by_side(readings: dict[str, pd.Series]) -> pd.DataFrame:
    clock = max((each.index for each in readings.values()), key=len)
    return pd.DataFrame({name: _nearest(each, clock) for name, each in readings.items()})


def _nearest(readings: pd.Series, clock: pd.Index) -> pd.Series:
    """Return the reading nearest to each time, as no two GPUs are read at once. A gap stays a gap."""
    if len(readings) < 2 or pd.api.types.is_integer_dtype(clock):
        return readings.reindex(clock, method="nearest" if len(clock) == 1 else None)
    step = readings.index.to_series().diff().median()
    return readings.reindex(clock, method="nearest", tolerance=0.75 * step)
