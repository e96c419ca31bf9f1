"""Which run a batch goes into, and with which settings and devices if the lab already has that run."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tensorshare.api.submitting import Submission
from tensorshare.api.sweep_commands import environment
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.job import Job, changed, digest_of
from tensorshare.core.records import ENDED_EARLY, DeviceInfo
from tensorshare.runtime.allocation import Tenant
from tensorshare.runtime.cluster import survey
from tensorshare.runtime.hardware.cpu import visible_cores
from tensorshare.runtime.hardware.discovery import find_devices, under_mps
from tensorshare.runtime.store import Store
from tensorshare.runtime.store.agents import TRIAL


class Offer(NamedTuple):
    """A caller's devices. They are *chosen* if the caller has named them, or Slurm has allocated them."""

    devices: tuple[DeviceInfo, ...]
    is_chosen: bool


def into(store: Store, number: int, given: Submission) -> Submission:
    """Return a submission into an earlier run, which keeps that run's settings. See also `devices_for`."""
    run = store.run(number)
    for name, default in {"policy": "tensorshare", "max_jobs_per_device": None, "fail_fast": False}.items():
        if getattr(given, name) not in (default, getattr(run, name)):
            raise InputError(
                f"Run {run.name or number} has {name}={getattr(run, name)!r}, which added jobs keep. "
                f"Leave {name} out, or start a run of another name."
            )
    if given.devices[0].mps and not run.devices[0].mps:
        raise InputError(f"Run {run.name or number} is not under MPS. Leave mps out, or start another run.")
    return replace(given, run=number, policy=run.policy, name=run.name)


def devices_for(store: Store, number: int, offer: Offer) -> tuple[DeviceInfo, ...]:
    """Return the devices for jobs that a caller adds to a run. None is one that the caller does not have.

    They are those that the caller has chosen, or else those of the run that it can see. The store moves the
    run to them, or refuses if the run is under way: its other jobs must stay on their own caller's devices.
    """
    had, wanted = store.run(number).devices, offer.devices
    if not offer.is_chosen:
        wanted = tuple(info for info in had if info.cluster or _is_visible(info)) or wanted
    if had[0].cluster and had[0].cluster == wanted[0].cluster:  # Such a run follows its cluster's machines.
        return had
    if had[0].mps and not (first := wanted[0]).mps:
        wanted = (
            survey.find(first.cluster, first.shared or None, True) if first.cluster else under_mps(wanted)
        )
    before, now = ({(info.address, info.kind) for info in infos} for infos in (had, wanted))
    return had if before == now or (before < now and store.open_ids(number)) else wanted


def _is_visible(info: DeviceInfo) -> bool:
    names = {core.address: core.name for core in visible_cores()}
    with suppress(DeviceError):
        return bool(find_devices(names.get(info.address, info.address)))
    return False


def name_under_slurm(store: Store, work: Callable[[], object], given: Submission) -> str | None:
    """Return the name for a run that was given none, if its lab is under Slurm.

    The same work gets the same name in each allocation, so it goes on with what is not done. Given twice in
    one allocation, it makes two runs, as it does elsewhere.

    Args:
        work: Returns JSON data that tells this work from any other.
    """
    if (tenant := Tenant.of(store.folder)) is None:
        return None
    settings = [given.policy, given.max_jobs_per_device, given.fail_fast, given.devices[0].mps]
    name = f"slurm-{digest_of([work(), settings])[-8:]}"
    with Path(tenant.local, name).open("ab", buffering=0) as tally:
        tally.write(b".")
        return name if (times := tally.tell()) == 1 else f"{name}-{times}"


def unfinished_trials(store: Store, run: int, template: Job) -> Sequence[Job]:
    """Return a search's unfinished trials, with the `env` that is never stored taken from a template."""
    rows = [row for row in store.jobs(run) if row.status.state in ENDED_EARLY] if template.env else []
    return [
        changed(job, env=template.env if row.pending == TRIAL else environment(template.env, job.parameters))
        for row in rows
        if (job := store.described(row.id)[0]).sweep == template.sweep and job.parameters
    ]
