import sys
from itertools import permutations

import pytest
from helpers import profile

from tensorshare.core.records import CoRun
from tensorshare.predictors.correction import corrected
from tensorshare.predictors.knowledge import Knowledge
from tensorshare.predictors.prior import contention_prior


def corun(job, partner, slowdown, seconds=30, number=0, kind="test"):
    return CoRun(number, number + 1, kind, job, partner, slowdown, seconds, None, None)


@pytest.mark.parametrize(
    ("a", "b", "slowdown", "upper"), [(1, 1, 2.3, 2.95), (0.5, 0.2, 1.13, 1.195), (0, 1, 1, 1.05)]
)
def test_the_prior_grows_with_both_busy_shares(a, b, slowdown, upper):
    estimate = contention_prior(profile("a", a), profile("b", b, step_s=0.05))
    assert (estimate.slowdown, estimate.upper) == pytest.approx((slowdown, upper))
    assert estimate.source == "predicted"


def test_the_bound_for_jobs_with_like_steps_covers_their_colliding_every_time():
    estimate = contention_prior(profile("a", 0.25), profile("b", 0.25))
    assert (estimate.slowdown, estimate.upper) == pytest.approx((1 + 1.3 * 0.25**2, 1.2))


def test_jobs_that_leave_the_gpu_idle_can_still_compete_for_the_host():
    hungry = profile("a", 0.1, host_share=0.9)
    assert contention_prior(hungry, hungry).slowdown == pytest.approx(1.8)


@pytest.mark.parametrize("partner", [None, profile("b", None), profile("b", step_s=None)])
def test_a_missing_figure_gives_unknown_and_never_idle(partner):
    estimate = contention_prior(profile("a"), partner)
    assert (estimate.slowdown, estimate.upper, estimate.source) == (None, None, "unknown")


def test_measurements_are_directional_weighted_by_time_and_kept_to_their_device_kind():
    coruns = [corun("a", "b", 1.2, 30), corun("a", "b", 1.6, 10, 2), corun("b", "a", 9, kind="other")]
    a_by_b, b_by_a = Knowledge([profile("a"), profile("b")], coruns).predict("test", [("a", "b"), ("b", "a")])
    assert (a_by_b.source, b_by_a.source) == ("measured", "predicted")
    assert a_by_b.slowdown == pytest.approx(1.3)
    assert a_by_b.upper > 1.6


def test_a_brief_co_run_is_not_trusted():
    knowledge = Knowledge([profile("a"), profile("b")], [corun("a", "b", 1.0, seconds=0.8)])
    assert knowledge.predict("test", [("a", "b")])[0].source == "predicted"


def test_profiling_again_forgets_the_workloads_measurements():
    knowledge = Knowledge([profile("a"), profile("b")], [corun("b", "a", 1.9)])
    knowledge.add(profile("a", 0.3))
    assert knowledge.predict("test", [("b", "a")])[0].source == "predicted"


def trained(truth):
    """Every pair of six workloads is measured. "heavy" and "light" are profiled only."""
    seen = [profile(f"w{i}", 0.2 + 0.02 * i, peak_memory_mib=(500, 8000)[i % 2]) for i in range(6)]
    coruns = [
        corun(a.workload, b.workload, truth(a, b), number=n) for n, (a, b) in enumerate(permutations(seen, 2))
    ]
    new = [profile("heavy", 0.25, peak_memory_mib=9000), profile("light", 0.25, peak_memory_mib=400)]
    return Knowledge([*seen, *new], coruns)


def test_xgboost_carries_a_directional_effect_over_to_unmeasured_jobs():
    knowledge = trained(lambda job, partner: 1.7 if partner.peak_memory_mib > 4000 else 1.1)
    knowledge.adopt(corrected(knowledge, "test", ["heavy", "light"]))
    hurt, unhurt = knowledge.predict("test", [("light", "heavy"), ("heavy", "light")])
    assert (hurt.slowdown, unhurt.slowdown) == pytest.approx((1.7, 1.1), rel=0.05)
    assert hurt.upper > 1.7
    assert "XGBoost on 30 measured" in hurt.basis


def test_the_correction_never_tightens_a_bound():
    knowledge = trained(lambda job, partner: 1.0)
    estimate = corrected(knowledge, "test", ["heavy", "light"])["test", "heavy", "light"]
    prior = contention_prior(profile("a", 0.25), profile("b", 0.25))
    assert estimate.slowdown < prior.slowdown
    assert estimate.upper == prior.upper


def test_too_few_measurements_correct_nothing():
    knowledge = Knowledge([profile("a"), profile("b")], [corun("a", "b", 1.9)])
    assert corrected(knowledge, "test", ["a", "b"]) == {}


def test_without_xgboost_the_prior_stands_in_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    estimate = corrected(trained(lambda *_: 2.0), "test", ["heavy", "light"])["test", "heavy", "light"]
    assert estimate.slowdown == pytest.approx(1 + 1.3 * 0.25**2)
    assert "xgboost is not installed" in estimate.basis
