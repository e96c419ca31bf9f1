"""The devices that a supervisor has opened, here or on a cluster, and which of them each run may use."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence

from tensorshare.core.device import assign_ranks
from tensorshare.core.queue import Pool, Task
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.cluster.fleet import Fleet
from tensorshare.runtime.cluster.remote import RemoteDevice
from tensorshare.runtime.devices.discovery import open_device
from tensorshare.runtime.devices.local import LocalDevice
from tensorshare.runtime.devices.process import JobCondition
from tensorshare.runtime.store import RunRow, Store
from tensorshare.scheduling.engine import Engine


class Inventory:
    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self._local: dict[str, LocalDevice] = {}
        self._remote: dict[str, RemoteDevice] = {}
        self._fleets: dict[str, Fleet] = {}
        self._pools: dict[tuple[str, str], Pool] = defaultdict(Pool)  # by cluster, and by kind or ""
        self._runs: dict[int, tuple[Pool, set[str]]] = {}  # on clusters, with the addresses in each one's row
        self.unrecorded: dict[int, list[DeviceInfo]] = defaultdict(list)  # by run: those that have joined

    def open_for(self, run: RunRow) -> tuple[str, ...] | Pool:
        """The addresses that its jobs may use. A profile is of one kind of device."""
        for info in run.devices:
            self._open(info)
        first, addresses = run.devices[0], tuple(info.address for info in run.devices)
        if not first.cluster:
            return addresses
        self._fleets[first.cluster].like = first
        pool = self._pools[first.cluster, first.kind if run.dry_run else ""]
        self._runs.setdefault(run.id, (pool, set(addresses)))
        self._tell_runs()
        return pool

    def _open(self, info: DeviceInfo) -> None:
        if info.address in self._engine.devices:
            self._device(info.address).info = info  # the latest run says whether to keep clear of others
            return
        if info.cluster:
            if info.cluster not in self._fleets:
                self._fleets[info.cluster] = Fleet(info, self._store.folder, self._identity)
            self._remote[info.address] = self._fleets[info.cluster].open(info)
            for kind in ("", info.kind):
                self._pools[info.cluster, kind][info.address] = None
        else:
            self._local[info.address] = open_device(info, self._store.folder)
            self._local[info.address].take_turns_with_other_labs()
        self._engine.add_device(self._device(info.address))

    def _device(self, address: str) -> LocalDevice | RemoteDevice:
        return self._local.get(address) or self._remote[address]

    def _tell_runs(self) -> None:
        for run, (pool, told) in self._runs.items():
            for address in [address for address in pool if address not in told]:
                told.add(address)
                self.unrecorded[run].append(self._remote[address].info)

    def _identity(self, job: int) -> str:
        row, (given, _) = self._store.job_with_id(job), self._store.described(job)
        return hashlib.sha256(json.dumps([row.run, row.name, given.cmd]).encode()).hexdigest()[:16]

    def condition_of(self, job: int, addresses: Sequence[str]) -> JobCondition:
        if not all(address in self._engine.devices for address in addresses):  # it had only just joined
            return "vanished"
        if addresses[0] in self._local:
            return self._local[addresses[0]].condition_of(job)
        fleet = self._fleets[self._remote[addresses[0]].info.cluster]
        conditions = {fleet.condition_of(job, address) for address in addresses}
        return (
            conditions.pop()
            if len(conditions) == 1
            else "traceable"
            if "traceable" in conditions
            else "vanished"
        )

    def adopt(self, task: Task, addresses: Sequence[str]) -> None:
        for address, assignment in zip(
            addresses, assign_ranks([self._device(address).info for address in addresses]), strict=True
        ):
            self._device(address).adopt(task.id, task.objective, assignment)

    def tick(self, now: float) -> None:
        """Before the engine's step."""
        for fleet in self._fleets.values():
            for info in fleet.tick(now):
                self._open(info)
                self._tell_runs()
        unrecorded = {info.address for joined in self.unrecorded.values() for info in joined}
        for address, device in self._remote.items():
            device.recorded = address not in unrecorded

    def release_idle(self) -> None:
        for device in self._local.values():
            device.release_if_idle()

    def close(self) -> None:
        for fleet in self._fleets.values():
            fleet.close()
