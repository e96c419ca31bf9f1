"""The results as a panel shows and exports them, with no browser."""

import csv
import json

import pytest
from clicking import closed_afterwards, control, press, sees, shown  # noqa: F401
from helpers import AWKWARD, drawn, until

import tensorshare as ts
from tensorshare.api.standings import Choice, Standings
from tensorshare.widgets import exports, metric_charts
from tensorshare.widgets.results_summary import result_charts
from tensorshare.widgets.scales import range_of

# A job prints three epochs. Its accuracy peaks in the second at lr=1, and its loss blows up at lr=9.
TRAIN = """case $2 in
1) set 2 1 0.8 0.1 0.9$4 0.5;; 2) set 2 1 0.5 0.1 0.6 0.7$4;; 3) set 2 1 0.9 0.1 0.3 0.6;;
*) set 2 1e6 1e12 0.1 0.1 0.1;; esac
printf 'epoch=%s loss=%s val_acc=%s\\n' 1 $1 $4 2 $2 $5 3 $3 $6"""


@pytest.fixture
def run(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.sh").write_text(TRAIN)
    run = lab.run(ts.sweep("sh train.sh", {"lr": [9, 3, 2, 1], "seed": [0, 2]}), "blind", name="first")
    run.wait()
    return run


def table(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_the_choices_rank_the_rows_and_the_exports_hold_them(lab, run, tmp_path, monkeypatch):
    panel = ts.widgets.ResultsPanel(lab)
    sees(panel, "Best: lr=2, with val_acc 0.71 ± 0.014")
    sees(panel, "sh train.sh --lr 2 --seed 2")
    control(panel, "Value").value = "best"
    sees(panel, "Best: lr=1, with val_acc 0.91")
    press(panel, "Export CSV")
    sees(panel, "Saved tensorshare-run-first-settings.csv and tensorshare-run-first-results.csv")
    settings, jobs = (
        table(tmp_path / f"tensorshare-run-first-{kind}.csv") for kind in ("settings", "results")
    )
    assert [(row["lr"], row["n"]) for row in settings] == [("1", "2"), ("2", "2"), ("3", "2"), ("9", "2")]
    assert [jobs[0][name] for name in ("val_acc", "command")] == ["0.92", "sh train.sh --lr 1 --seed 2"]

    control(panel, "Average over").value = ""
    assert "Saved" not in shown(panel)
    control(panel, "Metric").value = "loss"
    sees(panel, "Best: lr=2, seed=0, with loss 0.5")
    view = panel._view._table
    view.clicked = view.table["jobs"][-1][0]
    for text in ("sh train.sh --lr 9", "loss=1e12", "/out"):
        assert text in shown(panel._view._details)
    monkeypatch.setattr(exports, "SHOWN_S", 0.01)
    press(panel, "Export curves")
    until(lambda: list(tmp_path.glob("*curves.csv")) and "Sav" not in shown(panel))
    assert len(table(tmp_path / "tensorshare-run-first-curves.csv")) == 8 * 3 * 2

    lab.run([ts.Job(f"sh train.sh --lr {n} --seed 5") for n in (3, 1)], "blind", name="second").wait()
    sees(panel, "Best: lr=1, with loss 0.8")
    control(panel, "Compare with").value = run.id
    sees(panel, "Best: run=first, lr=2, seed=0")
    assert len(view.table["rows"]) == 10
    press(panel, "Run first")
    until(lambda: len(view.table["rows"]) == 2)


def test_the_best_are_always_drawn_and_a_blown_up_job_flattens_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(metric_charts, "MOST_CURVES", 3)
    monkeypatch.setattr(metric_charts, "_PALETTE", ["red", "blue"])
    standings = Standings(run._metrics, Choice("loss", over=""))
    curves, parameters = result_charts(standings)
    lines = {line["job"]: line["value"] for line in curves.datasets["lines"]}
    assert lines == {"lr=2 seed=0": [2, 1, 0.5], "lr=2 seed=2": [2, 1, 0.5], "lr=1 seed=0": [2, 1, 0.8]}
    curves, _ = result_charts(standings, picked=0)
    assert curves.datasets["lines"][-1]["value"] == [2, 2, None]
    assert "1 off the scale" in curves.heading[1]
    assert [(dot["at"], dot["shape"]) for dot in parameters.datasets["dots"][:3]] == [
        (0.9, "triangle-up"), (0.9, "triangle-up"), (0.9, "circle")
    ]  # fmt: skip
    monkeypatch.undo()
    ts.widgets.save_report(run.status(), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for text in (
        "Best: lr=2",
        "val_acc against the parameters",
        ">Curves<",
        "--lr 9 --seed 0",
        "What each job",
    ):
        assert text in page


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.3], (0.3, 0.3)),
        ([0.3, 1e9], (0.3, 0.3)),
        ([0.93, 0.1], (0.1, 0.93)),
        ([0, 0, 0, 5], (0, 5)),
        ([0.93, 0.92, 0.91, 0.9, 0.1], (0.9, 0.93)),
    ],
)
def test_a_scale_leaves_out_only_what_is_far_off(values, expected):
    assert range_of([(value, value) for value in values], reach=8) == expected


def test_curves_keep_small_values_stay_small_and_show_names_as_text(lab):
    def train(lr, seed):
        for step in range(1000):
            ts.log({AWKWARD: lr * 1e-7, "phase": "warm", "loss": float("nan") if step else 1.0})

    run = lab.run(ts.sweep(train, {"seed": [0], "lr": [1, 2]}))
    run.wait()
    chart = ts.widgets.metric_curves(run)
    [lines] = chart.to_dict()["datasets"].values()
    assert [(line["job"], line["value"]) for line in lines] == [
        ("seed=0 lr=1", [1e-7] * 100), ("seed=0 lr=2", [2e-7] * 100),
        ("seed=0 lr=1", [1.0]), ("seed=0 lr=2", [1.0]),
    ]  # fmt: skip
    assert lines[0]["step"][::99] == [4.5, 994.5]
    svg = drawn(chart)
    assert "Averaged to 100 points" in svg
    assert "<img" not in svg
    assert "NaN" not in json.dumps(lines)
    with pytest.raises(ts.InputError, match="no job named"):
        ts.widgets.metric_curves(run, "other")


def test_a_run_without_metrics_says_how_to_get_some_and_shows_why_a_job_failed(lab):
    (run := lab.run(ts.Job("echo no such script; false"))).wait()
    assert "No job has printed" in drawn(ts.widgets.metric_curves(run))
    panel = ts.widgets.ResultsPanel(run)
    for text in ("such as val_acc=0.93", "1 failed", ">no such script</pre>"):
        sees(panel, text)


def test_a_parameter_named_n_is_not_taken_for_the_count_of_seeds(lab):
    (run := lab.run(ts.sweep("echo acc=0.{n}{seed}", {"n": [7, 8], "seed": [0, 2]}), "blind")).wait()
    assert Standings(run._metrics).labels == ["parameter.n=8", "parameter.n=7"]
