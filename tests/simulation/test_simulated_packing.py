"""CorrGPU, Kube-Knots and GPUColo in the simulator, and every simulation's energy."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements, Solo
from tensorshare.scheduling.engine import siblings

PERCENTS = {"a": 30, "b": 40, "c": 45, "heavy": 90}
SERIES = pd.DataFrame({"a": [60, 0] * 5, "b": [80, 0] * 5, "c": [0, 90] * 5})
PACKERS = ["corrgpu", "kube-knots", "gpucolo"]


def table(slowdown=2.0, steps_per_s=10):
    figures = {"steps_per_s": steps_per_s, "memory_mib": 400}
    solo = [Solo(job, job, figures | {"gpu_util_pct": percent}) for job, percent in PERCENTS.items()]
    return Measurements("made-up", solo, {(a, b): slowdown for a in PERCENTS for b in PERCENTS})


def played(policy, jobs, truth=None, devices=4, **options):
    trace = pd.DataFrame(
        {"job": jobs, "arrival_s": 0, "duration_s": 1000} if isinstance(jobs, list) else jobs
    )
    return ts.simulate(trace, truth or table(), None, devices, policy, imperfect=False, **options)


def places(*arguments, **options):
    return played(*arguments, **options).to_frame().device.tolist()


def beside_a_service(limit=1.5):
    jobs = {"job": ["a", "heavy", "b"], "arrival_s": [0, 100, 100], "duration_s": [1000, 10, 100]}
    return jobs | {"service": [True, False, None], "max_slowdown": limit}


def test_corrgpu_shares_by_the_series_and_never_by_the_slowdowns():
    for slowdown in (1.0, 5.0):
        assert places("corrgpu", ["a", "b", "c"], table(slowdown), series=SERIES[["a", "b"]]) == [0, 1, 0]
    assert places("corrgpu", ["b", "a", "c"], series=SERIES) == [0, 1, 1]  # of equals, the lower mean
    assert places("corrgpu", ["a", "heavy", "b", "a"]) == [0, 1, 0, 2]  # flat figures; two on a device
    assert places("corrgpu", ["a", "b"], device_memory_mib=700) == [0, 1]


def test_kube_knots_counts_the_times_that_it_runs_out_of_memory():
    options = {"memory": pd.DataFrame({"a": [400] * 9 + [900]}), "device_memory_mib": 1000}
    knots, careful = (played(policy, ["a", "b", "b", "c"], **options) for policy in ("kube-knots", "corrgpu"))
    assert (knots.summary()["out_of_memory_events"], careful.summary()["out_of_memory_events"]) == (1, 0)
    assert "out_of_memory_events" in repr(knots)


def test_gpucolo_slows_the_trainer_until_the_objective_is_met():
    result = played("gpucolo", beside_a_service())
    jobs = result.to_frame()
    assert jobs.device.tolist() == [0, 1, 0]
    assert jobs.end_s[0] == pytest.approx(1000, abs=1)
    assert jobs.slowdown[2] == pytest.approx(4, rel=0.01)  # half as fast, for half of the time
    assert result.summary()["objectives_missed_rate"] == pytest.approx(0.012, rel=0.01)  # It sweeps first.


def test_an_objective_is_missed_throughout_with_no_control_or_where_no_sleep_is_enough():
    def missed(*arguments):
        return played(*arguments).summary()["objectives_missed_rate"]

    assert missed("corrgpu", beside_a_service()) == pytest.approx(0.2, rel=0.01)
    assert missed("gpucolo", beside_a_service(), table(steps_per_s=1)) == pytest.approx(0.3, rel=0.02)
    assert missed("gpucolo", beside_a_service(limit=2)) == missed("dedicated", beside_a_service()) == 0


def test_energy_follows_the_power_model():
    alone, shared = (
        played(name, ["a", "b"], table(1.0), power_w=(100, 200)) for name in ("dedicated", "corrgpu")
    )
    assert alone.summary()["kwh"] == pytest.approx((130 + 140) / 3600, rel=0.01)
    assert shared.summary()["kwh"] == pytest.approx(170 / 3600, rel=0.01)
    assert "100 W idle" in repr(shared)


def test_what_a_policy_lacks_is_said():
    bare = Measurements("made-up", [Solo("a", "a", {"steps_per_s": 1})], {("a", "a"): 1.0})
    with pytest.warns(UserWarning, match="to be fully busy"):
        assert places("corrgpu", ["a", "a"], bare) == [0, 1]
    with pytest.warns(UserWarning, match="shares only with services"):
        assert places("gpucolo", ["a", "b"]) == [0, 1]
    with pytest.raises(ts.InputError, match="no memory_mib for 'a'"):
        played("corrgpu", ["a"], bare, device_memory_mib=1000)
    with pytest.raises(ts.InputError, match=r"series: .*'typo'"):
        played("corrgpu", ["a"], series=SERIES.assign(typo=1))
    with pytest.raises(ts.InputError, match="services cannot be simulated under 'reactive'"):
        played("reactive", beside_a_service())


JOBS = st.fixed_dictionaries(
    {
        "job": st.sampled_from(list(PERCENTS)),
        "arrival_s": st.sampled_from([0, 3, 100]),
        "duration_s": st.sampled_from([0.1, 30, 500]),
        "workers": st.sampled_from([1, 1, 1, 2]),
        "service": st.booleans(),
    }
).map(lambda job: job | {"service": job["service"] and job["workers"] == 1})


@pytest.mark.filterwarnings("ignore:.*shares only with services")
@settings(max_examples=24)
@given(st.sampled_from(PACKERS), st.lists(JOBS, min_size=1, max_size=8), st.integers(2, 3))
def test_every_job_ends_and_only_jobs_that_fit_share(policy, jobs, devices):
    trace = pd.DataFrame(jobs).rename(str).rename_axis("name")
    result = ts.simulate(trace.reset_index(), table(), None, devices, policy)
    for name, partners in result.to_frame().set_index("name").partners.items():
        for pair in (trace.loc[[name, partner]] for partner in partners):
            assert pair.job.map(PERCENTS).sum() <= 100
            assert policy != "gpucolo" or pair.service.sum() == 1
    summary = result.summary()
    assert summary["jobs"] == len(jobs)
    assert 0 <= summary["objectives_missed_rate"] <= 1
    assert 0.06 <= summary["kwh"] / summary["gpu_hours"] <= 0.4 + 1e-9


@pytest.mark.parametrize("policy", ["corrgpu", "kube-knots"])
def test_a_packer_fills_a_device_only_if_the_size_limit_is_raised(policy):
    assert places(policy, ["a"] * 4) == [0, 0, 1, 1]
    assert places(policy, ["a"] * 4, max_jobs_per_device=8) == [0, 0, 0, 1]  # Each uses 30%.


def test_gpucolo_holds_a_services_objective_against_all_of_its_trainers():
    jobs = {"job": ["a"] * 4, "arrival_s": [0, 0, 100, 100], "duration_s": [5000, 5000, 1000, 1000]}
    jobs |= {"service": [True, True, False, False], "max_slowdown": 1.5}
    # One trainer keeps the objective unaided. Two break it, unless they sleep.
    pairs, groups, blind = (
        played(policy, jobs, table(1.4), max_jobs_per_device=size)
        for policy, size in (("gpucolo", 2), ("gpucolo", 3), ("corrgpu", 3))
    )
    assert pairs.to_frame().device.tolist() == [0, 1, 0, 1]
    assert groups.to_frame().device.tolist() == [0, 1, 0, 0]
    assert pairs.to_frame().slowdown[2:].tolist() == pytest.approx([1.4, 1.4], rel=0.01)
    assert groups.to_frame().slowdown[2:].min() > 3
    assert groups.summary()["objectives_missed_rate"] < 0.01 < 0.1 < blind.summary()["objectives_missed_rate"]


@pytest.mark.parametrize("policy", PACKERS)
def test_a_job_that_gets_a_profile_of_its_own_is_packed_by_its_workloads_load(policy, monkeypatch):
    jobs = {"job": ["a"] * 4, "arrival_s": [0, 10, 100, 200], "duration_s": 1000}
    options = {"max_jobs_per_device": 8, "device_memory_mib": 1300}
    jobs["service"] = [policy == "gpucolo", False, False, False]
    unlike = []
    monkeypatch.setattr(siblings, "_unlike", lambda timed: unlike.extend(timed[1:]) or timed[1:])
    assert places(policy, jobs, **options) == [0, 0, 0, 1]
    assert any(tracker.task.workload != "a" for tracker in unlike)
