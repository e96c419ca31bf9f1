"""The supervisor's side of a cluster: it keeps an actor on each device, and watches machines come and go."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tensorshare.core.errors import DeviceError, TensorShareError
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.cluster import connection, survey
from tensorshare.runtime.cluster.actor import visit
from tensorshare.runtime.cluster.actor_pool import OUTDATED, ActorPool
from tensorshare.runtime.cluster.lease import ENDING_SHARE, lease_s
from tensorshare.runtime.cluster.places import lab_key
from tensorshare.runtime.cluster.remote import RemoteDevice
from tensorshare.runtime.cluster.starter import Starter
from tensorshare.runtime.protocol import PROTOCOL

LOOK_EVERY_S, SURVEY_AGAIN_S = 2.0, 30.0
_DOWN = "its head is down"
REPLY_S = 0.05  # A tick waits this long for replies. A later reply is left for the next tick.


class Fleet:
    """The devices of one cluster, with the thread that watches its machines.

    Whatever may take long is done in a thread, since the slowdown guard cannot wait.

    Args:
        like: A device of the latest run. Devices that join take its settings.
        identity: Returns, for a job's id, a key that all attempts of that job have in common.
    """

    def __init__(self, like: DeviceInfo, lab: Path, identity: Callable[[int], str]) -> None:
        self.like, self._lab, self._key, self._lease_s = like, lab, lab_key(lab), lease_s()
        self.devices: dict[str, RemoteDevice] = {}
        self._starter = Starter(lab, self._key, identity, lambda address: self.devices[address].actor)
        self._watcher = ThreadPoolExecutor(1)
        self._looking: Future[list[DeviceInfo]] | None = None
        self._look_at, self._ticked = 0.0, False
        self._actor_pools: dict[str, ActorPool] = {}
        self._visit_at: dict[str, float] = {}  # By address, when a device with no actor is next visited.
        # By machine, this is the time until which it is not surveyed again.
        self._surveyed: dict[str, float] = {}

    def open(self, info: DeviceInfo) -> RemoteDevice:
        """Add a device to the fleet and return it. Its actor is looked for from the next tick on."""
        self.devices[info.address] = RemoteDevice(info, self._lab, self._starter)
        self._look_at = 0.0
        return self.devices[info.address]

    def tick(self, now: float) -> list[DeviceInfo]:
        """Poll every device's actor, and return the devices that have joined the cluster.

        A new supervisor's first tick waits for news of the jobs that it has adopted.
        """
        adopting = not self._ticked and any(device.has_jobs for device in self.devices.values())
        joined, self._ticked = [], True
        self._starter.begin_tick()
        if self._looking is None and now >= self._look_at:
            self._looking, self._look_at = self._watcher.submit(self._look), now + LOOK_EVERY_S
        if self._looking and (adopting or self._looking.done()):
            joined, self._looking = self._looking.result(), None
        for device in self.devices.values():
            device.ask()
            if device.has_jobs and device.reachable and not (device.asked or device.gone):
                self._visit(device, now)
        self._receive(connection.PATIENCE_S if adopting else REPLY_S)
        # A machine that was surveyed before the latest run turned MPS on or off is surveyed again later.
        return [info for info in joined if info.address not in self.devices and info.mps == self.like.mps]

    def _visit(self, device: RemoteDevice, now: float) -> None:
        """Ask after jobs whose actor has died. Ray may be slow to give us their GPU again, or never do so."""
        info = device.info
        if now >= self._visit_at.get(info.address, 0.0):
            self._visit_at[info.address] = now + LOOK_EVERY_S
            desired = device.desired_states()
            device.asked = connection.call_on(info.machine, visit, PROTOCOL, info, self._key, desired)

    def _receive(self, wait_s: float) -> None:
        """Give each device its reply, if that arrives within so many seconds."""
        asked = {device.asked: device for device in self.devices.values() if device.asked and not device.gone}
        if not asked:
            return
        for call in connection.library().wait(list(asked), num_returns=len(asked), timeout=wait_s)[0]:
            device = asked[call]
            try:
                device.receive(connection.answer(call), time.monotonic())
            except DeviceError as error:
                device.actor, device.trouble = None, str(error)
            device.asked = None

    def _look(self) -> list[DeviceInfo]:
        """Check on the known machines and find their actors. Return the devices of any that have joined."""
        known: dict[str, list[RemoteDevice]] = {}
        for device in list(self.devices.values()):
            known.setdefault(device.info.machine, []).append(device)
        if self._note_head(known):
            return []
        try:
            connection.connect(self.like.cluster)
            nodes = {node["NodeID"]: node for node in connection.library().nodes()}
            for machine, devices in known.items():
                self._update_machine(machine, nodes.get(machine, {}), devices)
        except TensorShareError as error:
            trouble = str(error)
        except connection.failures() as error:
            trouble = f"The head of the Ray cluster does not answer: {type(error).__name__}"
        else:
            return self._survey([each for each in nodes.keys() - known.keys() if nodes[each]["Alive"]])
        for devices in known.values():
            self._set_trouble(devices, trouble)
        return []

    def _note_head(self, known: dict[str, list[RemoteDevice]]) -> bool:
        """Tell whether the head is down. No lease is then renewed, so the jobs are sure to end."""
        is_down = connection.is_down(self.like.cluster)
        by = time.monotonic() + (1 + ENDING_SHARE) * self._lease_s
        for devices in known.values():
            for device in (device for device in devices if not device.gone):
                device.ended_by = min(device.ended_by, by) if is_down else math.inf
            if is_down:
                self._set_trouble(devices, f"Cannot join the Ray cluster at {self.like.cluster}: {_DOWN}")
        return is_down

    def _update_machine(self, machine: str, node: connection.Node, devices: list[RemoteDevice]) -> None:
        """Give a live machine's devices their actors, or mark a dead machine's devices as gone."""
        now, trouble = time.monotonic(), ""
        if node.get("Alive"):
            if machine not in self._actor_pools:
                gpus = int(node["Resources"].get("GPU", 0))
                self._actor_pools[machine] = ActorPool(self._key, machine, gpus, self._lease_s)
            if self._actor_pools[machine].take_over():
                self._actor_pools[machine].staff(devices, now)
            else:
                trouble = OUTDATED
        else:
            # A keeper ends its job when the raylet exits, or else when the lease runs out.
            ended_by = now + (ENDING_SHARE + (not connection.was_stopped(node))) * self._lease_s
            for device in devices:
                device.gone, device.actor, device.ended_by = True, None, min(device.ended_by, ended_by)
        self._set_trouble(devices, trouble)

    def _set_trouble(self, devices: list[RemoteDevice], trouble: str) -> None:
        """Record why these devices cannot be reached or, if `trouble` is empty, that they can."""
        by = time.monotonic() + (1 + ENDING_SHARE) * self._lease_s
        for device in devices:
            device.reachable = not trouble
            device.trouble = trouble or device.trouble * (device.actor is None)
            device.unreachable_by = min(device.unreachable_by, by) if trouble else math.inf

    def _survey(self, machines: list[str]) -> list[DeviceInfo]:
        """Return the devices of machines that have joined, if they are of the sort that the lab uses."""
        like, now, found = self.like, time.monotonic(), []
        for machine in [each for each in machines if self._surveyed.get(each, 0.0) < now]:
            self._surveyed[machine] = now + SURVEY_AGAIN_S
            with suppress(TensorShareError):  # The machine may still be setting up.
                found += survey.of_machines([machine], like.cluster, like.shared, like.mps)
        alike = [info for info in found if (info.core is None) == (like.core is None)]
        return [replace(info, beside_others=like.beside_others) for info in alike]

    def close(self) -> None:
        """Give the devices back to Ray by ending their actors. Call this once the queue is empty."""
        self._watcher.shutdown()
        self._starter.close()
        if not any(device.reachable for device in self.devices.values()):
            return
        for pool in self._actor_pools.values():
            pool.dismiss_unmatched()
        for actor in [device.actor for device in self.devices.values() if device.actor]:
            with suppress(DeviceError):
                connection.answer(actor.clear.remote(), 2.0)
            connection.library().kill(actor)
