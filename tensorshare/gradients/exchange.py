"""Averages gradients over the ranks, in the order that a plan gives."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tensorshare.gradients.plan import Block
from tensorshare.gradients.timing import StepRecord, now


@dataclass
class _Transfer:
    """One all-reduce, of a stretch of the buffer for one dtype. It `needs` these parameters' gradients."""

    dtype: torch.dtype
    start: int
    stop: int
    needs: list[int]


class Exchange:
    """Holds a copy of every gradient in one flat buffer for each dtype, and all-reduces stretches of those.

    Under gloo it has a process group of its own, so that the script's collectives do not queue behind the
    gradients. Under NCCL it uses the script's, since transfers on two groups at once can deadlock.

    Attributes:
        slots: By a parameter's index, its part of a buffer. After `wait` that holds the ranks' mean.
        last: By a parameter's index, the number of the transfer that completes its gradient.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters, self.device = parameters, parameters[0].device
        on_gloo = f"{self.device.type}:gloo" in dist.get_backend_config()
        self._group, self._share = dist.new_group() if on_gloo else None, 1 / dist.get_world_size()
        lengths = Counter[torch.dtype]()
        for parameter in parameters:
            lengths[parameter.dtype] += parameter.numel()
        self._buffers = {
            dtype: torch.zeros(n, dtype=dtype, device=self.device) for dtype, n in lengths.items()
        }
        self.slots: dict[int, torch.Tensor] = {}
        self.last: dict[int, int] = {}
        self._transfers: list[_Transfer] = []
        self._works: list[Any] = []
        self._present: set[int] = set()
        self._arrived = 0  # This many transfers have been waited for.
        self.record = StepRecord(now(self.device))

    def follow(self, order: Sequence[int], blocks: Sequence[Block]) -> None:
        """Take a new plan, between two steps. `order` has the parameter for each gradient of the plan.

        The buffers are laid out in that order, so that a block is usually one stretch and one transfer.
        """
        offsets, used = {}, Counter[torch.dtype]()
        for index in order:
            like = torch.empty_like(self._parameters[index], device="meta")  # It has the gradient's strides.
            offsets[index] = used[like.dtype]
            self.slots[index] = self._buffers[like.dtype].as_strided(
                like.shape, like.stride(), offsets[index]
            )
            used[like.dtype] += like.numel()
        self._transfers = []
        for block in blocks:
            latest: dict[torch.dtype, int] = {}
            for piece in block:
                index = order[piece.gradient]
                dtype = self.slots[index].dtype
                start, stop = (offsets[index] + at // dtype.itemsize for at in (piece.start, piece.stop))
                if dtype not in latest or self._transfers[latest[dtype]].stop != start:
                    latest[dtype] = len(self._transfers)
                    self._transfers.append(_Transfer(dtype, start, stop, []))
                self._transfers[latest[dtype]].stop = stop
                self._transfers[latest[dtype]].needs.append(index)
                self.last[index] = latest[dtype]

    def begin(self, record: StepRecord) -> None:
        """Start a step. Every transfer of the step before must have been waited for."""
        self.record, self._works, self._present, self._arrived = record, [], set(), 0

    def put(self, index: int, gradient: torch.Tensor | None) -> None:
        """Take one gradient, or None for zeros, and queue every transfer whose turn has come."""
        if gradient is None:
            self.slots[index].zero_()
        else:
            torch.mul(gradient.detach(), self._share, out=self.slots[index])
        self._present.add(index)
        while (number := len(self._works)) < len(self._transfers):
            if not self._present.issuperset(self._transfers[number].needs):
                return
            self._send(number)

    def _send(self, number: int) -> None:
        transfer, arrived, device = self._transfers[number], self.record.arrived, self.device
        self.record.sent[number] = now(device)
        stretch = self._buffers[transfer.dtype][transfer.start : transfer.stop]
        self.record.megabytes[number] = stretch.nbytes / 1e6
        work = dist.all_reduce(stretch, group=self._group, async_op=True)
        # On a GPU, torch runs the callback on a stream that waits for the transfer.
        work.get_future().add_done_callback(lambda _: arrived.__setitem__(number, now(device)))
        self._works.append(work)

    def wait(self, number: int | None = None) -> None:
        """Wait for the transfers up to this one, or for all that are queued. A rank's death raises here."""
        count = len(self._works) if number is None else number + 1
        if count > self._arrived:
            began = now(self.device)
            for work in self._works[self._arrived : count]:
                work.wait()
            self._arrived = count
            self.record.waits.append((began, now(self.device)))
