import math
from itertools import combinations

import pytest
from helpers import profile
from hypothesis import given
from hypothesis import strategies as st

from tensorshare.core.budget import Budget
from tensorshare.core.memory import Memory
from tensorshare.core.records import Estimate
from tensorshare.scheduling.budget.feasibility import Side, can_finish_first, shared_s
from tensorshare.scheduling.selection import Candidate, Verdict, best_pairs, judge

UNKNOWN = Estimate(None, None, "unknown", "")


def job(name, steps=5000, limit=1.3, **changes):
    return Candidate.fresh(name, name, profile(name, **changes), limit, steps)


def slows(value, upper=None):
    return Estimate(value, upper or value, "predicted", "")


def test_the_time_saved_is_the_overlap_times_the_extra_throughput():
    verdict = judge(job("a"), job("b"), slows(1.1), slows(1.2), Memory(16000))
    assert verdict.allowed
    assert verdict.saved_s == pytest.approx(110 * (1 / 1.1 + 1 / 1.2 - 1))


@pytest.mark.parametrize(
    ("a", "b", "a_by_b", "b_by_a", "memory_mib", "reason"),
    [
        (job("a", workers=2), job("b"), slows(1), slows(1), 16000, "worker counts differ: 2 and 1"),
        (job("a"), job("b"), slows(1), slows(1), 2100, "2,200 MiB with headroom, 2,100 MiB free"),
        (job("a"), job("b"), slows(1), slows(1), None, "free memory is unknown"),
        (job("a"), job("b", peak_memory_mib=None), slows(1), slows(1), 16000, "b's peak memory is unknown"),
        (job("a", step_s=None), job("b"), UNKNOWN, UNKNOWN, 16000, "a shows no steps"),
        (job("a"), Candidate.fresh("b", "b", None, 2, 9), UNKNOWN, UNKNOWN, 16000, "b has no profile"),
        (job("a", limit=9), job("b", limit=9), slows(2.1), slows(2.1), 16000, "sharing does not pay here"),
        (
            job("a"),
            job("b"),
            slows(1.1, 1.2),
            slows(1.2, 1.6),
            16000,
            "b could slow by 1.60x, over its limit of 1.3",
        ),
        (job("a", limit=1), job("b"), slows(1), slows(1), 16000, "a has no slack"),
        (job("a"), job("b", limit=1), slows(1), slows(1), 16000, "b has no slack"),
        (job("a"), job("b"), UNKNOWN, UNKNOWN, 16000, "slowdown is unknown"),
        (job("a", None), job("b", None, 9), slows(1.1, 1.301), slows(1), 16000, "a could slow by 1.31x"),
    ],
)
def test_a_refused_pair_carries_its_reason(a, b, a_by_b, b_by_a, memory_mib, reason):
    verdict = judge(a, b, a_by_b, b_by_a, Memory(memory_mib))
    assert not verdict.allowed
    assert reason in verdict.reason


def test_an_unknown_pair_is_tried_if_one_job_can_wait_the_other_out():
    verdict = judge(job("long", 5000), job("short", 500), UNKNOWN, UNKNOWN, Memory(16000))
    assert verdict.allowed
    assert verdict.throughput is None
    assert verdict.saved_s is None


def test_jobs_of_unknown_length_pair_when_the_bounds_are_within_the_limits():
    verdict = judge(job("a", None), job("b", None), slows(1.1, 1.2), slows(1.1, 1.2), Memory(16000))
    assert verdict.allowed
    assert verdict.saved_s is None


def test_a_worked_example_of_the_budget():
    first = Side(Budget(1.3, 100), 1.5)
    slack_s = 30 - 0.25  # with no reserve for noise, only the reaction time is held back
    assert first.budget.slack_s(caution=0) == pytest.approx(slack_s)
    assert shared_s(first, Side(Budget(1.3, 200), 1.25)) == pytest.approx(3 * (slack_s - 4))
    # The partner loses 100 + 25.75 - 77.25 / 1.25 = 63.95 s, and may lose 26% of its length less 0.25 s.
    assert can_finish_first(first, Side(Budget(1.3, 247), 1.25))
    assert not can_finish_first(first, Side(Budget(1.3, 246), 1.25))


def test_a_job_of_unknown_length_has_only_the_slack_that_it_has_earned():
    assert Budget(1.3, None, done_s=100, lost_s=10).slack_s() == pytest.approx(19.75)
    assert Budget(1.3, None).slack_s() == 0
    assert Budget(math.inf, None).slack_s() == math.inf


def most_saved(jobs, savings):
    if len(jobs) < 2:
        return 0
    first, *rest = jobs
    options = [savings[first, j] + most_saved([k for k in rest if k != j], savings) for j in rest]
    return max(most_saved(rest, savings), *options)


@given(st.lists(st.integers(0, 50), min_size=21, max_size=21))
def test_the_matching_saves_as_much_as_brute_force(weights):
    savings = dict(zip(combinations(range(7), 2), weights, strict=True))
    pairs = best_pairs({pair: Verdict(saved > 0, "", 1.5, saved) for pair, saved in savings.items()})
    assert len({j for pair in pairs for j in pair}) == 2 * len(pairs)
    assert all(savings[pair] > 0 for pair in pairs)
    assert sum(savings[pair] for pair in pairs) == most_saved(list(range(7)), savings)
