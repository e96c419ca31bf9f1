"""What the prior doubts is tried safely, on one device at a time, and a near miss is shared out."""

import pandas
import pytest
from virtual import Cluster, Sim

import tensorshare as ts


def busy_sweep(count):
    """NVML calls these fully busy."""
    return [Sim(f"job{n}", 1.0, 100, workload="sweep") for n in range(count)]


def test_jobs_that_only_look_busy_are_tried_near_an_end_and_then_share():
    cluster = Cluster(sims := busy_sweep(9), truth=lambda job, partner: 1.1, max_jobs=2).run()
    assert 60 < sims[1].started_at < 100
    assert max(sim.slowdown for sim in sims) <= 1.3
    assert cluster.now < 0.7 * 900


def test_jobs_that_really_are_busy_are_tried_once_and_keep_their_limits():
    Cluster(sims := busy_sweep(6), truth=lambda job, partner: 2.3).run()
    assert [len(sim.status.partners) for sim in sims] == [1, 1, 0, 0, 0, 0]
    assert max(sim.slowdown for sim in sims) <= 1.3


def test_an_untimed_pair_runs_on_one_device_until_it_is_timed():
    sims = [Sim(f"job{n}", 0.2, workload="sweep") for n in range(6)]
    cluster = Cluster(sims, devices=3, max_jobs=2).run(until=20)
    timed_at = min(event.at for event in cluster.events if event.kind == "measured")
    starts = sorted(sim.started_at for sim in sims)
    assert starts[:4] == [0, 0, 0, 0]
    assert timed_at <= starts[4] <= starts[5] < timed_at + 1


@pytest.mark.parametrize(("slowdowns", "most"), [((1.35, 1.35), 1.36), ((1.15, 1.6), 1.45)])
def test_a_miss_that_no_plan_avoids_is_shared_out(slowdowns, most):
    """The best that pauses can do for the second pair is 1.43 for each."""
    sims = [Sim(name, 0.2, 200, declared=False) for name in "ab"]
    Cluster(sims, truth=lambda job, partner: slowdowns[job.name == "b"]).run()
    assert 1.3 < max(sim.slowdown for sim in sims) <= most


def test_forty_jobs_that_just_miss_their_limit_together_miss_it_once_and_still_save_time():
    solo = pandas.DataFrame(
        {"job": ["w"], "family": "w", "device": "test", "steps_per_s": 10, "gpu_util_pct": 30}
    )
    pairs = pandas.DataFrame({"job": ["w"], "partner": "w", "device": "test", "fits": True, "slowdown": 1.35})
    trace = pandas.DataFrame({"job": ["w"] * 40, "arrival_s": 0, "duration_s": 1800})
    exact = ts.Imperfections(pair_noise=0)
    result = ts.simulate(
        trace, ts.read_measurements(solo, pairs), devices=4, hide_lengths=True, imperfect=exact
    )
    summary = result.summary()
    assert summary["worst_slowdown"] <= 1.37
    assert summary["violations"] <= 2
    assert summary["gpu_hours"] < 0.9 * 20
