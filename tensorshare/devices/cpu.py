"""One pinned CPU core as the device: real processes and real contention, but no GPU's figures."""

import platform
import re
from pathlib import Path

from tensorshare.core.records import DeviceInfo
from tensorshare.core.scheduling import Usage
from tensorshare.devices.local import HostUse, LocalDevice, host_cores, host_free_mib


def visible_cores() -> list[DeviceInfo]:
    cpuinfo = Path("/proc/cpuinfo")
    model = (
        re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    )
    kind = f"CPU core ({model[1].strip() if model else platform.machine()})"
    return [DeviceInfo(f"cpu:{index}", f"CPU-{core}", kind) for index, core in enumerate(host_cores())]


class CpuDevice(LocalDevice):
    _counted = (0.0, 0.0, 0.0)  # when the core's counters were last read, its busy and its stolen ticks
    _steal_ratio = 0.0

    def environment(self) -> tuple[dict[str, str], dict[str, str]]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        return {}, {**threads, "CUDA_VISIBLE_DEVICES": ""}

    def free_mib(self) -> float:
        return host_free_mib()

    def usage(self, host: HostUse, alone: bool) -> Usage:
        if host.until != self._counted[0]:
            self._count(host.until)
        stolen_s = self._steal_ratio * host.cores * (host.until - host.since)
        return Usage(host.since, host.until, host.cores, None, host.resident_mib, stolen_s=stolen_s)

    def _count(self, now: float) -> None:
        line = re.search(rf"^cpu{self.info.core} (.+)$", Path("/proc/stat").read_text(), re.MULTILINE)
        if line:
            user, nice, system, _, _, _, _, stolen = map(float, line[1].split()[:8])
            _, busy_before, stolen_before = self._counted
            self._steal_ratio = (stolen - stolen_before) / max(1.0, user + nice + system - busy_before)
            self._counted = (now, user + nice + system, stolen)
