"""The main job on real input: four copies of a stock script go from `lab.run` to the report."""

import sys

from helpers import TESTS, logged, rows

import tensorshare as ts


def test_four_copies_with_loader_workers_and_validation_share_a_card(fake_cuda, open_lab):
    fake_cuda([{"uuid": "GPU-a"}])
    command = [sys.executable, TESTS / "scripts/stock.py", "--batches", 80]
    # The limit is loose because other tests load the machine. The benchmarks hold tight ones.
    run = open_lab("cuda").run([ts.Job(command, name, max_slowdown=4) for name in "abcd"])
    frame = rows(run.wait())
    assert (frame.error.tolist(), frame.steps_done.tolist()) == ([""] * 4, [160] * 4)
    assert [logged(run, name) for name in "abcd"] == [{"device": "cuda", "steps": 160, "accuracy": 1.0}] * 4
    assert frame.partners.map(bool).sum() >= 2
    assert frame.slowdown.ge(1).all()
