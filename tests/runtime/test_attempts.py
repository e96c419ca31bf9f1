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
    assert _next_attempt(row, may_restart=True, newcomer=False) == then
