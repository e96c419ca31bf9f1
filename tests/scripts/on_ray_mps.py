"""A lab on a cluster with a fake GPU, with and without MPS. test_cluster.py runs this with no network."""

import json
import os
import sys
from pathlib import Path

import loopback_ray
import pytest
from helpers import STEPPER, TESTS, until
from ray_checks import PATIENCE_S, outcomes, reported

import tensorshare as ts

root = Path(sys.argv[1])
(root / "nvml.json").write_text(json.dumps([{"uuid": "GPU-a"}]))
(log := root / "mps.log").touch()
own_path = os.environ["PATH"]
os.environ |= {
    "FAKE_NVML": str(root / "nvml.json"),
    "FAKE_MPS_LOG": str(log),
    "PYTHONPATH": f"{TESTS / 'fakes'}{os.pathsep}{os.environ['PYTHONPATH']}",
    "PATH": f"{TESTS / 'fakes'}{os.pathsep}{own_path}",
}


def job(name):
    line = f'echo "pipes=$CUDA_MPS_PIPE_DIRECTORY"; exec {sys.executable} {STEPPER} --steps 1 --until {name}'
    return ts.Job(line, name, workload=name, cwd=root, env={"FAKE_GPU_MIB": 1})


def run_until_profiled(lab, run, name, kind):
    until(lambda: lab._store.measurements.predictor().profile(kind, name), PATIENCE_S)
    (root / name).touch()
    assert outcomes(run) == [("done", 1)]


with loopback_ray.cluster(gpus=1, devices="cuda:0") as nodes:
    os.environ["PATH"] = own_path  # Only the machine with the GPU needs the control program.
    plain, under_mps = (
        ts.Lab(root / "lab", cluster=nodes.address, shared=root, mps=on) for on in (False, True)
    )
    with reported(plain):
        run = under_mps.run(job("a"))
        with pytest.raises(ts.InputError, match="under MPS"):
            plain.run(job("b"))
        # Each run follows the last so soon that the supervisor, and so its actor, is usually still there.
        run_until_profiled(plain, run, "a", "Fake GPU under MPS")
        run_until_profiled(plain, later := plain.run(job("b")), "b", "Fake GPU")
        profiles = under_mps.profile(job("c"), seconds=0.2, progress=False)
        assert "/mps-" in run.logs("a")
        assert "pipes=\n" in later.logs("b")
        assert profiles.to_frame().device.tolist() == ["Fake GPU under MPS"]
        assert plain._store.measurements.predictor().profile("Fake GPU", "a") is None
        until(lambda: log.read_text().count("quit") == log.read_text().count("start GPU-a") == 2)
