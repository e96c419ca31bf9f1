"""Each chart as a plain function, drawn by Vega with no browser."""

import base64
import io
import re
from itertools import pairwise, permutations

import numpy as np
import pandas as pd
import pytest
import synthetic
from helpers import AWKWARD, drawn, profiled
from PIL import Image

import tensorshare as ts
from tensorshare.api.results.group_sizes import GroupOutlook, GroupSize
from tensorshare.api.results.report import Entry, Report
from tensorshare.core.history import History
from tensorshare.core.records import CoRun, DeviceInfo, Estimate, GroupRun, Status
from tensorshare.prediction.estimates import Estimates
from tensorshare.runtime.store import Store
from tensorshare.scheduling.policies import POLICIES
from tensorshare.widgets.policy_styles import policy_scales

NAMES = [AWKWARD, "constructor", "__proto__", "a.b[0]", "x" * 300 + "1" + "x" * 300, "x" * 601]


def estimates_of(found, unfit=()):
    names = list(dict.fromkeys(name for pair in found for name in pair))
    return Estimates.of("CPU core (x)", names, found, None, [pair not in unfit for pair in found])


def values(chart, column):
    return [row for rows in chart.to_dict()["datasets"].values() for row in rows if column in row]


def report_of(names, points=()):
    device, entries = DeviceInfo("cuda:0", "GPU-a", "made-up"), []
    for at, name in enumerate(names):
        status = Status("done", "GPU-a", 0, 1.1, ("other",), 9, 10.0 * at, 15.0, 2.0, "", 10.0 * at, 1.1)
        history = History(1, [[10.0 * at + at_s, *rest] for at_s, *rest in points])
        entries.append(Entry(name, 1.3, 9, 1, 0.0, None, status, lambda history=history: history))
    coruns = [(name, names[0], CoRun(0, 0, "made-up", "", "", 1.2, 5, 1.1, 1.3)) for name in names]
    return Report("tensorshare", [device], entries, coruns, {})


def test_the_heatmap_tells_measured_predicted_unknown_and_does_not_fit_apart():
    found = {
        ("a", "b"): Estimate(1.23, 1.4, "measured", ""),
        ("b", "a"): Estimate(1.57, 1.9, "predicted", ""),
        ("c", "a"): Estimate(None, None, "unknown", ""),
        ("a", "d"): Estimate(1.11, 1.2, "predicted", ""),
    }
    svg = drawn(ts.widgets.heatmap(estimates_of(found, unfit=[("a", "d")])))
    for text in (">1.23*<", ">≈1.57<", ">unknown<", ">no room<", "share CPU core (x)?"):
        assert text in svg
    assert "1.11<" not in svg


@pytest.mark.parametrize(("limit", "passing"), [(1.3, 0), (1.4, 1), (1.95, 1), (float("inf"), 1)])
def test_a_pair_passes_where_both_bounds_do_and_sharing_pays(limit, passing):
    figures = {"ab": (1.1, 1.2), "ba": (1.3, 1.4), "ac": (2, 2.1), "ca": (2, 2.1)}
    found = {tuple(pair): Estimate(*both, "predicted", "") for pair, both in figures.items()}
    assert f">{passing} of 2 pairs pass<" in drawn(ts.widgets.heatmap(estimates_of(found), limit=limit))


def test_a_large_heatmap_has_every_cell_and_the_right_picture_for_each_limit():
    names = [f"job{n}" for n in range(75)]
    found = dict.fromkeys(permutations(names, 2), Estimate(1.5, 2, "predicted", ""))
    found["job1", "job9"] = found["job9", "job1"] = Estimate(1.1, 1.2, "predicted", "")
    found["job2", "job3"] = Estimate(None, None, "unknown", "")
    chart = ts.widgets.heatmap(estimates_of(found, unfit=[("job3", "job2")]), jobs=names[::-1])
    assert len(values(chart, "source")) == 75 * 74
    assert "1 of 2775 pairs pass" in drawn(chart)

    def blue(step):
        data = base64.b64decode(values(chart, "url")[step]["url"].partition(",")[2])
        pixels = np.array(Image.open(io.BytesIO(data)).convert("RGB"), int)
        assert pixels[72, 3].tolist() != pixels[71, 2].tolist()  # unknown, and does not fit
        return np.argwhere(pixels[..., 2] > pixels[..., 0]).tolist()

    assert (blue(3), blue(4), len(blue(20))) == ([], [[65, 1], [73, 9]], 75 * 74 - 2)


def test_a_heatmap_past_its_size_says_so_and_bad_arguments_are_named():
    names = [f"job{n}" for n in range(125)]
    estimates = estimates_of(dict.fromkeys(pairwise(names), Estimate(1.5, 2, "predicted", "")))
    assert "Only the first 120" in drawn(ts.widgets.heatmap(estimates))
    with pytest.raises(ts.InputError, match="no job named 'z'"):
        ts.widgets.heatmap(estimates, jobs=["z"])
    with pytest.raises(ts.InputError, match="what predict returns"):
        ts.widgets.heatmap(estimates.to_frame())


def test_a_models_estimates_and_its_evaluation_draw():
    model = ts.fit(synthetic.table(jobs=2).hold_out("f6", synthetic.PROBES), "completion")
    assert "share made-up?" in drawn(ts.widgets.heatmap(model.predict()))
    assert "Measured on made-up; with probes" in drawn(ts.widgets.held_out(model.evaluate()))
    too_little = ts.fit(synthetic.table(families=1), "completion").evaluate()
    assert "too little" in drawn(ts.widgets.held_out(too_little))


def test_empty_charts_say_why(lab):
    report, profiles = lab.run([]).wait(), lab.profiles([])
    assert "at least two jobs" in drawn(ts.widgets.heatmap(lab.predict([])))
    assert "No two jobs" in drawn(ts.widgets.predicted_vs_actual(report))
    assert "No job has started" in drawn(ts.widgets.run_timeline(report))
    assert "No job has started" in drawn(ts.widgets.slowdown_history(report))
    assert "no profiles" in drawn(ts.widgets.profile_comparison(profiles))
    assert "No utilisation" in drawn(ts.widgets.utilisation_traces(profiles))
    assert "No jobs" in drawn(ts.widgets.finish_times(lab.forecast([])))


def test_any_name_is_drawn_as_text_and_apart_from_the_others(lab):
    jobs = [profiled(lab, name, steps=500, utilisation=((1, 0.5), (2, 0.3))) for name in NAMES]
    report, profiles = report_of(NAMES, [(5, 1.05, 1)]), lab.profiles(jobs)
    charts = [
        ts.widgets.heatmap(lab.predict(jobs), lab.select_pairs(jobs), picked=(NAMES[0], NAMES[1])),
        *(chart(profiles) for chart in (ts.widgets.profile_comparison, ts.widgets.utilisation_traces)),
        *(chart(report) for chart in (ts.widgets.slowdown_history, ts.widgets.predicted_vs_actual)),
        ts.widgets.run_timeline(report),
    ]
    for chart in charts:
        svg = drawn(chart)
        assert "<img" not in svg
        for text in ("=&lt;img src=x", ">constructor", ">__proto__", ">a.b[0]"):
            assert text in svg
    assert len({row["name"] for row in values(charts[1], "name")}) == len(NAMES)


def test_a_runs_charts_show_waits_pauses_and_peaks():
    report = report_of(["a", "b", "c"], [(4, 1.02, 0), (8, 1.27, 2), (12, 1.1, 2)])
    bars = [bar for bar in values(ts.widgets.run_timeline(report), "phase") if bar["name"] == "b"]
    assert [(bar["phase"], bar["start"], bar["end"]) for bar in bars] == [
        ("waiting", 0, 10), ("shared", 10, 16), ("paused", 16, 18), ("shared", 18, 25)
    ]  # fmt: skip
    points = values(ts.widgets.slowdown_history(report, "b"), "slowdown")
    assert [(p["end"], p["slowdown"], p["limit"]) for p in points][::2] == [
        (10, 1, 1.3),
        (18, 1.27, 1.3),
        (25, 1.1, 1.3),
    ]


def test_a_runs_charts_are_bounded_and_say_what_they_leave_out():
    report = report_of([f"job{n}" for n in range(700)], [(5, 1.05, 1)])
    assert len(values(ts.widgets.run_timeline(report), "words")) == 120
    assert "120 of 700 jobs" in drawn(ts.widgets.run_timeline(report))
    assert "16 of 700 jobs" in drawn(ts.widgets.slowdown_history(report))
    assert "30 longest of 700" in drawn(ts.widgets.predicted_vs_actual(report))


def test_hours_of_usage_draw_with_their_peaks(lab):
    one = lab.usage(0.01)
    assert "Measured on CPU core" in drawn(ts.widgets.device_usage(one))
    readings = one.to_frame().merge(pd.DataFrame({"n": range(8 * 3600)}), how="cross")
    readings = readings.assign(
        device=(readings.n % 8).map("cuda:{}".format), at=readings.n // 8, busy_share=0.1
    )
    readings.loc[12_345, "busy_share"] = 0.97
    shown = values(ts.widgets.device_usage(readings), "utilisation")
    assert len(shown) < 1300
    assert [row["device"] for row in shown if row["utilisation"] == 0.97] == ["cuda:1"]


def test_a_missing_counter_is_not_drawn_as_idle(lab):
    blind = lab.usage(0.01).to_frame().assign(busy_share=np.nan, our_busy_share=np.nan)
    assert re.search(r"share: 100[.0]*%; owner: unknown", drawn(ts.widgets.device_usage(blind)))


def test_the_forecast_is_beside_one_per_gpu_and_blind_sharing(lab):
    jobs = [profiled(lab, name, 1.0, steps=3000) for name in "ab"]
    svg = drawn(ts.widgets.finish_times(lab.forecast(jobs)))
    for text in (">tensorshare<", ">one per GPU<", ">blind sharing<", "2 over the limit", "Simulated"):
        assert text in svg


def test_the_html_report_stands_alone_and_keeps_names_as_text(tmp_path):
    ts.widgets.save_report(report_of(NAMES, [(5, 1.05, 1)]), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 3
    assert "&lt;img src=x" in page
    assert not re.search(r"<(script|img|link|iframe)|href=", page)


def test_show_leaves_a_picture_for_a_saved_notebook():
    shown = ts.widgets.show(ts.widgets.run_timeline(report_of(["a"])))._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in shown
    assert Image.open(io.BytesIO(base64.b64decode(shown["image/png"]))).width > 500


def test_a_cell_gives_the_bound_or_the_reason_that_decided_it():
    figures = {
        "ab": (1.1, 1.2),
        "ba": (1.22, 1.4),
        "ac": (2, 2.1),
        "ca": (2, 2.1),
        "bc": (1, 1.1),
        "cb": (1, 1.15),
    }
    found = {tuple(pair): Estimate(*both, "predicted", "") for pair, both in figures.items()}
    reasons = re.findall(
        r">((?:up to|partner) [\d.]+|no gain)<", drawn(ts.widgets.heatmap(estimates_of(found)))
    )
    assert reasons == ["partner 1.40", "up to 1.40", "no gain", "no gain", "up to 1.10", "up to 1.15"]


def test_cells_on_either_side_of_the_limit_never_read_the_same():
    uppers = {"ab": 1.096, "ba": 1.1, "ac": 1.104, "ca": 1.02}
    found = {tuple(pair): Estimate(1.01, upper, "predicted", "") for pair, upper in uppers.items()}
    chart = ts.widgets.heatmap(estimates_of(found), limit=1.1)
    assert re.findall(r">(yes|no|up to [\d.]+|partner [\d.]+)<", drawn(chart)) == [
        "yes", "yes", "no", "no", "up to 1.10", "up to 1.10", "up to 1.11", "partner 1.11"
    ]  # fmt: skip
    assert len(chart.title.subtitle) == 1


def test_a_simulated_group_keeps_to_its_devices_row():
    solo = pd.DataFrame(
        {"job": ["w"], "family": "w", "device": "test", "steps_per_s": 20, "gpu_util_pct": 5, "memory_mib": 9}
    )
    pairs = pd.DataFrame({"job": ["w"], "partner": "w", "device": "test", "fits": True, "slowdown": 1.003})
    trace = pd.DataFrame({"arrival_s": [0] * 24, "duration_s": 300, "job": "w"})
    simulation = ts.simulate(trace, ts.read_measurements(solo, pairs), devices=1, progress=False)
    assert simulation.summary()["largest_group"] > 4
    bars = values(ts.widgets.timeline(simulation), "low")
    assert len(bars) >= len(trace)
    assert all(-0.5 < bar["low"] < bar["high"] < 0.5 for bar in bars)


def test_a_policy_looks_the_same_in_every_chart_and_unlike_any_other():
    def looks(policies):
        scales = policy_scales(policies, policies)
        return dict(
            zip(policies, zip(scales["color"].range, scales["shape"].range, strict=True), strict=True)
        )

    every = looks([*POLICIES, "oracle", "gpucolo", "corrgpu", "kube-knots", "mine"])
    assert all(len(set(channel)) == len(every) for channel in zip(*every.values(), strict=True))
    assert looks(["themis", "blind"]).items() <= every.items()


def test_a_device_is_not_called_full_below_a_timed_group_that_does_more():
    figures = [(1.0, True), (1.02, True), (1.55, False), (1.6, True), (2.0, False)]
    sizes = [GroupSize(n, n / s, n / s, s, s, timed) for n, (s, timed) in enumerate(figures, 1)]
    outlook = GroupOutlook(sizes, "made-up", 1.3, 0, None)
    assert outlook.size_at(1.3) == (sizes[1], "a job would slow by 1.55x, over the limit")
    assert outlook.size_at(3.0) == (sizes[3], "the device is full")


def test_group_sizes_follow_the_limit_the_timings_and_the_cap(open_lab):
    lab = open_lab(max_jobs_per_device=5)
    job = profiled(lab, "w", 0.12)
    (run := lab.run([ts.Job("true", f"job{n}", 1.05, workload=job.workload) for n in range(12)])).wait()
    timing = GroupRun(lab.measurements().device, job.workload, (job.workload,) * 3, 1.2, 100.0)
    Store(lab.path).measurements.set_group_run(timing)
    chart = ts.widgets.group_sizes(run)
    measured = {row["jobs"]: row["slowdown"] for row in values(chart, "measured") if row["measured"]}
    assert measured == {1: 1.0, 4: 1.2}
    steps = values(chart, "verdict")
    assert [steps[at]["jobs"] for at in (0, 6, 40)] == [1, 4, 5]
    assert (
        steps[40]["verdict"] == "At a limit of 3, 5 jobs should fit. For one more, max_jobs_per_device is 5."
    )
    most = run.status().groups().most_jobs[0]
    assert re.fullmatch(rf"At this run's limit of 1.05, {most} jobs? ran at once.", steps[1]["verdict"])
    assert "less time than at the run's limit of 1.05" in steps[6]["saving"]
    assert "How many jobs at once?" in drawn(chart)
