"""Finds or starts the actors of one machine, and matches each to the device that it drives.

Ray lets nobody ask for a particular GPU. So an actor asks for any one, and drives the one that it is given.
"""

import fnmatch
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.cluster import connection
from tensorshare.runtime.cluster.actor import DeviceActor, has_keepers
from tensorshare.runtime.cluster.remote import RemoteDevice
from tensorshare.runtime.protocol import PROTOCOL

# A spare holds a GPU that the lab does not use, so that Ray must give the next actor another one.
KEEP_SPARES_S, ASK_AGAIN_S = 60.0, 300.0
UNRESERVED = "Ray has not given us this GPU yet: another Ray job may be holding it"
OUTDATED = "jobs that another version of tensorshare started still run on its machine, and must end first"


class ActorPool:
    """The actors of one machine.

    Actors outlive their supervisor, and the next one finds them by name. A GPU's actor is named after a
    numbered slot, since its GPU is not known until it has started.
    """

    def __init__(self, key: str, machine: str, gpus: int, lease_s: float) -> None:
        self._key, self._machine, self._slots, self._lease_s = key, machine, range(gpus), lease_s
        self._prefix, self._taken_over = f"{key}-protocol{PROTOCOL}-", False
        self._actors: dict[int, Any] = {}
        self._asked: dict[int, Any] = {}  # By slot, the call that will say which device its actor drives.
        self._driving: dict[int, RemoteDevice] = {}
        self._spares: set[int] = set()
        self._trouble = UNRESERVED  # This says why a GPU has no actor.
        self._spare_since, self._ask_at = math.inf, 0.0

    def take_over(self) -> bool:
        """End the machine's actors of any other protocol, and tell whether it is free of them.

        They are left alone for as long as any of their jobs runs, since they renew its lease.
        """
        if not self._taken_over:
            ray, key, machine = connection.library(), self._key, self._machine
            names = fnmatch.filter(ray.util.list_named_actors(), f"{key}-*@{machine}")
            others = [name for name in names if not name.startswith(self._prefix)]
            if others and connection.answer(connection.call_on(machine, has_keepers, key, machine)):
                return False
            for actor in filter(None, map(_find, others)):
                ray.kill(actor)
            self._taken_over = True
        return True

    def staff(self, devices: Sequence[RemoteDevice], now: float) -> None:
        """Give each of the machine's devices an actor, as far as Ray allows for now."""
        for core in [device for device in devices if device.actor is None and device.info.core is not None]:
            core.actor = self._start(self._prefix + core.info.address, [core], gpus=0)
        gpus, self._trouble = [device for device in devices if device.info.core is None], UNRESERVED
        for slot in [slot for slot, device in self._driving.items() if device.actor is None]:
            del self._driving[slot], self._actors[slot]  # If it is still alive, it is found again.
        if any(device.actor is None for device in gpus):
            self._ask_for(gpus, now)
            self._match(gpus, now)
        lacking = [device for device in gpus if device.actor is None]
        for device in lacking:
            device.trouble = self._trouble
        if not lacking or now > self._spare_since + KEEP_SPARES_S:
            self._ask_at = now + ASK_AGAIN_S if lacking else 0.0
            self.dismiss_unmatched()

    def _ask_for(self, gpus: Sequence[RemoteDevice], now: float) -> None:
        for slot in self._slots:
            if slot not in self._actors:
                self._enrol(slot, _find(self._name(slot)))
        wanted = sum(device.actor is None for device in gpus) - len(self._asked)
        free = [slot for slot in self._slots if slot not in self._actors]
        for slot in free[: max(0, wanted)] if now >= self._ask_at else ():
            self._enrol(slot, self._start(self._name(slot), gpus, gpus=1))

    def _enrol(self, slot: int, actor: Any) -> None:
        if actor is not None:
            self._actors[slot], self._asked[slot] = actor, actor.address.remote()

    def _match(self, gpus: Sequence[RemoteDevice], now: float) -> None:
        calls = list(self._asked.values())
        ready = connection.library().wait(calls, num_returns=len(calls), timeout=0.5)[0] if calls else ()
        for slot in [slot for slot, call in self._asked.items() if call in ready]:
            try:
                address = connection.answer(self._asked.pop(slot))
            except DeviceError as error:
                del self._actors[slot]
                self._trouble = str(error)
                continue
            if device := next((d for d in gpus if d.info.address == address and d.actor is None), None):
                self._driving[slot], device.actor = device, self._actors[slot]
            else:
                self._spares.add(slot)
                self._spare_since = min(self._spare_since, now)

    def dismiss_unmatched(self) -> None:
        """End the spares, and the actors that still wait for a GPU and would take the next free one."""
        for slot in [*self._asked, *self._spares]:
            connection.library().kill(self._actors.pop(slot))
        self._asked, self._spares, self._spare_since = {}, set(), math.inf

    def _name(self, slot: int) -> str:
        return f"{self._prefix}gpu{slot}@{self._machine}"

    def _start(self, name: str, candidates: Sequence[RemoteDevice], gpus: int) -> Any:
        options = {"name": name, "lifetime": "detached", "get_if_exists": True, "num_gpus": gpus}
        actor_class = (
            connection.library().remote(DeviceActor).options(**options, **connection.placed_on(self._machine))
        )
        with suppress(ValueError):  # The last actor of that name is just dying.
            infos = [device.info for device in candidates]
            return actor_class.remote(PROTOCOL, infos, self._key, self._lease_s)
        return None


def _find(name: str) -> Any:
    with suppress(ValueError):
        return connection.library().get_actor(name)
    return None
