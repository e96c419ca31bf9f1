"""From a batch to what starts it on a lab's devices."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from tensorshare.core.errors import InputError
from tensorshare.core.job import Job
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.cluster import portable
from tensorshare.runtime.devices.folder import Launch
from tensorshare.runtime.devices.launch import prepare


def launches_for(batch: Sequence[Job], devices: Sequence[DeviceInfo], dry_run: bool = False) -> list[Launch]:
    """Raises InputError if a job could never start."""
    check_workers(batch, devices)
    if devices[0].cluster:
        return portable.packed(batch, devices[0].shared, dry_run)
    return list(map(partial(prepare, dry_run=dry_run), batch))


def has_enough_devices(job: Job, devices: Sequence[DeviceInfo]) -> bool:
    return job.workers == 1 or job.workers <= _most(job, devices)


def check_workers(batch: Sequence[Job], devices: Sequence[DeviceInfo]) -> None:
    for job in (job for job in batch if not has_enough_devices(job, devices)):
        where = " on one machine" * bool(job.spawns and devices[0].cluster)
        raise InputError(
            f"Job {job.name!r} has {job.workers} workers, which need as many devices of one kind{where}. "
            f"This lab has {_most(job, devices)}."
        )


def _most(job: Job, devices: Sequence[DeviceInfo]) -> int:
    return max(Counter((info.kind, job.spawns and info.machine) for info in devices).values())
