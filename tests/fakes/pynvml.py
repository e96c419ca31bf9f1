"""Stands in for NVML, in the tests and in the supervisors that they start.

The cards are read afresh on every call from the JSON file that FAKE_NVML names. A card's `errors`
maps a function to the error code that it raises. Names and codes are checked against the real module.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_GPU_IS_LOST = 15
NVML_COMPUTEMODE_DEFAULT = 0
NVML_COMPUTEMODE_EXCLUSIVE_PROCESS = 3
MIB = 2**20


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__({9: "Driver Not Loaded", 15: "GPU is lost"}.get(value, f"error {value}"))
        self.value = value


def _cards():
    return json.loads(Path(os.environ["FAKE_NVML"]).read_text())


def _card(uuid, function):
    for card in _cards():
        if card["uuid"] == uuid:
            if function in card.get("errors", {}):
                raise NVMLError(card["errors"][function])
            return card
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def _whole_cards():
    return [card for card in _cards() if card["uuid"].startswith("GPU-")]


def nvmlInit():
    if _cards() is None:
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED)


def nvmlSystemGetDriverVersion():
    return os.environ.get("FAKE_DRIVER", "550.1")


def nvmlDeviceGetCount():
    return len(_whole_cards())


def nvmlDeviceGetHandleByIndex(index):
    return _card(_whole_cards()[index]["uuid"], "Handle")["uuid"]


def nvmlDeviceGetHandleByUUID(uuid):
    return _card(uuid, "Handle")["uuid"]


def nvmlDeviceGetUUID(handle):
    return handle


def nvmlDeviceGetName(handle):
    return _card(handle, "Name").get("name", "Fake GPU")


def nvmlDeviceGetComputeMode(handle):
    exclusive = _card(handle, "ComputeMode").get("exclusive")
    return NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if exclusive else NVML_COMPUTEMODE_DEFAULT


def nvmlDeviceGetMemoryInfo(handle):
    card = _card(handle, "MemoryInfo")
    total, used = card.get("total_mib", 16000) * MIB, card.get("used_mib", 0) * MIB
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=_card(handle, "UtilizationRates").get("busy_pct", 20), memory=5)


def nvmlDeviceGetPowerUsage(handle):
    """The card's `watts`, if it has any."""
    card = _card(handle, "PowerUsage")
    if "watts" not in card:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return card["watts"] * 1000


def nvmlDeviceGetTotalEnergyConsumption(handle):
    card = _card(handle, "TotalEnergyConsumption")
    if "watts" not in card:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return round(card["watts"] * 1000 * time.monotonic())


def nvmlDeviceGetProcessUtilization(handle, since):
    """The card's `samples`: each a process id and its percentage."""
    samples = _card(handle, "ProcessUtilization").get("samples")
    if not samples:
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return [SimpleNamespace(pid=pid, smUtil=busy_pct) for pid, busy_pct in samples]


def nvmlDeviceGetComputeRunningProcesses(handle):
    """The card's `processes`, else each process that was given this card and sets FAKE_GPU_MIB."""
    import psutil

    listed = _card(handle, "ComputeRunningProcesses").get("processes")
    if listed is None:
        listed = [
            (process.pid, int(env["FAKE_GPU_MIB"]) * MIB)
            for process in psutil.process_iter(["environ"])
            if "FAKE_GPU_MIB" in (env := process.info["environ"] or {})
            and env.get("CUDA_VISIBLE_DEVICES") == handle
        ]
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in listed]
