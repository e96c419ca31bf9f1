"""A step is one iteration of training, however many optimizer calls that makes."""

import random
import textwrap

import pandas
import pytest
from helpers import python, rows
from hypothesis import given
from hypothesis import strategies as st

from tensorshare.hook._tensorshare_iterations import IterationCounter

PATTERNS = """
import torch
def weights(count=1):
    return [torch.zeros(1, requires_grad=True) for _ in range(count)]

def zero_groups():
    '''DeepSpeed ZeRO hands its optimizer one parameter group at a time.'''
    optimizer = torch.optim.SGD([{"params": weights(2)} for _ in range(3)], lr=0.1)
    groups = optimizer.param_groups
    for _ in range(40):
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups

def in_backward():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(150)))
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
    for p in optimizers:
        p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
    for _ in range(40):
        model(torch.ones(2)).sum().backward()

def folds():
    kept = []
    for _ in range(5):
        kept.append(torch.optim.SGD(weights(), lr=0.1))
        for _ in range(40):
            kept[-1].step()

def critic():
    generator, critic = (torch.optim.SGD(weights(), lr=0.1) for _ in range(2))
    for _ in range(40):
        generator.step()
        for _ in range(5):
            critic.step()


"""
AT_RANDOM = """
    import os, random, time, torch, tensorshare as ts
    optimizers = [torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1) for _ in range(4)]
    for optimizer in random.Random(0).choices(optimizers, k=300):
        optimizer.step(), time.sleep(0.005)
        if os.path.exists("mended"):
            ts.step()
"""


def count(kinds):
    counter = IterationCounter()
    return sum(counter.add(kind, lambda: "alive") for kind in kinds), counter.trustworthy


@pytest.mark.parametrize(
    ("pattern", "steps"), [("zero_groups", 40), ("in_backward", 40), ("folds", 200), ("critic", 40)]
)
def test_real_optimizers_are_counted_by_iteration(lab, pattern, steps):
    job = python(f"{PATTERNS}{pattern}()")
    report = lab.run(job).wait()
    assert (rows(report).error.job, rows(report).steps_done.job, list(report.notes)) == ("", steps, [])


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
    jobs = [python(textwrap.dedent(AT_RANDOM), name, cwd=tmp_path, max_slowdown=10) for name in "ab"]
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
    assert (frame.steps_done.tolist(), frame.steps.isna().all()) == (
        [300, 300],
        True,
    )  # No length was learned.
    assert rows(lab.profiles(jobs[0])).step_s.a > 0.005


def test_a_forecast_counts_the_rollouts_between_bursts_of_steps(lab):
    code = """
        import time, tensorshare as ts
        for _ in range(12):
            time.sleep(1)
            for _ in range(50):
                time.sleep(0.002), ts.step()
    """
    job = python(textwrap.dedent(code), steps=600)
    assert "long gaps between steps" in rows(lab.profile(job)).note.job
    forecast = lab.forecast(job, "dedicated")
    assert forecast.to_frame().makespan_s[0] == pytest.approx(13.5, rel=0.4)
