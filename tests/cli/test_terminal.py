"""Wildcards, `status --watch` and `run --estimate`."""

import json
import sys
import threading

import pytest
from helpers import rows, until

import tensorshare as ts
from tensorshare.cli import main, status


@pytest.fixture
def cli(lab, capsys):
    def call(command, *words, code=0):
        assert main([command, "--lab", str(lab.path), "--devices", "cpu:0", *map(str, words)]) == code
        return capsys.readouterr().out

    return call


def test_names_take_wildcards_and_status_is_watched_to_the_end(lab, cli, monkeypatch):
    grid = {"n": [[1], [2]], "seed": [0, 1]}
    jobs = ts.sweep("echo val_acc=0.5{seed}; sleep 100; echo {n}", grid, lists=())
    run = lab.run(jobs, "dedicated", name="base")
    assert cli("update", "--priority", 2, "n=[2] *") == "Run base: 2 updated.\n"
    until(lambda: "val_acc" in run.results())
    header, *lines = [line.split() for line in cli("status").splitlines()[1:6]]
    assert {"left", "metric", "priority"} <= set(header)
    assert any("running" in line and any(word.startswith("val_acc=0.5") for word in line) for line in lines)
    assert cli("logs", "*seed=0").count("==> n=") == 2
    assert cli("cancel", "--run", "base", "*seed=1") == "2 cancelled.\n"
    assert cli("retry", "n=[1]*") == "Run base: 1 queued.\n"
    assert rows(run).state["n=[2] seed=1"] == "cancelled"
    cli("cancel", "lr=*", code=2)
    with pytest.raises(ts.InputError, match="matches 4 jobs"):
        run.logs("*")
    monkeypatch.setattr(status, "_EVERY_S", 0.1)
    (timer := threading.Timer(1, run.cancel)).start()
    headings = [line for line in cli("status", "--watch").splitlines() if line.startswith("Run base")]
    timer.join()
    assert ("queued" in headings[0], "4 cancelled" in headings[-1]) == (True, True)


def test_an_estimate_lists_the_commands_and_takes_the_total_from_the_script(lab, cli, tmp_path):
    code = "import time, tqdm, tensorshare as ts\nfor _ in tqdm.trange(3000): time.sleep(0.02); ts.step()"
    (tmp_path / "train.py").write_text(code)
    words = ["--estimate", "--json", "--cwd", tmp_path, "--grid", "seed=0..3", sys.executable, "train.py"]
    answer = json.loads(cli("run", *words))
    assert [(job["command"][-8:], job["steps"]) for job in answer["jobs"]] == [
        (f"--seed {seed}", 3000) for seed in range(4)
    ]
    assert answer["in_turn_s"] == pytest.approx(sum(job["alone_s"] for job in answer["jobs"]), rel=0.05)
    assert 60 < answer["shared_s"] < answer["in_turn_s"] / 2
    assert lab.runs() == []
