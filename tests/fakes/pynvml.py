"""Stands in for NVML, in the tests and in the supervisors that they start.

Memory, utilisation and the list of processes follow the jobs on the cards of `fake_cards`. A card's
`busy_pct`, `processes` and `samples` replace those, `host_pids` gives process ids as in a container, and
`errors` maps a function to the code that it raises. Names and codes are checked against the real module.

A card with `sm_pct` has GPM, and its kernels fill that percentage of its SMs. `gpm_status` is the code with
which each of its GPM metrics fails.
"""

import ctypes
import math
import os
import time
from contextlib import closing
from types import SimpleNamespace

import fake_cards
from fake_cards import MIB

NVML_SUCCESS = 0
NVML_ERROR_UNINITIALIZED = 1
NVML_ERROR_INVALID_ARGUMENT = 2
NVML_ERROR_NOT_SUPPORTED = 3
NVML_ERROR_NO_PERMISSION = 4
NVML_ERROR_NOT_FOUND = 6
NVML_ERROR_DRIVER_NOT_LOADED = 9
NVML_ERROR_TIMEOUT = 10
NVML_ERROR_GPU_IS_LOST = 15
NVML_ERROR_ARGUMENT_VERSION_MISMATCH = 25
NVML_COMPUTEMODE_DEFAULT = 0
NVML_COMPUTEMODE_EXCLUSIVE_PROCESS = 3
NVML_DEVICE_MIG_ENABLE = 1
NVML_GPM_METRIC_GRAPHICS_UTIL = 1
NVML_GPM_METRIC_SM_UTIL = 2
NVML_GPM_METRICS_GET_VERSION = 1
NVML_GPM_SUPPORT_VERSION = 1
_GPM_METRICS = 98  # The real array's length differs between releases.
_GPM_REFRESH_S = 0.1
_ON_THE_HOST = 2**22  # No process here has an id this high.


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__({9: "Driver Not Loaded", 15: "GPU is lost"}.get(value, f"error {value}"))
        self.value = value


def _card(uuid, function):
    for card in fake_cards.cards():
        if card["uuid"] == uuid:
            if function in card.get("errors", {}):
                raise NVMLError(card["errors"][function])
            return card
    raise NVMLError(NVML_ERROR_NOT_FOUND)


def nvmlInit():
    if fake_cards.cards() is None:
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED)


def nvmlSystemGetDriverVersion():
    return os.environ.get("FAKE_DRIVER", "550.1")


def nvmlDeviceGetCount():
    return len(fake_cards.whole_cards())


def nvmlDeviceGetHandleByIndex(index):
    return _card(fake_cards.whole_cards()[index]["uuid"], "Handle")["uuid"]


def nvmlDeviceGetHandleByUUID(uuid):
    return _card(uuid, "Handle")["uuid"]


def nvmlDeviceGetUUID(handle):
    return handle


def nvmlDeviceGetName(handle):
    return _card(handle, "Name").get("name", "Fake GPU")


def nvmlDeviceGetPciInfo(handle):
    return SimpleNamespace(domain=0, bus=_card(handle, "PciInfo").get("bus", 0), device=0)


def nvmlDeviceGetMigMode(handle):
    card = _card(handle, "MigMode")
    if not card.get("mig"):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return [NVML_DEVICE_MIG_ENABLE] * 2  # The current mode, and the pending one.


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(handle, index):
    slices = fake_cards.slices_of(_card(handle, "MigDeviceHandleByIndex"))
    if index >= len(slices):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return slices[index]["uuid"]


def nvmlDeviceGetComputeMode(handle):
    exclusive = _card(handle, "ComputeMode").get("exclusive")
    return NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if exclusive else NVML_COMPUTEMODE_DEFAULT


def nvmlDeviceGetMemoryInfo(handle):
    card = _card(handle, "MemoryInfo")
    if card.get("mig"):
        raise NVMLError(NVML_ERROR_NO_PERMISSION)
    total, free = card.get("total_mib", 16000) * MIB, fake_cards.free_mib(card) * MIB
    return SimpleNamespace(total=total, used=total - free, free=free)


def _busy_pct(card):
    with closing(fake_cards.KernelLog(card)) as log:
        return {pid + _ON_THE_HOST * card.get("host_pids", 0): pct for pid, pct in log.busy_pct().items()}


def nvmlDeviceGetUtilizationRates(handle):
    card = _card(handle, "UtilizationRates")
    if card.get("mig") or "parent" in card:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return SimpleNamespace(gpu=card.get("busy_pct", round(sum(_busy_pct(card).values()))), memory=5)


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
    card = _card(handle, "ProcessUtilization")
    if "parent" in card:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    if not (samples := card.get("samples", _busy_pct(card).items())):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return [SimpleNamespace(pid=pid, smUtil=round(busy_pct)) for pid, busy_pct in samples]


def nvmlDeviceGetComputeRunningProcesses(handle):
    card = _card(handle, "ComputeRunningProcesses")
    shift = _ON_THE_HOST * card.get("host_pids", 0)
    found = [(pid + shift, round(mib * MIB)) for pid, mib in fake_cards.holders(card).items()]
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in card.get("processes", found)]


def nvmlDeviceGetGraphicsRunningProcesses(handle):
    """The card's `graphics`. Many of a desktop's processes have a compute context too."""
    found = _card(handle, "GraphicsRunningProcesses").get("graphics", ())
    return [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in found]


class c_nvmlGpmMetric_t(ctypes.Structure):
    _fields_ = (("metricId", ctypes.c_uint), ("nvmlReturn", ctypes.c_uint), ("value", ctypes.c_double))


class c_nvmlGpmMetricsGet_t(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint),
        ("numMetrics", ctypes.c_uint),
        ("sample1", ctypes.c_void_p),
        ("sample2", ctypes.c_void_p),
        ("metrics", c_nvmlGpmMetric_t * _GPM_METRICS),
    )


_gpm_samples = {}  # By its pointer, each buffer has the time and the card of its sample, or None if unread.


def nvmlGpmQueryDeviceSupport(device):
    supported = "sm_pct" in _card(device, "GpmQueryDeviceSupport")
    return SimpleNamespace(version=NVML_GPM_SUPPORT_VERSION, isSupportedDevice=int(supported))


def nvmlGpmSampleAlloc():
    _gpm_samples[pointer := len(_gpm_samples) + 1] = None
    return pointer


def nvmlGpmSampleGet(device, gpmSample):
    card = _card(device, "GpmSampleGet")
    if gpmSample not in _gpm_samples:
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    if "sm_pct" not in card:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    _gpm_samples[gpmSample] = (time.monotonic(), card)
    return gpmSample


def nvmlGpmMetricsGet(metricsGet):
    """NVIDIA asks for samples over 100 ms apart. It promises nothing of closer ones, which give NaN here."""
    if metricsGet.version != NVML_GPM_METRICS_GET_VERSION:
        raise NVMLError(NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
    pointers = {metricsGet.sample1, metricsGet.sample2}
    if len(pointers & _gpm_samples.keys()) < 2 or not 0 < metricsGet.numMetrics <= _GPM_METRICS:
        raise NVMLError(NVML_ERROR_INVALID_ARGUMENT)
    first, second = _gpm_samples[metricsGet.sample1], _gpm_samples[metricsGet.sample2]
    for metric in metricsGet.metrics[: metricsGet.numMetrics]:
        if not (first and second):
            metric.nvmlReturn = NVML_ERROR_UNINITIALIZED
            continue
        card = second[1]
        shares = {NVML_GPM_METRIC_GRAPHICS_UTIL: 1, NVML_GPM_METRIC_SM_UTIL: card["sm_pct"] / 100}
        status = NVML_SUCCESS if metric.metricId in shares else NVML_ERROR_INVALID_ARGUMENT
        metric.nvmlReturn = card.get("gpm_status", status)
        if metric.nvmlReturn == NVML_SUCCESS:
            pct = card.get("busy_pct", sum(_busy_pct(card).values())) * shares[metric.metricId]
            metric.value = pct if second[0] - first[0] > _GPM_REFRESH_S else math.nan
    return metricsGet
