"""Turning a batch of jobs into the launches that start them, on this machine or on a cluster."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tensorshare.core.errors import InputError
from tensorshare.core.job import Job, secrets_of_job
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.cluster import portable
from tensorshare.runtime.isolation import library, snapshot
from tensorshare.runtime.isolation.claims import SNAPSHOTS
from tensorshare.runtime.keeper.command import Command
from tensorshare.runtime.keeper.folder import Launch
from tensorshare.runtime.keeper.launch import argv_of, prepare
from tensorshare.runtime.keeper.secrets import declare
from tensorshare.runtime.kept_calls import mark_kept
from tensorshare.runtime.origins import SEARCH_PATHS, Origin
from tensorshare.runtime.store import Store


def launches_for(
    batch: Sequence[Job], devices: Sequence[DeviceInfo], dry_run: bool = False, origin: Origin | None = None
) -> list[Launch]:
    """Return a launch for each job of the batch. Raise InputError if a job could never start.

    Args:
        origin: An earlier submission, whose search paths take the place of this process's.
    """
    check_workers(batch, devices)
    if devices[0].cluster:
        launches = portable.packed(batch, devices[0].shared, dry_run)
    else:
        paths = origin and {name: origin.paths.get(name) for name in SEARCH_PATHS}
        launches = [prepare(job, dry_run, paths) for job in batch]
    for job, launch in zip(batch, launches, strict=True):
        declare(launch, secrets_of_job(job))
    if not dry_run:
        mark_kept(launches)
    return launches


def with_command(launch: Launch, job: Job) -> Launch:
    """Return a waiting job's launch with the command and the `env` of another job."""
    launch = launch.replace(env=launch.env | dict(job.env))
    declare(launch, secrets_of_job(job))
    if not launch.portable:
        return launch.replace(argv=argv_of(job))
    return launch.replace(portable=launch.portable | {"job": launch.portable["job"] | {"cmd": job.cmd}})


def snapshot_for(batch: Sequence[Job], devices: Sequence[DeviceInfo], lab: Path) -> str:
    """Copy the batch's code and configuration to where its jobs can read them, and return that folder.

    Raises:
        InputError: There is too much to copy.
        DeviceError: The library through which jobs read the copy cannot be compiled.
    """
    own = [job for job in batch if isinstance(job.cmd, str) or not Command(list(job.cmd), "").is_bundled]
    if not own:
        return ""
    if not devices[0].cluster:
        library.built()
    shared = devices[0].shared and Path(devices[0].shared, portable.PRODUCTS)
    return snapshot.take(own, (shared or lab) / SNAPSHOTS)


def has_enough_devices(job: Job, devices: Sequence[DeviceInfo]) -> bool:
    """Tell whether there is a device of one kind for each of the job's workers."""
    return job.workers == 1 or job.workers <= _most_devices(job, devices)


def check_workers(batch: Sequence[Job], devices: Sequence[DeviceInfo]) -> None:
    """Raise InputError if a job has more workers than there are devices for it, or several under MPS."""
    for job in (job for job in batch if job.workers > 1 and devices[0].mps):
        raise InputError(
            f"Job {job.name!r} has {job.workers} workers, and each MPS daemon serves only one GPU. "
            "Run it in a lab without mps."
        )
    for job in (job for job in batch if not has_enough_devices(job, devices)):
        where = " on one machine" * bool(job.spawns and devices[0].cluster)
        raise InputError(
            f"Job {job.name!r} has {job.workers} workers, which need as many devices of one kind{where}. "
            f"This lab has {_most_devices(job, devices)}."
        )


def check_mps_agrees(store: Store, devices: Sequence[DeviceInfo]) -> None:
    """Raise InputError if jobs that have not ended want one of these devices with MPS set the other way.

    A device is under MPS for all of its jobs or for none. Call this in the transaction that queues the jobs.
    """
    first, addresses = devices[0], {info.address for info in devices}
    for run in store.open_runs():
        for info in (info for info in run.devices if info.mps != first.mps):
            if info.address in addresses or (info.cluster and info.cluster == first.cluster):
                user = "A dry run" if run.dry_run else f"Run {run.id}"
                raise InputError(
                    f"{user} of this lab has yet to end, and uses {info.name} "
                    f"{'under' if info.mps else 'without'} MPS. Open the lab with mps={info.mps} (on the "
                    f"command line, {'with' if info.mps else 'without'} --mps), wait for that run, or use "
                    "a lab in another folder, which takes its turn after this one."
                )


def _most_devices(job: Job, devices: Sequence[DeviceInfo]) -> int:
    """Count the most devices of one kind, on one machine if the job spawns its own workers."""
    return max(Counter((info.kind, job.spawns and info.machine) for info in devices).values())
