"""A step's timeline of compute and transfers, and a model that computes one from a plan."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorshare.core.table import Table
from tensorshare.gradients import plan

_COLUMNS = {"work": "str", "start_s": "float64", "end_s": "float64", "layer": "Int64", "megabytes": "float64"}
# Each method has its planner, and says whether the next forward pass waits for every gradient.
METHODS = {
    "DDP": (plan.as_ready, True),
    "priority order": (plan.by_priority, False),
    "blocks": (plan.in_blocks, False),
}


class Span(NamedTuple):
    """A stretch of "backward", "forward" or "transfer" work.

    Only the model gives its layer, and only a measured transfer has its size.
    """

    work: str
    start_s: float
    end_s: float
    layer: int | None = None
    megabytes: float | None = None


class Timeline(Table):
    """One step's compute and transfers, from the start of its backward pass to the start of the next one."""

    def __init__(self, heading: str, spans: Sequence[Span]) -> None:
        super().__init__(heading, _COLUMNS, [span._asdict() for span in spans])


def modelled(method: str, layers: int, forward_s: float, backward_s: float, transfer_s: float) -> list[Span]:
    """Compute a step of equal layers, given the time that both passes and all transfers take by themselves.

    The link sends one block at a time with no latency, and sending takes no time from compute.
    """
    planner, barrier = METHODS[method]
    each = 1 << 20  # Only the ratio of the bytes to the rate matters.
    ready_s = list(accumulate([backward_s / layers] * layers))[::-1]
    step = plan.Step([each] * layers, ready_s, each * layers / transfer_s, forward_s + backward_s)
    spans = [Span("backward", at - backward_s / layers, at, n + 1) for n, at in enumerate(ready_s)]
    free_s, arrived_s = 0.0, [0.0] * layers
    for block in planner(step):
        free_s = max(free_s, *(ready_s[piece.gradient] for piece in block))
        for piece in block:
            start_s, free_s = free_s, free_s + plan.size([piece]) / step.rate
            spans.append(Span("transfer", start_s, free_s, piece.gradient + 1))
        for piece in block:
            arrived_s[piece.gradient] = free_s
    now = free_s if barrier else backward_s
    for layer, at in enumerate(arrived_s):
        now = max(now, at) + forward_s / layers
        spans.append(Span("forward", now - forward_s / layers, now, layer + 1))
    return spans
