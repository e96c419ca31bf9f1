"""Services in real labs. They make their latencies up, so that nothing here rests on timing."""

import json
import os
import sys

import pytest
from helpers import AWKWARD, TESTS, alive, drawn, process_of, profile, rows, stepper, supervisor_of, until
from test_mps import fake_mps as fake_mps

import tensorshare as ts
from tensorshare.cli import main
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.reports import StepReports
from tensorshare.runtime.store import Store

LIMIT_S = 100.0


class Server:
    def __init__(self, folder):
        self._orders = folder / "orders"
        self.tell(1)

    def tell(self, order):
        self._orders.with_suffix(".new").write_text(str(order))
        self._orders.with_suffix(".new").replace(self._orders)

    def job(self, name="api", env=None, **options):
        objective = ts.Objective(LIMIT_S, 95, window_s=0.5, **options)
        command = [sys.executable, TESTS / "scripts" / "server.py", self._orders]
        return ts.Job(command, name, env=env, objective=objective)


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


def trainer(lab, name="trainer", limit=float("inf"), **options):
    Store(lab.path).measurements.add_profile(
        profile(name, kind=lab.measurements().device, peak_memory_mib=10.0)
    )
    return stepper(name, 10**6, limit, **options)


def steps(run):
    return rows(run).steps_done["trainer"]


def test_a_trainer_yields_to_a_service_and_outlives_it(lab, server, tmp_path):
    run = lab.run([trainer(lab), server.job(AWKWARD)])
    until(lambda: steps(run) and run.status().latencies().trainer_share.max() > 0)
    assert rows(run).launch_s[AWKWARD] < rows(run).launch_s["trainer"]
    assert f"beside the service {AWKWARD}" in run.events().detail.tolist()

    hook = StepReports(JobFolder.of(lab.path, 1).steps)
    server.tell("hold")
    until(lambda: hook.read(False).standing_still)
    before, windows = hook.read(False).steps, run.status().services().windows[0]
    supervisor = supervisor_of(lab)
    for process in (*supervisor.children(), supervisor):  # the keepers too, so that none restarts it
        process.suspend()
    try:
        until(lambda: hook.read(False).steps > before + 5)  # though the request is still in flight
    finally:
        for process in supervisor.children():
            process.resume()
        supervisor.kill()
    until(lambda: not alive(supervisor))
    until(lambda: not run.finished and hook.read(False).standing_still)  # under a new supervisor

    server.tell(1)
    until(lambda: run.status().services().windows[0] > windows)
    server.tell("end")
    until(lambda: rows(run).state[AWKWARD] == "done")
    before = steps(run)
    until(lambda: steps(run) > before)
    run.cancel()

    report = run.status()
    [service] = report.services().to_dict("records")
    assert service["windows_met"] == service["windows"] == report.latencies().latency_s.count()
    assert 1 <= service["latency_s"] < LIMIT_S
    assert "met its p95 objective of 100.00 s" in str(report)
    assert "slowdown is unknown" not in str(report)
    assert report.coruns().empty
    assert rows(report).energy_j.isna().all()
    ts.widgets.save_report(report, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "p95 latency against its objective" in page
    assert "<img" not in page
    assert "No service" in drawn(ts.widgets.latency_history(lab.run([]).status()))


def test_an_objective_missed_alone_is_reported_and_keeps_trainers_out(lab, server):
    server.tell(2 * LIMIT_S)
    run = lab.run([server.job(), trainer(lab)])
    until(lambda: "cannot be met even alone" in str(run))
    assert run.status().services().unattainable[0]
    # The reason may be another until the service's memory has first been read.
    until(lambda: "api misses its objective even alone" in " ".join(run.status().holds))
    assert rows(run).state["trainer"] == "queued"


@pytest.fixture
def mps_lab(open_lab, fake_gpus, fake_mps):
    fake_gpus([{"uuid": "GPU-a", "watts": 200}])
    return open_lab(["cuda:0"])


def test_under_mps_a_client_is_terminated_before_it_is_killed(mps_lab, server, fake_mps):
    on_gpu = {"FAKE_GPU_MIB": 100}
    run = mps_lab.run([server.job(mps=True, env=on_gpu), trainer(mps_lab, env=on_gpu)], "gpucolo")
    api, training = process_of(run, "api"), process_of(run, "trainer")
    until(lambda: all(JobFolder.of(mps_lab.path, job).read_mps_server() for job in (1, 2)))
    assert training.environ()["CUDA_MPS_PIPE_DIRECTORY"] == api.environ()["CUDA_MPS_PIPE_DIRECTORY"]
    run.cancel("api")
    assert fake_mps() == ["start GPU-a", f"terminate_client 4194305 {api.pid} A"]
    run.cancel()
    assert fake_mps()[2:] == [f"terminate_client 4194305 {training.pid} A", "quit"]
    jobs = rows(run)
    assert 0 < jobs.energy_j.sum() <= 200 * (jobs.end_s.max() + 30)
    assert "by NVML" in str(run)


def test_a_daemon_that_cannot_start_fails_the_service(mps_lab, server, monkeypatch):
    monkeypatch.setenv("FAKE_MPS", "broken")
    assert "-d failed" in rows(mps_lab.run(server.job(mps=True)).wait(60)).error["api"]


def test_what_a_service_cannot_do_is_refused(lab, server):
    with pytest.raises(ts.InputError, match="in place of max_slowdown"):
        ts.Job("true", max_slowdown=2, objective=ts.Objective(1))
    with pytest.raises(ts.InputError, match=r"takes ts\.Objective"):
        ts.Job("true", objective=0.05)
    with pytest.raises(ts.InputError, match="MPS needs a GPU"):
        lab.run(server.job(mps=True))
    for call in (lab.forecast, lab.measure_pairs):
        with pytest.raises(ts.InputError, match="is a service"):
            call([server.job(), trainer(lab)])
    with pytest.raises(ts.InputError, match="Cannot read"):
        ts.workloads.service(ts.Objective(1), "no-such-trace.csv")
    assert "watched as it runs" in str(lab.profile(server.job()))
    assert "is a service" in str(lab.select_pairs([server.job(), trainer(lab)]).to_frame().reason[0])
    assert not lab.runs()


def test_a_silent_service_from_the_command_line_is_retried_as_one(lab, capsys):
    given = ["--lab", os.fspath(lab.path), "--json", "--latency-s", "0.05", "--percentile", "99"]
    assert main(["run", *given, "--retries", "1", "--name", "api", "--", "false"]) == 1
    assert "reported no latency" in str(json.loads(capsys.readouterr().out))
    assert rows(run := lab.runs()[0]).attempt["api"] == 2
    assert run.status().services().statistic.tolist() == ["p99"]
    assert main(["submit", "--lab", os.fspath(lab.path), "--percentile", "99", "--", "true"]) == 2
