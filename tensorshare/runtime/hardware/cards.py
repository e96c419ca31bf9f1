"""Lists this machine's NVIDIA cards and their MIG slices, and tells how CUDA numbers them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tensorshare.core.errors import DeviceError, warn_caller
from tensorshare.core.records import DeviceInfo
from tensorshare.runtime.hardware import nvml

UNIFIED = "this GPU reports no memory of its own, so host memory is the pool"
HIDDEN = "NVML does not give this GPU's memory, so its jobs run alone"
_EXCLUSIVE_PROCESS, _MIG_ON = 3, 1


class Card(NamedTuple):
    """A whole GPU, with its slices if MIG has divided it."""

    info: DeviceInfo
    slices: tuple[DeviceInfo, ...]

    @property
    def devices(self) -> tuple[DeviceInfo, ...]:
        """The slices, or else the whole card. CUDA takes the card's number or UUID to mean the first."""
        return self.slices or (self.info,)


def visible_gpus() -> list[DeviceInfo]:
    """List the GPUs and MIG slices in the order of CUDA_VISIBLE_DEVICES, or else of nvidia-smi."""
    cards, setting = all_cards(warn=True), os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        # Each card keeps its number, though one before it does not answer or has several slices.
        chosen = [card and card.devices[0] for card in cards]
        chosen += [info for card in cards if card for info in card.devices[1:]]
    else:
        chosen = []
        for entry in map(str.strip, setting.split(",")):
            if entry.isdecimal():
                _warn_of_unlike(cards)
            if (info := named(entry, cards)) is None or info in chosen:
                break  # As in CUDA, an entry that is not valid ends the list.
            chosen.append(info)
    return [replace(info, name=f"cuda:{index}") for index, info in enumerate(chosen) if info]


def all_cards(warn: bool = False) -> list[Card | None]:
    """List every card in nvidia-smi's order, with None for one that does not answer."""
    cards: list[Card | None] = []
    for index in range(nvml.query("DeviceGetCount") or 0):
        try:
            handle = nvml.query("DeviceGetHandleByIndex", index)
            cards.append(None if handle is None else Card(_describe(handle, index), _slices(handle)))
        except DeviceError as error:
            cards.append(None)
            if warn:
                warn_caller(f"GPU {index} is left out: {error}")
    return cards


def named(entry: str, cards: Sequence[Card | None]) -> DeviceInfo | None:
    """Return the device that one entry of CUDA_VISIBLE_DEVICES means, if it means any."""
    if entry.startswith("MIG-"):
        handle = nvml.query("DeviceGetHandleByUUID", entry)
        return None if handle is None else _describe(handle)
    if entry.isdecimal():
        matches = cards[int(entry) : int(entry) + 1]
    else:
        matches = [c for c in cards if c and entry.startswith("GPU-") and c.info.address.startswith(entry)]
    return matches[0].devices[0] if len(matches) == 1 and matches[0] else None


def index_is_unambiguous(info: DeviceInfo) -> bool:
    """Tell whether `info.index` names this very card to CUDA, under CUDA_DEVICE_ORDER=PCI_BUS_ID.

    CUDA skips a card that does not answer, and numbers a machine with MIG by rules of its own.
    """
    with suppress(DeviceError):
        handles = [nvml.query("DeviceGetHandleByIndex", i) for i in range(nvml.query("DeviceGetCount") or 0)]
        if info.index is None or info.index >= len(handles) or any(h is None or _has_mig(h) for h in handles):
            return False
        if nvml.query("DeviceGetUUID", handles[info.index]) != info.address:
            return False  # The cards have been numbered anew since the job was queued.
        places = [nvml.query("DeviceGetPciInfo", handle) for handle in handles]
        order = [(place.domain, place.bus, place.device) for place in places if place is not None]
        return len(handles) == 1 or (len(order) == len(handles) and order == sorted(order))
    return False


def memory_of(handle: Any) -> tuple[Any, str]:
    """Return NVML's memory figures for a device, or None and a note: `UNIFIED` or `HIDDEN`."""
    memory, refusal = nvml.ask("DeviceGetMemoryInfo", handle)
    return memory, "" if not refusal else UNIFIED if refusal == "NOT_SUPPORTED" else HIDDEN


def _describe(handle: Any, index: int | None = None) -> DeviceInfo:
    exclusive = nvml.query("DeviceGetComputeMode", handle) == _EXCLUSIVE_PROCESS
    kind = nvml.query("DeviceGetName", handle) or "GPU"
    driver = nvml.query("SystemGetDriverVersion") or ""
    address = nvml.query("DeviceGetUUID", handle)
    return DeviceInfo("", address, kind, memory_of(handle)[1], exclusive, driver, index)


def _has_mig(handle: Any) -> bool:
    modes = nvml.query("DeviceGetMigMode", handle)  # The current mode comes first, and then the pending one.
    return modes is not None and modes[0] == _MIG_ON


def _slices(handle: Any) -> tuple[DeviceInfo, ...]:
    most = _has_mig(handle) and nvml.query("DeviceGetMaxMigDeviceCount", handle)
    found = (nvml.query("DeviceGetMigDeviceHandleByIndex", handle, index) for index in range(most or 0))
    return tuple(_describe(each) for each in found if each is not None)


def _warn_of_unlike(cards: Sequence[Card | None]) -> None:
    kinds = {card.info.kind for card in cards if card}
    if len(kinds) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warn_caller(
            "CUDA and nvidia-smi may number this machine's unlike GPUs differently. "
            "CUDA_VISIBLE_DEVICES is read as nvidia-smi numbers them. "
            "To be sure, give UUIDs or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
