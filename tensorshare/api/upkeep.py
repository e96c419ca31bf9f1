"""Looks after a lab over the weeks: its history, its disk space and its drained devices."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from tensorshare.api.results.drain import Drain
from tensorshare.api.results.past_runs import Cleanup, PastRuns
from tensorshare.core.arguments import check_flag, is_number
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime import cleaning, control, heartbeat
from tensorshare.runtime.hardware.discovery import find_devices
from tensorshare.runtime.store import Store
from tensorshare.scheduling.engine.drains import DRAINED

_POLL_S = 0.05
_ANSWER_S = 15.0  # The supervisor has this long to show that it knows of a drain.


def history(store: Store, runs: Sequence[int] | None = None) -> PastRuns:
    """Return the table of these runs, or of all of the lab's."""
    _keep_going(store)
    rows = [store.run(run) for run in (store.run_ids() if runs is None else runs)]
    return PastRuns(rows, list(store.past.attempts()))


def clean(store: Store, older_than_days: float, delete: bool) -> Cleanup:
    """Find the runs that ended so long ago, and delete them if told to."""
    if not is_number(older_than_days) or not 0 <= older_than_days < math.inf:
        raise InputError(f"older_than_days must be a number of at least 0, not {older_than_days!r}.")
    check_flag(delete=delete)
    days = float(older_than_days)
    runs = cleaning.old_runs(store, before := time.time() - 86400 * days)
    sizes = {run.id: cleaning.size_of(cleaning.folders_of(store.folder, run)) for run in runs}
    notes = []
    if runs and (jobs := store.folder / "jobs").is_symlink():
        notes.append(f"{jobs} is a link, so the files behind it are left alone.")
    if delete:
        runs, left = cleaning.delete(store, runs, before)
        notes += [f"Some files could not be removed. They are in {path}." for path in left]
    return Cleanup(runs, sizes, days, bool(delete), notes)


def drain(store: Store, devices: Sequence[DeviceInfo], device: str, suspend: bool) -> Drain:
    """Mark a device as drained, wait until the supervisor knows, and return the jobs that are still on it."""
    check_flag(suspend=suspend)
    address = _address(store, devices, device)
    store.requests.drain(address, device, bool(suspend))
    give_up_at = time.monotonic() + _ANSWER_S
    # Until the supervisor has seen the drain, it may yet start a job there.
    while (
        any(info.address == address for run in store.open_runs() for info in run.devices)
        and store.waits.holds().get(address) != DRAINED
        and time.monotonic() < give_up_at
        and not heartbeat.stall(store.folder)
    ):
        control.ensure_running(store.folder)
        time.sleep(_POLL_S)
    jobs = [store.job_with_id(job.id) for job in store.running() if job.address == address]
    return Drain(device, jobs, bool(suspend), heartbeat.stall(store.folder))


def undrain(store: Store, devices: Sequence[DeviceInfo], device: str | None) -> list[str]:
    """Undo the drain of a device, or of all, and return the names of those that were drained."""
    drains = store.requests.drains()
    addresses = list(drains if device is None else drains.keys() & {_address(store, devices, device)})
    for address in addresses:
        store.requests.undrain(address)
    _keep_going(store)
    return [drains[address][0] for address in addresses]


def _keep_going(store: Store) -> None:
    if store.open_count():
        control.ensure_running(store.folder)


def _address(store: Store, devices: Sequence[DeviceInfo], device: str) -> str:
    """Return a device's address. It need not be one of `devices`, since another notebook may use it."""
    known = {name: address for address, (name, _) in store.requests.drains().items()}
    known |= {info.name: info.address for info in devices}
    if isinstance(device, str):
        with suppress(DeviceError):
            return known.get(device) or find_devices([device])[0].address
    raise DeviceError(f"Unknown device {device!r}. This lab has {', '.join(known)}.")
