"""Starts jobs on a cluster's machines, in threads, since copying a job's folder there can take minutes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tensorshare.core.device import assign_ranks
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.cluster import connection, shipping
from tensorshare.runtime.keeper.folder import JobFolder


class Starter:
    """Sends each job's folder and launch to its machines.

    Args:
        key: The name of the lab on the cluster.
        identity: Returns, for a job's id, a key that all attempts of that job have in common.
        actor_of: Returns the actor of the device that has an address.
    """

    def __init__(
        self, lab: Path, key: str, identity: Callable[[int], str], actor_of: Callable[[str], Any]
    ) -> None:
        self._lab, self._key, self._identity, self._actor_of = lab, key, identity, actor_of
        self._threads, self._shipping = ThreadPoolExecutor(8), threading.Lock()
        self._begun: dict[int, Future[None]] = {}  # By job, these are the starts begun in this tick.
        self._shipped: set[tuple[str, str]] = set()

    def checkpoints(self, job: int, info: DeviceInfo) -> str:
        """Return the shared folder in which a job on this device keeps its checkpoints, or "" if none."""
        return info.shared and str(Path(info.shared, f"tensorshare-{self._key}", self._identity(job)))

    def begin_tick(self) -> None:
        """Forget the last tick's starts, so that a job that has been suspended since can start again."""
        self._begun = {}

    def start(self, job: int, infos: tuple[DeviceInfo, ...]) -> Future[None]:
        """Begin to start a job on all of its devices. Each of them asks for that, in the same tick."""
        if job not in self._begun:
            self._begun[job] = self._threads.submit(self._start, job, infos, self.checkpoints(job, infos[0]))
        return self._begun[job]

    def _start(self, job: int, infos: tuple[DeviceInfo, ...], checkpoints: str) -> None:
        folder, machines = JobFolder.of(self._lab, job), {info.machine for info in infos}
        launch, actors = folder.read_launch(), [self._actor_of(info.address) for info in infos]
        assert launch.portable is not None
        if copy := launch.portable["copy"]:
            with self._shipping:
                if lacking := [machine for machine in machines if (copy, machine) not in self._shipped]:
                    shipping.ship(infos[0].cluster, launch.cwd, launch.snapshot, self._key, copy, lacking)
                    self._shipped |= {(copy, machine) for machine in lacking}
        meeting = connection.answer(actors[0].meeting_place.remote()) if len(machines) > 1 else {}
        folder.exit.unlink(missing_ok=True)  # A new supervisor must not take the job for still suspended.
        folder.device.write_text(" ".join(info.address for info in infos))
        for actor, assignment in zip(actors, assign_ranks(infos), strict=True):
            connection.answer(actor.start.remote(job, assignment, launch, checkpoints, meeting), None)

    def close(self) -> None:
        """Wait for the starts that are under way."""
        self._threads.shutdown()
