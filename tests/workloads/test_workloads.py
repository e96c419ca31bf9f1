import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import logged, rows

import tensorshare as ts
from tensorshare.workloads.__main__ import main
from tensorshare.workloads.catalogue import MODELS
from tensorshare.workloads.training import train


def test_the_names_are_the_models():
    assert {*ts.workloads.NAMES, *ts.workloads.PROBES} == set(MODELS)
    with pytest.raises(ts.InputError, match="Choose from: cnn"):
        ts.workloads.job("bert")


@pytest.mark.parametrize("name", ts.workloads.NAMES)
def test_a_model_learns_and_grows_with_size(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, larger = MODELS[name](1), MODELS[name](2)
    losses = [model.train_step().item() for _ in range(400 if name == "gan" else 80)]
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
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
    assert {job.workload for job in ts.workloads.probes(on_gpu=False)} <= bundled
    for job in ts.workloads.probes(on_gpu=True):
        assert job.workload != ts.workloads.job(job.name, size=ts.workloads.GPU_SIZE).workload
        assert job.family in ts.workloads.PROBES


# This runs the probes' own commands in one process. The stand-in does their arithmetic on the CPU, so they
# are made small. That arithmetic must still outrun the pretend kernels while the probes time them.
PROBING = """if True:
    import json, sys, torch, strict_cuda, tensorshare as ts
    from tensorshare.workloads import __main__
    found, train = {}, __main__.train
    def watched(step, steps, device, wait_s, idle_s):
        launched, launch = [], strict_cuda.Card.launch
        strict_cuda.Card.launch = lambda card, count=1: launched.append(count) or launch(card, count)
        train(step, steps, device, wait_s, idle_s)
        strict_cuda.Card.launch = launch
        busy_s = sum(launched) * strict_cuda.card().spec["kernel_s"] / steps
        found[job.name] = {"share": busy_s / (busy_s + idle_s), "step_s": busy_s + idle_s}
    __main__.train = watched
    for job in ts.workloads.probes(on_gpu=True):
        sys.argv = ["probe", *job.cmd[3:], "--size", "1", "--steps", "5"]
        __main__.main()
    print(json.dumps(found))
"""


@pytest.mark.quiet
@pytest.mark.parametrize("kernel_s", [0.002, 0.03])
def test_the_gpu_probes_size_themselves_to_a_fast_and_a_slow_card(fake_cuda, kernel_s, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    fake_cuda([{"uuid": "GPU-a", "kernel_s": kernel_s}])
    found = json.loads(subprocess.check_output([sys.executable, "-c", PROBING]).splitlines()[-1])
    assert [probe["share"] for probe in found.values()] == pytest.approx([0.26, 0.59, 1.0], abs=0.05)
    if kernel_s < 0.01:
        assert [probe["step_s"] for probe in found.values()] == pytest.approx([0.012] * 3, rel=0.35)


@pytest.mark.parametrize(("model", "cause"), [("probe-heavy", "needs a GPU"), ("cnn", "is for the probes")])
def test_calibration_is_refused_where_it_means_nothing(model, cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["workloads", model, "--calibrate"])
    with pytest.raises(SystemExit):
        main()
    assert cause in capsys.readouterr().err
