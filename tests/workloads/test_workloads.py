import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers import logged, rows

import tensorshare as ts
from tensorshare.workloads import gpu_probes
from tensorshare.workloads.__main__ import main
from tensorshare.workloads.catalogue import MODELS
from tensorshare.workloads.training import train


def test_the_names_are_the_models():
    assert {*ts.workloads.NAMES, *ts.workloads.PROBES} == set(MODELS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "bert"}, "Choose from: cnn"),
        ({"size": 0.5}, "size must"),
        ({"input_wait_s": "1"}, "input_wait_s must"),
    ],
)
def test_a_wrong_argument_is_named(options, cause):
    with pytest.raises(ts.InputError, match=cause):
        ts.workloads.job(**{"model": "cnn"} | options)


@pytest.mark.parametrize("name", ts.workloads.NAMES)
def test_a_model_learns_and_grows_with_size(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, larger, losses = MODELS[name](1), MODELS[name](2), []
    while len(losses) < 12 or sum(losses[-6:]) > 0.9 * sum(losses[:6]):
        losses.append(model.train_step().item())
        assert math.isfinite(losses[-1])
        assert len(losses) < (400 if name == "gan" else 80), "the loss does not fall"
    assert larger.train_step().isfinite()
    assert sum(p.numel() for p in larger.parameters()) > 1.5 * sum(p.numel() for p in model.parameters())


def test_lora_changes_its_adapters_and_nothing_else():
    model = MODELS["lora"](1)
    before = {name: value.clone() for name, value in model.named_parameters()}
    for _ in range(3):
        model.train_step()
    changed = {name for name, value in model.named_parameters() if not value.equal(before[name])}
    assert changed == {name for name in before if ".adapter." in name} != set()


def test_a_bundled_job_takes_the_steps_that_it_declares_and_logs_its_own_account(lab):
    run = lab.run(ts.workloads.job("gan", steps=30, input_wait_s=0.01))
    assert rows(run.wait()).steps_done.gan == 30
    account = logged(run, "gan")
    assert account["input_wait_s"] == pytest.approx(0.3)
    assert account["wall_s"] > max(account["input_wait_s"], account["cpu_s"]) > 0


def test_training_meets_no_denormal_numbers_which_would_slow_its_later_steps():
    seen = []

    def step():
        seen.append(bool(torch.tensor(1e-30) * 1e-10))

    step()
    with ThreadPoolExecutor() as other:  # the setting is a thread's own
        other.submit(train, step, 1, "cpu").result()
    assert seen == [True, False]


def test_the_probes_on_a_core_keep_the_keys_of_the_bundled_table_and_those_on_a_gpu_have_new_ones():
    bundled = {row.workload for row in ts.datasets.bundled().solo}
    on_core, on_gpu = ts.workloads.probes(on_gpu=False), ts.workloads.probes(on_gpu=True)
    assert [job.workload in bundled for job in on_core] == [True] * 3
    assert tuple(job.family for job in on_gpu) == ts.workloads.PROBES
    for job in on_gpu:
        assert job.workload != ts.workloads.job(job.name, size=ts.workloads.GPU_SIZE).workload


@pytest.mark.parametrize(
    ("name", "share"), [("probe-light", 0.26), ("probe-medium", 0.59), ("probe-heavy", 1)]
)
@pytest.mark.parametrize("kernel_s", [0.0002, 0.03])
def test_a_gpu_probe_sizes_itself_to_a_fast_and_a_slow_card(name, share, kernel_s, monkeypatch):
    clock = SimpleNamespace(now=0.0, busy_s=0.0, monotonic=lambda: clock.now)

    def kernel():
        clock.busy_s += kernel_s
        clock.sleep(kernel_s * (3 if clock.now < 0.2 else 1))  # At first another job is on the card.

    class Event:
        def __init__(self, enable_timing): ...

        def record(self):
            self.at = clock.now

        def synchronize(self): ...

        def elapsed_time(self, end):
            return 1000 * (end.at - self.at)

    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(gpu_probes, "time", clock)
    monkeypatch.setitem(gpu_probes._LOADS, name, (lambda size: kernel, gpu_probes._LOADS[name][1]))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    probe = gpu_probes.GpuProbe(name, 1)
    began, clock.busy_s = clock.now, 0.0
    probe.step()
    assert clock.busy_s / (clock.now - began) == pytest.approx(share)
    assert clock.now - began == pytest.approx(max(gpu_probes.STEP_S, kernel_s / share), rel=0.05)


# This runs the probes' own commands in one process. The stand-in does their arithmetic on the CPU, so they
# are made small.
PROBING = """if True:
    import sys, tensorshare as ts
    from tensorshare.workloads import __main__, gpu_probes
    gpu_probes._CALIBRATE_S = 0
    for job in ts.workloads.probes(on_gpu=True):
        sys.argv = ["probe", *job.cmd[3:], "--size", "1", "--steps", "2"]
        __main__.main()
"""


def test_the_gpu_probes_commands_run_on_cuda(fake_cuda, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    fake_cuda([{"uuid": "GPU-a", "kernel_s": 0.001}])
    accounts = map(json.loads, subprocess.check_output([sys.executable, "-c", PROBING]).splitlines())
    waits = [(each["device"], each["steps"], each["input_wait_s"] > 0) for each in accounts]
    assert waits == [("cuda", 2, True), ("cuda", 2, True), ("cuda", 2, False)]


@pytest.mark.parametrize(("model", "cause"), [("probe-heavy", "needs a GPU"), ("cnn", "is for the probes")])
def test_calibration_is_refused_where_it_means_nothing(model, cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["workloads", model, "--calibrate"])
    with pytest.raises(SystemExit):
        main()
    assert cause in capsys.readouterr().err
