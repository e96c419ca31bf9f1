"""The base class of the devices on this machine, whose jobs are local processes."""

import contextlib
import shutil
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tensorshare.core.device import DeviceSample, JobSample, RankAssignment, Usage
from tensorshare.core.errors import DeviceError
from tensorshare.core.latencies import Throttle
from tensorshare.core.objective import Objective
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo, Occupancy
from tensorshare.runtime.hardware.booking import Booking
from tensorshare.runtime.hardware.core_waits import BusyCores, CoreWaits
from tensorshare.runtime.hardware.host import MIB, Ours, host_cores, taken_by
from tensorshare.runtime.hardware.measurement_warnings import Doubts
from tensorshare.runtime.hardware.service_link import ServiceLink
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process import LEASE_S, JobCondition, JobProcess, condition_of
from tensorshare.runtime.keeper.process_tree import ProcessTree
from tensorshare.runtime.mps.attachment import Attachment

LEAST_DISK_MIB = 4
READ_EVERY_S = 2.0
READ_IN_DETAIL_EVERY_S = 0.2


@dataclass(frozen=True)
class HostUse:
    """What one job's processes took of the machine between two readings."""

    since: float
    until: float
    pids: frozenset[int]
    cores: float
    resident_mib: float | None
    reported_gpu_mib: Sequence[float]
    largest_mib: float | None = None  # This is the resident memory of the largest process.


class LocalDevice(ABC):
    """A device that starts, steers and polls jobs on this machine. A subclass supplies its figures.

    Attributes:
        lifeline: On a cluster, the id of the process without which no job may go on running.
    """

    def __init__(self, info: DeviceInfo, lab: Path) -> None:
        self.info, self._lab = info, lab
        self.lifeline: int | None = None
        self._jobs: dict[int, JobProcess] = {}
        # This holds when each job was last read, and its CPU seconds at that time.
        self._cpu: dict[int, tuple[float, float]] = {}
        self._core_waits: dict[int, CoreWaits] = {}
        self._busy_cores = BusyCores(host_cores() if info.core is None else [info.core])
        self._device_use: dict[int, float | None] = {}
        self._doubts: dict[int, Doubts] = {}
        self._attachments: dict[int, Attachment] = {}  # Only a device under MPS has any.
        self._tidied = False  # True once `tidy` has been called since the device last had a job.
        self._memory_mib: dict[int, float] = {}
        self._host_mib: dict[int, float] = {}
        self._reading = DeviceSample(None, {})  # This holds the latest figures for memory.
        self._fault = self._others = ""
        self._booking: Booking | None = None
        self._service: ServiceLink | None = None  # This is set while a service is on the device.
        # These are our jobs' recent process ids, since the driver may list one after it has ended.
        self._pids: dict[int, None] = {}
        self._read_at, self._read_cost_s = float("-inf"), 0.0
        self._usage_read_at = float("-inf")  # This is the time of the last reading of any job.
        self._tree = ProcessTree()

    @abstractmethod
    def environment(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the variables that a job gets by default, and those that override its own."""

    @abstractmethod
    def free_mib(self) -> float | None:
        """Return the device's free memory, or None if that is unknown.

        Raises:
            DeviceError: If the device is lost.
        """

    @abstractmethod
    def usage(self, host: HostUse, alone: bool) -> Usage:
        """Return a job's use of the device, given its use of the host and whether it runs there alone."""

    @abstractmethod
    def occupancy(self, ours: Ours) -> Occupancy:
        """Return how much of the device is in use, in all and by our jobs.

        A share of time may cover the span since the last call, and is then unknown at the first call.
        """

    def device_use(self, host: HostUse) -> float | None:
        """Return the share of the latest moments in which the device worked for a job that has company.

        It is None if the device cannot tell one job's work from another's.
        """
        return None

    def with_memory(self, sample: DeviceSample, our_host_mib: float) -> DeviceSample:
        """Add to a reading what else the device knows of memory, given what its jobs have of the host's."""
        return sample

    def others(self, ours: Container[int], idle: bool, now: float) -> str:
        """Return a phrase that says who else is at work on the device, or "" if nobody is known to be.

        Args:
            ours: The process ids of the lab's jobs.
            idle: Whether the lab has no job on the device.
            now: The monotonic time.
        """
        return ""

    def working_here(self, processes: Sequence[psutil.Process]) -> Sequence[psutil.Process]:
        """Return those of a job's processes that count against this device, of the several it may have."""
        return processes

    def energy_j(self, now: float) -> float | None:
        """Return the joules that the device has drawn since the last call, or None if it does not say."""
        return None

    def tidy(self) -> None:
        """Clear away what jobs may have left behind. This is called once the device is ours and idle."""
        return

    def take_turns_with_other_labs(self) -> None:
        """Book the device at each poll from now on, so that the user's other labs keep off it."""
        self._booking = Booking(self.info.address)

    def release_if_idle(self) -> None:
        """Give up the booking if no job is on the device. The next poll tries to book it again."""
        if self._booking and not self._jobs:
            self._booking.release()

    def start(self, task: Task, now: float, assignment: RankAssignment | None = None) -> None:
        """Start a job under a keeper. Of a job's devices on one machine, only the first starts anything."""
        self.adopt(task.id, task.objective, assignment)
        self._cpu[task.id] = (now, 0.0)
        if self._jobs[task.id].watching:
            return
        defaults, overrides = self.environment()
        port = str(free_port())  # Otherwise two torchrun jobs would both want port 29500.
        defaults |= {"MASTER_PORT": port, "PET_MASTER_PORT": port}
        if assignment:
            defaults["MASTER_ADDR"] = "127.0.0.1"
        booking = self._booking.descriptor if self._booking else None
        self._jobs[task.id].start(self.info, defaults, overrides, booking, self._service, self.lifeline)

    def condition_of(self, job: int) -> JobCondition:
        """Return the condition of a job that an earlier supervisor set out to start."""
        return condition_of(JobFolder.of(self._lab, job))

    def adopt(
        self, job: int, objective: Objective | None = None, assignment: RankAssignment | None = None
    ) -> None:
        """Begin to follow a job without starting it. A job with an `objective` is a service."""
        if objective:
            self._service = ServiceLink(self._lab, job, objective, time.monotonic())
        folder, booked = JobFolder.of(self._lab, job), assignment.here if assignment else [self.info]
        self._jobs[job], self._tidied = JobProcess(folder, assignment), False
        if self.info.mps:
            self._attachments[job] = Attachment(folder)
        self._core_waits[job] = CoreWaits()
        if assignment is None or assignment.leads:
            renumbered = self.info.mps or self._service is not None
            self._doubts[job] = Doubts(folder.remarks, booked, renumbered)

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """Pause a job, or let it go on. A pause lapses unless `poll` keeps being called."""
        self._jobs[job].set_paused(paused, now)

    def hold_from(self, job: int, step: int, now: float) -> None:
        """Let each rank of a paused job go on until it has taken `step` steps."""
        self._jobs[job].hold_from(step, now)

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """Have a job's keeper end it. `abruptly` gives the job no chance to save anything."""
        self._jobs[job].stop(now, abruptly)

    def suspend(self, job: int, now: float) -> None:
        """Request a job's suspension. Later polls report whether it has happened."""
        self._jobs[job].suspend(now)

    def steer_trainer(self, throttle: Throttle, thread_pct: int, now: float) -> None:
        """Throttle the job beside the device's service. The throttle lapses unless this keeps being called.

        `thread_pct` is the MPS percentage for the jobs that start from now on.
        """
        if self._service:
            self._service.steer(self._jobs, throttle, thread_pct, now + LEASE_S)

    def poll(self, now: float, detailed: Collection[int] = ()) -> DeviceSample:
        """Report on the device and its jobs. A job's exit is reported once, and then it is forgotten.

        Memory and usage are read on some polls only. The usage of the `detailed` jobs is read more often,
        and their samples also say when each step ended.
        """
        samples = {
            job: process.poll(now, job in detailed)._replace(
                core_use=self._core_waits[job].read(), device_use=self._device_use.get(job)
            )
            for job, process in self._jobs.items()
        }
        if service := self._service:
            samples[service.job] = samples[service.job]._replace(traffic=service.traffic(self._jobs, now))
            if samples[service.job].exit:
                service.close()
                self._service = None
        ended = [job for job, sample in samples.items() if sample.exit]
        samples |= {job: doubts.added_to(samples[job]) for job, doubts in self._doubts.items()}
        samples |= {job: each.applied_to(samples[job], now) for job, each in self._attachments.items()}
        for job in ended:
            for table in (self._jobs, self._doubts, self._cpu, self._memory_mib, self._host_mib):
                table.pop(job, None)
            for readings in (self._attachments, self._core_waits, self._device_use):
                readings.pop(job, None)
        # A reading walks the process table, which is long on a shared machine: read less often there.
        every_s = max(READ_EVERY_S, 500 * self._read_cost_s)
        in_detail = [job for job in self._jobs if job in detailed]
        # An idle device is read often too, since the next job must not start on an old reading.
        if len(in_detail) == len(self._jobs):
            every_s = READ_IN_DETAIL_EVERY_S
        if ended or now >= self._read_at + every_s:
            began = time.process_time()
            try:
                self._read(now, samples)
                self._fault = ""
            except DeviceError as error:
                self._fault, self._reading = str(error), DeviceSample(None, {})
                samples |= {job: _excused(samples[job], self._fault) for job in ended}
            self._read_at, self._read_cost_s = now, time.process_time() - began
        elif in_detail and now >= self._usage_read_at + READ_IN_DETAIL_EVERY_S:
            with contextlib.suppress(DeviceError):  # The next full reading reports a lasting fault.
                self._read_usage(in_detail, now, samples)
        try:
            hold, fault = self._hold(), self._fault
        except DeviceError as error:
            hold, fault = "", str(error)
        if not (self._jobs or self._tidied) and (not self._booking or self._booking.descriptor is not None):
            self._tidied = True
            self.tidy()
        return self._reading._replace(jobs=samples, fault=fault, hold=hold, disturbed=bool(self._others))

    def _hold(self) -> str:
        """Return why the device takes no job for now, or "". This also books the device if need be."""
        if self._booking and not self._booking.hold(already_ours=bool(self._jobs)):
            return "another lab of yours is using it"
        if self._lab.is_dir() and shutil.disk_usage(self._lab).free < LEAST_DISK_MIB * MIB:
            return f"the lab's disk is full: a job starts only with {LEAST_DISK_MIB} MiB free"
        return self._others

    def _read_usage(self, jobs: Iterable[int], now: float, samples: dict[int, JobSample]) -> None:
        self._usage_read_at = now
        if self._jobs:
            self._tree.refresh()
        all_cores = self._busy_cores.since_last(now) if self._jobs else 0.0
        for job in jobs:
            if host := self._host_use(job, now):
                self._core_waits[job].survey(host.pids, now - host.since, host.cores, all_cores)
                # One device cannot speak for all ranks of a job.
                one_of_several = len(self._jobs) > 1 and not self._jobs[job].assignment
                self._device_use[job] = self.device_use(host) if one_of_several else None
                usage = self.usage(host, all(samples[at].standing_still for at in self._jobs if at != job))
                samples[job] = samples[job]._replace(usage=usage)
                if usage.memory_mib is not None:
                    self._memory_mib[job] = usage.memory_mib
                self._host_mib[job] = usage.host_memory_mib or 0.0
                if job in self._doubts:
                    self._doubts[job].look_elsewhere(host.pids)

    def _read(self, now: float, samples: dict[int, JobSample]) -> None:
        self._read_usage(self._jobs, now, samples)
        if (energy_j := self.energy_j(now)) is not None:
            samples |= {
                job: sample._replace(energy_j=energy_j / len(samples)) for job, sample in samples.items()
            }
        servers = (JobFolder.of(self._lab, job).read_mps_server() for job in self._jobs)
        # NVML may list an MPS server in place of its clients.
        self._pids |= dict.fromkeys(filter(None, servers))
        free_mib = self.free_mib()
        self._pids = dict.fromkeys(list(self._pids)[-1000:])
        self._others = "" if self.info.beside_others else self.others(self._pids, not self._jobs, now)
        available_mib = None if free_mib is None else free_mib + sum(self._memory_mib.values())
        self._reading = self.with_memory(DeviceSample(available_mib, {}), sum(self._host_mib.values()))

    def _host_use(self, job: int, now: float) -> HostUse | None:
        assignment, processes = self._jobs[job].assignment, self._jobs[job].processes(self._tree)
        pids, cpu_s, resident_mib, largest_mib = taken_by(
            self.working_here(processes) if assignment else processes
        )
        self._pids |= dict.fromkeys(pids)
        since, cpu_before_s = self._cpu.get(job, (now, 0.0))
        self._cpu[job] = (now, cpu_s)
        if now <= since or not pids:
            return None
        cores = max(0.0, cpu_s - cpu_before_s) / (now - since)
        reported = self._jobs[job].reports.gpu_memory_mib(assignment.rank if assignment else None)
        return HostUse(since, now, pids, cores, resident_mib or None, reported, largest_mib or None)


def _excused(sample: JobSample, fault: str) -> JobSample:
    """Mark a job that failed as its device stopped answering as interrupted, since it is not to blame."""
    if sample.exit is None or not sample.exit.code or sample.exit.suspended:
        return sample
    error = f"was interrupted: it {sample.exit.explained} as its device stopped answering ({fault})"
    return sample._replace(exit=replace(sample.exit, error=error, lost=True, out_of_memory=False))


def free_port() -> int:
    """Return a TCP port that is free on this machine at the moment. It is not reserved."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
