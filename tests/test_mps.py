import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import TESTS, until

from tensorshare.core.errors import DeviceError
from tensorshare.devices import mps
from tensorshare.devices.discovery import find_devices


@pytest.fixture
def daemon():
    with tempfile.TemporaryDirectory() as short:
        yield mps.Mps(Path(short, "mps"))


@pytest.fixture
def fake_mps(tmp_path, monkeypatch):
    """Puts the fake control program on the PATH. Call it for what that has been told."""
    log = tmp_path / "mps.log"
    log.touch()
    monkeypatch.setenv("PATH", f"{TESTS / 'fakes'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_MPS_LOG", str(log))
    monkeypatch.setattr(mps, "TIMEOUT_S", 60)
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
    monkeypatch.setattr(mps, "TIMEOUT_S", 0.1)
    with pytest.raises(DeviceError, match="gave no answer"):
        daemon.terminate({pid})


def test_a_daemon_that_cannot_start_says_why(daemon, fake_mps, monkeypatch, tmp_path):
    with pytest.raises(DeviceError, match="too long"):
        mps.Mps(tmp_path / ("x" * 80)).start("GPU-a")
    monkeypatch.setenv("FAKE_MPS", "broken")
    with pytest.raises(DeviceError, match="-d failed"):
        daemon.start("GPU-a")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DeviceError, match="cannot be run"):
        daemon.start("GPU-a")


_MULTIPLIES = """
import torch
x = torch.ones(2048, 2048, device="cuda")
while True:
    print(torch.cuda.get_device_properties(0).multi_processor_count, (x @ x)[0, 0].item(), flush=True)
"""


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which(mps.CONTROL), reason="needs NVIDIA's MPS")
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
