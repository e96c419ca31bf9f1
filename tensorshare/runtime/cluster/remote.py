"""A device on another machine, as the engine sees it. No call here waits for that machine."""

import math
import shutil
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tensorshare.core.device import DeviceSample, Exit, JobSample, RankAssignment
from tensorshare.core.objective import Objective
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime import protocol
from tensorshare.runtime.cluster.actor import DesiredState, Reply
from tensorshare.runtime.cluster.starter import Starter
from tensorshare.runtime.keeper.folder import MAY_HAVE_FINISHED, JobFolder, Stop
from tensorshare.runtime.keeper.process import JobCondition
from tensorshare.runtime.keeper.secrets import scrub, secrets_in

SILENT_S = 5.0  # No job starts on a device that has not answered for this long.
DRIFT = 1e-4  # One machine's clock drifts from another's by at most this many seconds per second.
_GONE = "its machine has left the cluster"


@dataclass
class _Job:
    """What the supervisor wants of a job on a remote device, and what it last heard of the job.

    Attributes:
        starting: The call that starts the job, or None if the job was adopted.
        answered: True once the machine has reported on the job.
        times: For each step time in the latest sample, the same moment on the supervisor's clock.
    """

    desired: DesiredState
    starting: "Future[None] | None" = None
    sample: JobSample = field(default_factory=JobSample)
    answered: bool = False
    times: dict[float, float] = field(default_factory=dict)


class RemoteDevice:
    """A cluster's device, which sends desired states to its actor and reports the actor's latest reply.

    Attributes:
        actor: The handle to the device's `DeviceActor`, or None while it has none.
        asked: The poll that is under way, if any.
        trouble: Why the device has no actor.
        reachable: Whether its machine can be asked anything, as far as the latest look at the cluster tells.
        gone: True once its machine has left for good.
        ended_by: When its jobs are sure to have ended, if its machine is gone or the head is down.
        unreachable_by: When a cancel stops waiting for an answer, while it cannot be reached.
        recorded: Whether the store knows of the device. Until then, a new supervisor would miss a job on it.
    """

    def __init__(self, info: DeviceInfo, lab: Path, starter: Starter) -> None:
        self.info, self._lab, self._starter = info, lab, starter
        self.actor: Any = None
        self.asked: Any = None
        self.trouble, self.reachable, self.gone, self.recorded = "", False, False, True
        self.ended_by = self.unreachable_by = math.inf
        self._jobs: dict[int, _Job] = {}
        self._detailed: list[int] = []
        self._sample = DeviceSample(None, {})
        self._heard_at, self._offset_s = -math.inf, math.inf
        self._told_mps = info.mps  # The actor starts jobs under MPS or not, as its latest poll has said.

    @property
    def has_jobs(self) -> bool:
        """Whether the device has a job whose exit has not been reported to the engine."""
        return bool(self._jobs)

    def start(self, task: Task, now: float, assignment: RankAssignment | None = None) -> None:
        """Begin to start a job in the background. If that fails, a later poll reports it as an exit."""
        self.adopt(task.id, None, assignment)
        job = self._jobs[task.id]
        job.desired = job.desired._replace(started=False)
        job.starting = self._starter.start(task.id, assignment.devices if assignment else (self.info,))

    def adopt(
        self, job: int, objective: Objective | None = None, assignment: RankAssignment | None = None
    ) -> None:
        """Follow a job that has been started, and fetch its log from where the lab's copy ends."""
        offset_file = self._log_offset_file(job)
        log_at = int(offset_file.read_text() or 0) if offset_file.exists() else 0
        self._jobs[job] = _Job(DesiredState(assignment, started=True, log_at=log_at))

    def condition_of(self, job: int) -> JobCondition:
        """Return the condition of a job that an earlier supervisor set out to start, by the lab's files.

        The job keeps its place until its machine says that it has ended or vanished, or its lease runs out.
        """
        end = JobFolder.of(self._lab, job).read_exit()
        return "suspended" if end and end.suspended else "traceable"

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """Ask the actor to pause a job, or to let it go on."""
        self._set_desired(job, paused=paused)

    def hold_from(self, job: int, step: int, now: float) -> None:
        """Let each rank of a paused job go on until it has taken so many steps."""
        self._set_desired(job, from_step=step)

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """Ask the actor to stop a job. `abruptly` gives the job no chance to save anything."""
        self._set_desired(job, stop=Stop.NOW if abruptly else Stop.GENTLY)

    def suspend(self, job: int, now: float) -> None:
        """Ask the actor to suspend a job, which also lifts any pause."""
        self._set_desired(job, paused=False, leaves=self._jobs[job].desired.leaves + 1)

    def _set_desired(self, job: int, **changes: Any) -> None:
        before = self._jobs[job].desired
        self._jobs[job].desired = before._replace(**changes)
        if self.actor and self._jobs[job].desired != before:
            self.actor.steer.remote({number: each.desired for number, each in self._jobs.items()})

    def desired_states(self) -> dict[int, DesiredState]:
        """Return each job's desired state, by id.

        A job whose start failed counts as started too. Its keeper may be running, so the machine must be
        asked about it.
        """
        for job in self._jobs.values():
            if job.starting and job.starting.done():
                job.desired = job.desired._replace(started=True)
        return {number: job.desired for number, job in self._jobs.items()}

    def ask(self) -> None:
        """Send the actor a poll without waiting, unless one is already under way."""
        if self.actor and self.asked is None:
            self.asked = self.actor.poll.remote(self.info, self.desired_states(), self._detailed)
            self._told_mps = self.info.mps

    def receive(self, reply: Reply, now: float) -> None:
        """Take in a reply that arrived at `now`: keep its samples, and append its text to the jobs' logs."""
        # The quickest reply bounds the clocks' difference best, and puts nothing in the future.
        self._offset_s = min(now - reply.at, self._offset_s + DRIFT * (now - self._heard_at))
        self._sample, self._heard_at = reply.sample, now
        for number, job in self._jobs.items():
            if text := reply.logs.get(number):
                with suppress(OSError):  # If the disk is full, the same text is asked for again.
                    with JobFolder.of(self._lab, number).log.open("ab") as log:
                        log.write(text)
                    job.desired = job.desired._replace(log_at=job.desired.log_at + len(text))
                    self._log_offset_file(number).write_text(str(job.desired.log_at))
            if number in reply.sample.jobs:
                sample = self._on_our_clock(job, reply.sample.jobs[number])
                failure = (
                    job.starting and job.starting.done() and not job.answered and job.starting.exception()
                )
                if failure and sample.exit and (sample.exit.lost or sample.exit.suspended):
                    sample = JobSample(exit=Exit(now, None, f"could not start: {failure}"))
                job.sample, job.answered = sample, True

    def _log_offset_file(self, job: int) -> Path:
        """Return the file that says how many bytes of a job's log have come from this machine."""
        return JobFolder.of(self._lab, job).path / f"logged-{self.info.machine[:8]}"

    def _on_our_clock(self, job: _Job, sample: JobSample) -> JobSample:
        shift_s, usage, end = self._offset_s, sample.usage, sample.exit
        known = (at for at in (sample.first_step_at, sample.step_at) if at is not None)
        # A step keeps the time that it was first given, though the clocks' offset may have changed since.
        job.times = {at: job.times.get(at, at + shift_s) for at in known}
        return sample._replace(
            first_step_at=sample.first_step_at and job.times[sample.first_step_at],
            step_at=sample.step_at and job.times[sample.step_at],
            step_ends=[at + shift_s for at in sample.step_ends],
            usage=usage and replace(usage, since=usage.since + shift_s, until=usage.until + shift_s),
            exit=end and replace(end, at=end.at + shift_s),
        )

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Report on every job from the latest reply. A job is forgotten once its exit has been reported."""
        self._detailed, samples = list(detailed), {}
        for number, job in list(self._jobs.items()):
            if job.sample.exit:
                self._finish(number, job.desired, job.sample.exit)
            elif now >= self.ended_by or (job.desired.stop and now >= self.unreachable_by):
                job.sample = job.sample._replace(exit=self._unheard_end(number, now))
            samples[number] = job.sample
            # These readings are reported only once.
            job.sample = job.sample._replace(step_ends=(), usage=None, energy_j=None)
            if job.sample.exit:
                del self._jobs[number]
        return self._sample._replace(jobs=samples, hold=self._hold(now))

    def _unheard_end(self, job: int, now: float) -> Exit:
        """Return the exit of a job whose machine cannot say how it ended. A restartable one runs again."""
        error = "was interrupted: " + (_GONE if self.gone else "its machine lost touch with the cluster")
        with suppress(OSError):
            if JobFolder.of(self._lab, job).read_launch().keep:
                return Exit(now, None, error, lost=True)
        return Exit(now, None, f"{error}. {MAY_HAVE_FINISHED}", lost=True, may_have_finished=True)

    def _hold(self, now: float) -> str:
        """Return why the device takes no job for now, or ""."""
        if self.gone:
            return _GONE
        if protocol.installed() != protocol.PROTOCOL:
            return protocol.UPGRADED
        if not self.recorded:
            return "it has only just joined"
        if now > self._heard_at + SILENT_S or not self.actor or self._told_mps != self.info.mps:
            return self.trouble or "its machine has yet to answer"
        return self._sample.hold

    def _finish(self, job: int, desired: DesiredState, end: Exit) -> None:
        """Mask the secrets in an ended job's log, and record its exit in the lab's folder.

        A suspended job's launch counts one more restart. A job that is done has its checkpoints deleted.
        """
        folder = JobFolder.of(self._lab, job)
        with suppress(OSError):
            launch = folder.read_launch()
            if folder.log.exists():
                scrub(folder.log, secrets_in(launch.env))
            if desired.assignment and desired.assignment.rank:
                return
            folder.make_room_for_exit()
            folder.write_exit(end.at, end.code, end.error, end.suspended)
            if end.suspended and launch.portable:
                restarts = {"restarts": launch.portable["restarts"] + 1}
                folder.write_launch(launch.replace(portable=launch.portable | restarts))
            elif end.code == 0 and not desired.stop and self.info.shared:
                shutil.rmtree(self._starter.checkpoints(job, self.info), ignore_errors=True)
