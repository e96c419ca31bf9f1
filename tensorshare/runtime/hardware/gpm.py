"""Reads how busy a card's streaming multiprocessors (SMs) are, through NVML's GPU Performance Monitoring.

Cards from Hopper on have GPM. A figure is the mean between two samples of the card's counters. It leaves out
memory bandwidth, so only a measured pair shows contention for that.
"""

from typing import Any

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.hardware import nvml

LEAST_SPAN_S = 0.1  # The card refreshes its counters this often, so two samples must be further apart.


class SmActivity:
    """The SM activity of one card, over spans of time that follow one another."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []  # These two take turns at holding the latest sample.
        self._sampled_at: float | None = None

    def over(self, handle: Any, since: float, until: float) -> float | None:
        """Sample the card at the time `until`, and return the mean share of its SMs in use from `since` on.

        The result is None unless the last call was at `since`, and that was long enough ago.

        Raises:
            DeviceError: If the card has no GPM, or gives no figure.
        """
        sampled_at, self._sampled_at = self._sampled_at, None
        if not self._buffers:
            if not _required("GpmQueryDeviceSupport", handle).isSupportedDevice:
                raise DeviceError("the card has no GPM")
            self._buffers = [_required("GpmSampleAlloc") for _ in range(2)]
        self._buffers.reverse()
        _required("GpmSampleGet", handle, self._buffers[1])
        self._sampled_at = until
        if sampled_at != since or until - since <= LEAST_SPAN_S:
            return None
        request = nvml.named("c_nvmlGpmMetricsGet_t")()
        request.version, request.numMetrics = nvml.named("NVML_GPM_METRICS_GET_VERSION"), 1
        request.sample1, request.sample2 = self._buffers
        request.metrics[0].metricId = nvml.named("NVML_GPM_METRIC_SM_UTIL")
        metric = _required("GpmMetricsGet", request).metrics[0]
        # A metric has a status of its own, and can fail though the call has succeeded.
        if metric.nvmlReturn or not 0 <= metric.value <= 100:
            raise DeviceError("GPM gave no figure for SM activity")
        return float(metric.value) / 100


def _required(function: str, *arguments: object) -> Any:
    answer, refusal = nvml.ask(function, *arguments)
    if refusal:
        raise DeviceError(f"NVML's {function} was refused: {refusal}")
    return answer
