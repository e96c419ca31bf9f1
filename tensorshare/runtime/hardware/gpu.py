"""An NVIDIA GPU, addressed by UUID, since CUDA and NVML may number cards differently."""

import math
import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorshare.core.device import DeviceSample, Usage
from tensorshare.core.errors import DeviceError
from tensorshare.core.queue import PAIR
from tensorshare.core.records import DeviceInfo, Occupancy
from tensorshare.runtime.hardware import cards, nvml
from tensorshare.runtime.hardware.foreign_processes import ForeignProcesses
from tensorshare.runtime.hardware.gpm import SmActivity
from tensorshare.runtime.hardware.host import MIB, Ours, host_free_mib, host_memory, usable_cores
from tensorshare.runtime.hardware.job_monitor import HostUse, JobMonitor
from tensorshare.runtime.hardware.local import LocalDevice
from tensorshare.runtime.mps.client import stop_if_unused
from tensorshare.runtime.mps.daemon import MpsDaemon, is_private_server, private_folder

CONTEXT_MIB = 800.0  # This is allowed for a process's CUDA context, which torch's count leaves out.
BY_GPM = "its busy share is the card's SM activity, by GPM"
_NOT_AVAILABLE = 2**64 - 1
_WORKING_PCT = 5
_LAG_S = 1.0  # NVML's utilisation is an average over up to this long.


def _total_mib(used: Sequence[int]) -> float | None:
    """Return the sum of NVML's byte counts for some processes in MiB, or None unless it has one for each."""
    return sum(used) / MIB if used and all(amount and amount != _NOT_AVAILABLE for amount in used) else None


class GpuDevice(LocalDevice):
    """One NVIDIA GPU or MIG slice, whose figures are read through NVML."""

    def __init__(self, info: DeviceInfo, lab: Path) -> None:
        super().__init__(info, lab)
        self._handle: Any = None
        self._used_when_idle = 0  # Other programs held these bytes before the present jobs started.
        self._gpu_count = 1
        self._total_mib: float | None = None
        # This holds when energy was last read, and the card's count in mJ at that time.
        self._metered: tuple[float, int | None] | None = None
        self._foreign, self._sm_activity = ForeignProcesses(), SmActivity()
        self._used_at = -math.inf  # Our jobs were last known to be on the card at this time.

    def _query(self, function: str, *arguments: object) -> Any:
        return self._through_handle(lambda handle: nvml.query(function, handle, *arguments))

    def _card_memory(self) -> Any:
        return self._through_handle(cards.memory_of)

    def _through_handle(self, call: Callable[[Any], Any]) -> Any:
        handle, self._handle = self._handle, None  # After a fault, the card may come back under another.
        if handle is None and (handle := nvml.query("DeviceGetHandleByUUID", self.info.address)) is None:
            raise DeviceError(f"{self.info.name} ({self.info.address}) is no longer there")
        answer, self._handle = call(handle), handle
        return answer

    def environment(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return defaults for the job's threads and CUDA's device order, and no overrides."""
        # A job gets as many threads alone as in any group, or its profile would not describe the run.
        defaults = {"OMP_NUM_THREADS": str(max(1, int(usable_cores()) // (PAIR * self._gpu_count)))}
        # Otherwise idle OpenMP threads spin, which takes cores from other jobs and looks like a need.
        defaults["OMP_WAIT_POLICY"] = "PASSIVE"
        if cards.index_is_unambiguous(self.info):  # The job then gets the index, as DeepSpeed and vLLM need.
            defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        return defaults, {}

    def free_mib(self) -> float | None:
        """Return the card's free memory, or the host's if they share it, or None if NVML hides the figure."""
        memory, note = self._card_memory()
        self._gpu_count = nvml.query("DeviceGetCount") or 1
        self._total_mib = None if memory is None else memory.total / MIB
        if memory is None:
            return host_free_mib() if note == cards.UNIFIED else None
        if not self._jobs:
            self._used_when_idle = memory.used
        return float(memory.free / MIB)

    def with_memory(self, sample: DeviceSample, our_host_mib: float) -> DeviceSample:
        """Return the reading with the card's memory split between us and others, and the host's for us."""
        if self._total_mib is None or sample.memory_mib is None:
            return sample
        others_mib = max(0.0, self._total_mib - sample.memory_mib)
        host_mib = host_free_mib() + our_host_mib
        return sample._replace(
            memory_mib=self._total_mib - others_mib, others_mib=others_mib, host_mib=host_mib
        )

    def held_mib(self, jobs: Iterable[JobMonitor]) -> float:
        """Return what jobs hold of the card now. A job's usage is a peak, and it may have given some back."""
        listed = (self._jobs and self._total_mib and self._query("DeviceGetComputeRunningProcesses")) or ()
        return sum(
            _total_mib([each.usedGpuMemory for each in listed if each.pid in job.pids]) or job.memory_mib
            for job in jobs
        )

    def usage(self, host: HostUse, alone: bool) -> Usage:
        """Return a job's use of the card. Its busy share is known only while no other job runs there."""
        # The counters are the whole card's, so they describe a job only while its partners stand still.
        busy_share, busy_note = self._busy_share(host) if alone else (None, "")
        memory_mib, memory_note = self._memory(host, alone and len(self._jobs) <= 1)
        host_share, note = host.cores / usable_cores(), "; ".join(filter(None, [busy_note, memory_note]))
        figures = (busy_share, host_share, memory_mib, note)
        return Usage(host.since, host.until, *figures, host_memory_mib=host.host_mib, shm_mib=host.shm_mib)

    def device_use(self, host: HostUse) -> float | None:
        """Return NVML's utilisation for a job's own processes, or None where it cannot attribute that."""
        listed = self._query("DeviceGetComputeRunningProcesses") or ()
        if self.info.mps or not any(process.pid in host.pids for process in listed):
            return None
        if samples := self._samples():  # NVML has a sample only of each process that has run a kernel.
            return float(
                max((sample.smUtil for sample in samples if sample.pid in host.pids), default=0) / 100
            )
        rates = self._query("DeviceGetUtilizationRates")
        return 0.0 if rates is not None and not rates.gpu else None

    def _busy_share(self, host: HostUse) -> tuple[float | None, str]:
        """Return the share of the card that its only job keeps from others, and a note if GPM gave that.

        Without MPS, a kernel has the whole card while it runs, however few SMs it uses. So only under MPS is
        SM activity the better figure. A service's controls go by time, and so always get NVML's utilisation.
        """
        if self.info.mps and self._service is None:
            with suppress(DeviceError):
                share = self._through_handle(
                    lambda card: self._sm_activity.over(card, host.since, host.until)
                )
                return share, BY_GPM
        rates = self._query("DeviceGetUtilizationRates")
        return None if rates is None else rates.gpu / 100, ""

    def energy_j(self, now: float) -> float | None:
        """Return the joules drawn since the last call, by the card's counter or else its present power."""
        before, count_mj = self._metered, self._meter("DeviceGetTotalEnergyConsumption")
        self._metered = (now, count_mj)
        if before is None:
            return None
        if count_mj is not None and before[1] is not None and count_mj >= before[1]:
            return float(count_mj - before[1]) / 1000
        power_mw = self._meter("DeviceGetPowerUsage")
        return None if power_mw is None else float(power_mw) / 1000 * (now - before[0])

    def _meter(self, function: str) -> Any:
        """Read an energy or power figure. No job needs it, so an error gives None and is not a fault."""
        try:
            return self._query(function)
        except DeviceError:
            return None

    def tidy(self) -> None:
        """Stop the card's private MPS daemon if that is still running, as when its last keeper was killed."""
        with suppress(DeviceError, OSError):
            if (folder := private_folder(self.info.address)).exists():
                # The control program can take seconds, which is too long for a poll.
                threading.Thread(target=stop_if_unused, args=[MpsDaemon(folder)]).start()

    def others(self, ours: Container[int], idle: bool, now: float) -> str:
        """Return a phrase that names the outside processes that keep jobs off the card, or else ""."""
        self._used_at = self._used_at if idle else now
        processes = self._query("DeviceGetComputeRunningProcesses") or ()
        listed = {process.pid: _total_mib([process.usedGpuMemory]) for process in processes}
        # Our MPS server can be on the card before any keeper has told us its process id.
        address = self.info.address
        foreign = [pid for pid in listed if pid not in ours and not is_private_server(pid, address)]
        # If none is known to be ours while our jobs run, NVML may just have other ids for those.
        unsure = not idle and len(foreign) == len(listed)
        working = () if unsure or not foreign else self._working(foreign, now)
        graphics = self._query("DeviceGetGraphicsRunningProcesses") if foreign else None
        drawing = {process.pid for process in graphics or ()}
        found = self._foreign.in_the_way({pid: listed[pid] for pid in foreign}, drawing, working, now)
        if unsure or not found:
            return ""
        return f"another program is on it (process {', '.join(map(str, found[:3]))})"

    def _working(self, foreign: list[int], now: float) -> Container[int] | None:
        """Return the processes that are working on the card, or None if it reports no utilisation."""
        if samples := self._samples():
            return {sample.pid for sample in samples if sample.smUtil >= _WORKING_PCT}
        if (rates := self._query("DeviceGetUtilizationRates")) is None:
            return None
        return foreign if rates.gpu >= _WORKING_PCT and now > self._used_at + _LAG_S else ()

    def _samples(self) -> Any:
        return self._query("DeviceGetProcessUtilization", int((time.time() - 1) * 1e6)) or ()

    def occupancy(self, ours: Ours) -> Occupancy:
        """Return the card's utilisation and memory, and our jobs' part of each where NVML can tell."""
        rates, (card, why_none) = self._query("DeviceGetUtilizationRates"), self._card_memory()
        busy = None if rates is None else rates.gpu / 100
        our_busy, our_mib = self._our_part(ours, busy) if self.info.address in ours else (0.0, 0.0)
        note = "NVML cannot tell our jobs from other programs here" if None in (our_busy, our_mib) else ""
        if busy is None:
            our_busy, note = None, "this GPU reports no utilisation"
        if why_none == cards.UNIFIED:
            return Occupancy(busy, our_busy, *host_memory(ours), why_none)
        if card is None:
            return Occupancy(busy, our_busy, note=why_none)
        return Occupancy(busy, our_busy, card.used / MIB, our_mib, card.total / MIB, note)

    def _our_part(self, ours: Ours, busy: float | None) -> tuple[float | None, float | None]:
        """Return our jobs' part of the busy share, and their memory in MiB. None stands for unknown."""
        pids = {process.pid for process in ours[self.info.address]}
        listed = self._query("DeviceGetComputeRunningProcesses")
        used = [process.usedGpuMemory for process in listed or () if process.pid in pids]
        if not used:  # Our jobs have yet to touch the card, or NVML has other ids for them.
            return (0.0, 0.0) if listed == [] and not busy else (None, None)
        our_mib = _total_mib(used)
        if len(used) == len(listed) or not busy:
            return busy, our_mib
        samples = self._samples()
        total = sum(sample.smUtil for sample in samples)
        return busy * sum(s.smUtil for s in samples if s.pid in pids) / total if total else None, our_mib

    def _memory(self, host: HostUse, alone: bool) -> tuple[float | None, str]:
        """Return a job's MiB from the best source at hand, and a note if that is not NVML's own count."""
        reported_mib = sum(host.reported_gpu_mib)
        with_contexts_mib = reported_mib + CONTEXT_MIB * len(host.reported_gpu_mib)
        card, why_none = self._card_memory()
        if why_none == cards.UNIFIED:
            return with_contexts_mib + (host.resident_mib or 0.0) or None, why_none
        # In a container NVML may give the host's process ids, so they are compared and never signalled.
        listed = self._query("DeviceGetComputeRunningProcesses") or []
        used = [process.usedGpuMemory for process in listed if process.pid in host.pids]
        if attributed_mib := _total_mib(used):
            if host.steady and not host.steady.has_lasted(attributed_mib, host.until):
                attributed_mib = min(attributed_mib, with_contexts_mib)
            # torch's count is a peak, so it catches what happens between two readings.
            return (attributed_mib if attributed_mib >= reported_mib else with_contexts_mib), ""
        if reported_mib:  # NVML attributes no memory on WSL, for example.
            return (
                with_contexts_mib,
                "NVML's memory attribution is unavailable: this is torch's count plus a context",
            )
        if alone and card is not None and card.used > self._used_when_idle:
            return (
                (card.used - self._used_when_idle) / MIB,
                "NVML's memory attribution is unavailable: this is what the card has gained since idle",
            )
        return None, "NVML's memory attribution is unavailable"
