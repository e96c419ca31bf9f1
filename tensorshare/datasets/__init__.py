"""This project's own measurements, and public measurements and traces, fetched from their makers."""

from tensorshare.datasets.own import bundled
from tensorshare.datasets.public import gavel, lucid
from tensorshare.datasets.public_serving import alibaba, azure_requests
from tensorshare.datasets.public_traces import itp, philly

__all__ = ["alibaba", "azure_requests", "bundled", "gavel", "itp", "lucid", "philly"]
