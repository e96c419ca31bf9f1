"""From the names that a user gives to the devices that they mean."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tensorshare.core.errors import DeviceError
from tensorshare.core.records import DeviceInfo
from tensorshare.devices.cpu import CpuDevice, visible_cores
from tensorshare.devices.gpu import GpuDevice, visible_gpus
from tensorshare.devices.local import LocalDevice


def find_devices(names: str | Iterable[str] | None) -> tuple[DeviceInfo, ...]:
    """With no names: the visible GPUs, else one CPU core."""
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


def open_device(info: DeviceInfo, lab: Path) -> LocalDevice:
    return (GpuDevice if info.core is None else CpuDevice)(info, lab)


def _gpus() -> tuple[list[DeviceInfo], str]:
    try:
        return visible_gpus(), "none is installed, or CUDA_VISIBLE_DEVICES hides them"
    except DeviceError as error:
        return [], str(error)


def _span(devices: list[DeviceInfo]) -> str:
    return devices[0].name if len(devices) == 1 else f"{devices[0].name} to {devices[-1].name}"
