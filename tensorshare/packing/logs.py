"""`ts.read_gpu_log`, which puts the GPUs of one or more logs side by side on one clock."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tensorshare.core.arguments import check_count, listed
from tensorshare.core.errors import InputError
from tensorshare.packing.smi import UNITS, Log


def read_gpu_log(
    source: Any,
    fields: str | Sequence[str] | None = None,
    *,
    field: str = "utilization.gpu",
    gpus: int | None = None,
    align: str = "clock",
) -> pd.DataFrame:
    """Read what `nvidia-smi --query-gpu=... --format=csv` printed, and return a column for each GPU.

    Error messages among the rows, and GPUs with no reading, are left out with a warning.

    Args:
        source: A path or an open text file. For several logs, give a list of paths or a dict by job name.
        fields: What followed `--query-gpu`, for a log with no header.
        field: The field to read: "utilization.gpu", in percent, or "memory.used", in MiB.
        gpus: How many rows a poll has, where neither a field nor the times tell the GPUs apart.
        align: Whether to line up several logs by the "clock", or each from its "start". Only the stretch of
            time that they all cover is kept.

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
    logs = []
    for name, each in _named(source).items():
        log = Log(each, name or "the log", names, field)
        readings = log.readings(gpus and int(gpus))
        for doubt in log.doubts:
            warnings.warn(doubt, stacklevel=2)
        alone = name and len(readings) == 1
        logs.append(_side_by_side({name if alone else f"{name} {g}".strip(): s for g, s in readings.items()}))
    return _joined(logs, align)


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
