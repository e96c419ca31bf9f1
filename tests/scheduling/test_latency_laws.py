import json
import math
import random
from collections import deque

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorshare.core.latencies import Latencies
from tensorshare.core.objective import Objective
from tensorshare.core.serving import MOST_WINDOWS, Serving, Window
from tensorshare.runtime.store.codec import decode, to_json
from tensorshare.scheduling.budget import latency_laws as laws

MEAN, P95 = Objective(0.010), Objective(0.010, 95)
seconds = st.lists(st.floats(1e-4, 1e3), max_size=50)


def play(law, plant, parts, **fields):
    """The throttle after each part. `plant` gives a part's latencies under a throttle."""
    window, throttles = deque(maxlen=laws.PARTS), []
    for _ in range(parts):
        window.append(laws.Part(Latencies.of(plant(law.throttle)), 1.0, **{"step_s": 0.2} | fields))
        law.update(list(window))
        throttles.append(law.throttle)
    return throttles


def linear(slope, intercept):
    return lambda throttle: [slope * throttle.sleep_s + intercept]


@given(seconds.filter(bool), st.floats(1, 99.9))
def test_figures_agree_with_the_requests(values, percentile):
    latencies = Latencies.merged([Latencies.of(values[:3]), Latencies.of(values[3:])])
    assert latencies.figure_s(None) == pytest.approx(numpy.mean(values))
    low, high = (numpy.percentile(values, percentile + e, method="inverted_cdf") for e in (-1e-6, 1e-6))
    assert low / 1.006 <= latencies.figure_s(percentile) <= high * 1.006


def test_gpucolo_identifies_its_plant_and_settles():
    law = laws.GpuColo(MEAN)
    throttles = play(law, linear(-0.008, 0.014), 24)
    assert law.slope == pytest.approx(-0.008)
    assert throttles[-1].sleep_s == pytest.approx(0.5)
    assert law.unslept_s[-1] == pytest.approx(0.014)
    assert play(law, lambda throttle: [], 12)[-1] == throttles[-1]  # no request came


@pytest.mark.parametrize("gain", [0.5, 1.0, 1.5, 2.2])
def test_gpucolos_error_changes_by_one_less_the_gain_each_window(gain):
    law = laws.GpuColo(MEAN)
    play(law, linear(-0.008, 0.014), 13)
    slope = -0.008 * gain
    throttles = play(law, linear(slope, 0.010 - slope * 0.52), 12)
    errors = [throttle.sleep_s - 0.52 for throttle in throttles[3::4]]
    assert errors == pytest.approx([-0.02 * (1 - gain) ** n for n in (1, 2, 3)], abs=1e-9)


def test_gpucolo_refuses_a_fit_lost_in_noise():
    def fitted(slope, seed):
        noise = random.Random(seed)
        return laws.fit_plant([(s, 1 + slope * s + noise.gauss(0, 0.1)) for s in (0, 0.2, 0.4, 0.6) * 3])

    assert sum(fitted(0.0, seed) is not None for seed in range(100)) < 10
    assert all(fitted(-1.0, seed) for seed in range(100))
    assert fitted(1.0, 0) is None


@pytest.mark.parametrize(
    ("pct", "unslept_s", "windows", "expected"),
    [
        (80, 0.0125, 25, 65),
        (80, 0.0125, 24, 80),
        (80, 0.0101, 25, 80),
        (40, 0.008, 25, 50),
        (10, 1.0, 25, 10),
    ],
)
def test_the_outer_loop(pct, unslept_s, windows, expected):
    assert laws.next_thread_pct(pct, [unslept_s] * windows, MEAN) == expected


@pytest.mark.parametrize("objective", [MEAN, P95])
def test_ours_finds_the_share_that_a_service_can_bear(objective):
    throttles = play(laws.Yielding(objective, 1.0), lambda throttle: [0.005 + 0.010 * throttle.share], 60)
    assert all(0.25 <= throttle.share <= 0.55 for throttle in throttles[12:])
    assert numpy.mean([throttle.share for throttle in throttles[12:]]) <= 0.45


def test_ours_sees_a_tail_that_the_mean_hides():
    def plant(throttle):
        return [0.002] * 90 + [0.005 + 0.02 * throttle.share] * 10

    assert play(laws.Yielding(MEAN, 1.0), plant, 20)[-1].share == 1
    assert play(laws.Yielding(P95, 1.0), plant, 20)[-1].share < 0.35


def test_ours_does_not_blame_a_trainer_that_stood_still():
    assert play(laws.Yielding(P95, 1.0), lambda throttle: [1.0] * 10, 8, excused=10)[-1].share == 1
    assert play(laws.Yielding(P95, 1.0), lambda throttle: [1.0] * 10, 8)[-1].share == 0


def test_ours_lends_a_lull_to_the_trainer_and_takes_it_back():
    law = laws.Yielding(MEAN, 0.3)
    assert play(law, lambda throttle: [], 8)[-1].share == 1
    law.wake()
    assert law.throttle.share == 0.3


@given(st.lists(seconds, min_size=1, max_size=40), st.sampled_from([MEAN, P95]), st.floats(1e-3, 10))
def test_every_law_stays_in_range(parts, objective, step_s):
    for law in (laws.Yielding(objective, 0.5), laws.GpuColo(objective), laws.FixedSplit(0.5)):
        feed = iter(parts)
        for throttle in play(law, lambda _, feed=feed: next(feed), len(parts), step_s=step_s):
            assert 0 <= throttle.share <= 1
            assert 0 <= throttle.sleep_s <= 1


def test_a_busier_or_tighter_service_leaves_the_trainer_less():
    assert 1 / 0.7 < laws.trainer_bound(1, 0.3, yields=True) < laws.trainer_bound(1, 0.6, yields=True)
    assert laws.trainer_bound(1, 1.0, yields=True) == math.inf
    shares = [laws.affordable_share(MEAN, alone_s, 0.3) for alone_s in (0.0, 0.004, 0.007, 0.010)]
    assert shares == sorted(shares, reverse=True)
    assert (shares[0], shares[-1]) == (1, laws.LEAST_SHARE)


def test_only_windows_alone_make_an_objective_unattainable():
    serving = Serving()
    for latency_s, alone, verdict in [
        *[(2.0, False, False)] * 5,
        (2.0, True, False),
        (None, True, False),
        (2.0, True, True),
        (0.5, True, True),
        (0.5, False, False),
    ]:
        serving.add(Window(0.0, 1, latency_s, 0.0, alone), 1.0)
        assert serving.unattainable == verdict
    assert (serving.windows, serving.met, serving.missed_alone) == (9, 2, 2)


def test_a_long_record_keeps_its_size_and_its_peaks():
    serving = Serving()
    for at in range(3000):
        serving.add(Window(4.0 * at, 10, 7.0 if at == 123 else 0.5, 0.6, False), 1.0)
    assert MOST_WINDOWS / 2 <= len(serving.recent) <= MOST_WINDOWS
    assert max(window.latency_s for window in serving.recent) == 7
    assert sum(window.requests for window in serving.recent) == serving.requests == 30_000
    assert decode(Serving, json.loads(to_json(serving))) == serving
