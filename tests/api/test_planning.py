"""Pins, bans, what fits, and the least limit that a pair passes."""

import math
from dataclasses import replace

import pytest
from helpers import profiled, rows, stepper
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import by_pair
from virtual import Cluster, Sim

import tensorshare as ts
from tensorshare.api.results.pairs import LIMITS
from tensorshare.core.budget import Budget
from tensorshare.scheduling.budget.feasibility import Side, feasible
from tensorshare.scheduling.budget.least_limits import least_limits

LENGTHS = st.none() | st.floats(0.5, 5000)
BOUNDS = st.sampled_from([1.0, 1.3, 2.0, math.inf]) | st.floats(1, 4)


@pytest.fixture
def jobs(lab):
    light = [profiled(lab, name, 0.1, 0.1, steps=600) for name in "abcd"]
    return [*light, *(profiled(lab, name, 1.0, steps=3000) for name in ("busy", "also busy"))]


@given(st.lists(st.tuples(LENGTHS, LENGTHS, BOUNDS, BOUNDS), min_size=1, max_size=10))
def test_least_limits_is_feasible_for_many_pairs_at_once(cases):
    def first(*case):
        for limit in LIMITS:
            a, b = (Side(Budget(limit, case[at]), case[at + 2]) for at in (0, 1))
            if feasible(a, b) and min(a.budget.slack_s(), b.budget.slack_s()) >= 0:
                return limit
        return math.nan

    lengths, pairs = [s for case in cases for s in case[:2]], [(2 * n, 2 * n + 1) for n in range(len(cases))]
    found = least_limits(lengths, pairs, [case[2:] for case in cases], LIMITS)
    assert found == pytest.approx([first(*case) for case in cases], nan_ok=True)


def test_a_pair_is_allowed_from_its_least_limit_on(lab, jobs):
    jobs = [
        *jobs,
        profiled(lab, "endless", 0.5),
        profiled(lab, "brief", 0.6, steps=200),
        ts.Job("true", "new"),
    ]
    least = lab.select_pairs(jobs).least_limits().set_index(["job", "partner"]).least_limit
    assert least.nunique() > 3
    for limit in LIMITS[:16]:
        allowed = by_pair(lab.select_pairs([replace(job, max_slowdown=limit) for job in jobs])).allowed
        assert allowed.to_dict() == (least <= limit).to_dict()


def test_a_pin_is_chosen_and_a_ban_is_refused(lab, jobs):
    pairs = lab.select_pairs(jobs[:4], pin=[(jobs[3], "a")], forbid=[("c", "b")])
    assert (pairs.pairs, pairs.alone) == ([("a", "d")], ["b", "c"])
    reasons = by_pair(pairs).reason
    assert (reasons["b", "c"], reasons["a", "b"]) == ("forbidden", "allowed, but a is pinned to d")
    assert pairs.least_limits(["b", "c"]).least_limit.isna().tolist() == [True]


def test_rules_bind_the_forecast_of_our_policy_alone(lab, jobs):
    ours, _, blind = lab.forecast(jobs[:4], pin=[("a", "d")], forbid=[("b", "c")]).results
    assert rows(ours).partners["a"][0] == "d"
    assert "c" not in rows(ours).partners["b"]
    assert rows(blind).partners["a"][0] == "b"


@pytest.mark.parametrize("call", ["select_pairs", "forecast", "run"])
@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"pin": [("busy", "also busy")]}, "Cannot pin 'busy' and 'also busy': sharing does not pay"),
        ({"pin": [("a", "b"), ("c", "a")]}, "one partner"),
        ({"pin": [("a", "b")], "forbid": [("b", "a")]}, "both pinned and forbidden"),
        ({"forbid": [("a", "z")]}, "'z', which is not one of the jobs"),
        ({"forbid": [("a", "a")]}, "itself"),
        ({"forbid": ("ab", "cd")}, "takes pairs"),
    ],
)
def test_a_rule_that_cannot_be_kept_is_refused(lab, jobs, call, rules, cause):
    with pytest.raises(ts.InputError, match=cause):
        getattr(lab, call)(jobs, **rules)
    assert not lab.runs()


def test_a_pin_is_refused_between_jobs_that_depend_on_each_other_through_a_third(lab, jobs):
    a, b, c = jobs[0], replace(jobs[1], after="a"), replace(jobs[2], after="b")
    with pytest.raises(ts.InputError, match="c comes after a"):
        lab.run([a, b, c], pin=[(a, c)])


def test_rules_are_not_ignored_silently_under_another_policy(lab, jobs):
    with pytest.raises(ts.InputError, match='not for "blind"'):
        lab.run(jobs, "blind", forbid=[("a", "b")])


@settings(max_examples=15)
@given(st.permutations(range(6)), st.integers(1, 3))
def test_the_engine_starts_a_pinned_pair_together_and_never_a_forbidden_one(order, devices):
    sims = [Sim(f"job{n}", length_s=4 + n, limit=2) for n in range(6)]
    a, b, c, d, *_ = order
    sims[a].pinned, sims[b].pinned = b, a
    sims[c].apart, sims[d].apart = frozenset([sims[d].name]), frozenset([sims[c].name])
    Cluster(sims, devices=devices).run()
    assert all(sim.status.state == "done" for sim in sims)
    assert (sims[a].status.partners[0], sims[a].started_at) == (sims[b].name, sims[b].started_at)
    assert sims[d].name not in sims[c].status.partners


def test_the_supervisor_is_told_the_rules(lab):
    for name in "abcd":
        profiled(lab, name, 0.05, 0.021, startup_s=0.1)
    jobs = [stepper(name, 25, math.inf, f"key of {name}") for name in "abcd"]
    partners = rows(lab.run(jobs, pin=[("a", "d")], forbid=[("b", "c")]).wait()).partners
    assert partners["a"][0] == "d"
    assert "c" not in partners["b"]


def test_predict_says_which_pairs_fit(fake_gpus, open_lab):
    fake_gpus([{"uuid": "GPU-a", "total_mib": 10_000}])
    lab = open_lab(None)
    sizes = {"small": 1000.0, "large": 6000.0, "also large": 6000.0, "unsized": None}
    estimates = lab.predict([profiled(lab, name, peak_memory_mib=mib) for name, mib in sizes.items()])
    fits = by_pair(estimates).fits["large"]
    assert (fits["small"], fits["also large"], fits.isna()["unsized"]) == (True, False, True)
    assert "does not fit" in repr(estimates)
