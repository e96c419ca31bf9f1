"""Wraps a library's functions, so that the hook hears of their calls. Standard library only."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def after(owner: Any, name: str, note: Callable[..., Any]) -> None:
    """Have `note`, which must not raise, called with the arguments of each call once that has returned."""
    method = getattr(owner, name)

    def call_and_note(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        note(*args, **kwargs)
        return result

    setattr(owner, name, sys.modules["functools"].wraps(method)(call_and_note))


def before(owner: Any, name: str, note: Callable[..., Any]) -> None:
    """Have `note`, which must not raise, called with the arguments of each call before that runs."""
    method = getattr(owner, name)

    def note_and_call(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, sys.modules["functools"].wraps(method)(note_and_call))


def never_compiled(hook: Any) -> Any:
    """Under `torch.compile`, run the hook as plain Python: tracing it would recompile on every step."""
    torch = sys.modules["torch"]
    if not hasattr(torch, "_disable_dynamo"):
        return hook
    plain = torch._disable_dynamo(hook)

    def run(*args: Any) -> None:
        # Switching the compiler off and on costs more than the hook, so do it only where it is needed.
        compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
        (plain if compiling is None or compiling() else hook)(*args)

    return run
