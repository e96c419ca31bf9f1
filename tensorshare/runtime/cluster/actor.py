"""The actor that wraps one device, on its own machine."""

import os
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorshare.core.device import DeviceSample, Exit, JobSample, RankAssignment
from tensorshare.core.errors import DeviceError
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.core.released import pickled_as
from tensorshare.runtime.cluster import connection, environment
from tensorshare.runtime.cluster.lease import Renewer
from tensorshare.runtime.cluster.places import as_local, node_folder
from tensorshare.runtime.cluster.portable import unpacked
from tensorshare.runtime.devices.cards import visible_gpus
from tensorshare.runtime.devices.discovery import open_device
from tensorshare.runtime.devices.folder import JobFolder, Launch, Stop
from tensorshare.runtime.devices.local import free_port
from tensorshare.runtime.devices.process import JobCondition, condition_of
from tensorshare.runtime.devices.secrets import secrets_in

LOG_BYTES = 2**20  # of one job, in one reply
_UNCONFIRMED = "its machine cannot reach the head of the cluster"


@pickled_as("tensorshare.cluster.station", "Wish")
class DesiredState(NamedTuple):
    """All that the supervisor wants of a job. It is sent whole each time, so no order can get lost."""

    assignment: RankAssignment | None = None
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


class DeviceActor:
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
        self._granted: dict[int, DesiredState] = {}
        self._secrets: dict[int, list[bytes]] = {}

    def address(self) -> str | None:
        return self._info.address if self._info else None

    def port(self) -> int:
        return free_port()

    def fate(self, job: int) -> JobCondition:
        return self._device.condition_of(job)

    def start(
        self,
        job: int,
        assignment: RankAssignment | None,
        launch: Launch,
        checkpoints: str,
        meeting: Mapping[str, str],
    ) -> None:
        folder = JobFolder.of(self._folder, job)
        if assignment is None or assignment.leads:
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
        self._device.start(Task(job, "", "", 1.0, None, (), ""), time.monotonic(), _local(assignment))
        self._granted[job] = DesiredState()

    def _lease(self, job: int) -> None:
        if self._renewer:
            self._renewer.add(job, JobFolder.of(self._folder, job))

    def steer(self, desired_states: Mapping[int, DesiredState]) -> None:
        device, now = self._device, time.monotonic()
        for job, had in self._granted.items():
            desired = desired_states.get(job, had._replace(stop=Stop.NOW))  # or it has been given up for lost
            if desired.from_step != had.from_step:
                device.hold_from(job, desired.from_step, now)
            if desired.stop != had.stop:
                device.stop(job, now, abruptly=desired.stop == Stop.NOW)
            elif desired.leaves > had.leaves:
                device.suspend(job, now)
            elif desired.paused != had.paused and not desired.stop:
                device.set_paused(job, desired.paused, now)
            self._granted[job] = desired

    def poll(
        self, info: DeviceInfo, desired_states: Mapping[int, DesiredState], detailed: Collection[int]
    ) -> Reply:
        self._device.info, jobs = as_local(info), {}
        for job, desired in desired_states.items():
            if desired.started and job not in self._granted:  # under an earlier actor
                if self.fate(job) in ("traceable", "suspended"):
                    self._device.adopt(job, None, _local(desired.assignment))
                    self._granted[job] = DesiredState()
                    with suppress(OSError):  # Then the lease lapses, and the job is queued again.
                        self._lease(job)
                else:
                    jobs[job] = JobSample(exit=Exit(time.monotonic(), None, "has vanished", lost=True))
        self.steer(desired_states)
        sample = self._device.poll(time.monotonic(), detailed)
        if os.getppid() != self._device.lifeline:
            raise DeviceError("Ray has stopped on this machine")  # which is what has ended its jobs
        jobs |= sample.jobs
        logs = {}
        for job, found in sample.jobs.items():
            desired = desired_states.get(job, DesiredState())
            if job in desired_states and (desired.assignment is None or desired.assignment.leads):
                logs[job] = self._log(job, desired.log_at, ended=found.exit is not None)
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


def visit(info: DeviceInfo, key: str, desired_states: Mapping[int, DesiredState]) -> Reply:
    """Poll the jobs of a device that has no actor. This task can stop them, but not pause them."""
    stops = {
        job: DesiredState(w.assignment, w.started, stop=w.stop, log_at=w.log_at)
        for job, w in desired_states.items()
    }
    return DeviceActor([info], key, None).poll(info, stops, ())


def fate_here(key: str, machine: str, job: int) -> JobCondition:
    return condition_of(JobFolder.of(node_folder(key, machine), job))


def _reserved(candidates: Sequence[DeviceInfo]) -> DeviceInfo | None:
    """Ray names the actor's GPU by an entry of the raylet's CUDA_VISIBLE_DEVICES, or else by an index."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, connection.library().get_gpu_ids()))
    given = {card.address for card in visible_gpus()}
    return next((info for info in candidates if info.local_address in given), None)


def _local(assignment: RankAssignment | None) -> RankAssignment | None:
    return assignment and RankAssignment(tuple(map(as_local, assignment.addresses)), assignment.rank)
