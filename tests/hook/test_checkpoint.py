"""`ts.Checkpoint` within one process, stopped after every possible iteration."""

import random
import shutil

import pytest
import torch
from helpers import TESTS

import tensorshare as ts
from tensorshare.checkpoint import checkpoint as module


class Stop(Exception):
    pass


@pytest.fixture(autouse=True)
def _saves_after_every_iteration(monkeypatch):
    monkeypatch.setattr(module, "LOOK_EVERY_S", 0.0)


def train(path, stop_after=None, generator=None):
    random.seed(0), torch.manual_seed(0)
    own = torch.Generator().manual_seed(1) if generator == "kept" else None
    state, fresh = {"seen": []}, 0
    checkpoint = ts.Checkpoint(state, own, every_s=1e-9, path=path)

    def visit(item):
        nonlocal fresh
        if fresh == stop_after:
            raise Stop
        state["seen"].append((item, random.random(), torch.rand(1).item()))
        fresh += 1

    for word in checkpoint.loop(["warm", "up"]):
        visit(word)
    for epoch in checkpoint.loop(range(2)):
        shuffler = own or (generator and torch.Generator().manual_seed(epoch))
        loader = torch.utils.data.DataLoader(range(5), batch_size=2, shuffle=True, generator=shuffler)
        state["seen"].append(random.random())  # runs again on a resume
        for batch in checkpoint.loop(loader):
            visit(batch.tolist())
        for number in checkpoint.loop(n * n for n in range(9)):
            if number > 1:
                break
            visit(number)
    return state["seen"], fresh


@pytest.mark.parametrize("generator", [None, "kept", "new in each epoch"])
def test_loops_in_turn_and_nested_go_on_exactly_from_any_point(tmp_path, generator):
    whole, count = train(None, generator=generator)
    assert count == 12
    for stop_after in range(count):
        with pytest.raises(Stop):
            train(tmp_path / f"{stop_after}", stop_after, generator)
        assert train(tmp_path / f"{stop_after}", generator=generator) == (whole, count - stop_after)


def fit(path, with_torch, stop_after=None):
    """What saved `data/checkpoint-v1*`, stopped after 4 steps. It must go on from them, so never edit it."""
    random.seed(0)
    own, state, parts, fresh = random.Random(1), {"seen": []}, [], 0
    if with_torch:
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        parts = [model, optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)]
    checkpoint = ts.Checkpoint(state, own, *parts, every_s=1e-9, path=path)
    for epoch in checkpoint.loop(range(2)):
        for item in checkpoint.loop([1, 2, 3]):
            if fresh == stop_after:
                return None
            state["seen"] += [epoch, item, random.random(), own.random()]
            if with_torch:
                optimizer.zero_grad()
                (loss := model(torch.rand(2)).square().sum()).backward()
                optimizer.step()
                state["seen"].append(loss.item())
            fresh += 1
    return state["seen"], fresh


@pytest.mark.parametrize("name", ["checkpoint-v1.pickle", "checkpoint-v1.pt"])
def test_training_goes_on_from_a_stored_checkpoint_of_format_1(tmp_path, name):
    stored, with_torch = shutil.copy(TESTS / "data" / name, tmp_path), name.endswith(".pt")
    assert fit(stored, with_torch) == (pytest.approx(fit(None, with_torch)[0], abs=1e-6), 2)


def test_a_dry_run_neither_reads_nor_writes_the_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(Stop):
        train(path := tmp_path / "state", 5)
    before = path.read_bytes()
    monkeypatch.setenv("TENSORSHARE_PROFILING", "1")
    assert train(path)[1] == 12
    assert path.read_bytes() == before


def test_what_cannot_be_saved_or_read_is_refused_and_left_alone(tmp_path):
    with pytest.raises(ts.InputError, match="cannot save a int"):
        ts.Checkpoint(3)
    torch.save({"weights": 1}, other := tmp_path / "other.pt")
    (text := tmp_path / "notes").write_text("notes")
    train(ours := tmp_path / "ours")
    for path, why in ((other, "not saved by"), (text, "not a checkpoint"), (ours, "holds dict, not Linear")):
        before = path.read_bytes()
        with pytest.raises(ts.InputError, match=why):
            ts.Checkpoint(torch.nn.Linear(1, 1), path=path)
        assert path.read_bytes() == before


def test_a_signal_that_no_script_can_save_on_is_refused():
    with pytest.raises(ts.InputError, match="suspend must be one of SIGTERM"):
        ts.Job("true", suspend="SIGKILL")
