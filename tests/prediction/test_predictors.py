import pytest
from helpers import profile

from tensorshare.core.records import CoRun, Timing
from tensorshare.prediction.predictor import SlowdownPredictor
from tensorshare.prediction.prior import contention_prior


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
    a_by_b, b_by_a = SlowdownPredictor([profile("a"), profile("b")], coruns).predict(
        "test", [("a", "b"), ("b", "a")]
    )
    assert (a_by_b.source, b_by_a.source) == ("measured", "predicted")
    assert a_by_b.slowdown == pytest.approx(1.3)
    assert a_by_b.upper > 1.6


def test_a_brief_co_run_is_not_trusted():
    predictor = SlowdownPredictor([profile("a"), profile("b")], [corun("a", "b", 1.0, seconds=0.8)])
    assert predictor.predict("test", [("a", "b")])[0].source == "predicted"


def test_profiling_again_forgets_the_workloads_measurements():
    predictor = SlowdownPredictor([profile("a"), profile("b")], [corun("b", "a", 1.9)])
    predictor.add(profile("a", 0.3))
    assert predictor.predict("test", [("b", "a")])[0].source == "predicted"


def test_timings_pool_with_co_runs_and_either_outranks_an_import():
    imported, timed = Timing("test", "a", "b", 3.0, None), Timing("test", "a", "b", 1.6, 10)

    def estimate(coruns, timings):
        predictor = SlowdownPredictor([profile("a"), profile("b")], coruns, timings)
        return predictor.predict("test", [("a", "b")])[0]

    assert (estimate([], [imported]).slowdown, estimate([], [imported]).basis) == (3.0, "imported")
    assert estimate([], [imported, timed]).slowdown == 1.6
    assert estimate([corun("a", "b", 1.2, 30)], [imported, timed]).slowdown == pytest.approx(1.3)
