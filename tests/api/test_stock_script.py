"""The main job on real input: four copies of a stock script go from `lab.run` to the report."""

import sys

import pytest
from helpers import TESTS, logged, rows

import tensorshare as ts


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_four_copies_with_loader_workers_and_validation_share_a_device(request, open_lab, device):
    if device == "cuda":
        request.getfixturevalue("fake_cuda")([{"uuid": "GPU-a"}])
    command = [sys.executable, TESTS / "scripts/stock.py", "--batches", 80]
    # The limit is loose because other tests load the machine. The benchmarks hold tight ones.
    run = open_lab(device).run([ts.Job(command, name, max_slowdown=4) for name in "abcd"])
    frame = rows(run.wait())
    assert (frame.error.tolist(), frame.steps_done.tolist()) == ([""] * 4, [160] * 4)
    assert [logged(run, name) for name in "abcd"] == [{"device": device, "steps": 160, "accuracy": 1.0}] * 4
    assert frame.partners.map(bool).sum() >= 2
    assert frame.slowdown.between(1, 4).all()
