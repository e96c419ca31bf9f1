"""The best setting over seeds and epochs, from a script that declares nothing."""

import csv
import io
import json
import sys

import pytest
from helpers import AWKWARD, TESTS, records_with, until

import tensorshare as ts
from tensorshare.cli import main

# By learning rate and seed, these are the accuracies of each epoch.
SCRIPT = """
case "$2 $4" in
    "0.1 0") curve="0.5 0.9 0.6";; "0.1 1") curve="0.5 0.7 0.6";;
    "0.2 0") curve="0.5 0.6 0.7";; "0.2 1") curve="0.5 0.6 0.8";;
    "0.3 0") curve="0.5 0.9 0.99";; "0.3 1") curve="0.5 nan nan";;
esac
echo "lr: $2"; echo "workers: 4"; epoch=0
for value in $curve; do echo "epoch $((epoch += 1)) | Validation Accuracy $value | odd <$value>"; done
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / "train.sh").write_text(SCRIPT)
    lab = ts.Lab(folder / "lab", ["cpu:0"], max_jobs_per_device=6)
    grid = {"lr": [0.1, 0.2, 0.3], "seed": [0, 1]}
    lab.run(ts.sweep("sh train.sh", grid, cwd=folder), "blind", name="grid").wait()
    lines = "\n".join(f"sh train.sh --lr 0.2 --seed {seed} --out-dir runs/{seed}" for seed in (0, 1))
    lab.run(ts.read_jobs(io.StringIO(lines), cwd=folder), "blind", name="pasted").wait()
    return ts.Lab(lab.path, ["cpu:0"])


def cli(lab, capsys, *words):
    assert main([words[0], "--lab", str(lab.path), "--devices", "cpu:0", "--json", *words[1:]]) == 0
    return json.loads(capsys.readouterr().out)


def test_results_show_what_was_found_and_no_echo_of_the_settings(swept):
    run = swept.runs()["grid"]
    assert list(run.results())[:5] == ["name", "state", "lr", "seed", "Validation Accuracy"]
    assert {"metric.lr", "workers"}.isdisjoint(run.results())
    best = run.best("val_acc")
    assert (best["name"], best.val_acc) == ("lr=0.3 seed=0", 0.99)
    assert run.best("workers", "max").workers == 4
    assert run.metrics("lr=0.1 *").query("metric == 'Validation Accuracy'").step.tolist() == [1, 2, 3] * 2


def test_the_best_setting_is_by_the_mean_of_its_seeds_and_never_one_that_diverged(swept):
    run = swept.runs()["grid"]
    last, peak = run.best("val_acc", over="seed"), run.best("val_acc", "max", over="seed", at="best")
    assert (last.lr, last.val_acc, last.n, last.best_job) == (0.2, 0.75, 2, "lr=0.2 seed=1")
    assert (peak.lr, peak.val_acc, peak["std"]) == (0.1, 0.8, pytest.approx(0.02**0.5))
    ranking = run.ranking("val_acc", over="seed", at="best")
    assert list(ranking) == ["lr", "val_acc", "std", "n", "best_job", "out"]
    assert ranking[["lr", "n"]].values.tolist() == [[0.1, 2], [0.2, 2], [0.3, 1]]
    assert "Left out: 1 diverged. A setting of which a job diverged comes after" in repr(ranking)
    assert ranking._repr_html_().count("width:8px;height:8px") == 3
    by_job = run.ranking("val_acc", at="best")
    assert by_job[["val_acc", "best_step"]].values.tolist()[:3] == [[0.99, 3], [0.9, 2], [0.8, 3]]
    for wrong, words in [({"over": "sede"}, "The jobs have lr, seed"), ({"at": "first"}, '"last" or "best"')]:
        with pytest.raises(ts.InputError, match=words):
            run.best("val_acc", **wrong)


def test_pasted_commands_get_parameters_and_runs_stand_side_by_side(swept):
    assert list(swept.runs()["pasted"].results())[:3] == ["name", "state", "seed"]
    assert swept.runs()["pasted"].best("val_acc", over="seed").n == 2
    both = swept.runs("grid", 2)
    assert both.results().run.tolist() == ["grid"] * 6 + ["pasted"] * 2
    assert both.ranking("val_acc", over="seed").run.tolist() == ["grid", "pasted", "grid", "grid"]
    assert "pasted" in repr(both)
    with pytest.raises(ts.InputError, match=r"no run other\. It has grid, pasted"):
        swept.runs("other")


def test_the_shell_ranks_exports_curves_and_keeps_a_late_pattern(swept, capsys, tmp_path):
    words = ("results", "--run", "grid", "--over", "seed", "--at", "best")
    [best] = cli(swept, capsys, *words, "--best", "val_acc")["jobs"]
    assert (best["lr"], best["val_acc"], best["n"]) == (0.1, 0.8, 2)
    ranked = cli(swept, capsys, *words, "--metrics", r"odd=odd <(\S+)>", "--ranking", "odd", "--mode", "max")
    assert [job["odd"] for job in ranked["jobs"]] == [0.8, 0.75, 0.99]
    assert swept.runs()["grid"].best("odd", "min").odd == 0.6
    cli(swept, capsys, "results", "--run", "grid,pasted", "--curves", str(file := tmp_path / "curves.csv"))
    rows = list(csv.reader(file.read_text("utf-8-sig").splitlines()))
    assert rows[0] == ["run", "name", "metric", "step", "value"]
    assert ["grid", "lr=0.1 seed=0", "Validation Accuracy", "2", "0.9"] in rows
    [shown] = cli(swept, capsys, "status", "--run", "grid")["runs"]
    assert (shown["name"], shown["jobs"][0]["metric"]) == ("grid", "Validation Accuracy=0.6")


def test_one_name_in_two_kinds_of_line_is_two_metrics_and_text_stays_text(lab):
    line = "echo 'Train: loss 0.1'; echo 'Test: loss 0.3 acc 0.9'"
    run = lab.run(ts.Job(line, AWKWARD, parameters={AWKWARD: AWKWARD, "seed": 0}))
    run.wait()
    assert list(run.results())[4:-1] == ["train loss", "test loss", "acc"]
    assert (run.best("test_loss").test_loss, run.best("test_acc").acc) == (0.3, 0.9)
    with pytest.raises(ts.InputError, match="could mean 'train loss' or 'test loss'"):
        run.best("loss")
    for table in (run.ranking("acc"), run.ranking("acc", over="seed"), run.show(AWKWARD), lab.runs()):
        assert "<img" not in table._repr_html_()


def test_seeds_of_two_commands_are_not_averaged_together(lab):
    grid = {"seed": [0, 1]}
    jobs = [j for n in (1, 2) for j in ts.sweep(f"echo loss: {n} --epochs {n}", grid, name=f"n{n}")]
    (run := lab.run(jobs, "blind")).wait()
    assert run.ranking("loss", over="seed")[["epochs", "loss", "n"]].values.tolist() == [[1, 1, 2], [2, 2, 2]]


def test_what_goes_to_tensorboard_wandb_and_keras_is_recorded_once(lab, tmp_path):
    code = """if True:
        import keras, numpy, tensorboardX, wandb
        writer = tensorboardX.SummaryWriter("board")
        wandb.init()
        for step in (10, 20):
            writer.add_scalar("Loss/val", numpy.float32(step / 40), global_step=step)
            writer.add_scalars("acc", {"a": step}, step)
            wandb.log({"val": {"f1": step}, "image": object(), "text": "x"})
            print("val.f1=0.0")
        keras.CallbackList().on_epoch_end(3, {"val_mae": 0.5})
        writer.close()
        try: wandb.log(3)
        except TypeError as error: print(error)"""
    env = {"PYTHONPATH": TESTS / "scripts/libraries"}
    run = lab.run(ts.Job([sys.executable, "-c", code], "job", cwd=tmp_path, env=env))
    assert run.wait().to_frame().state.tolist() == ["done"]
    assert run.metrics().values[:, 1:].tolist() == [
        *[["Loss/val", 10, 0.25], ["Loss/val", 20, 0.5], ["acc/a", 10, 10], ["acc/a", 20, 20]],
        *[["val.f1", 0, 10], ["val.f1", 1, 20], ["val_mae", 3, 0.5]],
    ]
    assert run.logs("job", 1) == "wandb.log must be passed a dictionary"


def test_an_index_that_was_made_while_a_job_ran_keeps_no_secret(lab, tmp_path):
    line = 'yes "got $HF_TOKEN" | head -n 40000; until [ -e go ]; do sleep 0.05; done'
    env, metrics = {"HF_TOKEN": "Zq7xW2-p9Lk4vB"}, {"got": r"got (\S+)"}
    run = lab.run(ts.Job(line, "job", cwd=tmp_path, env=env, metrics=metrics))
    until(lambda: len(run.metrics()) == 40000)
    (tmp_path / "go").touch()
    run.wait()
    assert run.results().got[0] == "*" * 14
    assert records_with(lab, b"Zq7x") == []
