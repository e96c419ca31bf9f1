"""Lets a stock script put tensors on the stand-in's cards.

The arithmetic is done on the CPU, and `tensor.device` still says so. A tensor that was sent to a card takes
memory there, each operation on it queues a kernel, and reading its value waits for the card.
"""

import weakref

import strict_cuda
import torch
from torch.overrides import TorchFunctionMode

_READS = {"item", "cpu", "tolist", "numpy", "__float__", "__int__", "__bool__", "__format__", "__repr__"}
_NO_KERNEL = {"__get__", "__set__", "__hash__", "size", "dim", "numel", "is_floating_point", "is_complex"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_BACKWARD_KERNELS = 10


def _target(name, args, kwargs):
    """The card that a call names, if any, and the call's arguments with the CPU in its place."""
    if name == "cuda":
        given = [*args[1:], kwargs.get("device")][0]
        given = f"cuda:{given}" if isinstance(given, int) else given or "cuda"
        args, kwargs = (args[0], "cpu"), {}
    elif name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
        given, args = args[1], (args[0], "cpu", *args[2:])
    elif kwargs.get("device") is not None:
        given, kwargs = kwargs["device"], kwargs | {"device": "cpu"}
    else:
        return None
    device = torch.device(given)
    return (strict_cuda.card(device.index), args, kwargs) if device.type == "cuda" else None


def _place(tensor, card):
    if getattr(tensor, "_card", None) is not card:
        size = tensor.numel() * tensor.element_size()
        card.allocate(size)
        tensor._card = card
        tensor._memory = memory = _Memory()
        weakref.finalize(memory, card.free, size)
    return tensor


class _Memory:
    pass


class Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _NO_KERNEL:
            return func(*args, **kwargs)
        if target := _target(name, args, kwargs):
            card, args, kwargs = target
            return _place((torch.Tensor.to if name == "cuda" else func)(*args, **kwargs), card)
        flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        card = next((t._card for t in flat if isinstance(t, torch.Tensor) and hasattr(t, "_card")), None)
        if card and name in _CONVOLUTIONS and torch.backends.cudnn.benchmark:
            card.find_algorithm((name, args[0].shape, args[1].shape))
        if card and name in _READS:
            strict_cuda.wait_until(card.done_at)
        elif card:
            card.launch(_BACKWARD_KERNELS if name == "backward" else 1)
        result = func(*args, **kwargs)
        if card and isinstance(result, torch.Tensor) and name != "cpu":
            result._card = card
        return result


def install():
    Mode().__enter__()
