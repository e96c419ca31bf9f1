"""`schedule_gradients` beside DDP, in real gloo processes."""

import json
import os
import subprocess
import sys

import pytest
from helpers import TESTS

import tensorshare as ts
from tensorshare.runtime.hardware.binding import free_port

pytestmark = pytest.mark.timeout(480)  # Three ranks on two busy cores take minutes over all the cases.

CROSSING = [
    *("SGD", "momentum", "Adam", "AdamW in two groups", "fused AdamW", "learning-rate schedule"),
    *("zeroing after the step", "accumulation", "accumulation under no_sync", "skipped steps"),
    *("tied weights", "unused parameters", "buffers", "attention", "LSTM", "activation checkpointing"),
    *("looking", "restoring", "result not assigned"),
]
WAITING = {
    "zeroing in place": "zero_grad",
    "averaging weights": "beside_ddp.py uses the weights",
    "clipping": "clip_grad_norm_",
    "GradScaler": "GradScaler",
    "L-BFGS": "LBFGS",
    "TorchScript": "cannot be seen",
    "torch.compile": "torch.compile",
}


def start_ranks(count, script, *args):
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, TESTS / "scripts" / script, *map(str, args)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [
        subprocess.Popen(command, env=shared | {"RANK": str(rank), "WORLD_SIZE": str(count)}, **output)
        for rank in range(count)
    ]


def outputs(ranks, timeout_s=220):
    try:
        return [rank.communicate(timeout=timeout_s)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture(scope="module", params=[2, 3], ids=["two ranks", "three ranks"])
def found(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    said = outputs(ranks := start_ranks(request.param, "beside_ddp.py", folder), timeout_s=450)
    assert [rank.returncode for rank in ranks] == [0] * request.param, "\n".join(said)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(request.param)]


@pytest.mark.parametrize("case", CROSSING)
def test_the_barrier_is_crossed_without_a_word_and_the_weights_are_ddps(found, case):
    for rank in found:
        assert rank[case]["off"] < 1e-9
        assert rank[case]["crossed"] >= 14  # Looking, and a skipped step, leave nothing pending.
        assert rank[case]["said"] == ""


@pytest.mark.parametrize(("case", "cause"), WAITING.items())
def test_what_needs_all_gradients_gets_them_and_rank_0_says_so_once(found, case, cause):
    assert all(rank[case]["off"] < 1e-9 for rank in found)
    [line] = "".join(rank[case]["said"] for rank in found).splitlines()
    assert cause in line
    assert "each step waits for its gradients" in line


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("wrapped", "in place of DistributedDataParallel"),
        ("twice", "scheduled already"),
        ("another optimizer", "holds none"),
        ("different models", "differ between ranks 0 and 1"),
        ("sparse", "weight: its gradient is sparse"),
        ("no timeline yet", "two steps"),
    ],
)
def test_every_rank_refuses_what_cannot_be_scheduled(found, case, words):
    assert all(words in rank["refused"][case] for rank in found)


def test_a_rank_that_dies_gives_the_others_an_error():
    flags = ("--scheduled", "--steps", 10**6, "--crash-after", 20)
    said = outputs(ranks := start_ranks(3, "ranked.py", *flags))
    assert [rank.returncode for rank in ranks] == [1, -9, 1]
    assert "RuntimeError" in said[0]
    assert "RuntimeError" in said[2]


def test_a_script_with_no_process_group_is_told_what_to_call():
    import torch

    model = torch.nn.Linear(1, 1)
    with pytest.raises(ts.InputError, match="init_process_group"):
        ts.schedule_gradients(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ts.InputError, match="not Linear and NoneType"):
        ts.schedule_gradients(model, None)
