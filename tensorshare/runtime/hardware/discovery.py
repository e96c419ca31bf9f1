"""Finds the devices that a user's names stand for, and opens them."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from tensorshare.core.errors import DeviceError
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.hardware.cards import visible_gpus
from tensorshare.runtime.hardware.cpu import CpuDevice, visible_cores
from tensorshare.runtime.hardware.gpu import GpuDevice
from tensorshare.runtime.hardware.local import LocalDevice
from tensorshare.runtime.mps.daemon import CONTROL

ALLOWED_VARIABLE = "TENSORSHARE_ALLOWED_DEVICES"


def find_devices(names: str | Iterable[str] | None) -> tuple[DeviceInfo, ...]:
    """Return the devices with these names, such as "cuda:0", "cpu" or a GPU's UUID.

    With no names, return the devices in TENSORSHARE_ALLOWED_DEVICES if that is set, or else the visible GPUs,
    or else one CPU core.

    Raises:
        DeviceError: If the list is empty, or a device is unknown, listed twice or not allowed.
    """
    setting = os.environ.get(ALLOWED_VARIABLE, "").replace(",", " ").split()
    if not setting:
        return _named(names)
    try:
        allowed = _named(setting)
    except DeviceError as error:
        raise DeviceError(f"In {ALLOWED_VARIABLE}: {error}") from error
    found = allowed if names is None else _named(names)
    if barred := [device.name for device in found if device not in allowed]:
        raise DeviceError(f"{barred[0]} is not allowed: {ALLOWED_VARIABLE} lists {', '.join(setting)}.")
    return found


def _named(names: str | Iterable[str] | None) -> tuple[DeviceInfo, ...]:
    cores = visible_cores()
    if names is None:
        gpus, why_none = _gpus()
        return tuple(gpus) or (replace(cores[0], note=f"no GPU: {why_none}"),)
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not wanted:
        raise DeviceError("devices is empty. Name at least one, or leave it out.")
    known = {core.name: core for core in cores}
    gpus, why_none = ([], "") if all(str(name) in known for name in wanted) else _gpus()
    known |= {key: gpu for gpu in gpus for key in (gpu.name, gpu.address)}
    found = []
    for name in wanted:
        device = known.get(re.sub(r"^(cpu|cuda)$", r"\1:0", str(name)))
        if device is None:
            have = f"{_span(gpus)} and {_span(cores)}" if gpus else f"{_span(cores)} and no GPU: {why_none}"
            raise DeviceError(f"Unknown device {name!r}. This machine has {have}.")
        if device in found:
            raise DeviceError(f"The device {name!r} is listed twice.")
        found.append(device)
    return tuple(found)


def under_mps(devices: Sequence[DeviceInfo]) -> tuple[DeviceInfo, ...]:
    """Return this machine's devices, with each GPU as it is under MPS. CPU cores stay as they are.

    Jobs slow each other far less under MPS, so such a GPU is of another kind, with measurements of its own.
    Exclusive compute mode no longer keeps jobs apart, since the driver counts only the MPS server.

    Raises:
        DeviceError: If there is a GPU, and MPS's control program is not on the PATH.
    """
    if any(info.core is None for info in devices) and not has_mps():
        raise DeviceError(
            f"MPS needs {CONTROL}, which is not on the PATH. It comes with NVIDIA's driver "
            "(on Ubuntu, in nvidia-compute-utils). Install it, or leave mps out."
        )
    return tuple(
        replace(info, kind=f"{info.kind} under MPS", exclusive=False, mps=True) if info.core is None else info
        for info in devices
    )


def has_mps() -> bool:
    """Tell whether MPS's control program is on this machine's PATH."""
    return shutil.which(CONTROL) is not None


def open_device(info: DeviceInfo, lab: Path) -> LocalDevice:
    """Return the object that runs a lab's jobs on this GPU or CPU core."""
    return (GpuDevice if info.core is None else CpuDevice)(info, lab)


def _gpus() -> tuple[list[DeviceInfo], str]:
    """Return the visible GPUs, and the reason to give if there are none."""
    try:
        return visible_gpus(), "none is installed, or CUDA_VISIBLE_DEVICES hides them"
    except DeviceError as error:
        return [], str(error)


def _span(devices: list[DeviceInfo]) -> str:
    return devices[0].name if len(devices) == 1 else f"{devices[0].name} to {devices[-1].name}"
