"""`lab.search` samples and prunes with Optuna, from the queue."""

import json
import math
import subprocess
import sys
from pathlib import Path

import optuna
import psutil
import pytest
from helpers import rows, until

import tensorshare as ts
from tensorshare.cli import main

SPACE = {"lr": "loguniform(1e-4, 1)", "model": ["a", "b c"], "layers": "int(1, 3)"}


def agent_of(lab):
    wanted = {"tensorshare.api.agent", str(lab.path)}
    return next((p for p in psutil.process_iter(["cmdline"]) if wanted <= {*(p.info["cmdline"] or ())}), None)


def test_trials_are_optunas_own_and_the_search_outlives_its_caller_and_its_agent(lab, tmp_path):
    line = "until [ -e go ]; do sleep 0.05; done; echo {model} $LAYERS > {out}/model; echo val_loss={lr}"
    code = f"""import tensorshare as ts
lab = ts.Lab({str(lab.path)!r}, ["cpu:0"], max_jobs_per_device=4)
env = dict(LAYERS="{{layers}}")
run = lab.search({line!r}, {SPACE}, "val_loss", trials=13, seed=0, name="s", policy="blind", env=env)
lab.run(ts.Job("cat {{best}}/model", "evaluate", after=run))"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    run, evaluation = lab.runs()
    until(lambda: "lr" in (results := run.results()) and results.lr.count() == 10)
    assert until(lambda: rows(run).reason["trial-12"] == "its values are sampled when its turn comes")
    agent_of(lab).kill()
    (tmp_path / "go").touch()
    evaluation.wait(100)

    def objective(trial):
        lr = trial.suggest_float("lr", 1e-4, 1, log=True)
        return lr + 0 * len(trial.suggest_categorical("model", ["a", "b c"])) * trial.suggest_int(
            "layers", 1, 3
        )

    (study := optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))).optimize(objective, 9)
    results, best = run.results(), run.best()
    assert results[list(SPACE)].to_dict("records")[:9] == [trial.params for trial in study.trials]
    assert (set(results.state), results.lr.nunique(), best.val_loss) == ({"done"}, 13, results.lr.min())
    assert evaluation.logs("evaluate") == f"{best.model} {best.layers}"
    until(lambda: not agent_of(lab))


def test_a_poor_trial_is_pruned_and_the_shell_can_search_and_add_trials(lab, tmp_path, capsys, monkeypatch):
    # The first five trials end at once. Each later one is worse, and would never end.
    script = 'echo >> count.lock; n=$(wc -l < count.lock); echo "loss $n.0"; [ $n -le 5 ] || sleep 200'
    (tmp_path / "train.sh").write_text(script)
    monkeypatch.chdir(tmp_path)
    words = ["run", "--lab", str(lab.path), "--devices", "cpu:0", "--json", "--policy", "dedicated"]
    words += [
        "--to",
        "s",
        "--sample",
        "x=uniform(0,1)",
        "--sample",
        "kind=1e-3,b",
        "--metric",
        "loss",
        "--prune",
    ]
    for trials in ("6", "7"):
        assert main([*words, "--trials", trials, "sh", "train.sh"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out.splitlines()[-1])["heading"].startswith("7 done (2 pruned)")
    assert "1 queued, 6 skipped" in output.err
    [run] = lab.runs()
    assert run.results().pruned.tolist() == [False] * 5 + [True] * 2
    assert set(run.results().kind) <= {"1e-3", "b"}
    assert run.best().attrs["note"].endswith("Left out: 2 pruned.")
    assert main([*words, "--seed", "1", "sh", "train.sh"]) == 2
    assert "Run s is another search" in capsys.readouterr().err


def test_a_function_gets_its_choices_as_they_are_and_a_cancelled_trial_is_sampled_when_retried(lab):
    def train(x, size, rounding, folder):
        Path(folder, "made").touch()
        return rounding(x) + size

    kinds, is_old = optuna.distributions, optuna.__version__.startswith("2.")
    x = (kinds.UniformDistribution if is_old else kinds.FloatDistribution)(1, 2)
    size = (kinds.IntUniformDistribution if is_old else kinds.IntDistribution)(10, 30, step=10)
    space = {"x": x, "rounding": [math.floor, math.ceil], "size": size, "folder": "{out}"}
    gate = lab.run(ts.Job("sleep 100", "gate"))
    run = lab.search(train, space, mode="max", trials=2, policy="dedicated", after=gate)
    assert run.cancel("trial-?") == ["trial-0", "trial-1"]
    gate.cancel()
    gate.retry(ts.Job("true", "gate"))
    assert run.retry("trial-*") == ["trial-0", "trial-1"]
    run.wait(100)
    results = run.results()
    assert results.result.tolist() == [1 + (r.rounding == "ceil") + r["size"] for _, r in results.iterrows()]
    assert run.rerun(run.best()["name"]).result() == results.result.max()


def test_a_search_whose_metric_never_shows_stops_early(open_lab):
    run = open_lab(max_jobs_per_device=4).search(
        "echo acc=1 # {x}", {"x": "uniform(0, 1)"}, "f1", policy="blind"
    )
    report = run.wait(100).to_frame()
    assert (report.state == "done").sum() < 15
    assert "cannot judge its trials. This run has no metric 'f1'" in report.error.iloc[-1]


def test_bad_searches_are_refused_before_anything_is_queued(lab, capsys):
    cases = {
        "loguniform.a, b. with a above 0": {"space": {"lr": "loguniform(0, 1)"}},
        r"cannot be 'normal\(0, 1\)'": {"space": {"lr": "normal(0, 1)"}},
        r"cannot be 'int\(1.5, 3\)'": {"space": {"lr": "int(1.5, 3)"}},
        "is empty": {"space": {"lr": []}},
        "must map names": {"space": ["lr"]},
        "metric=": {"metric": None},
        "mode=": {"metric": "score"},
        "the limit is 10,000": {"trials": 10**9},
        "not a safe place": {"cmd": "echo | cat"},
        "no such command": {"cmd": "no-such-program"},
        "cannot be called with lr": {"cmd": lambda: 0},
        "n_jobs": {"n_jobs": 2},
    }
    for words, change in cases.items():
        with pytest.raises(ts.InputError, match=words):
            lab.search(**{"cmd": "echo", "space": {"lr": [1, 2]}, "metric": "loss"} | change)
    with pytest.raises(ts.InputError, match=r"use lab\.search"):
        ts.sweep("echo", {"lr": "loguniform(1e-4, 1)"})
    for flags, words in [
        (["--grid", "lr=loguniform(1e-4,1)"], "--sample"),
        (["--trials", "3"], "needs --sample"),
    ]:
        assert main(["submit", "--lab", str(lab.path), "--devices", "cpu:0", *flags, "echo"]) == 2
        assert words in capsys.readouterr().err
    assert lab.runs() == []
