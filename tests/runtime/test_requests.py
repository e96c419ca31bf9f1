"""The two sides of the hook, with no supervisor: a service's reports, and a trainer that gives way."""

import os
import subprocess
import sys
import threading
import time

import pytest
from helpers import until

from tensorshare.core.errors import InputError
from tensorshare.core.latencies import Throttle
from tensorshare.hook import _tensorshare_serving as serving
from tensorshare.hook._tensorshare_yielding import Yielder
from tensorshare.runtime.keeper import requests
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.workloads import load

FOR_EVER = 1e18


@pytest.fixture
def service(tmp_path, monkeypatch):
    """This process, as a service."""
    folder = JobFolder(tmp_path / "service")
    folder.path.mkdir()
    requests.make_service(folder)
    monkeypatch.setenv("TENSORSHARE_JOB_DIR", str(folder.path))
    monkeypatch.setattr(serving, "_reporter", serving._Reporter())
    return folder


class Trainer:
    """Each `step` passes a gate in a thread of its own."""

    def __init__(self, folder, service, throttle):
        self.folder, self.told = folder, []
        requests.set_beside(folder, service)
        requests.write_throttle(folder, throttle, FOR_EVER)
        self.yielder = Yielder(str(folder.path), self.told.append)

    def step(self, work=None):
        self.told.clear()
        thread = threading.Thread(target=work or self.yielder.after_step, daemon=True)
        thread.start()
        return thread

    def stands_still(self, thread):
        return until(lambda: self.told) == [True] and thread.is_alive()

    def lapse(self):
        requests.write_throttle(self.folder, Throttle(1e6, 0.0, True), time.monotonic())


@pytest.fixture
def beside(tmp_path, service):
    made = []

    def make(**throttle):
        made.append(Trainer(JobFolder(tmp_path), service, Throttle(**throttle)))
        return made[-1]

    yield make
    for trainer in made:
        trainer.yielder._watch_modules(False)


def ends(thread):
    return until(lambda: not thread.is_alive())


def test_latencies_are_read_once(service):
    reports = requests.RequestReports(service, time.monotonic())
    for seconds in (0.1, 0.2, 0.6):
        serving.report_latency(seconds)
    traffic = reports.read(time.monotonic())
    assert traffic.latencies.figure_s(None) == pytest.approx(0.3)
    assert traffic.in_flight_s is None
    assert reports.read(time.monotonic()).latencies.count == 0
    assert requests.RequestReports(service, time.monotonic()).read(time.monotonic()).latencies.count == 0


def test_a_request_counts_its_queueing_and_its_failure(service):
    reports = requests.RequestReports(service, time.monotonic())
    with pytest.raises(KeyError), serving.request(waited_s=100):
        raise KeyError
    traffic = reports.read(time.monotonic())
    assert traffic.latencies.figure_s(None) > 100 > traffic.in_flight_s > 0


def test_the_record_does_not_grow_with_the_traffic(service, monkeypatch):
    for module in (serving, requests):
        monkeypatch.setattr(module, "RING", 8)
    reports = requests.RequestReports(service, time.monotonic())
    for batch, kept in ((range(5), range(5)), (range(6), range(6)), (range(30), range(22, 30))):
        for seconds in batch:
            serving.report_latency(seconds)
        assert reports.read(time.monotonic()).latencies.total_s == sum(kept)
    [file] = service.requests.iterdir()
    assert file.stat().st_size == serving.TALLY.size + 8 * serving.LATENCY.size


def test_outside_a_service_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSHARE_JOB_DIR", str(tmp_path))
    monkeypatch.setattr(serving, "_reporter", serving._Reporter())
    with serving.request():
        serving.report_latency(0.1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bad", ["0.1", None, float("nan"), float("inf")])
def test_a_latency_must_be_a_number(bad):
    with pytest.raises(ValueError, match="finite number of seconds"):
        serving.report_latency(bad)


def test_a_trainer_stands_still_until_the_last_request_ends(beside):
    trainer = beside(yields=True)
    assert ends(trainer.step())
    with serving.request():
        with serving.request():
            step = trainer.step()
            assert trainer.stands_still(step)
        step.join(0.1)
        assert step.is_alive()
    assert ends(step)
    assert trainer.told == [True, False]


def test_a_service_that_dies_in_a_request_frees_the_trainer(beside, service):
    code = "from tensorshare.hook._tensorshare_serving import request\nwith request(): print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], env=os.environ, **pipes) as server:
        server.stdout.readline()
        trainer = beside(yields=True)
        step = trainer.step()
        assert trainer.stands_still(step)
        server.kill()
    assert ends(step)
    requests.RequestReports(service, 0.0).read(time.monotonic())
    assert not list(service.requests.iterdir())


@pytest.mark.parametrize("throttle", [{"yields": True}, {"sleep_s": 1e6}, {"share": 0.0}])
def test_a_lease_that_lapses_frees_the_trainer(beside, throttle):
    trainer = beside(**throttle)
    with serving.request():
        step = trainer.step(lambda: [(trainer.yielder.after_step(), time.sleep(0.003)) for _ in range(2)])
        assert trainer.stands_still(step)
        trainer.lapse()
        assert ends(step)


def test_a_torch_model_yields_within_its_forward_and_its_backward_pass(beside):
    torch = pytest.importorskip("torch")
    net, trainer = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)), beside(yields=True)
    trainer.yielder.after_step()
    loss = net(torch.ones(2))
    for work in (lambda: net(torch.ones(2)), loss.backward):
        with serving.request():
            thread = trainer.step(work)
            assert trainer.stands_still(thread)
            assert net[0].weight.grad is None
        assert ends(thread)
    assert net[0].weight.grad is not None
    hooks = torch.nn.modules.module._global_forward_hooks
    assert hooks
    trainer.lapse()

    def unhooked_after_a_step():
        trainer.yielder.after_step()
        return not hooks

    until(unhooked_after_a_step)


def test_the_load_does_not_wait_for_the_service(service):
    reports, seen = requests.RequestReports(service, time.monotonic()), []

    def answer():
        seen.append(until(lambda: serving._reporter.in_flight + len(seen) == 3))  # all have arrived
        time.sleep(0.02)

    served = list(load.replay([0.0, 0.001, 0.002], answer, time.monotonic()))
    assert served[-1].latency_s >= sum(request.service_s for request in served) - 0.002
    assert reports.read(time.monotonic()).latencies.total_s >= 0.99 * sum(r.latency_s for r in served)


def test_steady_arrivals_are_seeded_and_have_their_rate():
    arrivals = list(load.steady(50, 100, seed=1))
    assert arrivals == sorted(load.steady(50, 100, seed=1)) != list(load.steady(50, 100, seed=2))
    assert len(arrivals) == pytest.approx(5000, rel=0.05)


def test_arrivals_are_read_as_saved(tmp_path):
    path = tmp_path / "arrivals.csv"
    for saved in (
        b'\xef\xbb\xbf"arrival_s"\r\n"2.5"\r\n\r\n1e-3\r\n',
        b",Arrival_s,note\n0,2.5,slow\n1,0.001,\n",
        b"2.5,\n0.001,",
    ):
        path.write_bytes(saved)
        assert load.read_arrivals(path) == [0.001, 2.5]
    for text, message in (("1\n-2", "line 2"), ("0,1.5", "line 1"), ("nan", "line 1"), ("", "no arrivals")):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            load.read_arrivals(path)
