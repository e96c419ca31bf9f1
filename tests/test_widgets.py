from itertools import permutations

import altair
import pytest
import synthetic
import vl_convert
from helpers import python, rows, stepper, until

import tensorshare as ts
from tensorshare.core.records import Estimate
from tensorshare.results.estimates import Estimates

AWKWARD = """<img src=x onerror=alert(1)> "it's" $a$"""


def drawn(chart):
    return vl_convert.vegalite_to_svg(chart.to_dict())


def test_the_heatmap_tells_measured_predicted_and_unknown_apart():
    estimates = {
        ("a", "b"): Estimate(1.23, 1.4, "measured", ""),
        ("b", "a"): Estimate(1.57, 1.9, "predicted", ""),
        ("c", "a"): Estimate(None, None, "unknown", ""),
    }
    svg = drawn(ts.widgets.heatmap(Estimates.of("CPU core (x)", "abc", estimates, None)))
    for text in (">1.23*<", ">1.57<", ">?<", "Slowdown on CPU core (x)"):
        assert text in svg


def test_the_heatmap_takes_more_than_altairs_5000_rows():
    names = [f"job{n}" for n in range(75)]
    estimates = dict.fromkeys(permutations(names, 2), Estimate(1.5, 2, "predicted", ""))
    [values] = ts.widgets.heatmap(Estimates.of("test", names, estimates, None)).to_dict()["datasets"].values()
    assert len(values) == 75 * 74


def test_a_models_estimates_and_its_evaluation_draw():
    model = ts.fit(synthetic.table(jobs=2).hold_out("f6", synthetic.PROBES), "completion")
    assert "Slowdown on made-up" in drawn(ts.widgets.heatmap(model.predict()))
    assert "Measured on made-up; with probes" in drawn(ts.widgets.held_out(model.evaluate()))
    assert "too little" in drawn(
        ts.widgets.held_out(ts.fit(synthetic.table(families=1), "completion").evaluate())
    )


def test_empty_charts_say_why(lab):
    assert "at least two jobs" in drawn(ts.widgets.heatmap(lab.predict([])))
    assert "No two jobs" in drawn(ts.widgets.predicted_vs_actual(lab.run([]).wait()))


def test_names_and_logs_stay_text(lab):
    jobs = [stepper(AWKWARD, 20), stepper("'); DROP TABLE jobs; --", 20)]
    report = lab.run([*jobs, python("raise SystemExit('<img src=log>')")], "dedicated").wait()
    assert rows(report).index.tolist() == [job.name for job in jobs] + ["job"]
    assert "&lt;img src=log&gt;" in report._repr_html_()
    for result in (lab.profile(jobs), lab.predict(jobs), lab.select_pairs(jobs), report):
        assert "&lt;img src=x" in result._repr_html_()
        assert "<img" not in result._repr_html_()
    svg = drawn(ts.widgets.heatmap(lab.predict(jobs), lab.select_pairs(jobs)))
    assert "&lt;img src=x" in svg
    assert "<img" not in svg


def test_the_run_button_runs_once_and_ends_with_predicted_against_actual(lab):
    jobs = [stepper(name, 250, workload="w") for name in "ab"]
    lab.profile(jobs, seconds=0.5)
    panel = ts.widgets.PlanPanel(lab, jobs)
    assert "1 pair chosen" in panel._pairs.value
    panel._run_button.click()
    panel._run_button.click()
    until(lambda: panel._outcome.children and not panel._run_button.disabled, 60)
    assert len(lab.runs()) == 1
    assert "2 done" in panel._status.value
    assert "a beside b" in drawn(panel._outcome.children[0].chart)
    assert "*<" in drawn(panel._heatmap.chart)
    assert not altair.JupyterChart._is_offline


def test_the_cancel_button_cancels(lab):
    panel = ts.widgets.PlanPanel(lab, stepper("long", 10**5))
    panel.start()
    panel._cancel_button.click()
    until(lambda: "1 cancelled" in panel._status.value)
    assert panel.run.finished


def test_an_error_appears_in_the_panel(lab):
    panel = ts.widgets.PlanPanel(lab, ts.Job(["<b>nothing"]))
    panel._run_button.click()
    assert "no such command: &#x27;&lt;b&gt;nothing" in until(lambda: panel._error.value)
    assert not panel._run_button.disabled
    with pytest.raises(ts.InputError):
        panel.start()
