"""How the ranks agree on a plan, and on which parameters have a gradient.

After each backward pass, every rank contributes its timings to one small all-reduce. All ranks then hold the
same figures, so they plan again at the same step and make the same plan.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tensorshare.core.errors import InputError
from tensorshare.gradients.plan import Step
from tensorshare.gradients.timing import StepRecord

_WINDOW = 5  # A plan is made from the median of this many steps, so one slow step changes nothing.
_TOLERANCE = 0.1  # A plan stands until its figures have moved by this share.
_UNUSED = -1.0


class Agreement:
    """The figures that the ranks share. They travel in a process group of their own, on the CPU.

    Attributes:
        group: That group. It is gloo's, so it can be used while gradients travel.
        order: The parameters' indices, the most urgent first.
        step: The figures of the present plan, in that order.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.group = dist.new_group(backend="gloo")
        self._check_alike(parameters)
        self._sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
        self._recent: deque[np.ndarray] = deque(maxlen=_WINDOW)
        self._work: Any = None
        self._message = torch.empty(0, device="cpu")
        # Until a step has been timed, layers are taken to run as they were declared, on a fast link.
        self.order, total = list(range(len(parameters))), sum(self._sizes)
        ready_s = [done / total for done in accumulate(reversed(self._sizes))][::-1]
        self.step = Step(self._sizes, ready_s, rate=100.0 * total, compute_s=1.0)

    def _check_alike(self, parameters: Sequence[torch.Tensor]) -> None:
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, [(p.shape, p.stride(), p.dtype) for p in parameters], self.group)
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0]:
                raise InputError(f"The model's trainable parameters differ between ranks 0 and {rank}.")

    def send(self, has_gradient: Sequence[bool], record: StepRecord | None) -> None:
        """Start to share which gradients this rank has now, and its timings of the step before.

        Each figure is the largest that any rank gives. For the link that is the rate seen by the slowest
        rank, since the others' transfers include their wait for it.
        """
        figures = [float(has) for has in has_gradient]
        if record is not None:
            ready_s = {index: record.seconds(stamp) for index, stamp in record.ready.items()}
            first_s, indices = min(ready_s.values()), range(len(self._sizes))
            figures += [ready_s[index] - first_s if index in ready_s else _UNUSED for index in indices]
            figures += [float(index not in ready_s) for index in indices]
            transfer_s, compute_s = (
                max(1e-6, sum(span.end_s - span.start_s for span in spans))
                for spans in (record.transfers(), record.passes())
            )
            figures += [sum(self._sizes) / transfer_s, compute_s]
        self._message = torch.tensor(figures, dtype=torch.float64, device="cpu")
        self._work = dist.all_reduce(self._message, dist.ReduceOp.MAX, self.group, async_op=True)

    def wait(self) -> None:
        """Wait for the latest message."""
        if self._work is not None:
            self._work.wait()

    def any_has_gradient(self) -> list[bool]:
        """Tell, for each parameter, whether any rank has a gradient for it."""
        self.wait()
        return [bool(has) for has in self._message[: len(self._sizes)].tolist()]

    def revise(self) -> bool:
        """Take in the latest message, and tell whether `order` and `step` have changed."""
        self.wait()
        if len(self._message) <= (count := len(self._sizes)):
            return False
        self._recent.append(self._message[count:].numpy())
        recent = np.array(self._recent)
        *times, rate, compute_s = np.median(recent, axis=0).tolist()
        # The layer that the forward pass needs first is the one whose gradient is ready last.
        order = sorted(range(count), key=lambda index: -times[index])
        # A rank knows only at the end of its pass that it has not used a parameter.
        late, end_s = recent[:, count : 2 * count].max(axis=0), max(times[:count])
        ready_s = [end_s if late[index] else times[index] for index in order]
        step = Step([self._sizes[index] for index in order], ready_s, rate, compute_s)
        if len(recent) == _WINDOW and self._still_holds(order, step):
            return False
        self.order, self.step = order, step
        return True

    def _still_holds(self, order: Sequence[int], step: Step) -> bool:
        planned_s = dict(zip(self.order, self.step.ready_s, strict=True))
        moved_s = max(abs(at - planned_s[index]) for index, at in zip(order, step.ready_s, strict=True))
        ratios = (step.rate / self.step.rate, step.compute_s / self.step.compute_s)
        return moved_s <= _TOLERANCE * max(step.ready_s) and all(abs(r - 1) <= _TOLERANCE for r in ratios)
