"""The base class of the devices on this machine, whose jobs are local processes."""

import contextlib
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from tensorshare.core.device import DeviceSample, JobSample, RankAssignment, Usage
from tensorshare.core.errors import DeviceError
from tensorshare.core.latencies import Throttle
from tensorshare.core.objective import Objective
from tensorshare.core.queue import Task
from tensorshare.core.records import DeviceInfo, Occupancy
from tensorshare.hook._tensorshare_files import FOLDER_VARIABLE
from tensorshare.runtime import protocol
from tensorshare.runtime.hardware.binding import ranks_of
from tensorshare.runtime.hardware.booking import Booking
from tensorshare.runtime.hardware.core_waits import BusyCores
from tensorshare.runtime.hardware.footprint import shm_free_mib
from tensorshare.runtime.hardware.host import MIB, Ours, host_cores, taken_by
from tensorshare.runtime.hardware.job_monitor import HostUse, JobMonitor
from tensorshare.runtime.hardware.service_link import ServiceLink
from tensorshare.runtime.hardware.shortages import Shortages
from tensorshare.runtime.keeper.folder import JobFolder, Setup
from tensorshare.runtime.keeper.process import LEASE_S, JobCondition, condition_of
from tensorshare.runtime.keeper.process_tree import ProcessTree
from tensorshare.runtime.mps.daemon import MpsDaemon, private_folder

LEAST_DISK_MIB = 4
READ_EVERY_S = 2.0
READ_IN_DETAIL_EVERY_S = 0.2
# These shares of a core go into measuring the memory of a device's jobs, and of one that is being profiled.
MEASURING_SHARE, MEASURING_IN_DETAIL_SHARE = 0.002, 0.05
LISTED_S = 60.0  # The driver may still list a process for this long after it has ended.


class LocalDevice(ABC):
    """A device that starts, steers and polls jobs on this machine. A subclass supplies its figures.

    Attributes:
        raylet: On a cluster, the id of the process without which no job may go on running.
    """

    def __init__(self, info: DeviceInfo, lab: Path) -> None:
        self.info, self._lab = info, lab
        self.raylet: int | None = None
        self._jobs: dict[int, JobMonitor] = {}
        self._busy_cores = BusyCores(host_cores() if info.core is None else [info.core])
        self._tidied = False  # True once `tidy` has been called since the device last had a job.
        self._reading = DeviceSample(None, {})  # This holds the latest figures for memory.
        self._fault = self._others = ""
        self._booking: Booking | None = None
        self._service: ServiceLink | None = None  # This is set while a service is on the device.
        self._pids: dict[int, float] = {}  # This has when each process of our jobs was last seen.
        self._read_at, self._read_cost_s = float("-inf"), 0.0
        self._usage_read_at = float("-inf")  # This is the time of the last reading of any job.
        self._tree, self._shortages = ProcessTree(), Shortages()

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

    def held_mib(self, jobs: Iterable[JobMonitor]) -> float:
        """Return how much of the device's memory these jobs hold now."""
        return sum(job.memory_mib for job in jobs)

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
        job = self._jobs[task.id]
        job.cpu = (now, 0.0)
        if not job.process.watching:
            addresses = [each.address for each in (assignment.devices if assignment else [self.info])]
            job.process.start(addresses, lambda: self._set_up(job.folder, assignment))

    def _set_up(self, folder: JobFolder, assignment: RankAssignment | None) -> Setup:
        info, (defaults, overrides) = self.info, self.environment()
        overrides[FOLDER_VARIABLE] = str(folder.path)
        mps_pct = (self._service.prepare(folder) if self._service else None) or (100 if info.mps else None)
        if mps_pct:
            overrides |= MpsDaemon(private_folder(info.address)).environment(mps_pct)
            info = replace(info, index=0)  # The daemon sees one GPU, so that is its clients' number 0.
        booking = self._booking.descriptor if self._booking else None
        return Setup(
            ranks=ranks_of(folder.read_launch(), info, assignment, defaults, overrides),
            driver="" if assignment or self.raylet else info.driver,
            booking=booking,
            more_bookings=[each.address for each in assignment.here[1:]] if assignment and booking else [],
            mps_address=info.address if mps_pct else "",
            raylet=self.raylet,
        )

    def condition_of(self, job: int) -> JobCondition:
        """Return the condition of a job that an earlier supervisor set out to start."""
        return condition_of(JobFolder.of(self._lab, job))

    def adopt(
        self, job: int, objective: Objective | None = None, assignment: RankAssignment | None = None
    ) -> None:
        """Begin to follow a job without starting it. A job with an `objective` is a service."""
        if objective:
            self._service = ServiceLink(self._lab, job, objective, time.monotonic())
        folder, self._tidied = JobFolder.of(self._lab, job), False
        self._jobs[job] = JobMonitor(folder, self.info, assignment, beside_service=self._service is not None)
        for monitor in self._jobs.values():
            monitor.had_company |= len(self._jobs) > 1

    def set_paused(self, job: int, paused: bool, now: float) -> None:
        """Pause a job, or let it go on. A pause lapses unless `poll` keeps being called."""
        self._jobs[job].process.set_paused(paused, now)

    def hold_from(self, job: int, step: int, now: float) -> None:
        """Let each rank of a paused job go on until it has taken `step` steps."""
        self._jobs[job].process.hold_from(step, now)

    def stop(self, job: int, now: float, abruptly: bool = False) -> None:
        """Have a job's keeper end it. `abruptly` gives the job no chance to save anything."""
        self._jobs[job].process.stop(now, abruptly)

    def suspend(self, job: int, now: float) -> None:
        """Request a job's suspension. Later polls report whether it has happened."""
        self._jobs[job].process.suspend(now)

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
        samples = {job: monitor.poll(now, job in detailed) for job, monitor in self._jobs.items()}
        if service := self._service:
            samples[service.job] = samples[service.job]._replace(traffic=service.traffic(self._jobs, now))
            if samples[service.job].exit:
                service.close()
                self._service = None
        ended = {job: sample.exit for job, sample in samples.items() if sample.exit}
        for job, end in ended.items():
            monitor = self._jobs.pop(job)
            end = self._shortages.applied_to(end, monitor.folder, monitor.had_company, now)
            samples[job] = samples[job]._replace(exit=end)
        # A reading walks the process table, which is long on a shared machine: read less often there.
        every_s = max(READ_EVERY_S, 500 * self._read_cost_s)
        in_detail = [job for job in self._jobs if job in detailed]
        # An idle device is read often too, since the next job must not start on an old reading.
        if len(in_detail) == len(self._jobs):
            every_s = READ_IN_DETAIL_EVERY_S
        if ended or now >= self._read_at + every_s:
            began = time.thread_time()
            try:
                self._read(in_detail, now, samples)
                self._fault = ""
            except DeviceError as error:
                self._fault, self._reading = str(error), DeviceSample(None, {})
                samples |= {job: _excused(samples[job], self._fault) for job in ended}
            self._read_at, self._read_cost_s = now, time.thread_time() - began
        elif in_detail and now >= self._usage_read_at + READ_IN_DETAIL_EVERY_S:
            with contextlib.suppress(DeviceError):  # The next full reading reports a lasting fault.
                self._read_usage(in_detail, in_detail, now, samples)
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
        if protocol.installed() != protocol.PROTOCOL:
            return protocol.UPGRADED
        if self._booking and not self._booking.hold(already_ours=bool(self._jobs)):
            return "another lab of yours is using it"
        if self._lab.is_dir() and shutil.disk_usage(self._lab).free < LEAST_DISK_MIB * MIB:
            return f"the lab's disk is full: a job starts only with {LEAST_DISK_MIB} MiB free"
        return self._others

    def _read_usage(
        self, jobs: Iterable[int], detailed: Container[int], now: float, samples: dict[int, JobSample]
    ) -> None:
        self._usage_read_at = now
        if not self._jobs:
            return
        self._tree.refresh()
        all_cores = self._busy_cores.since_last(now) or 0.0
        for job in jobs:
            monitor = self._jobs[job]
            processes = monitor.process.processes(self._tree)
            taken = taken_by(self.working_here(processes) if monitor.assignment else processes)
            self._pids |= dict.fromkeys(taken.pids, now)
            share = MEASURING_IN_DETAIL_SHARE if job in detailed else MEASURING_SHARE / len(self._jobs)
            if host := monitor.host_use(taken, all_cores, share, now):
                # One device cannot speak for all ranks of a job.
                one_of_several = len(self._jobs) > 1 and not monitor.assignment
                monitor.device_use = self.device_use(host) if one_of_several else None
                usage = self.usage(host, all(samples[at].standing_still for at in self._jobs if at != job))
                samples[job] = samples[job]._replace(usage=usage)
                if usage.memory_mib is not None:
                    monitor.memory_mib = usage.memory_mib
                monitor.host_mib, monitor.shm_mib = usage.host_memory_mib or 0.0, usage.shm_mib or 0.0

    def _read(self, detailed: Container[int], now: float, samples: dict[int, JobSample]) -> None:
        self._read_usage(self._jobs, detailed, now, samples)
        self._shortages.watch(now)
        if (energy_j := self.energy_j(now)) is not None:
            samples |= {
                job: sample._replace(energy_j=energy_j / len(samples)) for job, sample in samples.items()
            }
        jobs = self._jobs.values()
        # NVML may list an MPS server in place of its clients.
        self._pids |= dict.fromkeys(filter(None, (job.folder.read_mps_server() for job in jobs)), now)
        free_mib = self.free_mib()
        self._others = "" if self.info.beside_others else self.others(self._pids, not self._jobs, now)
        self._pids = {pid: seen_at for pid, seen_at in self._pids.items() if now < seen_at + LISTED_S}
        available_mib = None if free_mib is None else free_mib + self.held_mib(jobs)
        if (shm_mib := shm_free_mib()) is not None:
            shm_mib += sum(job.shm_mib for job in jobs)
        reading = DeviceSample(available_mib, {}, shm_mib=shm_mib)
        self._reading = self.with_memory(reading, sum(job.host_mib for job in jobs))


def _excused(sample: JobSample, fault: str) -> JobSample:
    """Mark a job that failed as its device stopped answering as interrupted, since it is not to blame."""
    if sample.exit is None or not sample.exit.code or sample.exit.suspended:
        return sample
    error = f"was interrupted: it {sample.exit.explained} as its device stopped answering ({fault})"
    return sample._replace(
        exit=replace(sample.exit, error=error, lost=True, out_of_memory=False, short_of="")
    )
