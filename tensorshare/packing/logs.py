"""`ts.read_gpu_log`, which puts the GPUs of one or more logs side by side on one clock."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tensorshare.core.arguments import check_count, listed
from tensorshare.core.errors import InputError
from tensorshare.core.files import read_text
from tensorshare.core.sheets import Locale
from tensorshare.packing.smi import UNITS, Log, NotALog
from tensorshare.packing.wide import read_wide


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
    locale, logs = Locale(decimal, dayfirst, encoding), []
    for name, each in _named(source).items():
        logs.append(_read(each, name, names, field, gpus and int(gpus), locale, intervals_only=False))
    return _joined(logs, align)


def read_series(path: str | os.PathLike[str], field: str) -> pd.DataFrame:
    """Read a log or a wide table for `ts.pack`, to which a single date means nothing."""
    try:
        return _read(path, "", [], field, None, Locale(), intervals_only=True)
    except InputError as error:
        if re.search(r"\b(decimal|dayfirst|encoding|fields|gpus)=", str(error)):
            raise InputError(f"{error} Give that to ts.read_gpu_log, and pass on its result.") from error
        raise


def _read(
    source: Any,
    name: str,
    fields: list[str],
    field: str,
    gpus: int | None,
    locale: Locale,
    intervals_only: bool,
) -> pd.DataFrame:
    """Read one file, and warn of what was left out. `name`, if any, starts the names of its columns."""
    label, text = read_text(source, name or "the log", locale.encoding)
    try:
        log = Log(label, text, fields, field, locale, intervals_only)
    except NotALog as error:
        if not (wide := read_wide(label, text, field == "memory.used", locale, intervals_only)):
            raise InputError(str(error)) from None
        frame, doubts = wide
    else:
        frame, doubts = _side_by_side(log.readings(gpus)), log.doubts
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    alone = name and len(frame.columns) == 1
    return frame.rename(columns=lambda gpu: name if alone else f"{name} {gpu}".strip())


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
    if len({isinstance(log.index, pd.DatetimeIndex) for log in logs}) > 1:
        raise InputError("Some of these logs have timestamps and some have none, so they cannot be lined up.")
    if align == "start":
        logs = [log.set_axis(log.index - log.index[0]) for log in logs]
    if len(logs) == 1:
        return logs[0]
    begin, end = max(log.index[0] for log in logs), min(log.index[-1] for log in logs)
    clock = max((log.loc[begin:end].index for log in logs), key=len)
    if clock.empty:
        raise InputError('These logs share no stretch of time. align="start" lines up their beginnings.')
    return pd.DataFrame({name: _nearest(log[name], clock) for log in logs for name in log})


def _side_by_side(readings: dict[str, pd.Series]) -> pd.DataFrame:
    clock = max((each.index for each in readings.values()), key=len)
    return pd.DataFrame({name: _nearest(each, clock) for name, each in readings.items()})


def _nearest(readings: pd.Series, clock: pd.Index) -> pd.Series:
    """Return the reading nearest to each time, as no two GPUs are read at once. A gap stays a gap."""
    if len(readings) < 2 or pd.api.types.is_integer_dtype(clock):
        return readings.reindex(clock, method="nearest" if len(clock) == 1 else None)
    step = readings.index.to_series().diff().median()
    return readings.reindex(clock, method="nearest", tolerance=0.75 * step)
