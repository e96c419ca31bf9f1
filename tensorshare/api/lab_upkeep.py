"""The methods of `Lab` that look after it over the weeks: its history, its disk space and its devices."""

import math
import time
from contextlib import suppress

from tensorshare.api.results.drain import Drain
from tensorshare.api.results.past_runs import Cleanup, PastRuns
from tensorshare.core.arguments import check_flag, is_number
from tensorshare.core.errors import DeviceError, InputError
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime import cleaning, control, heartbeat, takeover
from tensorshare.runtime.hardware.discovery import find_devices
from tensorshare.runtime.store import Store
from tensorshare.scheduling.engine.drains import DRAINED

_POLL_S = 0.05
_ANSWER_S = 15.0  # The supervisor has this long to show that it knows of a drain.


class UpkeepMethods:
    """The part of `Lab` that lists and deletes old runs, and drains devices."""

    _store: Store
    _devices: tuple[DeviceInfo, ...]

    def history(self) -> PastRuns:
        """List the lab's runs, the latest first, with their dates, commands, outcomes and GPU-hours saved.

        Example:
            >>> lab.history()
            >>> lab.history().to_frame().gpu_hours_saved.sum()
        """
        store = self._store
        if store.open_count():
            control.ensure_running(store.folder)
        return PastRuns([store.run(run) for run in store.run_ids()], list(store.attempts()))

    def clean(self, older_than_days: float = 30, *, delete: bool = False) -> Cleanup:
        """Say which old runs would be deleted or, with `delete=True`, delete them.

        A run goes with its jobs' output folders, results, logs and checkpoints. Runs that have not ended,
        what the lab has learned, and anything outside the lab's folder always stay. No number is used again.

        Args:
            older_than_days: How long ago a run must have ended.
            delete: Go ahead. This cannot be undone.

        Example:
            >>> lab.clean(older_than_days=30)
            >>> lab.clean(older_than_days=30, delete=True)
        """
        if not is_number(older_than_days) or not 0 <= older_than_days < math.inf:
            raise InputError(f"older_than_days must be a number of at least 0, not {older_than_days!r}.")
        check_flag(delete=delete)
        store, days = self._store, float(older_than_days)
        runs = cleaning.old_runs(store, before := time.time() - 86400 * days)
        sizes = {run.id: cleaning.size_of(cleaning.folders_of(store.folder, run)) for run in runs}
        notes = []
        if runs and (jobs := store.folder / "jobs").is_symlink():
            notes.append(f"{jobs} is a link, so the files behind it are left alone.")
        if delete:
            runs, left = cleaning.delete(store, runs, before)
            notes += [f"Some files could not be removed. They are in {path}." for path in left]
        return Cleanup(runs, sizes, days, bool(delete), notes)

    def drain(self, device: str, *, suspend: bool = True) -> Drain:
        """Free a device for someone else: no job of this lab starts on it until `undrain`.

        No work is lost. The result lists the jobs that are still on the device, and calling this again
        brings that up to date. A drain holds for every notebook that opens this lab's folder.

        Args:
            device: The device's name, such as "cuda:1".
            suspend: Have the running jobs that can be suspended save, and go on elsewhere. The others run to
                their end, as all do if this is False.

        Example:
            >>> lab.drain("cuda:1")
            >>> lab.undrain("cuda:1")
        """
        check_flag(suspend=suspend)
        store, address = self._store, self._address(device)
        store.drain(address, device, bool(suspend))
        takeover.replace_outdated(store.folder)
        give_up_at = time.monotonic() + _ANSWER_S
        # Until the supervisor has seen the drain, it may yet start a job there.
        while (
            any(info.address == address for run in store.open_runs() for info in run.devices)
            and store.holds().get(address) != DRAINED
            and time.monotonic() < give_up_at
            and not heartbeat.stall(store.folder)
        ):
            control.ensure_running(store.folder)
            time.sleep(_POLL_S)
        jobs = [store.job_with_id(job.id) for job in store.running() if job.address == address]
        result = Drain(device, jobs, bool(suspend))
        result.notes = [*filter(None, [heartbeat.stall(store.folder)]), *result.notes]
        return result

    def undrain(self, device: str | None = None) -> list[str]:
        """Let jobs start again on a drained device, or on all. Return the names of those that were drained.

        Example:
            >>> lab.undrain("cuda:1")
            >>> lab.undrain()
        """
        store, drains = self._store, self._store.drains()
        addresses = list(drains if device is None else drains.keys() & {self._address(device)})
        for address in addresses:
            store.undrain(address)
        if store.open_count():
            control.ensure_running(store.folder)
        return [drains[address][0] for address in addresses]

    @property
    def drained(self) -> list[str]:
        """The names of the devices that are drained."""
        return [name for name, _ in self._store.drains().values()]

    def _address(self, device: str) -> str:
        """Return a device's address. It need not be one of this object's, since another may be using it."""
        known = {name: address for address, (name, _) in self._store.drains().items()}
        known |= {info.name: info.address for info in self._devices}
        if isinstance(device, str):
            with suppress(DeviceError):
                return known.get(device) or find_devices([device])[0].address
        raise DeviceError(f"Unknown device {device!r}. This lab has {', '.join(known)}.")
