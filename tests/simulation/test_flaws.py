"""The controller on simulated devices that are wrong in the ways that a GPU is."""

import pandas as pd
import pytest

import tensorshare as ts
from tensorshare.datasets.tables.measurements import Measurements, Solo

GAPS = {"gap_s": 30, "gap_every_s": 60}


def seeds(count, devices=1, *, pair=1.08, utilisation=70, policy="tensorshare", most=None, seed=0, **flaws):
    """Seeds of ten minutes, of which nothing is known in advance."""
    solo = Solo("train", "train", {"steps_per_s": 10, "gpu_util_pct": utilisation})
    truth = Measurements("made-up", [solo], {("train", "train"): pair})
    trace = pd.DataFrame({"job": ["train"] * count, "arrival_s": 0, "duration_s": 600})
    options = {"hide_lengths": True, "max_jobs_per_device": most, "imperfect": ts.Imperfections(**flaws)}
    return ts.simulate(trace, truth, None, devices, policy, seed=seed, **options).to_frame()


@pytest.mark.parametrize(
    ("flaws", "solo_s"),
    [({}, 600), ({"warm_up_s": 30}, 620), (GAPS, 600 + 9 * 30), ({"host_share": 0.9}, 600)],
)
def test_a_flaw_changes_a_jobs_length_alone_but_is_no_slowdown(flaws, solo_s):
    [job] = seeds(1, profile_error=0, drift=0, **flaws).itertuples()
    assert (job.end_s - job.start_s, job.slowdown) == pytest.approx((solo_s, 1), rel=0.01)


def test_time_without_steps_is_slowed_only_as_far_as_it_uses_the_device():
    idle, busy = (seeds(2, pair=2, policy="blind", gap_load=load, **GAPS).slowdown.mean() for load in (0, 1))
    assert 1.3 < idle < 1.75
    assert busy == pytest.approx(2, rel=0.05)


def test_jobs_on_different_devices_compete_for_the_host():
    assert seeds(2, 2, host_share=0.8).slowdown.tolist() == pytest.approx([1.6, 1.6], rel=0.02)


@pytest.mark.parametrize("utilisation", [55, 100])
@pytest.mark.parametrize(
    "flaws", [{}, GAPS, {"warm_up_s": 5}, {"utilisation_error": 0.5}, {"host_share": 0.3}]
)
def test_seeds_that_hardly_slow_each_other_share_however_busy_they_look(utilisation, flaws):
    frame = seeds(2, utilisation=utilisation, **flaws)
    assert frame.end_s.max() < 0.7 * frame.solo_s.sum()
    assert frame.slowdown.max() < 1.2


@pytest.mark.parametrize("utilisation", [10, 70])
@pytest.mark.parametrize("flaws", [{}, GAPS | {"gap_load": 1}, {"warm_up_s": 5}, {"utilisation_error": 0.5}])
def test_seeds_that_slow_each_other_run_in_turn_however_idle_they_look(utilisation, flaws):
    frame = seeds(2, pair=1.8, utilisation=utilisation, **flaws)
    assert frame.put_back_s[1] > 500
    assert frame.slowdown.max() < 1.05
    assert frame.end_s.max() < 1.02 * seeds(2, policy="dedicated", **flaws).end_s.max()


def test_no_job_is_added_once_the_hosts_cores_are_taken():
    ours, blind = (seeds(6, 2, pair=1, host_share=0.45, policy=p, most=3) for p in ("tensorshare", "blind"))
    assert ours.slowdown.max() < 1.1
    assert blind.slowdown.min() > 2.5


@pytest.mark.parametrize("seed", range(3))
def test_a_sweep_is_spread_so_that_no_device_is_left_with_the_last_jobs(seed):
    frame = seeds(16, 4, utilisation=90, seed=seed)
    assert frame.device.value_counts().tolist() == [4] * 4
    assert frame.slowdown.max() <= 1.3


def test_gaps_need_an_interval():
    with pytest.raises(ts.InputError, match="gap_s needs gap_every_s"):
        ts.Imperfections(gap_s=5)


def test_trials_do_not_cost_a_short_job_its_limit_however_long_it_waits():
    solos = [Solo(name, name, {"steps_per_s": 10, "gpu_util_pct": 50}) for name in ("long", "short")]
    truth = Measurements("made-up", solos, {("long", "short"): 1.05, ("short", "long"): 2.8})
    trace = pd.DataFrame({"job": ["long", "short"], "arrival_s": 0, "duration_s": [100_000, 25]})
    frame = ts.simulate(trace, truth, devices=1, max_slowdown=1.2, hide_lengths=True).to_frame()
    assert frame.put_back_s.max() > 90_000
    assert frame.slowdown.max() <= 1.2
