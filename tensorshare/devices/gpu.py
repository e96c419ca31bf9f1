"""An NVIDIA GPU, addressed by UUID, since CUDA and NVML may number cards differently."""

import os
import time
import warnings
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import psutil

from tensorshare.core.errors import DeviceError
from tensorshare.core.records import DeviceInfo, Occupancy
from tensorshare.core.scheduling import SLOTS, Usage
from tensorshare.devices import nvml
from tensorshare.devices.local import MIB, HostUse, LocalDevice, Ours, host_cores, host_free_mib, host_memory

CONTEXT_MIB = 800.0  # allowed for a process's CUDA context, which torch's own count leaves out
_NOT_AVAILABLE = 2**64 - 1
_EXCLUSIVE_PROCESS = 3
_WORKING_PCT = 5
_UNIFIED = "this GPU reports no memory of its own, so host memory is the pool"


def visible_gpus() -> list[DeviceInfo]:
    """In the order of CUDA_VISIBLE_DEVICES if that is set, else of nvidia-smi."""
    cards = [_card(index) for index in range(nvml.query("DeviceGetCount") or 0)]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        chosen = cards  # one that does not answer keeps its number, so that the others keep theirs
    else:
        chosen = []
        for entry in map(str.strip, setting.split(",")):
            card = _named(entry, cards)
            if card is None or card in chosen:
                break  # as in CUDA, an entry that is not valid ends the list
            chosen.append(card)
    return [replace(card, name=f"cuda:{index}") for index, card in enumerate(chosen) if card]


def _card(index: int) -> DeviceInfo | None:
    try:
        return _describe(nvml.query("DeviceGetHandleByIndex", index), index)
    except DeviceError as error:
        warnings.warn(f"GPU {index} is left out: {error}", stacklevel=5)
        return None


def _describe(handle: Any, index: int | None = None) -> DeviceInfo | None:
    if handle is None:
        return None
    note = "" if nvml.query("DeviceGetMemoryInfo", handle) else _UNIFIED
    exclusive = nvml.query("DeviceGetComputeMode", handle) == _EXCLUSIVE_PROCESS
    kind = nvml.query("DeviceGetName", handle) or "GPU"
    driver = nvml.query("SystemGetDriverVersion") or ""
    return DeviceInfo("", nvml.query("DeviceGetUUID", handle), kind, note, exclusive, driver, index)


def _named(entry: str, cards: list[DeviceInfo | None]) -> DeviceInfo | None:
    if entry.isdecimal():
        if (
            len({card.kind for card in cards if card}) > 1
            and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        ):
            warnings.warn(
                "CUDA and nvidia-smi may number this machine's unlike GPUs differently. "
                "CUDA_VISIBLE_DEVICES is read as nvidia-smi numbers them. "
                "To be sure, give UUIDs or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
                stacklevel=5,
            )
        return cards[int(entry)] if int(entry) < len(cards) else None
    if entry.startswith("MIG-"):
        return _describe(nvml.query("DeviceGetHandleByUUID", entry))
    matches = [card for card in cards if card and entry.startswith("GPU-") and card.address.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _total_mib(used: Sequence[int]) -> float | None:
    """Of NVML's figures for some processes, if it has one for each."""
    return sum(used) / MIB if used and all(amount and amount != _NOT_AVAILABLE for amount in used) else None


def _is_the_users(pid: int) -> bool:
    try:
        return psutil.Process(pid).uids().real == os.getuid()
    except psutil.Error:
        return False


class GpuDevice(LocalDevice):
    _handle: Any = None
    _gpus = 1
    _metered: tuple[float, int | None] | None = None  # when energy was last read, and the count in mJ

    def _query(self, function: str, *arguments: object) -> Any:
        if self._handle is None:
            self._handle = nvml.query("DeviceGetHandleByUUID", self.info.address)
            if self._handle is None:
                raise DeviceError(f"{self.info.name} ({self.info.address}) is no longer there")
        return nvml.query(function, self._handle, *arguments)

    def environment(self) -> tuple[dict[str, str], dict[str, str]]:
        # The same share of the cores alone and paired, or the profile would not describe the run.
        threads = max(1, len(host_cores()) // (SLOTS * self._gpus))
        return {"OMP_NUM_THREADS": str(threads)}, {"CUDA_VISIBLE_DEVICES": self.info.address}

    def free_mib(self) -> float:
        memory = self._query("DeviceGetMemoryInfo")
        self._gpus = nvml.query("DeviceGetCount") or 1
        return host_free_mib() if memory is None else memory.free / MIB

    def usage(self, host: HostUse, alone: bool) -> Usage:
        # The counter is the whole card's, so it describes a job only while that has no partner.
        rates = self._query("DeviceGetUtilizationRates") if alone else None
        busy_share = None if rates is None else rates.gpu / 100
        return Usage(
            host.since, host.until, busy_share, host.cores / len(host_cores()), *self._memory(host, alone)
        )

    def energy_j(self, now: float) -> float | None:
        """From the card's counter, or on one that has none, from its present power."""
        before, count_mj = self._metered, self._meter("DeviceGetTotalEnergyConsumption")
        self._metered = (now, count_mj)
        if before is None:
            return None
        if count_mj is not None and before[1] is not None and count_mj >= before[1]:
            return float(count_mj - before[1]) / 1000
        power_mw = self._meter("DeviceGetPowerUsage")
        return None if power_mw is None else float(power_mw) / 1000 * (now - before[0])

    def _meter(self, function: str) -> Any:
        """No job needs this figure, so a card that refuses it for any reason is not at fault."""
        try:
            return self._query(function)
        except DeviceError:
            return None

    def others(self, ours: Container[int], idle: bool) -> str:
        """Other people's always count. The user's own, as of a notebook, only while they work."""
        listed = [process.pid for process in self._query("DeviceGetComputeRunningProcesses") or ()]
        strangers = [pid for pid in listed if pid not in ours]
        # If none is known to be ours while our jobs run, NVML may just have other ids for those.
        if not strangers or (not idle and len(strangers) == len(listed)):
            return ""
        if idle:
            rates = self._query("DeviceGetUtilizationRates")
            working = rates is None or rates.gpu >= _WORKING_PCT
        else:
            working = any(s.pid in strangers and s.smUtil >= _WORKING_PCT for s in self._samples())
        if working or not all(map(_is_the_users, strangers)):
            return f"another program is on it (process {', '.join(map(str, strangers[:3]))})"
        return ""

    def _samples(self) -> Any:
        return self._query("DeviceGetProcessUtilization", int((time.time() - 1) * 1e6)) or ()

    def occupancy(self, ours: Ours) -> Occupancy:
        rates, card = self._query("DeviceGetUtilizationRates"), self._query("DeviceGetMemoryInfo")
        busy = None if rates is None else rates.gpu / 100
        our_busy, our_mib = self._our_part(ours, busy) if self.info.address in ours else (0.0, 0.0)
        note = "NVML cannot tell our jobs from other programs here" if None in (our_busy, our_mib) else ""
        if busy is None:
            our_busy, note = None, "this GPU reports no utilisation"
        if card is None:
            return Occupancy(busy, our_busy, *host_memory(ours), _UNIFIED)
        return Occupancy(busy, our_busy, card.used / MIB, our_mib, card.total / MIB, note)

    def _our_part(self, ours: Ours, busy: float | None) -> tuple[float | None, float | None]:
        """Of the busy share, and of the memory in MiB."""
        pids = {process.pid for process in ours[self.info.address]}
        listed = self._query("DeviceGetComputeRunningProcesses")
        used = [process.usedGpuMemory for process in listed or () if process.pid in pids]
        if not used:  # our jobs have yet to touch the card, or NVML has other ids for them
            return (0.0, 0.0) if listed == [] and not busy else (None, None)
        our_mib = _total_mib(used)
        if len(used) == len(listed) or not busy:
            return busy, our_mib
        samples = self._samples()
        total = sum(sample.smUtil for sample in samples)
        return busy * sum(s.smUtil for s in samples if s.pid in pids) / total if total else None, our_mib

    def _memory(self, host: HostUse, alone: bool) -> tuple[float | None, str]:
        """The job's memory from the best source at hand, and a note if that is not NVML's own count."""
        reported_mib = sum(host.reported_gpu_mib)
        with_contexts_mib = reported_mib + CONTEXT_MIB * len(host.reported_gpu_mib)
        card = self._query("DeviceGetMemoryInfo")
        if card is None:
            return with_contexts_mib + (host.resident_mib or 0.0) or None, _UNIFIED
        # In a container NVML may give the host's process ids, so they are compared and never signalled.
        listed = self._query("DeviceGetComputeRunningProcesses") or []
        used = [process.usedGpuMemory for process in listed if process.pid in host.pids]
        if attributed_mib := _total_mib(used):
            # torch's count is a peak, so it catches what happens between two readings.
            return (attributed_mib if attributed_mib >= reported_mib else with_contexts_mib), ""
        if reported_mib:
            return (
                with_contexts_mib,
                "NVML's memory attribution is unavailable: this is torch's count plus a context",
            )
        if alone and card.used:
            return (
                card.used / MIB,
                "NVML's memory attribution is unavailable: this is all that the card has in use",
            )
        return None, "NVML's memory attribution is unavailable"
