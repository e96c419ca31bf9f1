import pytest

from tensorshare.core.budget import Budget
from tensorshare.scheduling.budget.ledger import Ledger, Rivalry


def ledger(*entries, planned_steps=None):
    """From (now, mode, steps, latest step at), for a job with 0.1 s steps whose first was at 0."""
    book = Ledger(planned_steps)
    book.seed(0.1)
    for now, mode, steps, step_at in entries:
        book.advance(now, mode, steps, 0.0, step_at)
    return book


def test_time_alone_is_never_slowdown_whatever_the_job_does():
    assert ledger((10, "alone", 21, 10), (70, "alone", 21, 10)).slowdown == 1


def test_shared_steps_are_valued_at_the_solo_pace_and_every_pause_counts():
    book = ledger((12, "shared", 101, 12), (15, "paused", 101, 12), planned_steps=301)
    assert book.slowdown == pytest.approx(1.5)
    budget = book.budget(1.3)
    assert (budget.done_s, budget.lost_s, budget.remaining_s) == pytest.approx((10, 5, 20))


def test_company_never_earns_more_than_the_time_that_passed():
    assert ledger((5, "shared", 101, 5)).done_s == 5


def test_a_job_that_runs_past_its_stated_length_has_an_unknown_one():
    assert ledger((10, "alone", 101, 10), planned_steps=100).budget(1.3).remaining_s is None


@pytest.mark.parametrize("closing", [(58.1, "shared", 202, 58.1), (58.1, "shared", 202, 22.1)])
@pytest.mark.parametrize(
    ("rivalry", "lost_s"),
    [
        (Rivalry(0.0, 0.0), 0),  # It leaves the device idle, and has a core.
        (Rivalry(0.25, 0.0), 9),  # It waits for a core.
        (Rivalry(0.0, 0.4), 6),  # It uses the device as its steps do, which are slowed by 1.2.
        (Rivalry(0.0, 0.2), 36 / 11),
        (Rivalry(), 6),  # The device cannot tell.
    ],
)
def test_a_phase_without_steps_is_slowed_only_by_what_was_measured(closing, rivalry, lost_s):
    """Whether it ends with a step, or with the late report of one that came before it."""
    book = ledger((10, "alone", 101, 10))
    book.advance(22, "shared", 201, 0.0, 22, Rivalry(0.0, 0.4))
    book.advance(58, "shared", 201, 0.0, 22, rivalry)
    book.advance(*closing[:3], 0.0, closing[3], rivalry)
    assert book.budget(1.3).lost_s == pytest.approx(2 + lost_s, abs=0.1)
    assert book.slowdown_at(book.shared) == pytest.approx(1.2)


def test_a_wait_for_cores_counts_for_a_job_that_has_its_device_to_itself_and_stays_out_of_its_baseline():
    book = Ledger()
    for second in range(1, 11):
        book.advance(second, "alone", 1 + 8 * second, 0.0, second, Rivalry(0.2))
    assert (book.slowdown, book.solo.step_s) == pytest.approx((1.25, 0.1))


@pytest.mark.parametrize(("step_s", "compiling_s", "last"), [(0.1, 0, 100), (2.0, 0, 19), (0.1, 60, 100)])
def test_the_allowance_is_ten_seconds_of_steady_work_or_twenty_steps(step_s, compiling_s, last):
    book, allowed = Ledger(), []
    for step in range(1, 200):
        at = (step - 1) * step_s + compiling_s * (step > 1)
        book.advance(at, "alone", step, 0.0, at)
        allowed += [step] * (book.allowance_s > 1e-6)
    assert allowed[-1] == pytest.approx(last, abs=2)
    assert allowed == list(range(1, len(allowed) + 1))


@pytest.mark.parametrize("error", [0, 0.02, 0.04])
def test_the_allowance_is_not_overrun_by_a_job_whose_steps_are_longer_than_its_baseline(error):
    book, step_s, allowed = ledger(), 0.1 * (1 + error), []
    for step in range(1, 200):
        at = (step - 1) * step_s * 1.2
        book.advance(at, "shared", step, 0.0, at)
        allowed += [step] * (book.allowance_s > 0)
    assert 9.5 <= allowed[-1] * step_s <= 10  # The job stops after the step that it has begun.


def test_time_taken_by_a_hypervisor_is_held_in_reserve_but_is_not_slowdown():
    quiet, stolen = Budget(1.3, 50, done_s=50), Budget(1.3, 50, done_s=50, stolen_share=0.1)
    assert quiet.slack_s() - stolen.slack_s() == pytest.approx(10)
    assert quiet.slack_s(caution=0) == stolen.slack_s(caution=0)


def test_the_least_allowance_is_what_a_job_would_have_left_without_its_baseline():
    book = ledger((9, "shared", 46, 9))
    assert (book.allowance_s, book.least_allowance_s) == pytest.approx((5.07, 0.75))
    book.drop_baseline()
    assert book.allowance_s == pytest.approx(0.75)
