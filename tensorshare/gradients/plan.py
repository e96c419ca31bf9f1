"""Decides in which blocks a step's gradients are sent, after Prophet (Zhang et al., ICPP 2021).

A plan is a pure function of its input, so ranks that share the input have the same plan.
"""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import pairwise
from typing import NamedTuple

# Every transfer costs some CPU time. So a burst is closed only once it holds this share of all the bytes,
# or has lasted this share of the backward pass.
_BURST_BYTES, _BURST_TIME = 1 / 16, 1 / 8
_SLIVER = 1 / 128  # No gradient is cut so as to leave less than this share of all the bytes.
_ALIGNMENT = 64  # A cut at a multiple of this many bytes splits no element.


class Step(NamedTuple):
    """What a plan is made from. Gradients are numbered in the order in which the forward pass needs them.

    Attributes:
        sizes: Each gradient's bytes.
        ready_s: When in the backward pass each gradient becomes ready.
        rate: The bytes of gradients that the ranks can average in a second.
        compute_s: The time of a step that waits for no transfer.
    """

    sizes: Sequence[int]
    ready_s: Sequence[float]
    rate: float
    compute_s: float

    @property
    def fill_rate(self) -> float:
        """The bytes that are queued for each second of a gap.

        Unlike in the paper, a link that cannot keep up is given its backlog evenly. It then stays busy
        through both passes, even if a gap is longer than was measured.
        """
        return max(self.rate, sum(self.sizes) / self.compute_s)


class Piece(NamedTuple):
    """The bytes of one gradient from `start` up to `stop`."""

    gradient: int
    start: int
    stop: int


Block = list[Piece]  # A block is sent once its gradients are ready and all earlier blocks have been sent.
Planner = Callable[[Step], list[Block]]


def in_blocks(step: Step) -> list[Block]:
    """Fill each gap between bursts with the most urgent waiting bytes, and send the rest by urgency.

    Unlike in the paper, a gap stays empty if the link can catch up before the backward pass ends, since every
    block costs CPU time.
    """
    total, bursts = sum(step.sizes), _bursts(step)
    waiting: list[Piece] = []
    blocks = []
    end_s, unsent = step.ready_s[bursts[-1][-1]], total - sum(step.sizes[last] for last in bursts[-1])
    for burst, following in pairwise(bursts):
        for gradient in burst:
            heappush(waiting, Piece(gradient, 0, step.sizes[gradient]))
        gap_end_s = step.ready_s[following[-1]]
        if unsent > (end_s - gap_end_s) * step.rate:
            gap_s = gap_end_s - step.ready_s[burst[-1]]
            blocks.append(_take(waiting, gap_s * step.fill_rate, _SLIVER * total))
            unsent -= size(blocks[-1])
    for gradient in bursts[-1]:
        heappush(waiting, Piece(gradient, 0, step.sizes[gradient]))
    while waiting:  # The forward pass can use a layer only when it is whole, so these blocks cut none.
        block = [heappop(waiting)]
        while waiting and size(block) + size(waiting[:1]) <= _BURST_BYTES * total:
            block.append(heappop(waiting))
        blocks.append(block)
    return [block for block in blocks if block]


def by_priority(step: Step) -> list[Block]:
    """Send the most urgent whole gradient whenever the link is free. This is the paper's baseline."""
    coming, now = _by_readiness(step)[::-1], 0.0
    waiting: list[int] = []
    blocks = []
    while coming or waiting:
        now = now if waiting else max(now, step.ready_s[coming[-1]])
        while coming and step.ready_s[coming[-1]] <= now:
            heappush(waiting, coming.pop())
        gradient = heappop(waiting)
        blocks.append([Piece(gradient, 0, step.sizes[gradient])])
        now += step.sizes[gradient] / step.rate
    return blocks


def as_ready(step: Step) -> list[Block]:
    """Send each gradient as soon as it is ready, as DDP does with small buckets."""
    return [[Piece(gradient, 0, step.sizes[gradient])] for gradient in _by_readiness(step)]


def size(block: Block) -> int:
    """Return a block's bytes."""
    return sum(piece.stop - piece.start for piece in block)


def _by_readiness(step: Step) -> list[int]:
    return sorted(range(len(step.sizes)), key=lambda gradient: (step.ready_s[gradient], -gradient))


def _bursts(step: Step) -> list[list[int]]:
    """Group the gradients that become ready together, such as a layer's weight and bias.

    The paper ends a burst at a gap of twice the mean. Equal layers have no such gap, so here half will do.
    """
    order, ready_s, total = _by_readiness(step), step.ready_s, sum(step.sizes)
    pass_s = ready_s[order[-1]] - ready_s[order[0]]
    bursts, held = [[order[0]]], 0
    for gradient, following in pairwise(order):
        held += step.sizes[gradient]
        lasts_s = ready_s[following] - ready_s[bursts[-1][0]]
        at_gap = ready_s[following] - ready_s[gradient] > pass_s / len(order) / 2
        if at_gap and (held >= _BURST_BYTES * total or lasts_s >= _BURST_TIME * pass_s):
            bursts.append([])
            held = 0
        bursts[-1].append(following)
    return bursts


def _take(waiting: list[Piece], budget: float, sliver: float) -> Block:
    """Remove about `budget` bytes from the front of a heap, and return them."""
    block: Block = []
    while waiting and (budget > sliver or size(waiting[:1]) <= budget):
        piece = heappop(waiting)
        if size([piece]) > budget + sliver and budget >= _ALIGNMENT:
            cut = piece.start + int(budget) // _ALIGNMENT * _ALIGNMENT
            heappush(waiting, piece._replace(start=cut))
            return [*block, piece._replace(stop=cut)]
        block.append(piece)
        budget -= size([piece])
    return block
