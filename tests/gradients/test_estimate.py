"""What a profile says that `schedule_gradients` would save."""

import pytest

from tensorshare.core.records import Profile, Rank
from tensorshare.prediction.profiles import Profiles


def notes(busy, waits, uses_ddp=True):
    ranks = (Rank(busy, waits, None), Rank(busy / 2, waits + 0.1, None))
    return list(
        Profiles([("job", Profile("w", "cpu", 9, busy_share=busy, ranks=ranks, uses_ddp=uses_ddp))]).notes
    )


@pytest.mark.parametrize(
    ("busy", "waits", "saving"),
    [
        (0.6, 0.4, "an estimated 20% to 40% of a step"),
        (0.15, 0.85, "an estimated 5% to 15% of a step"),  # There is little compute to hide the link behind.
        (0.9, 0.1, "an estimated 10% of a step"),
        (0.99, 0.2, "little"),  # The core itself does the copying.
    ],
)
def test_the_saving_is_bounded_by_the_idle_wait_and_by_the_compute(busy, waits, saving):
    [note] = notes(busy, waits)
    assert note.startswith(f"job: {waits:.0%} of a step waits for the network")
    assert note.endswith(f"ts.schedule_gradients would save {saving}.")


def test_a_job_without_ddp_gets_no_such_advice():
    assert notes(0.6, 0.4, uses_ddp=False) == []
