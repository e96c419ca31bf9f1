"""Plans, and the model of a step that the lesson draws."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorshare.gradients import plan
from tensorshare.gradients.timeline import METHODS, modelled

LAYERS = st.lists(st.tuples(st.integers(1, 10**6).map(lambda n: 8 * n), st.floats(0, 1)), min_size=1)
SECONDS = st.floats(0.01, 10)


def step_s(*args):
    return max(span.end_s for span in modelled(*args))


@given(LAYERS, st.floats(1e3, 1e10), SECONDS, st.sampled_from([each for each, _ in METHODS.values()]))
def test_a_plan_sends_every_byte_once_in_order_and_splits_no_element(layers, rate, compute_s, planner):
    sizes, ready_s = zip(*layers, strict=True)
    sent = [0] * len(sizes)
    for block in planner(plan.Step(sizes, ready_s, rate, compute_s)):
        assert block
        for piece in block:
            assert sent[piece.gradient] == piece.start < piece.stop
            assert piece.stop % 8 == 0
            sent[piece.gradient] = piece.stop
    assert sent == list(sizes)


def test_each_gap_gets_the_most_urgent_bytes_that_fit_and_the_rest_follow_in_forward_order():
    blocks = plan.in_blocks(plan.Step([6400] * 3, [3.0, 2.0, 1.0], rate=3200, compute_s=10))
    assert blocks == [[(2, 0, 3200)], [(1, 0, 3200)], [(0, 0, 6400)], [(1, 3200, 6400)], [(2, 3200, 6400)]]


def test_a_fast_link_gets_few_blocks_and_the_step_is_no_longer_for_it():
    step = plan.Step([6400] * 10, range(10, 0, -1), rate=1e6, compute_s=15)
    assert [plan.size(block) for block in plan.in_blocks(step)] == [9 * 6400, 6400]
    assert plan.as_ready(step) == plan.by_priority(step) == [[(g, 0, 6400)] for g in range(9, -1, -1)]
    for transfer_s in (0.01, 0.1, 0.5, 1.0, 1.5):  # Only the first layer's transfer is waited for.
        assert step_s("blocks", 10, 1.0, 2.0, transfer_s) == pytest.approx(3 + transfer_s / 10)


@given(st.integers(2, 32), st.tuples(SECONDS, SECONDS, SECONDS))
def test_no_method_beats_the_floor_and_none_is_slower_than_doing_all_in_turn(layers, times):
    forward_s, backward_s, transfer_s = times
    for method in METHODS:
        seconds = step_s(method, layers, *times)
        assert max(forward_s + backward_s, transfer_s) <= seconds * (1 + 1e-9)
        assert seconds <= sum(times) * (1 + 1e-9)


def test_on_a_slow_link_blocks_hide_the_forward_pass_that_ddp_waits_to_start():
    ddp, priority, blocks = (step_s(method, 10, 1.0, 2.0, 6.0) for method in METHODS)
    assert ddp == pytest.approx(0.2 + 6 + 1)  # The link idles until the last layer's gradient is ready.
    assert blocks == pytest.approx(0.2 + 6 + 0.1)  # Only the last layer's forward pass is left over.
    assert blocks < priority <= ddp
