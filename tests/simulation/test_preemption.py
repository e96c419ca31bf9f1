"""The policies that suspend jobs, in the simulator."""

import math
from itertools import product

import pandas as pd
import pytest
from helpers import rows
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.core.records import Estimate
from tensorshare.datasets.tables.measurements import Measurements, Solo
from tensorshare.prediction.estimates import Estimates
from tensorshare.scheduling.budget.step_time import RunningStepTime
from tensorshare.scheduling.policies.baselines.auction import auction
from tensorshare.simulation.fairness import Life, rhos

COSTS = ts.Imperfections(0, 0, 0, 0, startup_s=5, pause_s=0, save_s=15, restore_s=10)


def world(slowdown=2.3, **scaled):
    solo = [Solo(name, name, {"steps_per_s": 10}) for name in "ab"]
    return Measurements("made-up", solo, dict.fromkeys(product("ab", "ab"), slowdown), **scaled)


def believing(slowdown):
    """A predictor that has profiles, and takes every pair to slow down so."""
    estimate = Estimate(slowdown, slowdown, "predicted", "a guess")
    return Estimates.of("made-up", ["a", "b"], dict.fromkeys(product("ab", "ab"), estimate), None, [None] * 4)


def play(policy, devices, *jobs, truth=None, belief=2.3, **options):
    """Each job is its name, arrival and length, and perhaps its workers and owner."""
    trace = pd.DataFrame(
        dict(zip(("name", "arrival_s", "duration_s", "workers", "owner"), job, strict=False), job="a")
        for job in jobs
    )
    options = {"imperfect": COSTS, "suspendable": True, **options}
    return ts.simulate(trace, truth or world(), believing(belief), devices, policy, **options)


def test_the_themis_worked_example():
    a, b = (
        {0: 1e-9} | dict(enumerate(values, 1)) for values in ([0.25, 0.5, 0.75, 1], [0.5, 0.6, 0.65, 0.7])
    )
    counts, fractions = auction([a, b], 4)
    assert counts == [3, 1]
    assert fractions == pytest.approx([5 / 7, 3 / 4], rel=1e-12)


bids = st.dictionaries(st.integers(1, 5), st.floats(0.1, 1), max_size=3).map(lambda bid: {0: 0.05} | bid)


@given(st.lists(bids, min_size=1, max_size=4), st.integers(0, 6))
def test_the_auction_agrees_with_trying_every_allocation(offers, devices):
    def value(some, counts):
        return math.prod(bid[count] for bid, count in zip(some, counts, strict=True))

    def best(some):
        return max(value(some, counts) for counts in product(*some) if sum(counts) <= devices)

    counts, fractions = auction(offers, devices)
    assert sum(counts) <= devices
    assert value(offers, counts) == pytest.approx(best(offers))
    for at in filter(counts.__getitem__, range(len(offers))):
        others = offers[:at] + offers[at + 1 :]
        assert fractions[at] == pytest.approx(best(offers) / offers[at][counts[at]] / best(others))


def test_fairness_of_two_jobs_in_turn_and_of_an_owner():
    # The first has one rival throughout, and the second for half of its time: N is 2, and 1.5.
    assert rhos([Life(None, 0, 10, 10, 1), Life(None, 0, 20, 10, 1)], 1) == pytest.approx([0.5, 20 / 15])
    assert rhos([Life("x", 0, 10, 10, 1), Life("x", 0, 20, 10, 1)], 1) == pytest.approx([1, 1])
    assert rhos([Life("x", 0, 10, 10, 1), Life("x", 100, 130, 10, 1)], 4) == pytest.approx([130 / 110] * 2)


def test_a_suspension_is_charged_and_counts_in_slowdown_and_completion_time():
    result = play("fine-grained", 1, ("long", 0, 10_000), ("short", 1000, 100))
    long, short = rows(result).itertuples()
    assert short.end_s == pytest.approx(1000 + 15 + 5 + 100, abs=1)
    assert (long.suspensions, long.suspended_s) == (1, pytest.approx(15 + 105 + 15, abs=1))
    assert long.end_s == pytest.approx(5 + 10_000 + 135, abs=1)
    assert long.slowdown == pytest.approx(1.0135, abs=1e-4)
    assert result.summary()["longest_wait_s"] == pytest.approx(140, abs=1)


@pytest.mark.parametrize(("policy", "suspensions"), [("fine-grained", 0), ("shortest-remaining", 1)])
def test_only_plain_shortest_remaining_preempts_where_it_does_not_pay(policy, suspensions):
    assert play(policy, 1, ("long", 0, 1110), ("short", 1000, 100)).summary()["suspensions"] == suspensions


@pytest.mark.parametrize("suspendable", [True, False])
def test_a_large_job_is_not_starved_by_a_stream_of_small_ones(suspendable):
    stream = [(f"small {n}", 130 * n, 500) for n in range(150)]
    jobs = [*stream[:5], ("large", 600, 2000, 4), *stream[5:]]
    waits = {
        policy: play(policy, 4, *jobs, suspendable=suspendable).summary()["longest_wait_s"]
        for policy in ("dedicated", "fine-grained", "shortest-remaining")
    }
    assert waits["fine-grained"] < 2 * waits["dedicated"] < waits["shortest-remaining"] / 2


def test_fragments_are_backfilled_where_first_come_leaves_them_idle():
    jobs = [("first", 0, 1000, 3), ("large", 10, 5000, 4), ("small", 20, 100)]
    assert rows(play("fine-grained", 4, *jobs)).start_s.small < 30
    assert rows(play("dedicated", 4, *jobs)).start_s.small > 6000


def test_a_job_is_moved_to_join_fragments_on_two_machines():
    jobs = [("a", 0, 3000), ("b", 0, 100), ("c", 1, 100), ("d", 1, 4000), ("pair", 500, 9000, 2)]
    result = play("fine-grained", 4, *jobs, per_machine=2)
    frame = rows(result)
    assert frame.start_s.pair < 530
    assert frame.suspensions.sum() == 1
    assert frame.suspended_s.sum() == pytest.approx(30, abs=1)
    assert rows(play("shortest-remaining", 4, *jobs, per_machine=2)).start_s.pair > 3000


def test_a_job_of_unknown_speed_is_sampled_and_then_takes_its_place_by_length():
    trace = pd.DataFrame({"name": ["known", "new"], "job": ["a", "b"], "steps": [20_000, 10**6]})
    result = ts.simulate(trace.assign(arrival_s=[0, 100]), world(), None, 1, "fine-grained", imperfect=COSTS)
    assert result.stays().sort_values("start_s").name.tolist() == ["known", "new", "known", "new"]
    assert rows(result).end_s.known < 2200


def test_themis_is_fair_between_owners_and_not_between_jobs():
    sweep = [(f"sweep {n}", 0, 6000, 1, "x") for n in range(8)]
    ends = {
        policy: rows(play(policy, 2, *sweep, ("lone", 50, 6000, 1, "y"))).end_s.lone
        for policy in ("themis", "least-attained")
    }
    assert ends["themis"] < 2 * 6000 < ends["least-attained"] / 2


def test_tensorshare_lends_a_device_only_within_the_lenders_limit():
    jobs = [("long", 0, 10_000), ("short", 1000, 300)]
    long, short = rows(play("tensorshare", 1, *jobs, max_slowdown=1.3)).itertuples()
    assert (long.suspensions, short.partners) == (1, [])
    assert short.end_s < 1400
    assert 1.03 < long.slowdown < 1.04
    for options in ({"max_slowdown": 1.03}, {"suspendable": None}):
        long, short = rows(play("tensorshare", 1, *jobs, **options)).itertuples()
        assert (long.suspensions, long.slowdown < 1.01, short.end_s > 10_000) == (0, True, True)


def test_tensorshare_moves_a_job_that_was_put_back_to_a_device_that_falls_idle():
    jobs = [("a", 0, 5000), ("b", 20, 5000), ("other", 0, 2000)]
    stuck, moved = (
        rows(play("tensorshare", 2, *jobs, belief=1.05, suspendable=can)) for can in (False, True)
    )
    assert max(stuck.slowdown.max(), moved.slowdown.max()) < 1.05
    assert moved.end_s.b < 7200


def test_tensorshare_stops_refilling_a_device_for_a_job_that_pairs_with_nothing():
    truth = Measurements("made-up", world().solo, {("a", "a"): 1.02})
    trace = pd.DataFrame({"job": ["a", "a", "b"] + ["a"] * 80, "steps": [3000, 5000] + [4000] * 81})
    frame = ts.simulate(trace.assign(arrival_s=0), truth, believing(1.02), 1, imperfect=COSTS).to_frame()
    assert 2 < (frame.start_s < frame.start_s[2]).sum() < 30


def test_a_measured_speed_on_several_devices_is_used_and_any_other_is_said_to_be_assumed():
    trace = pd.DataFrame({"job": "a", "steps": 6001, "arrival_s": 0, "workers": [2, 4]})
    result = ts.simulate(trace, world(scaled={("a", 2): 15}), policy="dedicated", imperfect=False)
    assert result.to_frame().solo_s.tolist() == pytest.approx([400, 200])
    assert "1 of them have no measured speed" in result.notes[-1]


def test_a_sample_counts_validation_and_its_error_falls_as_it_grows():
    sampling, errors = RunningStepTime(), []
    for step in range(3, 2001):  # a second of validation after every 100 steps of 0.1 s
        sampling.observe(step, 0.1 * step + step // 100)
        errors.append(sampling.error if sampling.step_s else None)
    assert sampling.step_s == pytest.approx(0.11, rel=0.01)
    assert errors[50] < errors[110] > errors[-1] > 0.08


def test_a_policy_may_not_suspend_a_job_that_cannot_be():
    def evict(view):
        device = view.devices[0]
        jobs = [job.task for job in device.jobs] or view.waiting
        return {job.id: ts.Placement(device.address, suspend=bool(device.jobs)) for job in jobs}

    with pytest.raises(ts.PolicyError, match="it cannot be suspended"):
        play(evict, 1, ("a", 0, 100), suspendable=False)
