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
from tensorshare.runtime.cluster import connection, environment
from tensorshare.runtime.cluster.lease import Renewer
from tensorshare.runtime.cluster.places import as_local, node_folder
from tensorshare.runtime.cluster.portable import unpacked
from tensorshare.runtime.control import is_held
from tensorshare.runtime.hardware.binding import free_port
from tensorshare.runtime.hardware.cards import visible_gpus
from tensorshare.runtime.hardware.discovery import open_device
from tensorshare.runtime.keeper.folder import JobFolder, Launch, Stop
from tensorshare.runtime.keeper.secrets import secrets_in

LOG_BYTES = 2**20  # One reply carries at most this much of each job's log.
_UNCONFIRMED = "its machine cannot reach the head of the cluster"


class DesiredState(NamedTuple):
    """All that the supervisor wants of a job. It is sent whole each time, so no request can get lost.

    Attributes:
        started: True once the call that starts the job has ended, whether or not it succeeded.
        from_step: The number of steps up to which each rank of a paused job goes on.
        leaves: How many times the job has been asked to suspend.
        log_at: How many bytes of the job's log the supervisor has.
    """

    assignment: RankAssignment | None = None
    started: bool = False
    paused: bool = False
    from_step: int = 0
    stop: Stop = Stop.NO
    leaves: int = 0
    log_at: int = 0


class Reply(NamedTuple):
    """An actor's answer to a poll.

    Attributes:
        at: When the reply was made. Like the sample's times, it is on the clock of the actor's machine.
        logs: By job, the part of its log that follows what the supervisor has.
    """

    at: float
    sample: DeviceSample
    logs: dict[int, bytes]


class DeviceActor:
    """The Ray actor that runs jobs on one device, on the supervisor's behalf.

    It drives the one of `candidates` that Ray has reserved for it, or none if Ray chose another GPU. With no
    `lease_s` it serves a single `visit`, and so reserves nothing and renews no lease. It refuses to start if
    its machine has another `protocol` than the supervisor.
    """

    def __init__(
        self, protocol: int, candidates: Sequence[DeviceInfo], key: str, lease_s: float | None
    ) -> None:
        connection.check_protocol(protocol)
        self._info = _reserved(candidates) if lease_s and candidates[0].core is None else candidates[0]
        environment.restore()
        if self._info is None:
            return
        self._folder = node_folder(key, self._info.machine)
        self._device = open_device(as_local(self._info), self._folder)
        self._device.raylet = os.getppid()
        self._renewer = Renewer(self._info.machine, lease_s) if lease_s else None
        if lease_s:
            self._device.take_turns_with_other_labs()
        self._applied: dict[int, DesiredState] = {}
        self._secrets: dict[int, list[bytes]] = {}

    def address(self) -> str | None:
        """Return the address of the device that this actor drives, or None if it drives none."""
        return self._info.address if self._info else None

    def meeting_place(self) -> dict[str, str]:
        """Return the environment variables that have a job's ranks meet at a free port of this machine."""
        place = {"ADDR": connection.library().util.get_node_ip_address(), "PORT": str(free_port())}
        return {f"{pet}MASTER_{name}": value for name, value in place.items() for pet in ("", "PET_")}

    def start(
        self,
        job: int,
        assignment: RankAssignment | None,
        launch: Launch,
        checkpoints: str,
        meeting: Mapping[str, str],
    ) -> None:
        """Start a job from its portable launch, or only watch it if another device of this machine leads.

        Args:
            checkpoints: The job's folder of checkpoints on the shared file system, or "" if there is none.
            meeting: The environment variables that tell the ranks where rank 0 is.
        """
        folder = JobFolder.of(self._folder, job)
        if assignment is None or assignment.leads:
            products = (launch.portable or {}).get("products") or self._folder / "kept"
            launch = unpacked(launch, self._folder, meeting)
            try:
                folder.path.mkdir(parents=True, exist_ok=True)
                folder.keep_products_in(Path(products))
                folder.out.mkdir(exist_ok=True)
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
        self._applied[job] = DesiredState()

    def _lease(self, job: int) -> None:
        if self._renewer:
            self._renewer.add(job, JobFolder.of(self._folder, job))

    def steer(self, desired_states: Mapping[int, DesiredState]) -> None:
        """Pause, suspend or stop each job whose desired state has changed since it was last applied."""
        device, now = self._device, time.monotonic()
        for job, applied in self._applied.items():
            # A job that the supervisor no longer lists has been given up for lost, so it must stop.
            desired = desired_states.get(job, applied._replace(stop=Stop.NOW))
            if desired.from_step != applied.from_step:
                device.hold_from(job, desired.from_step, now)
            if desired.stop != applied.stop:
                device.stop(job, now, abruptly=desired.stop == Stop.NOW)
            elif desired.leaves > applied.leaves:
                device.suspend(job, now)
            elif desired.paused != applied.paused and not desired.stop:
                device.set_paused(job, desired.paused, now)
            self._applied[job] = desired

    def poll(
        self, info: DeviceInfo, desired_states: Mapping[int, DesiredState], detailed: Collection[int]
    ) -> Reply:
        """Apply the desired states, and return a sample of the device with what its jobs have logged.

        A job that an earlier actor started is adopted first, or reported as lost if it has vanished.
        """
        self._device.info, jobs = as_local(info), {}
        for job, desired in desired_states.items():
            if desired.started and job not in self._applied:  # An earlier actor started this job.
                if self._device.condition_of(job) in ("traceable", "suspended"):
                    self._device.adopt(job, None, _local(desired.assignment))
                    self._applied[job] = DesiredState()
                    with suppress(OSError):  # Then the lease lapses, and the job is interrupted.
                        self._lease(job)
                else:
                    jobs[job] = JobSample(exit=Exit(time.monotonic(), None, "has vanished", lost=True))
        self.steer(desired_states)
        sample = self._device.poll(time.monotonic(), detailed)
        if os.getppid() != self._device.raylet:
            # The jobs have ended because Ray has stopped, so their exits must not be reported.
            raise DeviceError("Ray has stopped on this machine")
        jobs |= sample.jobs
        logs = {}
        for job, found in sample.jobs.items():
            desired = desired_states.get(job, DesiredState())
            if job in desired_states and (desired.assignment is None or desired.assignment.leads):
                logs[job] = self._log(job, desired.log_at, ended=found.exit is not None)
            if found.exit:
                del self._applied[job]
                if self._renewer:
                    self._renewer.remove(job)
                self._secrets.pop(job, None)
                JobFolder.of(self._folder, job).discard_launch()
                # Keep the exit back, so that the next poll adopts the job again for the rest of its log.
                if len(logs.get(job, b"")) == LOG_BYTES:
                    jobs[job] = found._replace(exit=None)
        if self._renewer and not self._renewer.is_fresh:
            sample = sample._replace(hold=_UNCONFIRMED)
        return Reply(time.monotonic(), sample._replace(jobs=jobs), logs)

    def _log(self, job: int, at: int, ended: bool) -> bytes:
        """Read a job's log from byte `at` on, with its secrets masked.

        While the job runs, only whole lines are returned, so that no secret is cut in two. The job's keeper
        masks the rest.
        """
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
        """Delete the lab's job folders here, once the queue is empty and the supervisor has all they held."""
        shutil.rmtree(self._folder / "jobs", ignore_errors=True)


def visit(protocol: int, info: DeviceInfo, key: str, desired_states: Mapping[int, DesiredState]) -> Reply:
    """Poll the jobs of a device that has no actor. This task can stop them, but not pause them."""
    stops = {
        job: DesiredState(desired.assignment, desired.started, stop=desired.stop, log_at=desired.log_at)
        for job, desired in desired_states.items()
    }
    return DeviceActor(protocol, [info], key, None).poll(info, stops, ())


def has_keepers(key: str, machine: str) -> bool:
    """Tell whether any of a lab's keepers is alive. This runs as a task on their machine."""
    return any(is_held(JobFolder(path).lock) for path in node_folder(key, machine).glob("jobs/*"))


def _reserved(candidates: Sequence[DeviceInfo]) -> DeviceInfo | None:
    """Ray names the actor's GPU by an entry of the raylet's CUDA_VISIBLE_DEVICES, or else by an index."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, connection.library().get_gpu_ids()))
    given = {card.address for card in visible_gpus()}
    return next((info for info in candidates if info.local_address in given), None)


def _local(assignment: RankAssignment | None) -> RankAssignment | None:
    return assignment and RankAssignment(tuple(map(as_local, assignment.devices)), assignment.rank)
