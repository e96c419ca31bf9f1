"""The one forecast, against worked examples and against a plain playing-out of its own plans."""

import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tensorshare.core.budget import Budget
from tensorshare.scheduling.budget.feasibility import Side, can_finish_first
from tensorshare.scheduling.policies.default.forecast import ForecastEntry, best_plan, forecast, pauses_for


def group(*jobs):
    """From each job's length or None, slowdown and limit. One of unknown length is old, with no debt."""
    entries = []
    for at, (length_s, slowdown, limit) in enumerate(jobs):
        budget = (
            Budget(limit, length_s)
            if length_s
            else Budget(limit, None, 1000, 1000 * (limit - 1.04) - 0.25, 1000)
        )
        causes = [float(other != at) for other in range(len(jobs))]
        entries.append(ForecastEntry(budget, length_s or math.inf, slowdown, causes, [0.0] * len(jobs)))
    return entries


def slowdowns(entries, plan):
    """Each job's final slowdown, less the reserve of 4% that a pressure includes."""
    return [
        pressure * entry.budget.limit - 0.04 for entry, pressure in zip(entries, plan.pressures, strict=True)
    ]


def test_the_manuals_example_in_which_one_job_waits_for_the_other():
    pair = group((100, 1.5, 1.3), (1000, 1.5, 1.3))
    assert slowdowns(pair, forecast(pair)) == pytest.approx([1.5, 1.05], abs=0.005)
    plan = best_plan(pair)
    assert (plan.helpers, plan.paused, plan.keeps()) == ({1}, set(), True)
    assert slowdowns(pair, plan) == pytest.approx([1.26, 1.074], abs=0.005)


def test_a_group_speeds_up_as_its_jobs_end():
    """The three share for 140 s, and the last two then for 120 s at half the delay."""
    three = group((100, 1.4, 2), (200, 1.4, 2), (300, 1.4, 2))
    assert slowdowns(three, forecast(three)) == pytest.approx([1.4, 1.3, 1.2], abs=0.005)
    assert forecast(three).throughput == pytest.approx(3 / 1.4)


def test_a_job_with_slack_to_spare_can_help_one_of_unknown_length_for_ever():
    pair = group((None, 1.5, 1.3), (None, 1.0, 2))
    assert not forecast(pair).keeps()
    assert best_plan(pair).keeps()
    assert pauses_for(pair, frozenset(), 0).paused == {1}


@pytest.mark.parametrize(("figures", "worst"), [((1.35, 1.35), 1.35), ((1.15, 1.6), 1.43)])
def test_a_miss_that_no_plan_avoids_is_shared_out(figures, worst):
    pair = group(*((None, slowdown, 1.3) for slowdown in figures))
    assert slowdowns(pair, pauses_for(pair, frozenset(), 0)) == pytest.approx([worst] * 2, abs=0.01)


def test_jobs_take_turns_where_sharing_does_not_pay():
    pair = group((100, 3, math.inf), (100, 3, math.inf))
    plan = pauses_for(pair, frozenset(), 0)
    assert (len(plan.paused), plan.throughput) == (1, pytest.approx(1))


jobs = st.tuples(
    st.sampled_from([None, 20, 100, 2000]), st.floats(1, 3), st.sampled_from([1.1, 1.3, 2, math.inf])
)


@given(st.lists(jobs, min_size=2, max_size=5))
def test_pauses_never_leave_the_worst_off_job_worse_off(specs):
    entries = [
        entry._replace(budget=Budget(math.inf, None)) if entry.budget.limit == math.inf else entry
        for entry in group(*specs)
    ]
    assert pauses_for(entries, frozenset(), 0).worst <= max(1, forecast(entries).worst) + 1e-3


@given(
    st.sampled_from([20, 100, 2000]), st.sampled_from([20, 100, 2000]), st.floats(1, 1.95), st.floats(1, 1.95)
)
def test_a_pair_that_select_pairs_allows_to_wait_is_one_that_a_run_keeps(first_s, second_s, first, second):
    pair = group((first_s, first, 1.3), (second_s, second, 1.3))
    assume(can_finish_first(*(Side(entry.budget, entry.slowdown) for entry in pair)))
    assert best_plan(pair).keeps()
