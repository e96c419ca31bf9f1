"""Follows a training step: it sends gradients in the backward pass, and updates layers in the next forward.

1. Each gradient is copied to the `Exchange` as it becomes ready, which sends it when the plan says.
2. When the backward pass ends, the gradients are marked as pending, and the script goes on.
3. `optimizer.step()` passes over the parameters whose gradients are still marked, and they are marked too.
4. The first use of a marked tensor waits for its transfer, and applies its update.

So whatever reads a gradient or a weight early gets the value that DDP would give, at the cost of the wait.
"""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from tensorshare.core.errors import InputError
from tensorshare.gradients import pending
from tensorshare.gradients.agreement import Agreement
from tensorshare.gradients.exchange import Exchange
from tensorshare.gradients.notice import Notice, caller
from tensorshare.gradients.plan import Planner
from tensorshare.gradients.timing import Stamp, StepRecord, now
from tensorshare.gradients.updates import Updates, why_not_separable


class Scheduler:
    """The state of one model's gradients and updates on one rank. Parameters are known by their index.

    Attributes:
        sending: Whether the next backward pass averages its gradients, or only accumulates them.
        passes: The number of backward passes that have sent their gradients.
        finished: The record of the latest step that has ended.
        side_group: A process group for small messages, which do not queue behind the gradients there.
    """

    def __init__(self, named: dict[str, torch.Tensor], optimizer: Any, planner: Planner) -> None:
        self._names, self._parameters = list(named), list(named.values())
        self._planner, self._agreement = planner, Agreement(self._parameters)
        self._exchange, self._notice = Exchange(self._parameters), Notice()
        self._updates = Updates(optimizer, self._parameters, self.settle)
        self._lock = threading.RLock()  # Two threads may use marked tensors at once.
        self._gradients: dict[int, TensorWeakRef] = {}  # These are the marked gradients.
        self._marked: set[int] = set()  # These are the marked parameters.
        self._seen: set[int] = set()  # A mark has seen the forward pass use these, so they can be deferred.
        self._passed_over: set[int] = set()  # These got their update only after the latest forward pass.
        self._barrier = self._in_backward = self._in_forward = self._unsettled = False
        self._forward_ended: Stamp = None
        self.sending, self.passes, self.side_group = True, 0, self._agreement.group
        self.finished: StepRecord | None = None
        self._exchange.follow(self._agreement.order, planner(self._agreement.step))
        for index, parameter in enumerate(self._parameters):
            parameter.register_hook(partial(self._before_gradient, index))
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_load_state_dict_pre_hook(lambda *_: self.settle())
        if cause := why_not_separable(optimizer):
            self.keep_barrier(cause)

    def keep_barrier(self, cause: str) -> None:
        """From now on, wait for all gradients at the end of each backward pass, and say why."""
        self.settle()
        self._barrier = True
        self._notice.say(cause)

    def begin_forward(self) -> None:
        """Take note that the model has been called, and watch for uses that have not yet been seen."""
        self._in_forward, self._passed_over = True, set()
        if not self._barrier:
            self._mark(set(range(len(self._names))) - self._seen)

    def end_forward(self) -> None:
        """Take note that the model's call has returned. A timeline's backward pass starts here."""
        self._forward_ended = now(self._exchange.device)

    def settle(self) -> None:
        """Wait for every transfer, apply every update, and leave no tensor marked."""
        with self._lock:
            if not self._unsettled:
                return
            self._exchange.wait()
            self._agreement.wait()
            self._update(list(self._updates.pending))
            for index in list(self._marked):
                self._unmark(index)
            for index in list(self._gradients):
                self._complete_gradient(index)
            self._unsettled = False

    def _before_gradient(self, index: int, _: torch.Tensor) -> None:
        """End the step before, since autograd adds to a gradient without going through its mark."""
        if self._unsettled:
            self._passed_over = set(self._updates.pending)
            self.settle()
        if index in self._passed_over:
            raise InputError(
                f"schedule_gradients did not see this forward pass use {self._names[index]}, so the pass "
                "had its old value. Script or trace a model before the call, or use DistributedDataParallel."
            )

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if not self.sending or (gradient := parameter.grad) is None:
            return
        if not self._in_backward:
            self._begin_backward()
        slot, record = self._exchange.slots[index], self._exchange.record
        if gradient.is_sparse:
            raise InputError(f"schedule_gradients cannot send {self._names[index]}: its gradient is sparse.")
        if (gradient.dtype, gradient.device) != (slot.dtype, slot.device):
            raise InputError("Move or convert the model before the call of schedule_gradients, not after.")
        if index in record.ready:
            raise InputError(
                f"{self._names[index]} got two gradients in one backward pass. If activation checkpointing "
                "is the cause, give it use_reentrant=False."
            )
        record.ready[index] = now(slot.device)
        self._exchange.put(index, gradient)

    def _begin_backward(self) -> None:
        self._in_backward = True
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        if self._agreement.revise():
            self._exchange.follow(self._agreement.order, self._planner(self._agreement.step))
        began = now(self._exchange.device) if self._forward_ended is None else self._forward_ended
        if self._exchange.record.ready:
            self.finished = self._exchange.record
            self.finished.ended = began
        self._exchange.begin(StepRecord(began))
        self._forward_ended = None

    def _end_backward(self) -> None:
        exchange = self._exchange
        for index, parameter in enumerate(self._parameters):
            if index not in exchange.record.ready:
                exchange.put(index, parameter.grad)
        exchange.record.backward_ended = now(exchange.device)
        self._in_backward, self._unsettled, self.passes = False, True, self.passes + 1
        present = [parameter.grad is not None for parameter in self._parameters]
        self._agreement.send(present, self.finished)
        # A parameter that no rank has used keeps None, so that momentum and weight decay leave it alone.
        for index, has in enumerate(present if all(present) else self._agreement.any_has_gradient()):
            if has:
                self._mark_gradient(index)
        if self._barrier:
            self.settle()

    def _mark_gradient(self, index: int) -> None:
        parameter = self._parameters[index]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._gradients[index] = TensorWeakRef(parameter.grad)  # `zero_grad` must still free its memory.
        if pending.has_alias(parameter.grad):
            self._notice.waited(lambda: f"Another tensor shares the gradient of {self._names[index]}")
            self._complete_gradient(index)
        else:
            pending.mark(parameter.grad, partial(self._on_gradient_use, index))

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._notice.next_step()
        if any(map(callable, (*args[1:], *kwargs.values()))):
            self.keep_barrier("A closure is given to the optimizer's step")
        elif not self._barrier and (cause := why_not_separable(optimizer)):
            self.keep_barrier(cause)
        elif self._marked:  # There has been no backward pass since the step before.
            self.settle()
        groups = self._updates.groups()
        deferred = {}
        for index in sorted(self._gradients.keys() & groups.keys()):
            parameter = self._parameters[index]
            if parameter.grad is None or parameter.grad is not self._gradients[index]():
                continue
            if index not in self._seen and index not in self._exchange.record.ready:
                self._complete_gradient(index)  # Only other ranks have used it so far, which is no fault.
            elif index not in self._seen:
                self._update_now(index, "The forward pass uses {} where that cannot be seen")
            elif pending.has_alias(parameter):
                self._update_now(index, "Another tensor shares the memory of {}")
            else:
                deferred[index] = groups[index]
        self._updates.before_step(deferred)

    def _update_now(self, index: int, cause: str) -> None:
        """Leave a parameter to the optimizer's own step."""
        self._notice.waited(lambda: cause.format(self._names[index]))
        self._complete_gradient(index)

    def _after_step(self, *_: object) -> None:
        self._updates.after_step()
        self._in_forward, self._passed_over = False, set()
        self._mark(self._updates.pending)

    def _mark(self, indices: Iterable[int]) -> None:
        with self._lock:
            for index in indices:
                self._unsettled = True
                self._marked.add(index)
                pending.mark(self._parameters[index], partial(self._on_parameter_use, index))

    def _on_parameter_use(self, index: int) -> None:
        with self._lock:
            if self._in_forward:
                self._seen.add(index)
            elif index in self._updates.pending:
                self._notice.waited(lambda: f"{caller()} uses the weights before the next forward pass")
            self._update_through(index)
            self._unmark(index)

    def _on_gradient_use(self, index: int) -> None:
        with self._lock:
            if index in self._gradients:  # Another thread may have been first.
                self._notice.waited(lambda: f"{caller()} uses the gradients before the next forward pass")
                self._update_through(index)
                self._complete_gradient(index)

    def _update_through(self, index: int) -> None:
        """Apply a parameter's update if it is pending, and all others whose gradients arrive no later."""
        if index in self._updates.pending:
            last = self._exchange.last
            self._exchange.wait(last[index])
            self._update([other for other in self._updates.pending if last[other] <= last[index]])

    def _update(self, indices: list[int]) -> None:
        if indices:
            for index in indices:
                self._unmark(index)
            self._updates.apply(indices, self._exchange.slots)

    def _unmark(self, index: int) -> None:
        pending.unmark(self._parameters[index])
        self._marked.discard(index)

    def _complete_gradient(self, index: int) -> None:
        """Wait for a gradient's mean, and write it into the script's tensor if that still exists."""
        self._exchange.wait(self._exchange.last[index])
        if (gradient := self._gradients.pop(index)()) is not None:
            pending.unmark(gradient)
            with torch.inference_mode(False), torch.no_grad():
                gradient.copy_(self._exchange.slots[index])
