"""The supervisor's hold on a cluster: an actor for each device, and an eye on which machines there are."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tensorshare.cluster import connection, shipping, survey
from tensorshare.cluster.places import lab_key
from tensorshare.cluster.remote import RemoteDevice
from tensorshare.cluster.station import Station
from tensorshare.core.errors import DeviceError, TensorShareError
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.core.scheduling import seats
from tensorshare.devices.folder import JobFolder
from tensorshare.devices.process import Fate

LOOK_EVERY_S, SURVEY_AGAIN_S = 2.0, 30.0
REPLY_S = 0.05  # for which a tick waits. A later reply is for the next one.


class Fleet:
    """Whatever may take long is done in a thread, since the guard cannot wait.

    Args:
        like: A device of the latest run, whose settings go for those that join.
        identity: Of a job: what its attempts have in common.
    """

    def __init__(self, like: DeviceInfo, lab: Path, identity: Callable[[int], str]) -> None:
        self.like, self._lab, self._identity, self._key = like, lab, identity, lab_key(lab)
        self.devices: dict[str, RemoteDevice] = {}
        self._watcher, self._starters = ThreadPoolExecutor(1), ThreadPoolExecutor(8)
        self._looking: Future[list[DeviceInfo]] | None = None
        self._look_at = 0.0
        self._machines: dict[str, str] = {}  # the IP address of each
        self._surveyed: dict[str, float] = {}  # until when that holds
        self._launches: dict[int, Future[None]] = {}  # of this tick
        self._shipped: set[tuple[str, str]] = set()
        self._shipping = threading.Lock()

    def open(self, info: DeviceInfo) -> RemoteDevice:
        self.devices[info.address] = RemoteDevice(info, self._lab, self._launch, self._checkpoints)
        self._look_at = 0.0
        return self.devices[info.address]

    def fate(self, job: int, address: str) -> Fate:
        """It waits for the machine, which only a new supervisor has to."""
        device = self.devices[address]
        if device.actor is None and not (device.gone or device.trouble):
            self._watcher.submit(self._attach).result()
        if device.actor is None:
            return "vanished"
        try:
            found: Fate = connection.answer(device.actor.fate.remote(job))
        except DeviceError:
            return "vanished"
        return found

    def tick(self, now: float) -> list[DeviceInfo]:
        """Hear from every device. Returns those that have joined."""
        joined, self._launches = [], {}
        if self._looking and self._looking.done():
            joined, self._looking = self._looking.result(), None
        if self._looking is None and now >= self._look_at:
            self._looking, self._look_at = self._watcher.submit(self._look), now + LOOK_EVERY_S
        for device in self.devices.values():
            device.ask()
        if asked := {
            device.asked: device for device in self.devices.values() if device.asked and not device.gone
        }:
            wait_s = connection.PATIENCE_S if any(device.unheard for device in asked.values()) else REPLY_S
            for call in connection.library().wait(list(asked), num_returns=len(asked), timeout=wait_s)[0]:
                device = asked[call]
                try:
                    device.receive(connection.answer(call), time.monotonic())
                except DeviceError as error:
                    device.actor, device.trouble = None, str(error)
                device.asked = None
        return [info for info in joined if info.address not in self.devices]

    def _attach(self) -> bool:
        """An actor outlives its supervisor, and the next one finds it by name."""
        devices = list(self.devices.values())
        try:
            connection.connect(self.like.cluster)
            self._machines = {m: node["NodeManagerAddress"] for m, node in connection.machines().items()}
        except TensorShareError as error:
            for device in devices:
                device.trouble = str(error)
            return False
        for device in devices:
            info = device.info
            if info.machine not in self._machines:
                device.gone, device.actor = True, None
            elif device.actor is None:
                options = {
                    "name": f"{self._key}-{info.address}",
                    "lifetime": "detached",
                    "get_if_exists": True,
                }
                options |= connection.placed_on(info.machine) | {"num_gpus": int(info.core is None)}
                with suppress(ValueError):  # its last actor is just dying
                    device.actor = (
                        connection.library().remote(Station).options(**options).remote(info, self._key)
                    )
        return True

    def _look(self) -> list[DeviceInfo]:
        if not self._attach():
            return []
        like, now, found = self.like, time.monotonic(), []
        known = {device.info.machine for device in list(self.devices.values())}
        for machine in [m for m in self._machines if m not in known and self._surveyed.get(m, 0.0) < now]:
            self._surveyed[machine] = now + SURVEY_AGAIN_S
            with suppress(TensorShareError):  # it may still be setting up
                found += survey.of_machines([machine], like.cluster, like.shared)
        alike = [info for info in found if (info.core is None) == (like.core is None)]
        return [replace(info, beside_others=like.beside_others) for info in alike]

    def _checkpoints(self, job: int) -> str:
        shared = self.like.shared
        return shared and str(Path(shared, f"tensorshare-{self._key}", self._identity(job)))

    def _launch(self, task: Task, room: tuple[DeviceInfo, ...]) -> Future[None]:
        if task.id not in self._launches:
            self._launches[task.id] = self._starters.submit(
                self._start, task.id, room, self._checkpoints(task.id)
            )
        return self._launches[task.id]

    def _start(self, job: int, room: tuple[DeviceInfo, ...], checkpoints: str) -> None:
        folder, machines = JobFolder.of(self._lab, job), {info.machine for info in room}
        launch, actors = folder.read_launch(), [self.devices[info.address].actor for info in room]
        assert launch.portable is not None
        if copy := launch.portable["copy"]:
            with self._shipping:
                if lacking := [machine for machine in machines if (copy, machine) not in self._shipped]:
                    shipping.ship(self.like.cluster, launch.cwd, self._key, copy, lacking)
                    self._shipped |= {(copy, machine) for machine in lacking}
        meeting = {}
        if len(machines) > 1:
            place = {
                "ADDR": self._machines[room[0].machine],
                "PORT": connection.answer(actors[0].port.remote()),
            }
            meeting = {f"{pet}MASTER_{name}": str(place[name]) for name in place for pet in ("", "PET_")}
        folder.device.write_text(" ".join(info.address for info in room))
        for actor, seat in zip(actors, seats(room), strict=True):
            connection.answer(actor.start.remote(job, seat, launch, checkpoints, meeting), None)

    def close(self) -> None:
        """The queue is empty: give the devices back."""
        self._watcher.shutdown()
        self._starters.shutdown()
        for actor in [device.actor for device in self.devices.values() if device.actor]:
            with suppress(DeviceError):
                connection.answer(actor.clear.remote(), 2.0)
            connection.library().kill(actor)
