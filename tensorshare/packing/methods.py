"""`ts.pack`, which checks its arguments and hands the jobs to one of the packing methods."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorshare.core.arguments import check_flag, check_positive, is_number
from tensorshare.core.errors import InputError, warn_caller
from tensorshare.core.power import Power, power_of
from tensorshare.packing import rules
from tensorshare.packing.bounded import bounded
from tensorshare.packing.demand import Demand, demand_of
from tensorshare.packing.exact import exact
from tensorshare.packing.result import Hardware, Packing
from tensorshare.prediction.profiles import Profiles

MAX_OVERLOAD = 0.01
GPU_COST = 2500.0  # This is in dollars, as in the CorrGPU paper.
_BOUNDED = {"tensorshare": bounded, "exact": exact}
_RULES: dict[str, Callable[..., int | None]] = {
    "corrgpu": rules.corrgpu,
    "kube-knots": rules.kube_knots,
    "peak": rules.peak,
    "first": rules.first,
    "mean": rules.mean,
}
METHODS = (*_BOUNDED, *_RULES)
TAKEN_BY = {
    "max_overload": tuple(_BOUNDED),
    "max_correlation": ("corrgpu", "kube-knots"),
    "check_means": ("corrgpu",),
}


def pack(
    series: Any,
    method: str = "tensorshare",
    *,
    memory: Any = None,
    device_memory_mib: float | None = None,
    max_overload: float | None = None,
    max_correlation: float | None = None,
    check_means: bool | None = None,
    gpu_cost: float = GPU_COST,
    power_w: tuple[float, float] = Power(),
) -> Packing:
    """Put jobs on few GPUs, according to when each job is busy.

    A device is overloaded while its jobs' utilisation adds up to over 100%. No job is run.

    Args:
        series: A DataFrame of utilisation in percent with a column for each job, or a lab's profiles.
        method: "tensorshare", "exact", "corrgpu", "kube-knots", "peak", "first" or "mean".
        memory: The jobs' memory in MiB, as a DataFrame like `series` or a dict of each job's peak. Profiles
            bring their own.
        device_memory_mib: The memory of one device. It must be given whenever `memory` is.
        max_overload: The share of the samples in which any one device may be overloaded, for "tensorshare"
            and "exact". Default: 0.01.
        max_correlation: A job's correlation with a device must be under this. Default: 0 for "corrgpu",
            and 0.5 for "kube-knots".
        check_means: Whether "corrgpu" also needs the means to sum to under 100%. Default: True.
        gpu_cost: The price of one device, in dollars.
        power_w: The watts that a device draws when idle, and at 100%.

    Raises:
        InputError: The series are malformed, an option does not suit the method, or a job needs more memory
            than a device has.

    Example:
        >>> series = ts.read_gpu_log("gpus.csv")
        >>> packing = ts.pack(series, max_overload=0.02)
        >>> packing.to_frame()[["job", "device"]]
    """
    options = {"max_overload": max_overload, "max_correlation": max_correlation, "check_means": check_means}
    packing, doubts = pack_quietly(series, method, memory, device_memory_mib, gpu_cost, power_w, **options)
    for doubt in doubts:
        warn_caller(doubt)
    return packing


def pack_quietly(
    series: Any,
    method: str,
    memory: Any,
    device_memory_mib: float | None,
    gpu_cost: float = GPU_COST,
    power_w: tuple[float, float] = Power(),
    **options: Any,
) -> tuple[Packing, list[str]]:
    """Pack as `pack` does, but return the warnings with the packing instead of issuing them."""
    options = {name: value for name, value in options.items() if value is not None}
    _check(method, options)
    check_positive(gpu_cost=gpu_cost)
    power = power_of(power_w)
    demand, memory_mib = checked_demand(series, memory, device_memory_mib)
    places = _places(method, demand, memory_mib, options) if demand.jobs else []
    doubts = demand.doubts()
    return Packing(method, places, demand, Hardware(memory_mib, float(gpu_cost), power), doubts), doubts


def checked_demand(series: Any, memory: Any, device_memory_mib: float | None) -> tuple[Demand, float]:
    """Return the jobs' demand, and a device's memory in MiB, which is infinite if none was given.

    Raises:
        InputError: Only one of the two memory arguments is known, or a job needs more than a device has.
    """
    if device_memory_mib is None:
        if memory is not None:
            raise InputError("With memory, give device_memory_mib too: 81920 for a card of 80 GB.")
        return demand_of(series), math.inf
    check_positive(device_memory_mib=device_memory_mib)
    if memory is None and isinstance(series, Profiles):
        memory = series.to_frame().set_index("name").peak_memory_mib
    if memory is None:
        raise InputError("With device_memory_mib, give each job's memory too.")
    demand = demand_of(series, memory)
    for job, mib in zip(demand.jobs, demand.peak_memory, strict=True):
        if mib > device_memory_mib:
            raise InputError(
                f"{job!r} needs {mib:,.0f} MiB, and a device has {device_memory_mib:,.0f}. Both are in MiB."
            )
    return demand, float(device_memory_mib)


def _check(method: object, options: dict[str, Any]) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise InputError(f"Unknown method {method!r}. Choose from: {', '.join(METHODS)}.")
    for name in options:
        if method not in TAKEN_BY[name]:
            raise InputError(f"{name} is for {' and '.join(map(repr, TAKEN_BY[name]))}, not {method!r}.")
    share, alpha = options.get("max_overload", 0), options.get("max_correlation", 0)
    if not is_number(share) or not 0 <= share < 1:
        raise InputError(f"max_overload must be a share from 0 to under 1, not {share!r}. 0.01 means 1%.")
    if not is_number(alpha) or not alpha >= -1:
        raise InputError(f"max_correlation must be a number of at least -1, not {alpha!r}.")
    check_flag(check_means=options.get("check_means", True))


def _places(method: str, demand: Demand, memory_mib: float, options: dict[str, Any]) -> list[int]:
    if method in _BOUNDED:
        allowed = int(options.get("max_overload", MAX_OVERLOAD) * len(demand.index) + 1e-9)
        return _BOUNDED[method](demand.utilisation, demand.peak_memory, memory_mib, allowed)
    return rules.in_turn(partial(_RULES[method], **options), rules.Load.all_of(demand), memory_mib)
