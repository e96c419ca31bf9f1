import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import until
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from tensorshare.core.errors import InputError
from tensorshare.core.latencies import Latencies
from tensorshare.core.objective import Objective
from tensorshare.runtime.hardware import prometheus

VLLM = "vllm:e2e_request_latency_seconds"


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.answering.wait()
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/metrics")
        self.end_headers()
        self.wfile.write(self.server.page.encode() or generate_latest(self.server.registry))

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        server.registry, server.asked, server.answering = CollectorRegistry(), [], threading.Event()
        server.histogram = Histogram(
            VLLM, "", ["model_name"], registry=server.registry, buckets=[0.3, 0.5, 1]
        )
        server.histogram.labels("a").observe(9)
        server.url, server.page = f"http://127.0.0.1:{server.server_port}", ""
        server.answering.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def scrape(server, monkeypatch):
    monkeypatch.setattr(prometheus, "TIMEOUT_S", 60)
    scrapers = []

    def start(metric=VLLM, path="/metrics"):
        scrapers.append(prometheus.Scraper(server.url + path, metric, 0.01))
        return scrapers[-1]

    yield start
    for scraper in scrapers:
        scraper.close()


def test_only_new_requests_of_the_chosen_series_count(server, scrape, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)  # a proxy would be asked for the whole address
    scraper, found = scrape(VLLM + '{model_name="a"}'), Latencies()
    until(lambda: len(server.asked) > 1)
    server.answering.clear()
    server.histogram.labels("b").observe(5)
    for seconds in (0.1, 0.2, 0.4, 0.9):
        server.histogram.labels("a").observe(seconds)
    server.answering.set()
    until(lambda: found.add(scraper.read(0).latencies) or (found.count == 4 and found.total_s > 1.5))
    assert found.figure_s(None) == pytest.approx(0.4)
    assert found.figure_s(75) == pytest.approx(0.5)
    assert set(server.asked) == {"/metrics"}


def test_a_server_that_hangs_holds_nobody_up(server, scrape):
    server.answering.clear()
    scraper = scrape()
    until(lambda: server.asked)
    assert scraper.read(0).latencies.count == 0
    assert len(server.asked) == 1  # it has yet to be answered


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"metric": "other_ms"}, "has no histogram other_ms"),
        ({"path": "/moved"}, "302, and points to /metrics"),
    ],
)
def test_a_fault_is_named(server, scrape, options, fault):
    scraper = scrape(**options)
    assert fault in until(lambda: scraper.read(0).fault)
    assert len(set(server.asked)) == 1


def triton(fast, slow, total_ms):
    name = "nv_inference_first_response_histogram_ms"
    page = f"""# TYPE {name} histogram
{name}_count{{model="m",version="1"}} {fast + slow}
{name}_sum{{model="m",version="1"}} {total_ms}
{name}_bucket{{model="m",version="1",le="100"}} {fast}
{name}_bucket{{model="m",version="1",le="+Inf"}} {fast + slow}
"""
    return prometheus.totals_in(page, name)


def test_milliseconds_a_restart_and_the_open_bucket():
    assert prometheus.between(triton(5, 0, 100), triton(7, 0, 160)).figure_s(None) == pytest.approx(0.03)
    restarted = prometheus.between(triton(500, 0, 9000), triton(2, 2, 4100))
    assert restarted.count == 4
    assert restarted.figure_s(95) == pytest.approx(2.0)


def tgi(name, latencies, labels=""):
    """A page as TGI's exporter writes it: 35 buckets that grow by half, and no braces without labels."""
    edges = [*(0.0001 * 1.5**power for power in range(1, 36)), math.inf]
    lines = ["# TYPE tgi_request_count counter", f"tgi_request_count {len(latencies)}", ""]
    if latencies:  # A histogram appears with its first value.
        lines.append(f"# TYPE {name} histogram")
        for edge in edges:
            series = ",".join(filter(None, [labels, f'le="{str(edge).replace("inf", "+Inf")}"']))
            lines.append(f"{name}_bucket{{{series}}} {sum(value <= edge for value in latencies)}")
        braces = f"{{{labels}}}" if labels else ""
        lines += [f"{name}_sum{braces} {sum(latencies)}", f"{name}_count{braces} {len(latencies)}", ""]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("tgi_request_duration", ""),
        ("tgi_request_mean_time_per_token_duration", ""),
        ("tgi_batch_inference_duration", 'method="decode"'),
    ],
)
def test_tgis_durations_are_read_as_seconds(server, scrape, name, labels):
    metric = f"{name}{{{labels}}}" if labels else name
    server.page = tgi(name, [], labels)
    scraper, found = scrape(Objective(1.0, metrics_url=server.url, metric=metric).metric), Latencies()
    until(lambda: len(server.asked) > 1)
    server.page = tgi(name, [0.2, 0.2, 0.2, 1.4], labels)
    until(lambda: found.add(scraper.read(0).latencies) or found.count == 4)
    assert found.figure_s(None) == pytest.approx(0.5)
    assert 0.2 / 1.5 < found.figure_s(50) < 0.2 * 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latency_s": 0}, "latency_s must be a number above 0"),
        ({"latency_s": "50ms"}, "latency_s must be a number"),
        ({"percentile": 0.95}, "such as 95"),
        ({"percentile": "p95"}, "such as 95"),
        ({"percentile": 100}, "under 100"),
        ({"window_s": 0.01}, "at least 0.5"),
        ({"split": 50}, "at most 1"),
        ({"mps": "yes"}, "True or False"),
        ({"metric": VLLM}, "together"),
        ({"metric": VLLM, "metrics_url": "server.invalid:8000"}, "whole address"),
        ({"metric": VLLM, "metrics_url": "file:///metrics"}, "whole address"),
        ({"metric": VLLM, "metrics_url": "http://server.invalid:port/"}, "whole address"),
        ({"metric": VLLM, "metrics_url": "http://me:secret@server.invalid/"}, "^(?!.*secret).*password"),
        ({"metric": "latency", "metrics_url": "http://server.invalid/"}, "unit .* is unknown"),
        ({"metric": "tgi_request_input_length", "metrics_url": "http://server.invalid/"}, "TGI's durations"),
        ({"metric": "other_duration", "metrics_url": "http://server.invalid/"}, "unit .* is unknown"),
        ({"metric": "rate(x_seconds[5m])", "metrics_url": "http://server.invalid/"}, "must be a name"),
    ],
)
def test_a_bad_objective_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Objective(**{"latency_s": 0.1} | options)
