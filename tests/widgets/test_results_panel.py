"""The Run panel's curves and its table of results."""

import json

import pytest
from browser import CHROMIUM, notebook
from helpers import AWKWARD, drawn
from playwright.sync_api import expect

import tensorshare as ts

HOSTILE = "<img src=x onerror=console.error(1)>$a_b$"
CELLS = [
    f"""import os, time, tensorshare as ts

def train(lr):
    ts.log(loss=lr)
    ts.log(loss=lr / 2)
    while lr == 2 and not os.path.exists("go"):
        time.sleep(0.1)
    return {{"score": float("nan") if lr == 1 else lr, {HOSTILE!r}: {HOSTILE!r}}}

run = ts.Lab("lab", "cpu:0").run(ts.sweep(train, {{"lr": [9, 1, 10, 2]}}))
ts.widgets.RunPanel(run)"""
]


def test_curves_keep_small_values_stay_small_and_show_names_as_text(lab):
    def train(lr, seed):
        for step in range(1000):
            ts.log({AWKWARD: lr * 1e-7, "phase": "warm", "loss": float("nan") if step else 1.0})

    run = lab.run(ts.sweep(train, {"seed": [0], "lr": [1, 2]}))
    run.wait()
    chart = ts.widgets.metric_curves(run)
    [lines] = chart.to_dict()["datasets"].values()
    assert [(line["colour"], line["value"]) for line in lines] == [
        ("1", [1e-7] * 100), ("1", [1.0]), ("2", [2e-7] * 100), ("2", [1.0])
    ]  # fmt: skip
    assert lines[0]["step"][::99] == [4.5, 994.5]
    assert "averaged to 100 points" in drawn(chart)
    assert "NaN" not in json.dumps(lines)
    with pytest.raises(ts.InputError, match="no job named"):
        ts.widgets.metric_curves(run, "other")


def test_a_run_without_metrics_says_how_to_get_some(lab):
    (run := lab.run(ts.Job("true"))).wait()
    assert "Use ts.log" in drawn(ts.widgets.metric_curves(run))


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium or Chrome on the PATH")
def test_results_are_live_and_stay_sorted(lab, tmp_path):
    expect.set_options(timeout=60_000)
    with notebook(tmp_path, CELLS) as book:
        table = book.run_cell(0).locator(".tensorshare-results")
        names = table.locator("td:first-child")
        expect(table.locator("tr", has_text="lr=2")).to_contain_text("running21")
        book.text("Metrics by step")
        score = table.get_by_role("button", name="score")
        score.click()
        expect(names).to_have_text(["lr=9", "lr=10", "lr=1", "lr=2"])
        score.click()
        (tmp_path / "go").touch()
        expect(names).to_have_text(["lr=10", "lr=9", "lr=2", "lr=1"])
        expect(table.locator("td:last-child").first).to_have_text(HOSTILE)
        expect(table.locator("th").last).to_have_text(HOSTILE)
        assert book.faults == []
