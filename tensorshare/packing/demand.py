"""What each job asks of a device over time, checked once for all the methods."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tensorshare.core.errors import InputError
from tensorshare.packing.logs import read_series
from tensorshare.packing.wide import listing, tidy
from tensorshare.prediction.profiles import Profiles

Floats = NDArray[np.float64]
FULL = 100.0
ROUNDING = 1e-6  # This tolerance keeps 33.3 + 33.3 + 33.4 from counting as over 100.
DAY_S = 86_400
MOST_JOBS, MOST_READINGS = 2_000, 10_000_000
# Series that span over a day bring a warning if they always skip more than this much of the clock's day.
_UNSEEN_S = 3 * 3600


@dataclass(frozen=True)
class Demand:
    """The jobs' checked series, in the order of time and with their gaps filled.

    Attributes:
        utilisation: A row of percentages for each job.
        memory: A row of MiB for each job, or None if not given. It has one column if only peaks are known.
        index: The label of each sample.
        seconds: Each sample's time since the first, or None if the index does not tell the time.
        notes: Sentences for the user that say how each column was used, and which readings were filled in.
        suspicions: Warnings about columns that could be read in another way.
    """

    jobs: list[Hashable]
    utilisation: Floats
    memory: Floats | None
    index: pd.Index
    seconds: Floats | None
    notes: list[str]
    suspicions: Sequence[str] = ()

    @property
    def peak_memory(self) -> Floats:
        """Each job's peak memory in MiB, or zeros if no memory was given."""
        return np.zeros(len(self.jobs)) if self.memory is None else self.memory.max(axis=1)

    def frame(self) -> pd.DataFrame:
        """Return a copy of the utilisation, with a column for each job."""
        # The index's name shows that the rows are labelled, so that no job is taken for a count later.
        index = self.index.rename("sample") if self.seconds is None and not self.index.name else self.index
        return pd.DataFrame(self.utilisation.T, index, self.jobs, copy=True)

    def doubts(self) -> list[str]:
        """Return the reasons why a packing that is fitted on these series may mislead."""
        found = list(self.suspicions)
        if 0 < self.utilisation.max(initial=0) <= 1 and (self.utilisation % 1).any():
            found.append("No reading is above 1. Utilisation is in percent: multiply shares by 100.")
        if self.seconds is None or not self.jobs:
            return found
        why = "Load often follows the clock, so a packing that fits a quiet night can overload by day."
        clock, covered_s = np.sort(self.seconds % DAY_S), _covered_s(self.seconds)
        step_s = covered_s - self.seconds[-1]
        if covered_s < DAY_S:
            found.append(f"The series cover {_duration(covered_s)}, which is less than a day. {why}")
        elif (unseen_s := np.diff(clock, append=DAY_S).max()) > max(_UNSEEN_S, step_s):
            found.append(f"The series cover less than a day: each day lacks {_duration(unseen_s)}. {why}")
        return found


def overloaded(load: Floats) -> NDArray[np.bool_]:
    """Tell for each sample whether the summed utilisation is over 100%."""
    return load > FULL + ROUNDING


def demand_of(series: Any, memory: Any = None, jobs: Sequence[Hashable] | None = None) -> Demand:
    """Check the user's series, and return the demand of all their jobs, or of just `jobs` in that order.

    Raises:
        InputError: The series or the memory are malformed or too large, or lack one of the jobs.
    """
    if isinstance(series, str | os.PathLike):
        series = read_series(series, "utilization.gpu")
    if isinstance(series, Profiles):
        frame, notes, suspicions = series.series(), list[str](), list[str]()
    elif isinstance(series, pd.DataFrame):
        _check_size(series, "series", jobs)
        frame, notes, suspicions = tidy(series, "series", percent=True, keep=jobs or ())
    else:
        raise InputError(
            "series must be a DataFrame of utilisation in percent with a column for each job, the path of "
            f"such a table or of a GPU log, or a lab's profiles, not {type(series).__name__}."
        )
    frame, seconds = _in_order(_columns(frame, "series", jobs))
    utilisation, filled = _readings(frame, "series", FULL)
    jobs, mib = list(frame.columns), None
    if memory is not None:
        sizes = tidy(memory_frame(memory), "memory", percent=False, keep=jobs).frame
        mib, more = _readings(_in_order(_columns(sizes, "memory", jobs))[0], "memory", np.inf)
        filled += more
    if jobs:
        rows = f"{len(frame):,} sample{'s' * (len(frame) > 1)}"
        span = "with no times" if seconds is None else f"over {_duration(_covered_s(seconds))}"
        notes.insert(0, f"Columns read as jobs, in {rows} {span}: {listing(jobs)}.")
    return Demand(jobs, utilisation, mib, frame.index, seconds, notes + filled, suspicions)


def memory_frame(memory: Any) -> pd.DataFrame:
    """Return the argument `memory` as a DataFrame with a column for each job. Peaks become one row."""
    if isinstance(memory, str | os.PathLike):
        return read_series(memory, "memory.used")
    if isinstance(memory, Mapping | pd.Series):
        return pd.Series(memory).to_frame().T
    if not isinstance(memory, pd.DataFrame):
        raise InputError(
            "memory must be a DataFrame of MiB with a column for each job, or a dict of each job's peak, "
            f"not {type(memory).__name__}."
        )
    return memory


def _check_size(frame: pd.DataFrame, label: str, jobs: Sequence[Hashable] | None) -> None:
    count = len(frame.columns if jobs is None else jobs)
    if count > MOST_JOBS:
        raise InputError(f"{label} has {count:,} columns, one for each job; the limit is {MOST_JOBS:,}.")
    if count * len(frame) > MOST_READINGS:
        raise InputError(
            f"{label} has {count * len(frame):,} readings; the limit is {MOST_READINGS:,}. "
            f"Keep every few rows, as with {label}[::10]."
        )


def _columns(frame: pd.DataFrame, label: str, jobs: Sequence[Hashable] | None) -> pd.DataFrame:
    _check_size(frame, label, jobs)
    if (twice := frame.columns.map(str).duplicated()).any():
        raise InputError(f"{label} has two columns named {str(frame.columns[twice][0])!r}.")
    if absent := [job for job in jobs or () if job not in frame.columns]:
        raise InputError(f"{label} has nothing for the job {absent[0]!r}.")
    if len(frame.columns if jobs is None else jobs) and not len(frame):
        raise InputError(f"{label} has no rows.")
    return frame if jobs is None else frame[list(jobs)]


def _in_order(frame: pd.DataFrame) -> tuple[pd.DataFrame, Floats | None]:
    times: Any = frame.index
    if times.name == "time_s" and pd.api.types.is_numeric_dtype(times):
        times = pd.to_timedelta(times, unit="s")
    if not isinstance(times, pd.DatetimeIndex | pd.TimedeltaIndex) or times.hasnans or times.empty:
        return frame, None
    ticks = times.to_numpy(f"{times.dtype.kind}8[us]")
    seconds = (ticks - ticks.min()) / np.timedelta64(1, "s")
    order = np.argsort(seconds, kind="stable")
    return frame.iloc[order], seconds[order]


def _readings(frame: pd.DataFrame, label: str, most: float) -> tuple[Floats, list[str]]:
    """Return a row for each job with its gaps filled, and a note if there were any.

    A missing reading is never taken for an idle one.
    """
    rows, filled = np.empty(frame.shape[::-1]), 0
    for row, (job, column) in zip(rows, frame.items(), strict=True):
        where = f"{label}, column {job!r}"
        if column.dtype.kind in "mM":
            raise InputError(f"{where} holds times, and not readings.")
        row[:] = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
        known = column.notna().to_numpy()
        if (wrong := known & ~(np.isfinite(row) & (row >= 0) & (row <= most + ROUNDING))).any():
            wanted = "a percentage from 0 to 100" if most == FULL else "a number of MiB"
            raise InputError(f"{where}: {column[wrong].tolist()[0]!r} is not {wanted}.")
        if 2 * known.sum() < len(row):
            raise InputError(
                f"{where} lacks {len(row) - known.sum():,} of its {len(row):,} readings. Leave the job out, "
                "or use .fillna(0) if it was not running then."
            )
        row[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), row[known])
        filled += int((~known).sum())
    return rows, [f"Missing readings in {label}, filled from their neighbours: {filled:,}."] * bool(filled)


def _covered_s(seconds: Floats) -> float:
    """Return the time that the samples stand for, in which the last one lasts as long as the others."""
    return float(seconds[-1] + (np.median(np.diff(seconds)) if len(seconds) > 1 else 0.0))


def _duration(seconds: float) -> str:
    unit, size = ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 120 else ("seconds", 1)
    return f"{np.floor(seconds / size * 10) / 10:g} {unit}"
