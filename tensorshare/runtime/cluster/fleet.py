"""The supervisor's side of a cluster: it keeps an actor on each device, and watches machines come and go."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tensorshare.core.device import assign_ranks
from tensorshare.core.errors import DeviceError, TensorShareError
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.cluster import actor as device_actor
from tensorshare.runtime.cluster import connection, shipping, survey
from tensorshare.runtime.cluster.actor_pool import ActorPool
from tensorshare.runtime.cluster.lease import ENDING_SHARE, lease_s
from tensorshare.runtime.cluster.places import lab_key
from tensorshare.runtime.cluster.remote import RemoteDevice
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process import JobCondition

LOOK_EVERY_S, SURVEY_AGAIN_S = 2.0, 30.0
REPLY_S = 0.05  # A tick waits this long for replies. A later reply is left for the next tick.


class Fleet:
    """The devices of one cluster, with the threads that watch its machines and start jobs on them.

    Whatever may take long is done in a thread, since the slowdown guard cannot wait.

    Args:
        like: A device of the latest run. Devices that join take its settings.
        identity: Returns, for a job's id, a key that all attempts of that job have in common.
    """

    def __init__(self, like: DeviceInfo, lab: Path, identity: Callable[[int], str]) -> None:
        self.like, self._lab, self._identity, self._key = like, lab, identity, lab_key(lab)
        self.devices: dict[str, RemoteDevice] = {}
        self._watcher, self._starters = ThreadPoolExecutor(1), ThreadPoolExecutor(8)
        self._looking: Future[list[DeviceInfo]] | None = None
        self._look_at = 0.0
        self._machines: dict[str, str] = {}  # This has the IP address of each live machine, by its id.
        self._actor_pools: dict[str, ActorPool] = {}
        self._lease_s, self._reachable = lease_s(), False
        self._tried = False  # True once it has tried to connect.
        self._waited = False  # True once it has waited for the first news of adopted jobs.
        self._silent: set[str] = set()  # These machines failed to report a job's condition.
        self._visit_at: dict[str, float] = {}  # By address, when a device with no actor is next visited.
        # By machine, this is the time until which it is not surveyed again.
        self._surveyed: dict[str, float] = {}
        # By job, these are the starts begun in this tick, so that a multi-worker job is started only once.
        self._launches: dict[int, Future[None]] = {}
        self._shipped: set[tuple[str, str]] = set()
        self._shipping = threading.Lock()

    def open(self, info: DeviceInfo) -> RemoteDevice:
        """Add a device to the fleet and return it. Its actor is looked for from the next tick on."""
        self.devices[info.address] = RemoteDevice(info, self._lab, self._launch, self._checkpoints)
        self._look_at = 0.0
        return self.devices[info.address]

    def condition_of(self, job: int, address: str) -> JobCondition:
        """Ask a device's machine for the condition of a job.

        This call waits for the machine, but only a new supervisor has to make it.
        """
        if not self._tried:
            self._watcher.submit(self._attach).result()
        machine = self.devices[address].info.machine
        if self._reachable and machine in self._machines and machine not in self._silent:
            try:
                found: JobCondition = connection.answer(
                    connection.call_on(machine, device_actor.fate_here, self._key, machine, job)
                )
                return found
            except DeviceError:
                self._silent.add(machine)
        # The job may well be running. It keeps its place until its machine answers, or its lease runs out.
        end = JobFolder.of(self._lab, job).read_exit()
        return "suspended" if end and end.suspended else "traceable"

    def tick(self, now: float) -> list[DeviceInfo]:
        """Poll every device's actor, and return the devices that have joined the cluster."""
        joined, self._launches = [], {}
        if self._looking and self._looking.done():
            joined, self._looking = self._looking.result(), None
        if self._looking is None and now >= self._look_at:
            self._looking, self._look_at = self._watcher.submit(self._find_joined), now + LOOK_EVERY_S
        for device in self.devices.values():
            device.ask()
            if device.has_jobs and not (device.asked or device.gone) and self._reachable:
                self._visit(device, now)
        if asked := {
            device.asked: device for device in self.devices.values() if device.asked and not device.gone
        }:
            unheard = any(d.unheard and d.info.machine not in self._silent for d in asked.values())
            wait_s, self._waited = connection.PATIENCE_S if unheard and not self._waited else REPLY_S, True
            for call in connection.library().wait(list(asked), num_returns=len(asked), timeout=wait_s)[0]:
                device = asked[call]
                try:
                    device.receive(connection.answer(call), time.monotonic())
                except DeviceError as error:
                    device.actor, device.trouble = None, str(error)
                device.asked = None
        # A machine that was surveyed before the latest run turned MPS on or off is surveyed again later.
        return [info for info in joined if info.address not in self.devices and info.mps == self.like.mps]

    def _visit(self, device: RemoteDevice, now: float) -> None:
        """Ask after jobs whose actor has died. Ray may be slow to give us their GPU again, or never do so."""
        info = device.info
        if now >= self._visit_at.get(info.address, 0.0):
            self._visit_at[info.address] = now + LOOK_EVERY_S
            device.asked = connection.call_on(
                info.machine, device_actor.visit, info, self._key, device.desired_states()
            )

    def _attach(self) -> bool:
        """Learn which machines there are, and find their actors. Return whether the head answered."""
        devices, self._tried = list(self.devices.values()), True
        try:
            connection.connect(self.like.cluster)
            nodes = {node["NodeID"]: node for node in connection.library().nodes()}
            self._machines = {m: node["NodeManagerAddress"] for m, node in nodes.items() if node["Alive"]}
            for machine in {device.info.machine for device in devices}:
                self._update_machine(
                    machine, nodes.get(machine, {}), [d for d in devices if d.info.machine == machine]
                )
        except TensorShareError as error:
            trouble = str(error)
        except connection.failures() as error:
            trouble = f"The head of the Ray cluster does not answer: {type(error).__name__}"
        else:
            trouble = ""
        self._reachable, by = not trouble, time.monotonic() + (1 + ENDING_SHARE) * self._lease_s
        for device in devices:
            device.trouble = trouble or device.trouble * (device.actor is None)
            device.unreachable_by = min(device.unreachable_by, by) if trouble else math.inf
        return self._reachable

    def _update_machine(self, machine: str, node: connection.Node, devices: list[RemoteDevice]) -> None:
        """Give a live machine's devices their actors, or mark a dead machine's devices as gone."""
        now = time.monotonic()
        if node.get("Alive"):
            if machine not in self._actor_pools:
                gpus = int(node["Resources"].get("GPU", 0))
                self._actor_pools[machine] = ActorPool(self._key, machine, gpus, self._lease_s)
            self._actor_pools[machine].staff(devices, now)
            return
        # A keeper ends its job when the raylet exits, or else when the lease runs out.
        ended_by = now + (ENDING_SHARE + (not connection.was_stopped(node))) * self._lease_s
        for device in devices:
            device.gone, device.actor, device.ended_by = True, None, min(device.ended_by, ended_by)

    def _find_joined(self) -> list[DeviceInfo]:
        """Check on the known machines, and return the devices of any that have joined."""
        if not self._attach():
            return []
        like, now, found = self.like, time.monotonic(), []
        known = {device.info.machine for device in list(self.devices.values())}
        for machine in [m for m in self._machines if m not in known and self._surveyed.get(m, 0.0) < now]:
            self._surveyed[machine] = now + SURVEY_AGAIN_S
            with suppress(TensorShareError):  # The machine may still be setting up.
                found += survey.of_machines([machine], like.cluster, like.shared, like.mps)
        alike = [info for info in found if (info.core is None) == (like.core is None)]
        return [replace(info, beside_others=like.beside_others) for info in alike]

    def _checkpoints(self, job: int) -> str:
        shared = self.like.shared
        return shared and str(Path(shared, f"tensorshare-{self._key}", self._identity(job)))

    def _launch(self, task: Task, infos: tuple[DeviceInfo, ...]) -> Future[None]:
        if task.id not in self._launches:
            self._launches[task.id] = self._starters.submit(
                self._start, task.id, infos, self._checkpoints(task.id)
            )
        return self._launches[task.id]

    def _start(self, job: int, infos: tuple[DeviceInfo, ...], checkpoints: str) -> None:
        folder, machines = JobFolder.of(self._lab, job), {info.machine for info in infos}
        launch, actors = folder.read_launch(), [self.devices[info.address].actor for info in infos]
        assert launch.portable is not None
        if copy := launch.portable["copy"]:
            with self._shipping:
                if lacking := [machine for machine in machines if (copy, machine) not in self._shipped]:
                    shipping.ship(self.like.cluster, launch.cwd, self._key, copy, lacking)
                    self._shipped |= {(copy, machine) for machine in lacking}
        meeting = {}
        if len(machines) > 1:
            place = {
                "ADDR": self._machines[infos[0].machine],
                "PORT": connection.answer(actors[0].port.remote()),
            }
            meeting = {f"{pet}MASTER_{name}": str(place[name]) for name in place for pet in ("", "PET_")}
        folder.exit.unlink(missing_ok=True)  # A new supervisor must not take the job for still suspended.
        folder.device.write_text(" ".join(info.address for info in infos))
        for actor, assignment in zip(actors, assign_ranks(infos), strict=True):
            connection.answer(actor.start.remote(job, assignment, launch, checkpoints, meeting), None)

    def close(self) -> None:
        """Give the devices back to Ray by ending their actors. Call this once the queue is empty."""
        self._watcher.shutdown()
        self._starters.shutdown()
        if not self._reachable:
            return
        for pool in self._actor_pools.values():
            pool.dismiss_unmatched()
        for actor in [device.actor for device in self.devices.values() if device.actor]:
            with suppress(DeviceError):
                connection.answer(actor.clear.remote(), 2.0)
            connection.library().kill(actor)
