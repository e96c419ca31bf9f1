"""Records of production inference services."""

from typing import TYPE_CHECKING

from tensorshare.datasets.sources import AZURE

if TYPE_CHECKING:
    import pandas


def azure_requests() -> "pandas.DataFrame":
    """When 8,819 requests reached an LLM service, in about an hour. `arrival_s` counts from the first."""
    import pandas

    stamps = pandas.read_csv(AZURE.fetch("AzureLLMInferenceTrace_code.csv")).TIMESTAMP
    times = pandas.to_datetime(stamps, format="ISO8601").sort_values(ignore_index=True)
    requests = pandas.DataFrame({"arrival_s": (times - times[0]).dt.total_seconds()})
    requests.attrs["origin"] = "Microsoft Azure's LLM inference trace of 2023 (CC BY 4.0)"
    return requests
