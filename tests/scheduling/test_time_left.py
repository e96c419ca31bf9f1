"""The time left and its range, for scripts whose steps end at made-up times. No process runs."""

import random
from itertools import accumulate

import pytest

from tensorshare.api.results.report import Entry
from tensorshare.core.device import Exit, JobSample
from tensorshare.core.history import History
from tensorshare.core.lengths import Drift, Pace, WholeRun
from tensorshare.core.queue import Task
from tensorshare.core.records import Status
from tensorshare.runtime.store import Store
from tensorshare.scheduling.engine.clock import Clock
from tensorshare.scheduling.engine.tracker import Tracker

STEPS, STEP_S = 2000, 0.05
SHAPES = {
    "steady": lambda step, draw: STEP_S,
    "validation": lambda step, draw: STEP_S + 5 * (step % 400 == 399),
    "warm-up": lambda step, draw: STEP_S * (3 if step < 150 else 1),
    "bursts": lambda step, draw: STEP_S / 5 + draw.uniform(2, 6) * (step % 100 == 99),
}


def played(shape, seed=0, drift=0.0, learned=None, pace=None, tail_s=0.0):
    """Return the stated time left, its error and the truth at each tenth of the steps, and the misses."""
    draw = random.Random(seed)
    speeds = list(accumulate(draw.gauss(0, drift) for _ in range(10)))
    ends = list(accumulate(SHAPES[shape](n, draw) * 2 ** speeds[10 * n // STEPS] for n in range(STEPS)))
    task, looks = Task(0, "job", "job", 1.3, STEPS, ("d",), "dedicated"), []
    tracker = Tracker(task, ("d",), 0.0, Clock(0.0))
    for steps in range(5, STEPS + 1, 5):
        tracker.advance(now := ends[steps - 1], JobSample(steps, ends[0], now), "alone")
        if steps % (STEPS // 10) == STEPS // 20:
            entry = Entry(
                "job", 1.3, STEPS, 1, 0.0, pace, tracker.status(), History, drift=learned or Drift()
            )
            looks.append((entry.left_s, entry.left_error_s, ends[-1] + tail_s - now))
    tracker.advance(now + tail_s, JobSample(STEPS, ends[0], now, exit=Exit(now + tail_s, 0)), "alone")
    return looks, tracker.account.course.misses()


def learned_from(shapes, drift):
    runs = [played(shape, seed, drift)[1] for seed, shape in enumerate(shapes, 1000)]
    return Drift.learned([WholeRun("d", "w", STEP_S, 0.0, misses) for misses in runs])


def coverage(looks):
    return sum(abs(left_s - real_s) <= error_s for left_s, error_s, real_s in looks) / len(looks)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_new_labs_range_covers_an_uneven_script_and_narrows(shape):
    looks, _ = played(shape, drift=0.03)
    assert coverage(looks) >= 0.9
    assert looks[-1][1] < looks[4][1] < looks[1][1]


def test_the_drift_is_learned_from_the_machine():
    calm, restless = (learned_from(["steady"] * 30, drift) for drift in (0.01, 0.3))

    def looks(drift, learned):
        return [look for seed in range(20) for look in played("steady", seed, drift, learned)[0]]

    assert coverage(looks(0.01, calm)) >= 0.8
    assert max(error_s for _, error_s, _ in looks(0.01, calm)) < 5  # The runs take 100 s.
    assert coverage(looks(0.3, calm)) < 0.7
    assert coverage(looks(0.3, restless)) >= 0.8


def test_a_few_calm_runs_do_not_narrow_the_range():
    assert learned_from(["steady"] * 8, 0.0) == Drift()
    assert max(learned_from(["steady"] * 9, 0.0).by_stage) < 0.01


def test_a_warm_up_that_is_over_is_left_out_of_the_pace():
    left_s, _, real_s = played("warm-up")[0][3]
    assert left_s == pytest.approx(real_s, rel=0.02)


def test_an_earlier_whole_run_tells_of_validation_and_of_the_tail_before_the_job_meets_them():
    pace = Pace(STEP_S + 5 / 400, 1.0, tail_s=30.0)
    looks, _ = played("validation", pace=pace, tail_s=30.0)
    assert [left_s for left_s, _, _ in looks] == pytest.approx([real_s for *_, real_s in looks], rel=0.15)
    in_tail = Status("running", steps_done=STEPS, remaining_s=0.0, remaining_error=0.0, stepless_s=12.0)
    assert Entry("job", 1.3, STEPS, 1, 0.0, pace, in_tail, History).left_s == 18
    assert Entry("job", 1.3, STEPS, 1, 0.0, pace, Status(), History).left_s == pytest.approx(1 + 125 + 30)


def test_the_usual_tail_of_other_workloads_counts_in_the_estimate_and_their_spread_in_the_range():
    learned = Drift.learned([WholeRun("d", "w", STEP_S, tail_s, (0.0,) * 4) for tail_s in [7, 8, 9] * 4])
    for left_s, error_s, real_s in played("steady", learned=learned, tail_s=8.0)[0]:
        assert (left_s, error_s) == pytest.approx((real_s, 1.0), abs=0.05)


def test_the_range_of_a_slowed_job_reaches_down_to_its_time_alone():
    status = Status(
        "running", slowdown=1.5, steps_done=900, run_s=70.0, remaining_s=55.0, remaining_error=0.0
    )
    entry = Entry("job", 2.0, STEPS, 1, 0.0, None, status, History, drift=Drift((0.0,) * 4, 0.0, 0.0))
    assert (entry.left_s, entry.left_s - entry.left_error_s) == pytest.approx((82.5, 55))


def test_a_lab_follows_the_recent_runs_of_each_kind_of_device(tmp_path):
    store = Store(tmp_path)
    for miss in [0.5] * 40 + [0.02] * 40:
        store.measurements.add_whole_run(WholeRun("a", "w", 0.1, 1.0, (miss,) * 4))
    for _ in range(50):  # These were too short to be scored.
        store.measurements.add_whole_run(WholeRun("a", "w", 0.1, 7.0))
    assert (store.measurements.drift("a"), store.measurements.drift("b")) == (
        Drift((0.02,) * 4, 1.0, 0.0),
        Drift(),
    )
    assert store.db.rows("SELECT count(*) FROM whole_runs") == [(43,)]
