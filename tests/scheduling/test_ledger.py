import pytest

from tensorshare.core.budget import Budget
from tensorshare.scheduling.budget.ledger import EVEN_SPLIT, Ledger


def ledger(*entries):
    """From (now, mode, steps, latest step at), for a job with 0.1 s steps whose first was at 0."""
    book = Ledger()
    book.seed(0.1)
    for now, mode, steps, step_at in entries:
        book.advance(now, mode, steps, 0.0, step_at)
    return book


def test_time_alone_is_never_slowdown_whatever_the_job_does():
    assert ledger((10, "alone", 21, 10), (70, "alone", 21, 10)).slowdown == 1


def test_shared_steps_are_valued_at_the_solo_pace_and_every_pause_counts():
    book = ledger((12, "shared", 101, 12), (15, "paused", 101, 12))
    assert book.slowdown == pytest.approx(1.5)
    budget = book.budget(1.3, 301)
    assert (budget.done_s, budget.lost_s, budget.remaining_s) == pytest.approx((10, 5, 20))


def test_company_never_earns_more_than_the_time_that_passed():
    assert ledger((5, "shared", 101, 5)).done_s == 5


def test_a_job_that_runs_past_its_stated_length_has_an_unknown_one():
    assert ledger((10, "alone", 101, 10)).budget(1.3, 100).remaining_s is None


@pytest.mark.parametrize("closing", [(56.1, "shared", 102, 56.1), (56.1, "shared", 102, 10.1)])
def test_a_long_phase_without_steps_is_an_even_split_and_not_a_measurement(closing):
    """Whether it ends with a step, or with the late report of one that came before it."""
    book = ledger((10, "alone", 101, 10), (56, "shared", 101, 10), closing)
    assert book.done_s == pytest.approx(10 + 46.1 / EVEN_SPLIT, abs=0.1)
    assert book.slowdown_at(book.shared) is None


def test_a_phase_without_steps_costs_less_beside_a_partner_that_is_mostly_idle():
    book = ledger((10, "alone", 101, 10))
    book.new_company([0.2])
    book.advance(22.6, "shared", 101, 0.0, 10)
    assert book.done_s == pytest.approx(20)


def test_time_taken_by_a_hypervisor_is_held_in_reserve_but_is_not_slowdown():
    quiet, stolen = Budget(1.3, 50, done_s=50), Budget(1.3, 50, done_s=50, stolen_share=0.1)
    assert quiet.slack_s() - stolen.slack_s() == pytest.approx(10)
    assert quiet.slack_s(caution=0) == stolen.slack_s(caution=0)
