"""A pinned CPU core that stands in for a GPU. It has real processes and contention, but no GPU's figures."""

import contextlib
import platform
import re
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from tensorshare.core.device import Usage
from tensorshare.core.records import CORE_KIND, DeviceInfo, Occupancy
from tensorshare.runtime.hardware.host import (
    Ours,
    host_cores,
    host_free_mib,
    host_memory,
    taken_by,
    usable_cores,
)
from tensorshare.runtime.hardware.job_monitor import HostUse
from tensorshare.runtime.hardware.local import LocalDevice


def visible_cores() -> list[DeviceInfo]:
    """List the CPU cores that this process may use, as devices named "cpu:0", "cpu:1" and so on."""
    cpuinfo = Path("/proc/cpuinfo")
    model = (
        re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    )
    kind = f"{CORE_KIND} ({model[1].strip() if model else platform.machine()})"
    return [DeviceInfo(f"cpu:{index}", f"CPU-{core}", kind) for index, core in enumerate(host_cores())]


class CpuDevice(LocalDevice):
    """One CPU core to which jobs are pinned. The host's memory stands in for a GPU's."""

    def __init__(self, info: DeviceInfo, lab: Path) -> None:
        super().__init__(info, lab)
        self._allowed_share = min(1.0, usable_cores())  # A CPU quota may allow only a part of the core.
        # This holds when occupancy was last read, our pids and their CPU seconds.
        self._last_occupancy = (0.0, frozenset[int](), 0.0)

    def environment(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return no defaults, and overrides that give numerical libraries one thread."""
        return {}, dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

    def free_mib(self) -> float:
        """Return the host's available memory."""
        return host_free_mib()

    def usage(self, host: HostUse, alone: bool) -> Usage:
        """Return a job's use of the core, with an estimate of the time that a hypervisor took from it."""
        stolen_s = self._busy_cores.steal_ratio * host.cores * (host.until - host.since)
        busy_share = host.cores / self._allowed_share
        figures = (busy_share, None, host.resident_mib)
        return Usage(host.since, host.until, *figures, stolen_s=stolen_s, shm_mib=host.shm_mib)

    def device_use(self, host: HostUse) -> float | None:
        """Return 0, since the job's wait for the core tells all that its partners do to it."""
        return 0.0

    def working_here(self, processes: Sequence[psutil.Process]) -> Sequence[psutil.Process]:
        """Return the processes that are pinned to this core alone."""
        pinned = []
        for process in processes:
            with contextlib.suppress(psutil.Error):
                pinned += [process] * (process.cpu_affinity() == [self.info.core])
        return pinned

    def occupancy(self, ours: Ours) -> Occupancy:
        """Return how busy the core has been since the last call, and how much host memory is in use."""
        pids, our_s, *_ = taken_by(self.working_here(ours.get(self.info.address, ())))
        now, our_busy = time.monotonic(), None
        (then, pids_before, our_before_s), self._last_occupancy = self._last_occupancy, (now, pids, our_s)
        if (busy := self._busy_cores.since_last(now)) is not None:
            busy = min(1.0, busy)
            if pids >= pids_before:  # A process that has ended takes its count with it.
                our_busy = min(busy, max(0.0, (our_s - our_before_s) / (now - then)))
        return Occupancy(
            busy, our_busy, *host_memory(ours), "a core stands in for a GPU, with the host's memory"
        )
