"""Takes parameters out of an optimizer's step, and updates them later as that step would have."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensorshare.gradients.pending import PendingState

# Each of these updates a parameter from its own gradient and state alone. A subclass may not.
_SEPARABLE = (
    *("SGD", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta"),
    *("ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"),
)


def why_not_separable(optimizer: torch.optim.Optimizer) -> str:
    """Return what stops the optimizer from updating one layer at a time, or "" if nothing does."""
    if type(optimizer) not in [getattr(torch.optim, name) for name in _SEPARABLE]:
        return f"{type(optimizer).__name__} may need every gradient at once"
    hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    if hooks > 2:  # Two are the scheduler's.
        return "A hook on the optimizer's step may need every gradient at once"
    for option in ("capturable", "differentiable"):
        if any(group.get(option) for group in optimizer.param_groups):
            return f"An optimizer with {option}=True needs every gradient at once"
    return ""


class Updates:
    """The updates that are pending, each with the learning rate and other options of its own step.

    Args:
        settle: A call that waits for all gradients and applies all updates.

    Attributes:
        pending: By a parameter's index, the number of its group in the optimizer.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor], settle: Callable[[], None]
    ) -> None:
        self._optimizer, self._parameters, self._settle = optimizer, parameters, settle
        self._index_of = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._state = optimizer.state
        self._options: list[dict[str, Any]] = []
        self._hidden: dict[int, torch.Tensor | None] = {}
        self.pending: dict[int, int] = {}

    def groups(self) -> dict[int, int]:
        """Return the number of the group of each parameter that the optimizer holds, by its index."""
        return {
            self._index_of[id(parameter)]: number
            for number, group in enumerate(self._optimizer.param_groups)
            for parameter in group["params"]
            if id(parameter) in self._index_of
        }

    def before_step(self, deferred: Mapping[int, int]) -> None:
        """Hide these parameters' gradients, so that the step that is about to run passes them over."""
        self.pending = dict(deferred)
        self._options = [
            {key: value.clone() if torch.is_tensor(value) else value for key, value in group.items()}
            for group in self._optimizer.param_groups
        ]
        for index in deferred:
            self._hidden[index], self._parameters[index].grad = self._parameters[index].grad, None

    def after_step(self) -> None:
        """Put the gradients back, and have any look at the optimizer's state apply the updates first."""
        while self._hidden:
            index, gradient = self._hidden.popitem()
            self._parameters[index].grad = gradient
        if self.pending:
            self._state = self._optimizer.state
            self._optimizer.state = PendingState(self._settled_state)

    def _settled_state(self) -> Any:
        self._settle()
        return self._state

    def apply(self, indices: Iterable[int], gradients: Mapping[int, torch.Tensor]) -> None:
        """Update these parameters, which must not be marked, with the mean gradients."""
        groups: list[dict[str, Any]] = [options | {"params": []} for options in self._options]
        kept = []
        for index in indices:
            parameter = self._parameters[index]
            groups[self.pending.pop(index)]["params"].append(parameter)
            kept.append((parameter, parameter.grad))
            parameter.grad = gradients[index]
        # A twin that shares the state takes the step, without the hooks that would count it as another one.
        twin = object.__new__(type(self._optimizer))
        vars(twin).update(vars(self._optimizer), param_groups=groups, state=self._state)
        step = inspect.unwrap(type(twin).step, stop=lambda method: not hasattr(method, "hooked"))
        try:
            # The use that has brought the update about may be in any mode.
            with torch.inference_mode(False), torch.autocast(kept[0][0].device.type, enabled=False):
                step(twin)
        finally:
            for parameter, gradient in kept:
                parameter.grad = gradient
        if not self.pending and isinstance(self._optimizer.state, PendingState):
            self._optimizer.state = self._state
