"""The published rules. Each sees one arrival, and names a device in use or None for a new one."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorshare.packing.demand import FULL, ROUNDING, Demand, Floats

CORRGPU_ALPHA, KNOTS_ALPHA = 0.0, 0.5
_USUAL = 80  # the percentile at which Kube-Knots sizes a job


class Load(NamedTuple):
    """One job's series and figures, or the sums of those of all the jobs on a device."""

    utilisation: Floats
    memory: Floats
    peak_pct: float
    peak_mib: float
    usual_pct: float
    usual_mib: float

    @classmethod
    def all_of(cls, demand: Demand) -> list["Load"]:
        memory = np.zeros((len(demand.jobs), 1)) if demand.memory is None else demand.memory
        return [
            cls(pct, mib, pct.max(), mib.max(), *(float(np.percentile(x, _USUAL)) for x in (pct, mib)))
            for pct, mib in zip(demand.utilisation, memory, strict=True)
        ]

    def plus(self, other: "Load") -> "Load":
        return Load._make(map(operator.add, self, other))


Rule = Callable[[Load, Sequence[Load], float], int | None]  # of a job, the devices, and a device's MiB


def correlation(a: Floats, b: Floats) -> float | None:
    """Pearson's, or None if either series is flat."""
    if min(np.ptp(a), np.ptp(b)) <= ROUNDING:
        return None
    a, b = a - a.mean(), b - b.mean()
    return round(float(a @ b / np.sqrt((a @ a) * (b @ b))), 12)


def peak(job: Load, devices: Sequence[Load], memory_mib: float) -> int | None:
    return _first_fit(job, devices, memory_mib, lambda load: load.peak_pct)


def first(job: Load, devices: Sequence[Load], memory_mib: float) -> int | None:
    return _first_fit(job, devices, memory_mib, lambda load: float(load.utilisation[0]))


def mean(job: Load, devices: Sequence[Load], memory_mib: float) -> int | None:
    return _first_fit(job, devices, memory_mib, _mean)


def corrgpu(
    job: Load,
    devices: Sequence[Load],
    memory_mib: float,
    max_correlation: float = CORRGPU_ALPHA,
    check_means: bool = True,
) -> int | None:
    """The lowest correlation, then the lowest mean. A flat series has no peaks to meet, so it passes as 0."""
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
    """It sizes jobs below their peaks. Where memory has no limit, it sizes their utilisation instead."""
    by_memory = memory_mib < np.inf
    room = (memory_mib - job.usual_mib if by_memory else FULL - job.usual_pct) + ROUNDING
    for at, device in enumerate(devices):
        if (device.usual_mib if by_memory else device.usual_pct) <= room:
            r = correlation(job.utilisation, device.utilisation)
            if r is None or r < max_correlation:
                return at
    for at, device in enumerate(devices):
        expected = forecast(device.memory if by_memory else device.utilisation)
        if expected is not None and expected <= room:
            return at
    return None


def forecast(series: Floats) -> float | None:
    """The next reading by AR(1), or None unless the series is positively autocorrelated."""
    if np.ptp(series) <= ROUNDING:
        return None
    swing = series - series.mean()
    carried = float(swing[:-1] @ swing[1:] / (swing @ swing))
    return float(series.mean() + carried * swing[-1]) if carried > 0 else None


def in_turn(rule: Rule, jobs: Sequence[Load], memory_mib: float) -> list[int]:
    """Each job's device, when they arrive in this order and none leaves."""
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
