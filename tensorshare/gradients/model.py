"""The wrapper that stands where `DistributedDataParallel` would."""

import multiprocessing.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tensorshare.core.errors import InputError
from tensorshare.gradients.plan import Planner, in_blocks
from tensorshare.gradients.scheduler import Scheduler
from tensorshare.gradients.timeline import Timeline

_BROADCAST_BYTES = 250 << 20
_schedulers: WeakSet[Scheduler] = WeakSet()


class ScheduledModel(torch.nn.Module):
    """A model whose gradients are averaged over the ranks. A copy of it is an ordinary model.

    Attributes:
        module: The model itself. As under DDP, one rank may call it without the others.

    Example:
        >>> model = ts.schedule_gradients(model, optimizer)
        >>> weights = model.module.state_dict()
    """

    def __init__(self, module: torch.nn.Module, optimizer: Any, planner: Planner = in_blocks) -> None:
        super().__init__()
        trainable = _checked(module, optimizer)
        self.module = module
        self._calls: _Calls = _Calls(None)
        if dist.get_world_size() > 1:
            self._calls.scheduler = Scheduler(trainable, optimizer, planner)
            _broadcast([*module.parameters(), *module.buffers()], dist.group.WORLD)
            _schedulers.add(self._calls.scheduler)
            # Unlike `atexit`, this also runs in a rank that multiprocessing has forked.
            multiprocessing.util.Finalize(None, _settle_all, exitpriority=0)
        module.register_forward_pre_hook(_Hook(self._calls), prepend=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model.

        Example:
            >>> loss = model(inputs).square().mean()
        """
        self._calls.begin(self.module, torch.compiler.is_compiling(), wrapped=True)
        result = self.module(*args, **kwargs)
        self._calls.end()
        return result

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients without sending them. As under DDP, the forward pass must be inside too.

        Example:
            >>> with model.no_sync():
            ...     model(inputs).square().mean().backward()
        """
        before, self._calls.syncing = self._calls.syncing, False
        try:
            yield
        finally:
            self._calls.syncing = before

    def timeline(self) -> Timeline:
        """Return this rank's compute and transfers in the step before the latest, as they were measured.

        Raises:
            InputError: Before the second step, or if there is only one rank.

        Example:
            >>> model.timeline().to_frame().to_csv("step.csv")
        """
        record = self._calls.scheduler.finished if self._calls.scheduler else None
        if record is None:
            raise InputError("A timeline needs at least two ranks, and two steps.")
        where = f"rank {dist.get_rank()} of {dist.get_world_size()}, on {next(self.parameters()).device}"
        return Timeline(f"One step, measured by {where}", [*record.passes(), *record.transfers()])


class _Calls:
    """Does what DDP does around a forward pass: it decides whether to send, and shares rank 0's buffers."""

    def __init__(self, scheduler: Scheduler | None) -> None:
        self.scheduler, self.syncing = scheduler, True
        self._share_buffers, self._wrapper_used, self._checked = True, False, False
        self._armed_in = -1  # The wrapper was last called to train after this many backward passes.

    def __reduce__(self) -> Any:
        return _Calls, (None,)

    @torch.compiler.disable
    def begin(self, module: torch.nn.Module, compiling: bool, wrapped: bool) -> None:
        if (scheduler := self.scheduler) is None:
            return
        if compiling or (not self._checked and any(map(_is_compiled, module.modules()))):
            scheduler.keep_barrier("A model under torch.compile needs all of its weights at once")
        scheduler.begin_forward()
        self._checked, trains = True, torch.is_grad_enabled()
        self._wrapper_used |= wrapped
        # A script that never calls the wrapper trains through the model itself, and may evaluate on one rank.
        if wrapped or (trains and not self._wrapper_used):
            if self._share_buffers and (wrapped or module.training):
                _broadcast(list(module.buffers()), scheduler.side_group)
            self._share_buffers = trains and self.syncing
            if trains:
                scheduler.sending, self._armed_in = self.syncing, scheduler.passes
        elif trains and self._armed_in != scheduler.passes:  # A pass through `module` alone stays local.
            scheduler.sending = False

    @torch.compiler.disable
    def end(self) -> None:
        if self.scheduler is not None and torch.is_grad_enabled():
            self.scheduler.end_forward()


class _Hook:
    """The forward pre-hook on the model itself."""

    def __init__(self, calls: _Calls) -> None:
        self._calls = calls

    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        self._calls.begin(module, torch.compiler.is_compiling(), wrapped=False)

    def __reduce__(self) -> Any:
        """In a copy or a pickle, become `{}.get`, a hook that returns the arguments and needs no import."""
        return getattr, ({}, "get")


def _checked(model: Any, optimizer: Any) -> dict[str, torch.Tensor]:
    """Return the model's trainable parameters by name, if the call can go ahead."""
    if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        given = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise InputError(f"schedule_gradients takes a torch model and its optimizer, not {given}.")
    if not dist.is_initialized():
        raise InputError("Call torch.distributed.init_process_group before schedule_gradients.")
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            raise InputError("Use schedule_gradients in place of DistributedDataParallel, not with it.")
        if any(isinstance(hook, _Hook) for hook in module._forward_pre_hooks.values()):
            raise InputError("This model's gradients are scheduled already. One optimizer is enough.")
    trainable: dict[str, torch.Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in trainable.items():
        if type(parameter) is not torch.nn.Parameter or parameter.layout != torch.strided:
            raise InputError(f"schedule_gradients needs plain, dense parameters, and {name} is not one.")
    if not {*map(id, trainable.values())} & {id(p) for g in optimizer.param_groups for p in g["params"]}:
        raise InputError("The optimizer holds none of the model's trainable parameters.")
    if len(devices := {str(parameter.device) for parameter in trainable.values()}) > 1:
        raise InputError(f"A rank's model must be on one device, not on {' and '.join(sorted(devices))}.")
    return trainable


def _is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def _broadcast(tensors: list[torch.Tensor], group: Any) -> None:
    if tensors:
        dist._broadcast_coalesced(group, [t.detach() for t in tensors], _BROADCAST_BYTES, 0)


def _settle_all() -> None:
    """Finish all transfers before an exit, which would cut the other ranks off, or a fork.

    An error means that another rank is gone. It is raised again if anything uses the weights.
    """
    for scheduler in list(_schedulers):
        with suppress(RuntimeError):
            scheduler.settle()


os.register_at_fork(before=_settle_all)
