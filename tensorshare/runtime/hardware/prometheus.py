"""Reads a service's latencies from a histogram on its Prometheus page, in a thread of its own."""

import http.client
import math
import threading
import time
from collections import Counter
from contextlib import closing
from queue import SimpleQueue
from urllib.parse import urlsplit

from tensorshare.core.latencies import Latencies, Traffic
from tensorshare.core.objective import parse_metric

TIMEOUT_S = 2.0
MOST_MIB = 16

# This counts the requests so far, by a series' labels and then by a bucket's upper edge in seconds. The key
# None holds the sum of their latencies.
Totals = dict[frozenset[tuple[str, str]], dict[float | None, float]]


class Scraper:
    """Fetches a service's Prometheus page every `every_s` seconds in a thread, and collects latencies."""

    def __init__(self, url: str, metric: str, every_s: float) -> None:
        self._url, self._metric, self._every_s = url, metric, every_s
        self._found: SimpleQueue[Latencies] = SimpleQueue()
        self._fault = ""
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def read(self, now: float) -> Traffic:
        """Return the latencies that have come in since the last call, and any fault. This never waits."""
        parts = [self._found.get() for _ in range(self._found.qsize())]
        return Traffic(Latencies.merged(parts), fault=self._fault)

    def close(self) -> None:
        """Tell the thread to stop, without waiting for it."""
        self._closed.set()

    def _watch(self) -> None:
        before: Totals | None = None
        while not self._closed.is_set():
            try:
                totals = totals_in(fetch(self._url), self._metric)
                if before is not None:
                    self._found.put(between(before, totals))
                before = totals
                self._fault = "" if totals else f"{self._url} has no histogram {self._metric}"
            except (OSError, ValueError, OverflowError, ImportError, http.client.HTTPException) as error:
                before, self._fault = (
                    None,
                    f"{self._url} cannot be read: {str(error) or type(error).__name__}",
                )
            self._closed.wait(self._every_s)


def fetch(url: str) -> str:
    """Return the page at a URL. No other address is asked: `http.client` follows no proxy or redirect.

    Raises:
        ValueError: If the status is not 200, or the page is too large, too slow or cut short.
    """
    parts, deadline = urlsplit(url), time.monotonic() + TIMEOUT_S
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with closing(connect(parts.netloc, timeout=TIMEOUT_S)) as connection:
        path = parts._replace(scheme="", netloc="", fragment="").geturl()
        connection.request("GET", path or "/", headers={"Accept": "text/plain"})
        response, page = connection.getresponse(), bytearray()
        if response.status != http.client.OK:
            moved = response.getheader("Location")
            raise ValueError(f"it answers {response.status}" + (f", and points to {moved}" if moved else ""))
        while chunk := response.read1(2**16):
            page += chunk
            if len(page) > MOST_MIB << 20 or time.monotonic() > deadline:
                raise ValueError(f"it is over {MOST_MIB} MiB, or takes over {TIMEOUT_S:g} s")
        if response.length:
            raise ValueError("it is cut short")
    return page.decode(errors="replace")


def totals_in(page: str, metric: str) -> Totals:
    """Return the totals of each series on a page that matches `metric` and has a sum and a +Inf bucket."""
    from prometheus_client.parser import text_string_to_metric_families

    name, wanted, unit_s = parse_metric(metric)
    # The parser is slow, and would hold up the supervisor: give it only the lines that matter.
    lines = [line for line in page.split("\n") if line.startswith((f"{name}_bucket", f"{name}_sum"))]
    totals: Totals = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            labels = dict(sample.labels)
            edge = labels.pop("le", None)
            if wanted.items() <= labels.items() and math.isfinite(sample.value):
                series = totals.setdefault(frozenset(labels.items()), {})
                if sample.name == f"{name}_sum":
                    series[None] = sample.value * unit_s
                elif sample.name == f"{name}_bucket" and edge is not None:
                    series[float(edge) * unit_s] = sample.value
    return {labels: series for labels, series in totals.items() if None in series and math.inf in series}


def between(before: Totals, after: Totals) -> Latencies:
    """Return the latencies of the requests that ended between two readings of the totals."""
    found = Latencies()
    for labels, series in after.items():
        earlier = before.get(labels, {})
        if any(series.get(key, -1.0) < value for key, value in earlier.items()):
            earlier = {}  # A total has fallen, so the server has restarted.
        buckets, low, below = Counter[tuple[float, float]](), 0.0, 0
        for edge in sorted(edge for edge in series if edge is not None):
            up_to = max(below, round(series[edge] - earlier.get(edge, 0.0)))
            buckets[low, edge], low, below = up_to - below, edge, up_to
        found.add(Latencies(series[None] - earlier.get(None, 0.0), +buckets))
    return found
