"""`schedule_gradients` beside DDP, in real gloo processes."""

import json
import subprocess
import sys
from itertools import chain

import pytest
from helpers import TESTS

import tensorshare as ts

pytestmark = pytest.mark.timeout(480)  # Ranks on two busy cores take minutes over all the cases.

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
# In these cases the ranks differ, or their number enters the arithmetic. So three ranks try them too.
WITH_THREE = ["SGD", "unused parameters", "buffers", "looking", "GradScaler"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, TESTS / "scripts/beside_ddp.py", folder, *WITH_THREE], check=True)
    return folder


def read(folder, group, ranks):
    return [json.loads((folder / f"{group}-{rank}").read_text()) for rank in ranks]


def groups(folder, case):
    """Return what each rank found of a case, for each group of ranks that has tried it."""
    sizes = {"two": 2, "three": 3} if case in (*WITH_THREE, "refused") else {"two": 2}
    return [[rank[case] for rank in read(folder, group, range(size))] for group, size in sizes.items()]


@pytest.mark.parametrize("case", CROSSING)
def test_the_barrier_is_crossed_without_a_word_and_the_weights_are_ddps(folder, case):
    for rank in chain(*groups(folder, case)):
        assert rank["off"] < 1e-9
        assert rank["crossed"] >= 14  # Looking, and a skipped step, leave nothing pending.
        assert rank["said"] == ""


@pytest.mark.parametrize(("case", "cause"), WAITING.items())
def test_what_needs_all_gradients_gets_them_and_rank_0_says_so_once(folder, case, cause):
    for ranks in groups(folder, case):
        assert all(rank["off"] < 1e-9 for rank in ranks)
        [line] = "".join(rank["said"] for rank in ranks).splitlines()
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
def test_every_rank_refuses_what_cannot_be_scheduled(folder, case, words):
    assert all(words in rank[case] for rank in chain(*groups(folder, "refused")))


def test_under_nccl_no_two_groups_are_in_use_at_once_and_buffers_wait_for_no_gradient(folder):
    for rank in read(folder, "nccl", range(2)):
        assert rank["off"] < 1e-9
        assert rank["travelling"] == 27  # That is every forward pass but the first.


def test_a_rank_that_dies_gives_the_others_an_error(folder):
    assert all(error.startswith("RuntimeError") for error in read(folder, "dying", [0, 2]))


def test_a_script_with_no_process_group_is_told_what_to_call():
    import torch

    model = torch.nn.Linear(1, 1)
    with pytest.raises(ts.InputError, match="init_process_group"):
        ts.schedule_gradients(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ts.InputError, match="not Linear and NoneType"):
        ts.schedule_gradients(model, None)
