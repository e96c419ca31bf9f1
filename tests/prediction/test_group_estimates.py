"""A group's estimate comes from the queueing model, its pairs, and the groups that have been timed."""

import functools

import pytest
from helpers import profile
from hypothesis import given
from hypothesis import strategies as st

from tensorshare.core.records import GroupRun, Timing
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.prediction.queueing import queueing_slowdown
from tensorshare.runtime.store import Store


@functools.cache
def on_device(shares):
    """Mean value analysis: the mean number of these jobs that are on the device."""
    without = [on_device(shares[:at] + shares[at + 1 :]) for at in range(len(shares))]
    return sum(b * (1 + others) / (1 + b * others) for b, others in zip(shares, without, strict=True))


@given(st.floats(0, 1), st.lists(st.floats(0, 1), max_size=6))
def test_the_queueing_model_agrees_with_mean_value_analysis(share, partners):
    assert queueing_slowdown(share, partners) == pytest.approx(1 + share * on_device(tuple(partners)))


def estimate(predictor, size):
    return predictor.predict_group("test", "w", ("w",) * (size - 1))


def run(size, slowdown, seconds=60.0):
    return GroupRun("test", "w", ("w",) * (size - 1), slowdown, seconds)


def test_a_timed_group_replaces_the_prior_and_narrows_the_next_step():
    predictor = SlowdownPredictor([profile("w", 0.12)])
    untimed = estimate(predictor, 7)
    predictor.add_group_run(run(6, 1.11))
    assert (estimate(predictor, 6).slowdown, estimate(predictor, 6).source) == (1.11, "measured")
    step = estimate(predictor, 7)
    assert step.slowdown == pytest.approx(queueing_slowdown(0.12, [0.12] * 6), abs=0.01)
    assert step.upper - step.slowdown < (untimed.upper - untimed.slowdown) / 2


def test_a_measured_pair_outweighs_busy_shares_that_say_otherwise():
    predictor = SlowdownPredictor([profile("w", 1.0)], timings=[Timing("test", "w", "w", 1.05, 100.0)])
    assert estimate(predictor, 3).slowdown == pytest.approx(1.1 * 1.08)
    assert estimate(predictor, 3).upper > 1.1 * 1.32


def test_no_group_is_faster_than_a_part_of_it_or_than_the_device_allows():
    predictor = SlowdownPredictor([profile("w", 0.2)])
    predictor.add_group_run(run(4, 1.0))
    assert estimate(predictor, 7).slowdown == pytest.approx(1.4)
    predictor.add_group_run(run(3, 1.2))
    assert estimate(predictor, 4).slowdown == 1.2


def test_running_out_of_memory_rules_out_that_group_and_all_larger_ones():
    predictor = SlowdownPredictor([profile("w", 0.1)])
    predictor.add_group_run(run(4, None, 0.0))
    predictor.add_group_run(run(4, 1.1))
    assert [estimate(predictor, size).slowdown is None for size in (3, 4, 5)] == [False, True, True]


def test_a_lab_keeps_its_timed_groups_until_one_of_their_workloads_is_profiled_again(tmp_path):
    store = Store(tmp_path)
    for name in "vw":
        store.measurements.add_profile(profile(name))
    store.measurements.set_group_run(GroupRun("test", "w", ("v", "w"), 1.2, 30.0))
    assert store.measurements.predictor().predict_group("test", "w", ("v", "w")).slowdown == 1.2
    store.measurements.add_profile(profile("v"))
    assert store.measurements.predictor().timed_size("test", "w") == 1
