"""The devices that a supervisor has opened, here or on a cluster, and which of them each run may use."""

import hashlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence

from tensorshare.core.device import assign_ranks
from tensorshare.core.queue import Pool, Task
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime import tenancy
from tensorshare.runtime.allocation import Allocation, may_run
from tensorshare.runtime.cluster.fleet import Fleet
from tensorshare.runtime.cluster.remote import RemoteDevice
from tensorshare.runtime.hardware.discovery import open_device
from tensorshare.runtime.hardware.local import LocalDevice
from tensorshare.runtime.keeper.process import JobCondition
from tensorshare.runtime.store import RunRow, Store
from tensorshare.scheduling.engine import Engine


class Inventory:
    """Opens each device once, adds it to the engine, and follows the devices that join a cluster.

    Attributes:
        unrecorded: By run, the devices that have joined its cluster and are not yet in the store.
    """

    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self._local: dict[str, LocalDevice] = {}
        self._remote: dict[str, RemoteDevice] = {}
        self._fleets: dict[str, Fleet] = {}
        # A pool's key is its cluster, whether it is under MPS, and its kind of device or "" for all kinds.
        self._pools: dict[tuple[str, bool, str], Pool] = defaultdict(Pool)
        # Each run on a cluster has its pool here, and the addresses that have been noted for its row.
        self._runs: dict[int, tuple[Pool, set[str]]] = {}
        self.unrecorded: dict[int, list[DeviceInfo]] = defaultdict(list)
        self._allocation = Allocation.of(os.environ)

    def open_for(self, run: RunRow) -> tuple[str, ...] | Pool:
        """Open a run's devices, and return the addresses that its jobs may use.

        On a cluster the result is a pool, which grows as machines join. A dry run's pool has only one kind
        of device, since a profile is of one kind.
        """
        for info in run.devices:
            self._open(info)
        first, addresses = run.devices[0], tuple(info.address for info in run.devices)
        if not first.cluster:
            self._runs.pop(run.id, None)  # It may have moved here from a cluster.
            return addresses
        self._fleets[first.cluster].like = first
        pool = self._pools[first.cluster, first.mps, first.kind if run.dry_run else ""]
        if run.id not in self._runs or self._runs[run.id][0] is not pool:
            self._runs[run.id] = (pool, set(addresses))
        self._note_joined_devices()
        return pool

    def _open(self, info: DeviceInfo) -> None:
        if info.cluster:
            self._join_pools(info)
        if info.address in self._engine.devices:
            # The latest run decides whether the device keeps clear of other programs, and whether it is under
            # MPS. A run that differs in the second is accepted only while no job wants the device.
            self._device(info.address).info = info
            return
        if info.cluster:
            if info.cluster not in self._fleets:
                self._fleets[info.cluster] = Fleet(info, self._store.folder, self._identity)
            self._remote[info.address] = self._fleets[info.cluster].open(info)
        else:
            self._local[info.address] = open_device(info, self._store.folder)
            self._local[info.address].take_turns_with_other_labs()
        self._engine.add_device(self._device(info.address))

    def _join_pools(self, info: DeviceInfo) -> None:
        """Put a cluster's device in its pools, and take it out of those that differ in the use of MPS."""
        for (_, mps, _), pool in self._pools.items():
            if mps != info.mps:
                pool.pop(info.address, None)
        for kind in ("", info.kind):
            self._pools[info.cluster, info.mps, kind][info.address] = None

    def _device(self, address: str) -> LocalDevice | RemoteDevice:
        return self._local.get(address) or self._remote[address]

    def _note_joined_devices(self) -> None:
        for run, (pool, noted) in self._runs.items():
            for address in [address for address in pool if address not in noted]:
                noted.add(address)
                self.unrecorded[run].append(self._remote[address].info)

    def _identity(self, job: int) -> str:
        """Return a key that all attempts of a job have in common. It names their folder of checkpoints."""
        row, (given, _) = self._store.job_with_id(job), self._store.described(job)
        return hashlib.sha256(json.dumps([row.run, row.name, given.cmd]).encode()).hexdigest()[:16]

    def condition_of(self, job: int, addresses: Sequence[str]) -> JobCondition:
        """Return the condition of a job that an earlier supervisor started on these devices."""
        # A device is unknown if it had only just joined when the earlier supervisor ended.
        if not all(address in self._engine.devices for address in addresses):
            return "vanished"
        return self._device(addresses[0]).condition_of(job)

    def adopt(self, task: Task, addresses: Sequence[str]) -> None:
        """Tell each of these devices to take over a job that an earlier supervisor started on it."""
        assignments = assign_ranks([self._device(address).info for address in addresses])
        for address, assignment in zip(addresses, assignments, strict=True):
            self._device(address).adopt(task.id, task.objective, assignment)

    def tick(self, now: float) -> None:
        """Poll each cluster, and open the devices that have joined. Call this before the engine steps.

        If the supervisor has outlived its Slurm allocation, the devices are no longer ours. It then ends the
        jobs, and exits.
        """
        if self._allocation and not may_run(self._store.folder):
            tenancy.end_processes(self._store.folder, self._allocation)
            sys.exit(f"{self._allocation} has ended.")
        for fleet in self._fleets.values():
            for info in fleet.tick(now):
                self._open(info)
                self._note_joined_devices()
        unrecorded = {info.address for joined in self.unrecorded.values() for info in joined}
        for address, device in self._remote.items():
            device.recorded = address not in unrecorded

    def release_idle(self) -> None:
        """Let other labs book the local devices that have no job."""
        for device in self._local.values():
            device.release_if_idle()

    def close(self) -> None:
        """Give each cluster its devices back."""
        for fleet in self._fleets.values():
            fleet.close()
