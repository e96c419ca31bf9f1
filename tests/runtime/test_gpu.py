"""Run on a real, otherwise idle NVIDIA GPU with `pytest -m gpu`. Skipped elsewhere."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TESTS, alive, logged, process_of, python, rows, until

import tensorshare as ts

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.quiet,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
]

# Never waits for the GPU by itself, and times its steps with CUDA events.
MATMULS = """if True:
    import json, os, sys, torch
    print("pid", os.getpid())
    ballast = torch.empty(2**31, dtype=torch.uint8, device="cuda")
    matrix = torch.randn(4096, 4096, device="cuda")
    optimizer = torch.optim.SGD([torch.zeros(1, device="cuda", requires_grad=True)], lr=0.1)
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    steps = int(os.environ.get("STEPS", 600))
    matrix @ matrix
    began.record()
    for _ in range(steps):
        for _ in range(4):
            matrix @ matrix
        optimizer.step()
    ended.record()
    ended.synchronize()
    print(json.dumps({"step_s": began.elapsed_time(ended) / 1000 / steps}))
"""


@pytest.fixture
def gpu(open_lab):
    return open_lab(["cuda:0"])


def test_four_copies_of_a_stock_script_train_with_loader_workers_and_validation(gpu):
    script = [sys.executable, TESTS / "scripts" / "stock.py"]
    jobs = [ts.Job([*script, "--seed", seed], f"seed {seed}", workload="stock") for seed in range(4)]
    run = gpu.run(jobs)
    frame = rows(run.wait())
    assert frame.state.tolist() == ["done"] * 4, run
    for name, counted in frame.steps_done.items():
        assert (logged(run, name)["device"], logged(run, name)["steps"]) == ("cuda", counted)


@pytest.mark.skipif(not shutil.which("nvidia-cuda-mps-control"), reason="needs NVIDIA's MPS")
def test_two_jobs_attach_to_mps_and_are_profiled_and_timed_under_it(open_lab):
    lab, jobs = open_lab(["cuda:0"], mps=True), [python(MATMULS, name, env={"STEPS": 10**6}) for name in "ab"]
    profiles = rows(lab.profile(jobs))
    assert profiles.index.tolist() == ["a", "b"]
    assert (profiles.busy_share > 0.6).all()  # Large products fill the card, by either measure.
    lab.measure_pairs([(jobs[0], jobs[1])])
    assert set(lab.predict(jobs).to_frame().source) == {"measured"}


def test_the_full_doctor_finds_no_fault(gpu, tmp_path):
    command = [sys.executable, "-m", "tensorshare", "doctor", "--full", "--json", "--lab", gpu.path]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([*command, "--report", tmp_path / "report.txt"], env=env, capture_output=True)
    report = (tmp_path / "report.txt").read_text()
    assert done.returncode == 0, report
    assert torch.cuda.get_device_name() in report
    assert json.loads(done.stdout)["findings"][-1]["check"] == "out of memory"


def test_the_job_sees_the_booked_card_and_no_other(gpu):
    code = "import json, torch; c = torch.cuda; print(json.dumps([c.device_count(), c.get_device_name()]))"
    run = gpu.run(python(code))
    device = rows(run.wait()).device.job
    count, name = json.loads(run.logs("job", 1))
    assert (count, device) == (1, f"cuda:0, {name}")


def test_the_profile_agrees_with_cuda_events_and_sees_load_and_memory(gpu):
    job = python(MATMULS)
    run = gpu.run(job)
    run.wait()
    profile = rows(gpu.profile(job)).loc["job"]
    assert profile.step_s == pytest.approx(logged(run, "job")["step_s"], rel=0.05)
    assert profile.busy_share > 0.9
    assert 2048 < profile.peak_memory_mib < 4096


def test_the_guard_holds_a_limit_beside_a_saturating_partner(gpu):
    tight = python(MATMULS, "tight", max_slowdown=1.3, steps=1500, env={"STEPS": 1500})
    # A light job's profile, so that the pair is admitted and only the guard can keep the limit.
    light = ts.workloads.job("loader", steps=10**6)
    liar = python(
        MATMULS, "liar", max_slowdown=50, steps=10**6, workload=light.workload, env={"STEPS": 10**6}
    )
    gpu.profile(light)
    alone = gpu.run(tight)
    alone.wait()
    run = gpu.run([tight, liar])
    until(lambda: rows(run).state.tight == "done", 200)
    assert rows(run).paused_s.liar > 1
    assert logged(run, "tight")["step_s"] / logged(alone, "tight")["step_s"] <= 1.3 * 1.03


def test_cancel_ends_a_job_with_work_in_flight(gpu):
    run = gpu.run(python(MATMULS, env={"STEPS": 10**6}))
    process = process_of(run, "job")
    until(lambda: rows(run).steps_done.job > 10, 120)
    run.cancel()
    assert not alive(process)


def test_running_out_of_memory_under_a_cap_is_reported_and_spares_the_partner(gpu):
    code = "import torch; torch.cuda.set_per_process_memory_fraction(0.01); torch.empty(2**32, device='cuda')"
    frame = rows(gpu.run([python(code, "greedy"), python(MATMULS, "partner")], "blind").wait())
    assert frame.state.tolist() == ["failed", "done"]
    assert "out of memory" in frame.error.greedy


def test_the_probes_run_on_the_gpu_and_span_light_to_heavy(gpu):
    job = python(MATMULS, env={"STEPS": 10**6})
    gpu.profile(job, seconds=2, probes=True)
    slowdowns = gpu.measurements().slowdowns
    assert slowdowns["job", "probe-heavy"] > 1.5
    assert slowdowns["job", "probe-heavy"] > slowdowns["job", "probe-light"] + 0.3


def test_the_probes_keep_the_card_as_busy_as_they_keep_a_core(gpu):
    frame = rows(gpu.profile(ts.workloads.probes(on_gpu=True), seconds=2))
    light, medium, heavy = frame.busy_share
    assert (light < 0.35, medium, heavy > 0.9) == (True, pytest.approx(0.59, abs=0.1), True)
    assert frame.peak_memory_mib.max() < 1500


def test_a_memory_cap_holds(gpu):
    code = "import torch; torch.empty(2**31, dtype=torch.uint8, device='cuda')"
    jobs = [python(code, "capped", memory_cap_mib=1024), python(code, "roomy", memory_cap_mib=4096)]
    frame = rows(gpu.run(jobs, "dedicated").wait())
    assert frame.state.tolist() == ["failed", "done"]
    assert frame.error.capped.startswith("ran out of memory")


def test_usage_shows_our_job_unless_nvml_does_not_list_it(gpu):
    run = gpu.run(python(MATMULS, env={"STEPS": 10**6}))
    until(lambda: rows(run).steps_done.job > 100, 120)
    [found] = gpu.usage(1).to_frame().itertuples()
    assert found.busy_share > 0.5
    if memory_that_nvml_lists(process_of(run, "job").pid):
        assert (found.our_busy_share > 0.5, found.our_memory_mib > 2048, found.note) == (True, True, "")
    else:  # In a container, NVML may know the job by another process id.
        assert (math.isnan(found.our_memory_mib), "cannot tell" in found.note) == (True, True)


def memory_that_nvml_lists(pid):
    import pynvml

    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    listed = [process for card in cards for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    return sum(process.usedGpuMemory or 0 for process in listed if process.pid == pid)


def test_a_checkpointed_job_frees_the_card_and_ends_with_the_same_result(gpu):
    code = """if True:
        import time, torch, tensorshare as ts
        torch.manual_seed(0)
        ballast = torch.empty(2**31, dtype=torch.uint8, device="cuda")
        model = torch.nn.Linear(8, 1).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in ts.Checkpoint(model, optimizer).loop(range(200)):
            optimizer.zero_grad(), model(torch.randn(4, 8, device="cuda")).square().mean().backward()
            optimizer.step(), time.sleep(0.03)
        print(model.weight.tolist())
    """
    run = gpu.run([python(code), python(code, "undisturbed", after="job")], "dedicated")
    suspend_and_resume(gpu, run)
    assert run.logs("job", 1) == run.logs("undisturbed", 1)


@pytest.mark.skipif(not shutil.which("cuda-checkpoint"), reason="needs cuda-checkpoint")
def test_cuda_checkpoint_frees_the_card_of_an_unmodified_job(gpu):
    suspend_and_resume(gpu, gpu.run(python(MATMULS, env={"STEPS": 2000})))


def suspend_and_resume(gpu, run):
    until(lambda: rows(run).steps_done.job, 90)
    used_mib = gpu.usage().to_frame().memory_mib[0]
    run.suspend("job")
    assert gpu.usage().to_frame().memory_mib[0] < used_mib - 2000
    run.resume("job")
    end = rows(run.wait()).loc["job"]
    assert (end.state, end.suspensions) == ("done", 1)
