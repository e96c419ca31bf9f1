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
    def environment(self) -> tuple[dict[str, str], dict[str, str]]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        return {}, {**threads, "CUDA_VISIBLE_DEVICES": ""}

    def free_mib(self) -> float:
        return host_free_mib()

    def usage(self, host: HostUse, alone: bool) -> Usage:
        return Usage(host.since, host.until, host.cores, None, host.resident_mib)
