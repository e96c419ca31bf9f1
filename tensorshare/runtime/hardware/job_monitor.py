"""All that a local device reads of one job: its reports, its remarks and its use of the host."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorshare.core.device import JobSample, RankAssignment
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.hardware.core_waits import CoreWaits
from tensorshare.runtime.hardware.host import Taken
from tensorshare.runtime.hardware.measurement_warnings import MeasurementWarnings
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process import JobProcess
from tensorshare.runtime.mps.attachment import Attachment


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


class JobMonitor:
    """Follows one job on one device.

    Attributes:
        cpu: When the job was last read, and its CPU seconds at that time.
        memory_mib, host_mib, device_use: The figures of the latest reading that had them.
    """

    def __init__(
        self, folder: JobFolder, info: DeviceInfo, assignment: RankAssignment | None, beside_service: bool
    ) -> None:
        self.folder, self.assignment, self.process = folder, assignment, JobProcess(folder, assignment)
        booked = assignment.here if assignment else [info]
        self._warnings = MeasurementWarnings(folder.remarks, booked, renumbered=info.mps or beside_service)
        self._attachment = Attachment(folder) if info.mps else None
        self._core_waits = CoreWaits()
        self.cpu: tuple[float, float] | None = None
        self.memory_mib = self.host_mib = 0.0
        self.device_use: float | None = None

    def poll(self, now: float, detailed: bool) -> JobSample:
        """Return the job's sample, without its usage. `detailed` adds when steps ended."""
        sample = self.process.poll(now, detailed)
        sample = sample._replace(core_use=self._core_waits.read(), device_use=self.device_use)
        if not self.process.watching:
            sample = self._warnings.added_to(sample)
        return self._attachment.applied_to(sample, now) if self._attachment else sample

    def host_use(self, taken: Taken, all_cores: float, now: float) -> HostUse | None:
        """Return the job's use of the host since the last call, or None if that cannot be told yet.

        Args:
            taken: What the job's processes have taken so far.
            all_cores: How many of the cores on which it may run have been busy.
        """
        (since, cpu_before_s), self.cpu = self.cpu or (now, 0.0), (now, taken.cpu_s)
        if now <= since or not taken.pids:
            return None
        cores = max(0.0, taken.cpu_s - cpu_before_s) / (now - since)
        self._core_waits.survey(taken.pids, now - since, cores, all_cores)
        if not self.process.watching:
            self._warnings.look_elsewhere(taken.pids)
        reported = self.process.reports.gpu_memory_mib(self.assignment.rank if self.assignment else None)
        return HostUse(
            since, now, taken.pids, cores, taken.resident_mib or None, reported, taken.largest_mib or None
        )
