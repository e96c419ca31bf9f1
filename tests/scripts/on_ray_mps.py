"""A lab on a cluster with a fake GPU, with and without MPS. test_cluster.py runs this with no network."""

import json
import os
import sys
from pathlib import Path

import loopback_ray
import pytest
from helpers import STEPPER, TESTS, rows, until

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
    line = f'echo "pipes=$CUDA_MPS_PIPE_DIRECTORY"; exec {sys.executable} {STEPPER} --steps 150'
    return ts.Job(line, name, workload=name, cwd=root, env={"FAKE_GPU_MIB": 1})


def kinds_profiled(lab, name):
    return lab.profiles(job(name)).to_frame().device.tolist()


with loopback_ray.cluster(gpus=1, devices="cuda:0") as nodes:
    os.environ["PATH"] = own_path  # Only the machine with the GPU needs the control program.
    plain, under_mps = (
        ts.Lab(root / "lab", cluster=nodes.address, shared=root, mps=on) for on in (False, True)
    )
    try:
        run = under_mps.run(job("a"))
        with pytest.raises(ts.InputError, match="under MPS"):
            plain.run(job("b"))
        # Each run follows the last so soon that the supervisor, and so its actor, is still there.
        assert rows(run.wait(120)).state.a == "done"
        later = plain.run(job("b"))
        assert rows(later.wait(120)).state.b == "done"
        under_mps.profile(job("c"), seconds=0.5, progress=False)
        assert "/mps-" in run.logs("a")
        assert "pipes=\n" in later.logs("b")
        assert kinds_profiled(under_mps, "a") == kinds_profiled(under_mps, "c") == ["Fake GPU under MPS"]
        assert (kinds_profiled(plain, "a"), kinds_profiled(plain, "b")) == ([], ["Fake GPU"])
        until(lambda: log.read_text().count("quit") == log.read_text().count("start GPU-a") == 2)
    except BaseException:
        print(log.read_text(), (plain.path / "supervisor.log").read_text(), sep="\n")
        raise
print("all is well")
