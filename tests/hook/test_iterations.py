"""A step is one iteration of training, however many optimizer calls that makes."""

import random

import pandas
import pytest
from helpers import python, rows
from hypothesis import given
from hypothesis import strategies as st

from tensorshare.core.device import JobSample
from tensorshare.hook._tensorshare_iterations import IterationCounter
from tensorshare.runtime.store import Store
from tensorshare.scheduling.engine.profiler import Profiler

# The hook makes this remark of optimizers that are called at random, as test_sources.py shows.
UNCOUNTABLE = """
import os, time, tensorshare as ts
from tensorshare.hook._tensorshare_remarks import UNCOUNTABLE, remark
if not os.path.exists("mended"):
    remark(UNCOUNTABLE, "its optimizers are called in no regular order")
for _ in range(100):
    time.sleep(0.005), ts.step()
"""


def count(kinds):
    counter = IterationCounter()
    return sum(counter.add(kind, lambda: "alive") for kind in kinds), counter.trustworthy


@given(st.lists(st.integers(1, 8), max_size=30), st.integers(1, 60))
def test_any_fixed_round_of_calls_is_one_iteration(repeats, iterations):
    one_round = ["first", *(kind for kind, times in enumerate(repeats) for _ in range(times))]
    assert count(one_round * iterations) == (iterations, True)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(3, 60)), min_size=1, max_size=8))
def test_phases_with_optimizers_of_their_own_add_up(phases):
    calls = [
        (at, n) for at, (width, length) in enumerate(phases) for _ in range(length) for n in range(width)
    ]
    assert count(calls) == (sum(length for _, length in phases), True)


def test_a_new_optimizer_whose_parameters_reuse_the_ids_of_freed_ones_starts_a_new_round():
    counter, optimizers = IterationCounter(), {"first": object()}
    steps = sum(counter.add("reused", lambda: optimizers.get("first")) for _ in range(10))
    optimizers.clear()
    steps += sum(counter.add(kind, lambda: "alive") for kind in ["reused", "critic", "critic"] * 100)
    assert steps == 110


@pytest.mark.parametrize("optimizers", [2, 4, 10])
def test_optimizers_called_at_random_are_not_trusted(optimizers):
    assert not count(random.Random(0).choices(range(optimizers), k=500))[1]


def test_a_job_whose_steps_cannot_be_counted_says_so_and_runs_alone_until_it_is_mended(lab, tmp_path):
    jobs = [python(UNCOUNTABLE, name, cwd=tmp_path, max_slowdown=10) for name in "ab"]
    report = lab.run(jobs).wait()
    assert rows(report).partners.tolist() == [[], []]
    assert report.notes[0].startswith(
        "a has steps that cannot be counted, since its optimizers are called in"
    )
    profile = rows(lab.profiles(jobs[0])).loc["a"]
    assert pandas.isna(profile.step_s)
    assert "call ts.step()" in profile.note

    (tmp_path / "mended").touch()
    frame = rows(lab.run(jobs).wait())
    assert frame.steps_done.tolist() == [100, 100]
    assert frame.steps.isna().all()  # No length was learned.
    assert rows(lab.profiles(jobs[0])).step_s.a > 0.005


def test_a_forecast_counts_the_rollouts_between_bursts_of_steps(lab):
    ends = [0.002 * step + 1 + step // 50 for step in range(400)]
    job = python("", steps=600)
    profiler = Profiler(job.profile_key, lab.measurements().device, 0.0, 4.0)
    profiler.add(JobSample(len(ends), ends[0], ends[-1], step_ends=ends))
    Store(lab.path).measurements.add_profile(profiler.profile())
    assert "long gaps between steps" in rows(lab.profiles(job)).note.job
    assert lab.forecast(job, "dedicated").to_frame().makespan_s[0] == pytest.approx(13.5, rel=0.15)
