"""Public records of production inference services: request arrivals and GPU utilisation."""

from typing import TYPE_CHECKING

from tensorshare.core.arguments import check_flag
from tensorshare.datasets.sources import ALIBABA, AZURE

if TYPE_CHECKING:
    import pandas

NEARLY_COMPLETE = 0.9  # A pod is kept if it has more than this share of its readings.


def azure_requests() -> "pandas.DataFrame":
    """Return the times at which 8,819 requests reached an LLM service on Azure, over about an hour.

    The one column, `arrival_s`, counts from the first request. The data is under CC BY 4.0. It is downloaded
    once, or read from the folder `TENSORSHARE_DATA`.

    Example:
        >>> ts.datasets.azure_requests().to_csv("arrivals.csv", index=False)
    """
    import pandas

    stamps = pandas.read_csv(AZURE.fetch("AzureLLMInferenceTrace_code.csv")).TIMESTAMP
    times = pandas.to_datetime(stamps, format="ISO8601").sort_values(ignore_index=True)
    requests = pandas.DataFrame({"arrival_s": (times - times[0]).dt.total_seconds()})
    requests.attrs["origin"] = "Microsoft Azure's LLM inference trace of 2023 (CC BY 4.0)"
    return requests


def alibaba(*, memory: bool = False) -> "pandas.DataFrame":
    """Return the GPU utilisation, in percent, of 94 of Alibaba's serving pods, every 57 s for 23 hours.

    Each column is one of the pods, out of 143, that have over 90% of their readings. Gaps are NaN. The data
    is for research or study only. It is downloaded once, or read from the folder `TENSORSHARE_DATA`.

    Args:
        memory: Return the same pods' GPU memory instead, in MiB.

    Example:
        >>> ts.datasets.alibaba().mean().nlargest(5)
    """
    check_flag(memory=memory)
    series = _by_pod("pod_gpu_duty_cycle_anon.tar.gz")
    series = series.loc[:, series.notna().mean() > NEARLY_COMPLETE]
    if memory:
        series = _by_pod("pod_gpu_memory_used_bytes_anon.tar.gz").reindex_like(series) / 2**20
    series.attrs["origin"] = "Alibaba's GenAI serving trace (for research or study)"
    return series


def _by_pod(name: str) -> "pandas.DataFrame":
    import pandas

    rows = pandas.read_csv(ALIBABA.fetch(name))
    rows["time_s"] = rows.timestamp_anon - rows.timestamp_anon.min()
    return rows.pivot_table("value", "time_s", "container_ip").rename_axis(columns=None)
