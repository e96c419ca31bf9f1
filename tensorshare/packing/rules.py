"""The published packing rules.

Each rule sees one arriving job, and returns the index of a device in use, or None to ask for a new device.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorshare.packing.demand import FULL, ROUNDING, Demand, Floats

CORRGPU_ALPHA, KNOTS_ALPHA = 0.0, 0.5
_KNOTS_PERCENTILE = 80  # Kube-Knots sizes a job at this percentile of its series.


class Load(NamedTuple):
    """One job's series and figures, or the sums of those over the group on a device.

    Attributes:
        usual_pct, usual_mib: The 80th percentiles of utilisation and of memory, which Kube-Knots uses.
    """

    utilisation: Floats
    memory: Floats
    peak_pct: float
    peak_mib: float
    usual_pct: float
    usual_mib: float

    @classmethod
    def all_of(cls, demand: Demand) -> list["Load"]:
        """Return each job's load. Its memory is zero if none was given."""
        memory = np.zeros((len(demand.jobs), 1)) if demand.memory is None else demand.memory
        both = (demand.utilisation, memory)
        peaks = [rows.max(axis=1, initial=0.0).tolist() for rows in both]
        usual = [[float(np.percentile(row, _KNOTS_PERCENTILE)) for row in rows] for rows in both]
        return list(map(cls, *both, *peaks, *usual))

    def plus(self, other: "Load") -> "Load":
        """Return the load of both together. Peaks and percentiles are added, and not worked out anew."""
        return Load._make(map(operator.add, self, other))


# A rule takes a job's load, the loads of the devices in use, and a device's memory in MiB.
Rule = Callable[[Load, Sequence[Load], float], int | None]


def correlation(a: Floats, b: Floats) -> float | None:
    """Return Pearson's correlation of two series, or None if either is flat."""
    if min(np.ptp(a), np.ptp(b)) <= ROUNDING:
        return None
    a, b = a - a.mean(), b - b.mean()
    return round(float(a @ b / np.sqrt((a @ a) * (b @ b))), 12)


def peak(job: Load, devices: Sequence[Load], memory_mib: float) -> int | None:
    """Pick the first device with enough memory on which the jobs' peaks sum to under 100%."""
    return _first_fit(job, devices, memory_mib, lambda load: load.peak_pct)


def first(job: Load, devices: Sequence[Load], memory_mib: float) -> int | None:
    """Pick the first device with enough memory on which the jobs' first samples sum to under 100%."""
    return _first_fit(job, devices, memory_mib, lambda load: float(load.utilisation[0]))


def mean(job: Load, devices: Sequence[Load], memory_mib: float) -> int | None:
    """Pick the first device with enough memory on which the jobs' means sum to under 100%."""
    return _first_fit(job, devices, memory_mib, _mean)


def corrgpu(
    job: Load,
    devices: Sequence[Load],
    memory_mib: float,
    max_correlation: float = CORRGPU_ALPHA,
    check_means: bool = True,
) -> int | None:
    """Pick the device with the lowest correlation to the job, and then the lowest mean, as CorrGPU does.

    The device must have the memory and a correlation under `max_correlation`. With `check_means`, the means
    must also sum to under 100%: the paper's example needs that test, though its algorithm omits it. A flat
    series has no peaks to meet, so it passes and ranks as 0.
    """
    passed = [
        (r or 0.0, _mean(device), at)
        for at, device in enumerate(devices)
        if _has_memory(job, device, memory_mib) and (not check_means or _under(_mean(job) + _mean(device)))
        for r in [correlation(job.utilisation, device.utilisation)]
        if r is None or r < max_correlation
    ]
    return min(passed)[2] if passed else None


def kube_knots(
    job: Load, devices: Sequence[Load], memory_mib: float, max_correlation: float = KNOTS_ALPHA
) -> int | None:
    """Pick the first device on which the job fits at its 80th percentile, as Kube-Knots does.

    Their correlation must be under `max_correlation`. Failing that, the job may fit beside a forecast of a
    device's next sample. The rule sizes jobs by memory, below their peaks, or by utilisation where memory has
    no limit.
    """
    by_memory = memory_mib < np.inf
    available = (memory_mib - job.usual_mib if by_memory else FULL - job.usual_pct) + ROUNDING
    for at, device in enumerate(devices):
        if (device.usual_mib if by_memory else device.usual_pct) <= available:
            r = correlation(job.utilisation, device.utilisation)
            if r is None or r < max_correlation:
                return at
    for at, device in enumerate(devices):
        expected = forecast(device.memory if by_memory else device.utilisation)
        if expected is not None and expected <= available:
            return at
    return None


def forecast(series: Floats) -> float | None:
    """Predict the next reading by AR(1), or return None unless the series is positively autocorrelated."""
    if np.ptp(series) <= ROUNDING:
        return None
    swing = series - series.mean()
    carried = float(swing[:-1] @ swing[1:] / (swing @ swing))
    return float(series.mean() + carried * swing[-1]) if carried > 0 else None


def in_turn(rule: Rule, jobs: Sequence[Load], memory_mib: float) -> list[int]:
    """Return each job's device under a rule, when the jobs arrive in this order and none ends."""
    devices: list[Load] = []
    places = []
    for job in jobs:
        at = rule(job, devices, memory_mib)
        places.append(len(devices) if at is None else at)
        if at is None:
            devices.append(job)
        else:
            devices[at] = devices[at].plus(job)
    return places


def _first_fit(
    job: Load, devices: Sequence[Load], memory_mib: float, size: Callable[[Load], float]
) -> int | None:
    needed = size(job)
    for at, device in enumerate(devices):
        if _has_memory(job, device, memory_mib) and _under(needed + size(device)):
            return at
    return None


def _mean(load: Load) -> float:
    return float(load.utilisation.mean())


def _under(percent: float) -> bool:
    return percent < FULL - ROUNDING


def _has_memory(job: Load, device: Load, memory_mib: float) -> bool:
    return job.peak_mib + device.peak_mib <= memory_mib + ROUNDING
