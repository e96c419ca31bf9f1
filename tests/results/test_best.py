"""The best run is the best: numbers are read whole, and a sound job beats any other."""

import json
import math

import pytest
from helpers import python

import tensorshare as ts
from tensorshare.api.metrics.best import field_of, flaw_of
from tensorshare.api.metrics.names import checked_mode
from tensorshare.api.metrics.ranking import rank_jobs
from tensorshare.api.metrics.reading import JobMetrics
from tensorshare.api.standings import Standings
from tensorshare.cli import main
from tensorshare.hook._tensorshare_files import JobFiles
from tensorshare.widgets.results_table import ResultsTable

RELEASED = r"loss=([\d.]+)"  # The released README has this pattern.


def read(folder, pattern, text, **how):
    (folder / "output.log").write_text(text)
    metrics = JobMetrics(JobFiles(str(folder)), {"loss": pattern})
    metrics.update(True, **how)
    return metrics.summaries["", "loss"].last


@pytest.mark.parametrize(
    "pattern",
    [RELEASED, r"loss=(\S+)", r"loss=(-?\d+\.\d+)", r"(?i)(?:[(]?)(LOSS)=(?P<value>[0-9]+(\.[0-9]+)?)"],
)
def test_a_number_is_read_whole(tmp_path, pattern):
    printed = {"4e-05": 4e-05, "1.5E+3": 1500.0, "-0.25": -0.25, "+.5": 0.5, "\N{MINUS SIGN}2": -2}
    printed |= {"nan": math.nan, "NaN,": math.nan, "-inf": -math.inf, "Infinity": math.inf, "1.e-3": 0.001}
    printed |= {"1,234.5": 1234.5, "12,345,678": 12345678, "0.3.": 0.3, "4e-05.": 4e-05, "3, 100": 3}
    printed |= {"0.5]": 0.5, "95.5%": 95.5, "0.5,lr=0.1": 0.5}
    printed |= {"tensor(4.0e-05, device='cpu')": 4e-05, "tensor(nan)": math.nan, "np.float32(-0.5)": -0.5}
    printed |= {"'0.5',": 0.5}
    found = {text: read(tmp_path, pattern, f"loss=9.9\nloss={text}\n") for text in printed}
    assert repr(found) == repr(printed)


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        (r"loss=([\d.]+) acc", "loss=4e-05 acc=1", 4e-05),
        (r"reward\D+([\d.]+)", "reward: -1.5", -1.5),
        (r"loss.*?([\d.]+)", "loss info 0.5", 0.5),
        (r"epoch-(\d+)", "epoch-3", 3),
        (r"^(\d+),", "5,100,0.3", 5),
        (r"torch ([\d.]+)", "torch 2.5.1", "2.5.1"),
        (r"took (\d+:\d+)", "took 12:30", "12:30"),
        (r"model=(\w+)", "model=7b", "7b"),
    ],
)
def test_the_rest_of_a_pattern_keeps_its_meaning(tmp_path, pattern, line, value):
    assert read(tmp_path, pattern, line) == value


def test_half_a_line_of_a_job_that_was_killed_is_not_read(tmp_path):
    assert read(tmp_path, RELEASED, "loss=5e-05\nloss=4e-", was_cut=True) == 5e-05


@pytest.mark.parametrize(
    ("state", "last", "reason"),
    [
        ("done", {"accuracy": math.nan}, "diverged"),
        ("done", {"accuracy": math.inf}, "diverged"),
        ("done", {"accuracy": 0.9, "train_loss": math.nan}, "diverged"),
        ("done", {"accuracy": 0.9, "loss_bbox": math.nan}, "diverged"),
        ("done", {"accuracy": 0.9, "trainLoss": math.inf}, "diverged"),
        ("done", {"accuracy": 0.9, "pruned": True}, "pruned"),
        ("failed", {"accuracy": 0.9}, "failed"),
        ("cancelled", {"accuracy": 0.9}, "cancelled"),
        ("running", {"accuracy": 0.9}, "not ended"),
        ("done", {}, "with no number for it"),
    ],
)
def test_a_sound_job_beats_any_other_which_is_counted(state, last, reason):
    values = [last.get("accuracy"), 0.1]
    field = field_of("accuracy", values, [flaw_of(state, last), ""])
    ranked = rank_jobs({"accuracy": values}, "accuracy", "max", field, "accuracy")
    assert (ranked.jobs, ranked.flaws) == ([[1], [0]], ["", reason])
    assert ranked.note.endswith(f"of 1 of 2 jobs. Left out: 1 {reason}.")
    assert ("so far" in ranked.note) == (state == "running")


def test_the_direction_is_guessed_only_where_a_name_cannot_mean_the_other():
    for name in ("val_loss", "Loss/train", "mlm_loss", "word_error_rate", "log_loss", "valLoss"):
        assert checked_mode(name, None) == "min"
    for name in ("accuracy", "eval/acc_top1", "recall@10", "f1_score", "mean_reward"):
        assert checked_mode(name, None) == "max"
    turned = ("neg_log_loss", "test_neg_mean_squared_error", "negLogLoss", "-loss", "1-acc", "100-acc")
    for name in (*turned, "no_error", "acc_drop", "loss_scale"):
        with pytest.raises(ts.InputError, match="mode="):
            checked_mode(name, None)


def test_every_face_finds_the_same_best_job(lab, capsys):
    printed = {"small": "4e-05", "large": "0.3", "diverged": "0.9 1e-9 nan nan", "silent": ""}
    code = "for value in {!r}.split(): print('loss=' + value)".format
    jobs = [python(code(text), name, metrics={"loss": RELEASED}) for name, text in printed.items()]
    run = lab.run([*jobs, ts.Job("echo loss=0; false", "failed", metrics={"loss": RELEASED})], "blind")
    run.wait()
    note = "The lowest loss, of 2 of 5 jobs. Left out: 1 diverged, 1 with no number for it, 1 failed."
    best = run.best("loss")
    assert (best["name"], best.loss, repr(best).splitlines()[-1]) == ("small", 4e-05, note)
    assert "4e-05" in repr(best)
    assert math.isnan(run.results().loss[2])
    assert main(["results", "--lab", str(lab.path), "--devices", "cpu:0", "--best", "loss", "--json"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert (answer["jobs"][0]["name"], answer["notes"]) == ("small", [note])
    (panel := ResultsTable()).show(Standings(run._metrics))
    assert [(row[1], row[3]) for row in panel.table["rows"]] == [
        ("small", "done"), ("large", "done"), ("failed", "failed"),
        ("diverged", "diverged"), ("silent", "done")
    ]  # fmt: skip
