"""`ts.pack`, on made-up series."""

from itertools import combinations
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from helpers import AWKWARD, drawn, profiled, until
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.packing import bounded, rules
from tensorshare.packing.methods import METHODS

# Ten samples with the figures that the CorrGPU paper gives for its two jobs.
EXAMPLE = pd.DataFrame(
    {
        "a": [80, 80.8, 17, 45, 13, 47, 12, 23, 59, 36.8],
        "b": [25, 15, 61.8, 50, 50, 44, 38, 51, 33, 51.4],
    }
)
TURNS = pd.DataFrame({"a": [70, 10] * 5, "b": [70, 10] * 5, "c": [10, 70] * 5, "d": [10, 70] * 5})


def places(series, *method, **options):
    return ts.pack(pd.DataFrame(series), *method, **options).to_frame().device.tolist()


def searching():
    """Make the default method search, as it does for more jobs than it can pack exactly."""
    return patch.object(bounded, "MOST_JOBS", 0)


def random_series(seed, jobs, samples=40):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.uniform(0, random.uniform(5, 90, jobs), (samples, jobs))).add_prefix("job ")


def test_the_corrgpu_papers_example():
    assert EXAMPLE.mean().tolist() == pytest.approx([41.36, 41.92])
    assert (EXAMPLE.max().tolist(), EXAMPLE.iloc[0].tolist()) == ([80.8, 61.8], [80, 25])
    assert EXAMPLE.a.corr(EXAMPLE.b) == pytest.approx(-0.8, abs=1e-4)
    found = {method: ts.pack(EXAMPLE, method).summary() for method in ("corrgpu", "peak", "first")}
    assert [(each["gpus"], each["cost"]) for each in found.values()] == [(1, 2500), (2, 5000), (2, 5000)]
    assert found["corrgpu"]["overload"] == 0.1  # the first samples sum to 105


def test_corrgpu_takes_the_lowest_correlation_and_then_the_lowest_mean():
    assert places({"a": [30, 20, 0], "b": [30, 0, 0], "c": [0, 20, 20]}, "corrgpu") == [0, 1, 1]
    assert places({"a": [60, 0], "b": [40, 0], "c": [0, 20]}, "corrgpu") == [0, 1, 1]
    assert places({"a": [60, 0], "b": [40, 0]}, "corrgpu", max_correlation=2) == [0, 0]


def test_corrgpu_checks_the_means_unless_told_not_to_and_lets_a_flat_series_pass():
    heavy = {"a": [90, 60], "b": [60, 90]}
    assert (places(heavy, "corrgpu"), places(heavy, "corrgpu", check_means=False)) == ([0, 1], [0, 0])
    assert places({"a": [60, 0], "flat": [20, 20]}, "corrgpu") == [0, 0]


def test_each_baseline_goes_by_its_own_figure():
    series = {"a": [10, 90, 90], "b": [10, 90, 90], "c": [85, 0, 0]}
    found = [places(series, method) for method in ("peak", "first", "mean")]
    assert found == [[0, 1, 2], [0, 0, 1], [0, 1, 0]]


def test_kube_knots_sizes_below_the_peak_and_so_runs_out_of_memory():
    memory = pd.DataFrame({"a": [400] * 9 + [900], "c": [400] * 10})
    options = {"memory": memory, "device_memory_mib": 1000}
    knots = ts.pack(TURNS[["a", "c"]], "kube-knots", **options)
    assert (knots.summary()["gpus"], knots.summary()["out_of_memory"]) == (1, 0.1)
    assert "Out of memory 10.00% of the time" in repr(knots)
    assert places(TURNS[["a", "c"]], **options) == [0, 1]


def test_kube_knots_admits_a_correlated_job_only_on_a_forecast():
    falling, jumping = [900, 900, 900, 100, 100, 100], [900, 100] * 3
    assert rules.forecast(np.array(falling, float)) == pytest.approx(300)
    for held, expected in ((falling, [0, 0]), (jumping, [0, 1])):
        memory = pd.DataFrame({"a": held, "b": 600})
        assert places(TURNS[["a", "b"]], "kube-knots", memory=memory, device_memory_mib=1000) == expected


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 8), st.sampled_from([0, 0.05, 0.3]), st.sampled_from([100, 900]))
def test_ours_and_the_optimum_keep_the_bound_and_the_memory(seed, jobs, bound, device_mib):
    series = random_series(seed, jobs)
    memory = pd.Series(np.random.default_rng(seed).uniform(0, 70, jobs), series.columns)
    counts = []
    for method in ("exact", "tensorshare"):
        with searching():
            packing = ts.pack(series, method, memory=memory, device_memory_mib=device_mib, max_overload=bound)
        device = packing.to_frame().set_index("job").device
        overloads = (series.T.groupby(device).sum() > 100).mean(axis=1)
        assert overloads.max() <= bound
        assert overloads.tolist() == packing.devices().overload.tolist()
        assert memory.groupby(device).sum().max() <= device_mib
        counts.append(device.nunique())
    assert counts[0] <= counts[1] <= counts[0] + 1


@pytest.mark.parametrize("method", ["exact", "tensorshare"])
@searching()
def test_they_find_what_first_fit_misses(method):
    sizes = pd.DataFrame([[45, 45, 35, 35, 20, 20]] * 3)
    assert ts.pack(sizes, method).devices().peak_pct.tolist() == [100, 100]


@pytest.mark.parametrize("method", ["exact", "tensorshare"])
@searching()
def test_they_leave_the_most_room_that_their_devices_allow(method):
    packing = ts.pack(pd.DataFrame({"a": [50], "b": [49], "c": [25], "d": [24]}), method)
    assert packing.devices().peak_pct.max() <= 75


def splits(jobs):
    """Yield every way to split the jobs into groups."""
    if not jobs:
        yield []
        return
    for rest in splits(jobs[1:]):
        yield [[jobs[0]], *rest]
        yield from ([*rest[:at], [jobs[0], *group], *rest[at + 1 :]] for at, group in enumerate(rest))


@pytest.mark.parametrize("seed", range(8))
def test_a_few_jobs_get_the_least_overloaded_of_the_packings_with_the_fewest_gpus(seed):
    series = random_series(seed, 7)
    rows = series.to_numpy()
    overloads = ([(rows[:, group].sum(axis=1) > 100).sum() for group in each] for each in splits(range(7)))
    best = min((len(each), sum(each)) for each in overloads if max(each) <= 8)
    for method in ("exact", "tensorshare"):
        devices = ts.pack(series, method, max_overload=0.2).devices()
        assert (len(devices), round(40 * devices.overload.sum())) == best


def test_among_many_jobs_no_swap_lowers_the_overload():
    series = random_series(1, 20)
    rows, device = series.to_numpy(), np.array(places(series, max_overload=0.2))

    def overloads(device):
        return [(rows[:, device == at].sum(axis=1) > 100).sum() for at in set(device)]

    assert sum(overloads(device)) > 0
    for pair in combinations(range(20), 2):
        swapped = device.copy()
        swapped[list(pair)] = device[list(pair[::-1])]
        assert max(overloads(swapped)) > 8 or sum(overloads(swapped)) >= sum(overloads(device))


def test_cost_and_energy_follow_their_stated_models_and_other_series_can_judge():
    packing = ts.pack(TURNS, gpu_cost=10, power_w=(100, 200))
    assert packing.summary()["cost"] == 20
    assert packing.summary()["kwh_per_day"] == pytest.approx(2 * 180 * 24 / 1000)
    later = packing.judge(TURNS.assign(c=TURNS.a, d=TURNS.a, extra=5).iloc[:, ::-1])
    assert later.to_frame()[["job", "device"]].equals(packing.to_frame()[["job", "device"]])
    assert (packing.summary()["overload"], later.summary()["overload"]) == (0, 0.5)
    assert later.summary()["kwh_per_day"] == pytest.approx(2 * 160 * 24 / 1000)  # no device works past 100%
    with pytest.raises(ts.InputError, match="nothing for the job 'd'"):
        packing.judge(TURNS.drop(columns="d"))


@pytest.mark.parametrize("method", METHODS)
def test_no_jobs_and_one_sample_are_packed_too(method):
    assert ts.pack(pd.DataFrame(), method).summary()["gpus"] == 0
    assert places({"a": [70], "b": [70], "c": [0]}, method) in ([0, 1, 0], [0, 1, 1])


@pytest.mark.filterwarnings("error")
def test_series_that_cover_less_than_a_day_are_warned_of():
    def over(index):
        return pd.DataFrame({"a": 50}, index)

    hours = pd.date_range("2026-01-01", periods=72, freq="h")
    assert ts.pack(over(hours[:24])).summary()["gpus"] == 1
    for index in (hours[:8], hours[:8].astype(str), pd.Index(np.arange(8) * 3600, name="time_s")):
        with pytest.warns(UserWarning, match="cover 8 hours, which is less than a day"):
            assert "less than a day" in repr(ts.pack(over(index)))
    with pytest.warns(UserWarning, match="each day lacks 19 hours"):
        ts.pack(over(hours[hours.hour < 6]))
    with pytest.warns(UserWarning, match="multiply shares by 100"):
        ts.pack(TURNS / 100)


def test_a_gap_is_not_idle():
    packing = ts.pack(pd.DataFrame({"a": [80, None, 80], "b": [0, 80, 0]}))
    assert packing.summary()["gpus"] == 2
    assert "filled from their neighbours: 1." in repr(packing)


@pytest.mark.parametrize(
    ("series", "options", "cause"),
    [
        ([50, 50], {}, "must be a DataFrame"),
        ("log.csv", {}, "Cannot read log.csv"),
        (TURNS[:0], {}, "no rows"),
        (TURNS[["a", "a"]], {}, "two columns named 'a'"),
        (TURNS * 2, {}, "column 'a': 140 is not a percentage"),
        (TURNS.assign(b="busy"), {}, "column 'b': 'busy' is not"),
        (TURNS.assign(b=None), {}, "lacks 10 of its 10"),
        (pd.DataFrame(np.zeros((1, 2001))), {}, "the limit is 2,000"),
        (random_series(0, 15), {"method": "exact"}, "up to 14 jobs"),
        (TURNS, {"method": "best"}, "Choose from: tensorshare"),
        (TURNS, {"method": "peak", "max_overload": 0.1}, "max_overload is for"),
        (TURNS, {"max_overload": 5}, "0.01 means 1%"),
        (TURNS, {"power_w": (400, 60)}, "power_w"),
        (TURNS, {"memory": TURNS}, "give device_memory_mib"),
        (TURNS, {"device_memory_mib": 80}, "memory too"),
        (TURNS, {"memory": {"a": 1}, "device_memory_mib": 80}, "nothing for the job 'b'"),
        (TURNS, {"memory": TURNS * 100, "device_memory_mib": 80}, "'a' needs 7,000 MiB"),
    ],
)
def test_bad_input_names_its_cause(series, options, cause):
    with pytest.raises(ts.InputError, match=cause):
        ts.pack(series, **options)


def test_profiles_are_packed_from_their_first_steps_with_their_memory(lab):
    jobs = [
        profiled(lab, "a", utilisation=((0.5, 1.0), (1.0, 0.7), (1.5, 0.1), (2.0, 0.7), (2.5, 0.1))),
        profiled(lab, "b", utilisation=((3.0, 0.1), (3.5, 0.7)), startup_s=3.0),
    ]
    profiles = lab.profiles(jobs)
    assert profiles.series().round().to_dict("list") == {"a": [70, 10, 70, 10], "b": [10, 70, 10, 70]}
    with pytest.warns(UserWarning, match="cover 2 seconds"):
        counts = [ts.pack(profiles, device_memory_mib=mib).summary()["gpus"] for mib in (None, 1500)]
    assert counts == [1, 2]
    with pytest.raises(ts.InputError, match="'silent' has no utilisation"):
        ts.pack(lab.profiles([profiled(lab, "silent")]))


def test_the_charts_keep_names_as_text_and_a_brief_overload_in_sight():
    series = pd.DataFrame({AWKWARD: np.tile([40, 10], 500), "constructor": np.tile([10, 40], 500), "flat": 5})
    series.loc[501, AWKWARD] = 99
    packing = ts.pack(series)
    stacked, heatmap = ts.widgets.packed_utilisation(packing), ts.widgets.correlation_heatmap(packing)
    totals = pd.DataFrame(stacked.data.values).groupby("time").pct.sum()
    assert (len(totals), totals.max()) == (150, 144)
    pictures = drawn(stacked), drawn(heatmap)
    assert "Shared device 0: overloaded 0.1%" in pictures[0]
    assert "\N{MINUS SIGN}0.98<" in pictures[1]
    assert all("&lt;img" in text and "<img" not in text for text in (*pictures, packing._repr_html_()))
    with pytest.raises(ts.InputError, match="the limit is 0"):
        ts.widgets.packed_utilisation(packing, devices=[3])


def test_the_panel_packs_again_at_each_choice_and_shows_a_refusal():
    panel = ts.widgets.PackingPanel(pd.DataFrame({f"job {n}": TURNS.iloc[:, n % 4] for n in range(16)}))
    method, bound = panel.children[1].children
    try:
        assert until(lambda: panel.packing).summary()["gpus"] == 8
        method.value = "peak"
        until(lambda: (packing := panel.packing) and packing.summary()["gpus"] == 16)
        assert bound.layout.display == "none"
        method.value = "exact"
        until(lambda: "up to 14 jobs" in panel._refresh_error.value)
        assert panel.packing is None
    finally:
        panel.close()
