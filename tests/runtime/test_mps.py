import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from helpers import TESTS, until
from on_device import Jobs

import tensorshare as ts
from tensorshare.core.errors import DeviceError
from tensorshare.runtime.hardware.discovery import find_devices
from tensorshare.runtime.keeper.process import LEASE_S
from tensorshare.runtime.mps.daemon import CONTROL, PIPE_VARIABLE, MpsDaemon


@pytest.fixture
def daemon():
    with tempfile.TemporaryDirectory() as short:
        yield MpsDaemon(Path(short, "mps"))


@pytest.fixture
def fake_mps(tmp_path, monkeypatch):
    """Puts the fake control program on the PATH. Call it for what that has been told."""
    log = tmp_path / "mps.log"
    log.touch()
    monkeypatch.setenv("PATH", f"{TESTS / 'fakes'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_MPS_LOG", str(log))
    monkeypatch.setattr("tensorshare.runtime.mps.daemon.TIMEOUT_S", 60)
    return lambda: log.read_text().splitlines()


@pytest.fixture
def client():
    with ExitStack() as stack:

        def start(env, command=("sh", "-c", "echo; exec sleep 600")):
            process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE)
            )
            stack.callback(process.kill)
            assert process.stdout.readline()
            return process

        yield start


def test_a_private_daemon_knows_its_clients_and_ends_only_ours(daemon, fake_mps, client):
    daemon.start("GPU-a")
    daemon.start("GPU-a")
    assert daemon.folder.stat().st_mode & 0o777 == 0o700
    ours, other = (client(daemon.environment(40) | {"FAKE_GPU_MIB": "1"}).pid for _ in range(2))
    unattached = client({"FAKE_GPU_MIB": "1"}).pid
    until(lambda: daemon.clients().keys() == {ours, other})
    daemon.terminate({ours, unattached})
    daemon.stop()
    assert fake_mps() == ["start GPU-a", f"terminate_client 4194305 {ours} A", "quit"]
    assert not daemon.folder.exists()


def test_a_termination_that_fails_says_so(daemon, fake_mps, client, monkeypatch):
    daemon.start("GPU-a")
    pid = client(daemon.environment() | {"FAKE_GPU_MIB": "1"}).pid
    clients = until(daemon.clients)
    monkeypatch.setattr(daemon, "clients", lambda: clients)
    monkeypatch.setenv("FAKE_MPS", "refusing")
    with pytest.raises(DeviceError, match="answered '1'"):
        daemon.terminate({pid})
    monkeypatch.setenv("FAKE_MPS", "hung")
    monkeypatch.setattr("tensorshare.runtime.mps.daemon.TIMEOUT_S", 0.1)
    with pytest.raises(DeviceError, match="gave no answer"):
        daemon.terminate({pid})


def test_a_daemon_that_cannot_start_says_why(daemon, fake_mps, monkeypatch, tmp_path):
    with pytest.raises(DeviceError, match="too long"):
        MpsDaemon(tmp_path / ("x" * 80)).start("GPU-a")
    monkeypatch.setenv("FAKE_MPS", "broken")
    with pytest.raises(DeviceError, match="-d failed"):
        daemon.start("GPU-a")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match="cannot be run"):
        daemon.start("GPU-a")


@pytest.fixture
def foreign(daemon, fake_mps, client, tmp_path, monkeypatch):
    """The environment for a client of someone else's daemon, whose server is a process that we can see."""
    (server := tmp_path / "nvidia-cuda-mps-server").symlink_to(shutil.which("sh"))
    monkeypatch.setenv("FAKE_MPS_SERVER", str(client({}, [server, "-c", "echo; kill -STOP $$"]).pid))
    daemon.start("GPU-a")
    return daemon.environment()


@pytest.fixture
def on_gpu(fake_gpus, tmp_path):
    fake_gpus([{"uuid": "GPU-a"}])

    def start(env, step_s=0.5, line="exec {}", suspend=None):
        command = shlex.join([sys.executable, str(TESTS / "scripts" / "in_flight.py"), str(step_s)])
        job = jobs.start(
            ts.Job(line.format(command), cwd=tmp_path, env=env | {"FAKE_GPU_MIB": 1}, suspend=suspend)
        )
        return job, job.process()

    with Jobs(tmp_path, "cuda:0") as jobs:
        yield start


WAITS = """
import multiprocessing, os, time, tensorshare as ts
reader, writer = multiprocessing.Pipe()
ts.step(), print("pid", os.getpid(), flush=True)
began = time.monotonic()
reader.poll(2.5), print("timed out after", time.monotonic() - began, flush=True)
"""


def terminated(fake_mps):
    return [int(line.split()[2]) for line in fake_mps() if line.startswith("terminate_client")]


@pytest.mark.parametrize("in_line", [False, True], ids=["in its env", "in its shell line"])
def test_a_possible_client_is_held_as_it_starts_but_never_by_sigstop(on_gpu, foreign, tmp_path, in_line):
    (tmp_path / "starting").touch()
    assignment = f"{PIPE_VARIABLE}={foreign[PIPE_VARIABLE]}"
    job, process = on_gpu({}, line=f"{assignment} {{}}; true") if in_line else on_gpu(foreign)
    job.set_paused(True)
    until(lambda: job.poll().standing_still and list(job.folder.path.glob("frozen")))
    (tmp_path / "starting").unlink()
    began = time.monotonic()
    while time.monotonic() < began + 1.5:
        assert job.poll().steps == 0
        assert process.status() != psutil.STATUS_STOPPED
        time.sleep(0.05)
    assert job.poll().standing_still
    job.set_paused(False)
    assert not until(lambda: (sample := job.poll()).steps and sample).standing_still


def test_a_client_is_held_within_a_long_step_and_its_timeouts_leave_that_out(on_gpu, foreign, tmp_path):
    """Nobody renews the pause at the end, so it lapses."""
    (tmp_path / "waits.py").write_text(WAITS)
    job, _ = on_gpu(foreign, line=f"exec {sys.executable} waits.py")
    until(lambda: job.poll().steps)
    job.set_paused(True)
    until(lambda: job.poll().standing_still)
    [waited_s] = until(lambda: job.log().partition("timed out after")[2].split())
    assert float(waited_s) > 2.5 + LEASE_S / 2


@pytest.mark.parametrize("how", ["gently", "abruptly", "with its keeper dead"])
def test_a_client_ends_its_step_and_is_terminated_before_any_signal(on_gpu, foreign, fake_mps, tmp_path, how):
    job, process = on_gpu(foreign, step_s=2)
    until(lambda: job.poll().steps and (tmp_path / "in-flight").exists())
    if how == "with its keeper dead":
        process.parent().kill()
    job.end(abruptly=how == "abruptly")
    assert not (tmp_path / "in-flight").exists()
    assert terminated(fake_mps) == [process.pid]


def test_an_abrupt_stop_ends_a_client_that_never_ends_its_step(on_gpu, foreign, fake_mps):
    job, process = on_gpu(foreign, step_s=600)
    until(lambda: job.poll().steps)
    assert job.end(abruptly=True).code == -9
    assert terminated(fake_mps) == [process.pid]


def test_a_daemon_with_other_process_ids_is_told_to_end_nobody(
    on_gpu, foreign, fake_mps, tmp_path, monkeypatch
):
    monkeypatch.delenv("FAKE_MPS_SERVER")
    job, _ = on_gpu(foreign)
    until(lambda: job.poll().steps and (tmp_path / "in-flight").exists())
    job.end()
    assert not (tmp_path / "in-flight").exists()
    assert terminated(fake_mps) == []


LAUNCHER = """
import mmap, os, subprocess, sys, time
library = mmap.mmap(os.open("libcuda.so.1", os.O_RDWR), 0)
subprocess.call(sys.argv[1:])
time.sleep(600)
"""


def test_a_suspension_by_signal_stops_no_client_and_comes_between_steps(on_gpu, foreign, fake_mps, tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"0")
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    job, process = on_gpu(
        foreign, line=f"{sys.executable} launcher.py {{}}; touch evaluated", suspend="SIGUSR1"
    )
    launcher = process.parent()
    until(lambda: job.poll().steps and job.poll().suspend_method and (tmp_path / "in-flight").exists())
    job.suspend()
    assert job.wait().exit.suspended == "signal"
    assert f"terminate_client {os.environ['FAKE_MPS_SERVER']} {launcher.pid} A" in fake_mps()
    assert not (tmp_path / "in-flight").exists()
    assert not (tmp_path / "evaluated").exists()


_MULTIPLIES = """
import torch
x = torch.ones(2048, 2048, device="cuda")
while True:
    print(torch.cuda.get_device_properties(0).multi_processor_count, (x @ x)[0, 0].item(), flush=True)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which(CONTROL), reason="needs NVIDIA's MPS")
def test_a_real_daemon_caps_a_client_and_outlives_its_end(daemon, client):
    gpu = find_devices(None)[0]
    if gpu.core is not None:
        pytest.skip("needs a GPU")
    daemon.start(gpu.address)
    try:
        whole, capped = (
            client(
                daemon.environment(pct) | {"CUDA_VISIBLE_DEVICES": gpu.address},
                [sys.executable, "-c", _MULTIPLIES],
            )
            for pct in (100, 30)
        )
        assert daemon.clients().keys() == {whole.pid, capped.pid}
        assert int(capped.stdout.readline().split()[0]) < int(whole.stdout.readline().split()[0]) / 2
        daemon.terminate({capped.pid})
        capped.kill()
        # More lines than a pipe holds, so that some were computed after the kill.
        assert all(whole.stdout.readline().split()[1] == b"2048.0" for _ in range(10_000))
        daemon.terminate({whole.pid})
        whole.kill()
    finally:
        daemon.stop()
