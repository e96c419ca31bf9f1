"""Marks a tensor whose values are still on their way, so that its first use waits for them.

A marked tensor has a subclass as its class, through which torch routes every operation on it. So it does not
matter who uses it: a layer, a layer that shares its weight, `state_dict`, or the script itself.
"""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch.nn import Parameter

_ON_USE = "_tensorshare_on_use"
# These tell nothing of a parameter's values. `zero_grad` and `next(model.parameters()).device` need them.
_METADATA = {"grad", "requires_grad", "shape", "size", "numel", "dim", "ndim", "dtype", "device", "is_cuda"}


class _Pending:
    """What both kinds of marked tensor do. Copying and pickling look at the class before the values."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cls is _PendingParameter and _name(function) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        _use((args, kwargs))
        return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _use(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _use(self)
        return self.__reduce_ex__(protocol)


class _PendingParameter(_Pending, Parameter):
    """A parameter whose update may not have been applied."""


class _PendingGradient(_Pending, torch.Tensor):
    """A gradient that still holds this rank's own values, and not the ranks' mean."""


def mark(tensor: torch.Tensor, on_use: Callable[[], None]) -> None:
    """Have `on_use` called before the tensor is next used. It must complete the values, and call `unmark`."""
    tensor.__class__ = _PendingParameter if isinstance(tensor, Parameter) else _PendingGradient
    vars(tensor)[_ON_USE] = on_use


def unmark(tensor: torch.Tensor) -> None:
    """Make a tensor an ordinary one again."""
    tensor.__class__ = Parameter if isinstance(tensor, Parameter) else torch.Tensor
    vars(tensor).pop(_ON_USE, None)


def has_alias(tensor: torch.Tensor) -> bool:
    """Tell whether another tensor shares this one's memory. A mark would miss a use through that one."""
    storage = tensor.untyped_storage()
    users: int = torch._C._storage_Use_Count(storage._cdata)
    return users > 2  # The tensor and `storage` are two of them.


def _name(function: Any) -> str:
    """Return a method's name, or an attribute's if `function` gets or sets one."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def _use(value: Any) -> None:
    if isinstance(value, _Pending):
        vars(value)[_ON_USE]()
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _use(item)


class PendingState(MutableMapping[Any, Any]):
    """Stands in for `optimizer.state` while updates are pending. `settled` applies them, and returns it."""

    def __init__(self, settled: Callable[[], MutableMapping[Any, Any]]) -> None:
        self._settled = settled

    def __getitem__(self, key: Any) -> Any:
        return self._settled()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._settled()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._settled()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._settled()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._settled())

    def __len__(self) -> int:
        return len(self._settled())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._settled().__reduce_ex__(protocol)
