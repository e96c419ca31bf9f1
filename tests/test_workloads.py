from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import logged, rows

import tensorshare as ts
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
