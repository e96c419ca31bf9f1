"""Which endings earn a job another attempt."""

from types import SimpleNamespace

import pytest

from tensorshare.core.records import Status
from tensorshare.runtime.supervisor.recorder import _next_attempt

CUT_SHORT, CROWDED_OUT = (Status("failed", "a", **{cause: True}) for cause in ("cut_short", "crowded_out"))


@pytest.mark.parametrize(
    ("status", "options", "then"),
    [
        (Status("interrupted", "a"), {}, {}),
        (Status("interrupted", "a", may_have_finished=True), {}, None),
        (CUT_SHORT, {}, None),
        (CUT_SHORT, {"restartable": True}, {"restartable": True}),
        (CROWDED_OUT, {}, None),
        (CROWDED_OUT, {"retries": 1}, {"retries": 1, "alone": True}),
        (Status("failed", "a"), {"retries": 1}, {"retries": 0}),
        (Status("failed", "a"), {"retries": 0}, None),
    ],
)
def test_a_launch_that_is_kept_as_on_a_cluster_runs_again_only_if_it_was_lost_or_may(status, options, then):
    row = SimpleNamespace(status=status, options=options, cancel=False)
    assert _next_attempt(row, may_restart=True, shared_by_us=False) == then


def test_a_job_that_we_crowded_out_runs_again_once_though_it_is_not_restartable():
    first = SimpleNamespace(status=CROWDED_OUT, options={}, cancel=False)
    options = _next_attempt(first, may_restart=False, shared_by_us=True)
    assert options == {"alone": True}
    second = SimpleNamespace(status=CROWDED_OUT, options=options, cancel=False)
    assert _next_attempt(second, may_restart=False, shared_by_us=True) is None
