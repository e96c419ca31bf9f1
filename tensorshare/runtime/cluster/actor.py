"""The actor that wraps one device, on its own machine."""

import os
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorshare.core.errors import DeviceError
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.core.scheduling import DeviceSample, Exit, JobSample, Seat
from tensorshare.runtime.cluster import connection, environment
from tensorshare.runtime.cluster.lease import Renewer
from tensorshare.runtime.cluster.places import as_local, node_folder
from tensorshare.runtime.cluster.portable import unpacked
from tensorshare.runtime.devices.cards import visible_gpus
from tensorshare.runtime.devices.discovery import open_device
from tensorshare.runtime.devices.folder import JobFolder, Launch, Stop
from tensorshare.runtime.devices.local import free_port
from tensorshare.runtime.devices.process import Fate, fate
from tensorshare.runtime.devices.secrets import secrets_in

LOG_BYTES = 2**20  # of one job, in one reply
_UNCONFIRMED = "its machine cannot reach the head of the cluster"


class Wish(NamedTuple):
    """All that the supervisor wants of a job. It is sent whole each time, so no order can get lost."""

    seat: Seat | None = None
    started: bool = False
    paused: bool = False
    from_step: int = 0
    stop: Stop = Stop.NO
    leaves: int = 0  # how often it has been asked to
    log_at: int = 0  # how much of its log the supervisor has


class Reply(NamedTuple):
    at: float  # on this machine's clock, as are the sample's times
    sample: DeviceSample
    logs: dict[int, bytes]


class Station:
    """Drives the one of `candidates` that Ray has reserved for this actor, or none if Ray chose another GPU.

    With no `lease_s` it is a visitor, which reserves nothing and renews no lease.

    No method may be removed or renamed. Ray makes the handle to an earlier release's actor from this class.
    """

    def __init__(self, candidates: Sequence[DeviceInfo], key: str, lease_s: float | None) -> None:
        self._info = _reserved(candidates) if lease_s and candidates[0].core is None else candidates[0]
        environment.restore()
        if self._info is None:
            return
        self._folder = node_folder(key, self._info.machine)
        self._device = open_device(as_local(self._info), self._folder)
        self._device.lifeline = os.getppid()
        self._renewer = Renewer(self._info.machine, lease_s) if lease_s else None
        if lease_s:
            self._device.take_turns_with_other_labs()
        self._granted: dict[int, Wish] = {}
        self._secrets: dict[int, list[bytes]] = {}

    def address(self) -> str | None:
        return self._info.address if self._info else None

    def port(self) -> int:
        return free_port()

    def fate(self, job: int) -> Fate:
        return self._device.fate(job)

    def start(
        self, job: int, seat: Seat | None, launch: Launch, checkpoints: str, meeting: Mapping[str, str]
    ) -> None:
        folder = JobFolder.of(self._folder, job)
        if seat is None or seat.leads:
            launch = unpacked(launch, self._folder, meeting)
            try:
                folder.path.mkdir(parents=True, exist_ok=True)
                folder.write_launch(launch)
                self._lease(job)
                if checkpoints and not folder.checkpoints.is_symlink():
                    folder.checkpoints.symlink_to(checkpoints)
                for path in (Path(checkpoints).parent, Path(checkpoints)) if checkpoints else ():
                    path.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                raise DeviceError(str(error)) from error
            self._secrets[job] = secrets_in(launch.env)
        self._device.start(Task(job, "", "", 1.0, None, (), ""), time.monotonic(), _local(seat))
        self._granted[job] = Wish()

    def _lease(self, job: int) -> None:
        if self._renewer:
            self._renewer.add(job, JobFolder.of(self._folder, job))

    def steer(self, wishes: Mapping[int, Wish]) -> None:
        device, now = self._device, time.monotonic()
        for job, had in self._granted.items():
            wish = wishes.get(job, had._replace(stop=Stop.NOW))  # or it has been given up for lost
            if wish.from_step != had.from_step:
                device.hold_from(job, wish.from_step, now)
            if wish.stop != had.stop:
                device.stop(job, now, abruptly=wish.stop == Stop.NOW)
            elif wish.leaves > had.leaves:
                device.suspend(job, now)
            elif wish.paused != had.paused and not wish.stop:
                device.set_paused(job, wish.paused, now)
            self._granted[job] = wish

    def poll(self, info: DeviceInfo, wishes: Mapping[int, Wish], detailed: Collection[int]) -> Reply:
        self._device.info, jobs = as_local(info), {}
        for job, wish in wishes.items():
            if wish.started and job not in self._granted:  # under an earlier actor
                if self.fate(job) in ("traceable", "suspended"):
                    self._device.adopt(job, None, _local(wish.seat))
                    self._granted[job] = Wish()
                    with suppress(OSError):  # Then the lease lapses, and the job is queued again.
                        self._lease(job)
                else:
                    jobs[job] = JobSample(exit=Exit(time.monotonic(), None, "has vanished", lost=True))
        self.steer(wishes)
        sample = self._device.poll(time.monotonic(), detailed)
        if os.getppid() != self._device.lifeline:
            raise DeviceError("Ray has stopped on this machine")  # which is what has ended its jobs
        jobs |= sample.jobs
        logs = {}
        for job, found in sample.jobs.items():
            wish = wishes.get(job, Wish())
            if job in wishes and (wish.seat is None or wish.seat.leads):
                logs[job] = self._log(job, wish.log_at, ended=found.exit is not None)
            if found.exit:
                del self._granted[job]
                if self._renewer:
                    self._renewer.remove(job)
                self._secrets.pop(job, None)
                JobFolder.of(self._folder, job).discard_launch()
                if len(logs.get(job, b"")) == LOG_BYTES:  # it is adopted again, for the rest
                    jobs[job] = found._replace(exit=None)
        if self._renewer and not self._renewer.is_fresh:
            sample = sample._replace(hold=_UNCONFIRMED)
        return Reply(time.monotonic(), sample._replace(jobs=jobs), logs)

    def _log(self, job: int, at: int, ended: bool) -> bytes:
        """In whole lines while the job runs, so that no secret is cut in two. Its keeper masks the rest."""
        try:
            with JobFolder.of(self._folder, job).log.open("rb") as log:
                log.seek(at)
                text = log.read(LOG_BYTES)
        except FileNotFoundError:
            return b""
        for secret in self._secrets.get(job, ()):
            text = text.replace(secret, b"*" * len(secret))
        lines = text[: 1 + max(text.rfind(b"\n"), text.rfind(b"\r"))]
        return text if ended or (len(text) == LOG_BYTES and not lines) else lines

    def clear(self) -> None:
        """The queue is empty, and the supervisor has all that these folders held."""
        shutil.rmtree(self._folder / "jobs", ignore_errors=True)


def visit(info: DeviceInfo, key: str, wishes: Mapping[int, Wish]) -> Reply:
    """Poll the jobs of a device that has no actor. This task can stop them, but not pause them."""
    stops = {job: Wish(w.seat, w.started, stop=w.stop, log_at=w.log_at) for job, w in wishes.items()}
    return Station([info], key, None).poll(info, stops, ())


def fate_here(key: str, machine: str, job: int) -> Fate:
    return fate(JobFolder.of(node_folder(key, machine), job))


def _reserved(candidates: Sequence[DeviceInfo]) -> DeviceInfo | None:
    """Ray names the actor's GPU by an entry of the raylet's CUDA_VISIBLE_DEVICES, or else by an index."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, connection.library().get_gpu_ids()))
    given = {card.address for card in visible_gpus()}
    return next((info for info in candidates if info.local_address in given), None)


def _local(seat: Seat | None) -> Seat | None:
    return seat and Seat(tuple(map(as_local, seat.room)), seat.rank)
