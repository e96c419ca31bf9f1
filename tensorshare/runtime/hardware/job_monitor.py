"""All that a local device reads of one job: its reports, its remarks and its use of the host."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorshare.core.device import JobSample, RankAssignment
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.hardware.core_waits import CoreWaits
from tensorshare.runtime.hardware.footprint import FootprintMeter
from tensorshare.runtime.hardware.host import Taken
from tensorshare.runtime.hardware.measurement_warnings import MeasurementWarnings
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process import JobProcess
from tensorshare.runtime.mps.attachment import Attachment

STEADY_S = 1.5


class SteadyMemory:
    """Tells the GPU memory that a job keeps from the workspaces that cuDNN takes to try its algorithms.

    It tries them for each new shape, as at the first validation. Each workspace is sized by the free memory,
    and is given back to the driver at once. So only an amount that lasts for `STEADY_S` is a need.
    """

    def __init__(self) -> None:
        self._mib = self._since = 0.0

    def has_lasted(self, mib: float, now: float) -> bool:
        """Take in a reading, and tell whether the job has held this very amount for long enough."""
        if mib != self._mib:
            self._mib, self._since = mib, now
        return now >= self._since + STEADY_S


@dataclass(frozen=True)
class HostUse:
    """What one job's processes took of the machine between two readings."""

    since: float
    until: float
    pids: frozenset[int]
    cores: float
    resident_mib: float | None
    reported_gpu_mib: Sequence[float]
    host_mib: float | None = None
    shm_mib: float | None = None
    # Under `cudnn.benchmark`, this keeps what a search for algorithms takes out of NVML's figure.
    steady: SteadyMemory | None = None


class JobMonitor:
    """Follows one job on one device.

    Attributes:
        cpu: When the job was last read, and its CPU seconds at that time.
        memory_mib, host_mib, shm_mib, device_use: The figures of the latest reading that had them.
        pids: The job's processes at the latest reading.
        had_company: True once another job has been on the device with this one.
    """

    def __init__(
        self, folder: JobFolder, info: DeviceInfo, assignment: RankAssignment | None, beside_service: bool
    ) -> None:
        self.folder, self.assignment, self.process = folder, assignment, JobProcess(folder, assignment)
        booked = assignment.here if assignment else [info]
        self._warnings = MeasurementWarnings(folder.remarks, booked, renumbered=info.mps or beside_service)
        self._attachment = Attachment(folder) if info.mps else None
        self._core_waits = CoreWaits()
        self._footprint, self._steady = FootprintMeter(), SteadyMemory()
        self.cpu: tuple[float, float] | None = None
        self.memory_mib = self.host_mib = self.shm_mib = 0.0
        self.pids, self.had_company = frozenset[int](), False
        self.device_use: float | None = None

    def poll(self, now: float, detailed: bool) -> JobSample:
        """Return the job's sample, without its usage. `detailed` adds when steps ended."""
        sample = self.process.poll(now, detailed)
        sample = sample._replace(core_use=self._core_waits.read(), device_use=self.device_use)
        if not self.process.watching:
            sample = self._warnings.added_to(sample)
        return self._attachment.applied_to(sample, now) if self._attachment else sample

    def host_use(self, taken: Taken, all_cores: float, measuring_share: float, now: float) -> HostUse | None:
        """Return the job's use of the host since the last call, or None if that cannot be told yet.

        Args:
            taken: What the job's processes have taken so far.
            all_cores: How many of the cores on which it may run have been busy.
            measuring_share: The share of a core that may go into measuring the job's memory.
        """
        self.pids = taken.pids
        (since, cpu_before_s), self.cpu = self.cpu or (now, 0.0), (now, taken.cpu_s)
        if now <= since or not taken.pids:
            return None
        cores = max(0.0, taken.cpu_s - cpu_before_s) / (now - since)
        self._core_waits.survey(taken.pids, now - since, cores, all_cores)
        if not self.process.watching:
            self._warnings.look_elsewhere(taken.pids)
        reported = self.process.reports.gpu_memory_mib(self.assignment.rank if self.assignment else None)
        host_mib, shm_mib = self._footprint.latest or (None, None)
        self._footprint.refresh(taken, measuring_share, now)
        steady = self._steady if self._warnings.benchmarks() else None
        resident_mib = taken.resident_mib or None
        return HostUse(since, now, taken.pids, cores, resident_mib, reported, host_mib, shm_mib, steady)
