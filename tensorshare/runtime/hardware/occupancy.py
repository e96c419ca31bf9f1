"""Tells who is using the devices now. Clients read this for themselves, so it needs no supervisor."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from tensorshare.core.errors import DeviceError
from tensorshare.core.memory import Memory
from tensorshare.core.records import DeviceInfo, JobOnDevice, Occupancy
from tensorshare.runtime.hardware.discovery import open_device
from tensorshare.runtime.hardware.footprint import shm_free_mib
from tensorshare.runtime.hardware.host import host_free_mib
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.orphans import marked_processes


def read(
    infos: Sequence[DeviceInfo], lab: Path, running: Callable[[], Sequence[JobOnDevice]], seconds: float
) -> list[Occupancy]:
    """Watch the devices for `seconds`, and return the occupancy of each. A device's error becomes a note."""
    devices = [open_device(info, lab) for info in infos]

    def look() -> list[Occupancy]:
        found, ours = [], _ours(lab, running())
        for device in devices:
            try:
                found.append(device.occupancy(ours))
            except DeviceError as error:  # The other devices still answer.
                found.append(Occupancy(note=str(error)))
        return found

    look()
    time.sleep(seconds)
    return look()


def available_mib(info: DeviceInfo, lab: Path, running: Sequence[JobOnDevice]) -> float | None:
    """Return the memory that other programs leave on a device, or None if that is unknown.

    What our own jobs hold counts as available, since it will be free by a new job's turn.
    """
    device = open_device(info, lab)
    free_mib, ours = device.free_mib(), _ours(lab, running)
    held_mib = device.occupancy(ours).our_memory_mib if ours else None
    return None if free_mib is None else free_mib + (held_mib or 0.0)


def free_memory(info: DeviceInfo, lab: Path, running: Sequence[JobOnDevice]) -> Memory:
    """Return the memory that a new group could have, on the device and on its host."""
    return Memory(available_mib(info, lab, running), host_free_mib(), shm_free_mib())


def _ours(lab: Path, running: Sequence[JobOnDevice]) -> dict[str, list[psutil.Process]]:
    ours: dict[str, list[psutil.Process]] = {job.address: [] for job in running}
    found = marked_processes([JobFolder.of(lab, job.id) for job in running])
    for job, processes in zip(running, found, strict=True):
        ours[job.address] += processes
    return ours
