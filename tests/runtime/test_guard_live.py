"""Real processes whose interference the prior gets wrong. Their limit holds only because the guard acts."""

import sys

import pytest
from helpers import TESTS, logged, rows, until

import tensorshare as ts

LIMIT = 1.3


def locker(name, lock, steps, hold_s, limit):
    command = [sys.executable, TESTS / "scripts/locker.py", lock, "--steps", steps, "--hold-s", hold_s]
    return ts.Job(command, name, limit, steps)


@pytest.mark.quiet
@pytest.mark.parametrize(("policy", "holds"), [("tensorshare", True), ("paper", False)])
def test_only_the_guard_holds_a_limit_against_contention_that_no_profile_shows(lab, tmp_path, policy, holds):
    """The policy "paper" admits by the same prediction, and has no guard."""
    jobs = [
        locker("tight", tmp_path / "lock", 330, 0.02, LIMIT),
        locker("hog", tmp_path / "lock", 300, 0.04, 10),
    ]
    lab.profile(jobs, seconds=1)
    assert lab.predict(jobs).to_frame().upper.max() < LIMIT
    run = lab.run(jobs, policy)
    until(lambda: run.logs("tight"), 60)  # A job prints only as it ends.
    until(lambda: rows(run).state.tight == "done")
    frame, slowdown = rows(run), logged(run, "tight")["slowdown"]
    assert frame.partners.tight == ["hog"]
    assert slowdown <= LIMIT if holds else slowdown > 1.6
    assert frame.slowdown.tight == pytest.approx(slowdown, rel=0.08)
    until(lambda: (hog := rows(run).loc["hog"]).state == "done" or hog.steps_done > frame.steps_done.hog + 10)
