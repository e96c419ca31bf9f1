"""`ts.log`, which appends metrics to a file of the job's.

Each line of the file is JSON: `[step, {name: value}]`. The step is null if none was given, and `RETURNED` for
the values that a function has returned.
"""

from __future__ import annotations

import os
import sys

from . import _tensorshare_saving
from ._tensorshare_files import FOLDER_VARIABLE, this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

RETURNED = "returned"
MOST_CHARACTERS = 1000  # Longer text is cut.
_MOST_NESTING = 4


def log(values: Mapping[str, Any] | None = None, *, step: Any = None, **metrics: Any) -> None:
    """Record metrics for `run.results()` and `run.metrics()`. Outside a tensorshare run this does nothing.

    A value is a number, a tensor or array of one element, or text. Anything else is left out with a warning.
    In a job of several workers, only rank 0 is recorded.

    Args:
        values: Metrics by name, for names that cannot be keywords.
        step: Where the values belong on a curve. By default each metric counts its own values from 0.

    Example:
        >>> for epoch in range(3):
        ...     ts.log(loss=1 / (1 + epoch))
        ...     ts.log({"val/accuracy": 0.3 * epoch}, step=epoch)
    """
    if values is not None and not hasattr(values, "items"):
        raise TypeError("ts.log takes each value with its name, as in ts.log(loss=0.3).")
    position = scalar(step)
    if step is not None and not isinstance(position, (int, float)):
        raise TypeError(f"ts.log takes a number as its step, not {step!r}.")
    if FOLDER_VARIABLE not in os.environ or rank():
        return
    kept = {}
    for name, value in flattened({**(values or {}), **metrics}):
        plain = scalar(value)
        if plain is not None:
            kept[name] = plain
        elif value is not None:
            import warnings

            kind = type(value).__name__
            warnings.warn(f"ts.log leaves out {name!r}: this {kind} is not one number or text.", stacklevel=2)
    append(position, kept)


def append(step: object, values: Mapping[str, object], path: str = "") -> None:
    """Add a line to the job's metrics, or to another file."""
    import json

    if values and FOLDER_VARIABLE in os.environ:
        # A job has this module both in its hook and in tensorshare. One backlog keeps their lines in order.
        saving = sys.modules.get("_tensorshare._tensorshare_saving", _tensorshare_saving)
        saving.append(path or this_job().metrics, (json.dumps([step, values]) + "\n").encode())


def products() -> str:
    """Return the folder that keeps this job's function, its outcome and its metrics."""
    return str(this_job().products)


def rank() -> int:
    """Return this process's rank, which is 0 in a job of one process."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return int(distributed.get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdigit() and "WORLD_SIZE" in os.environ else 0


def flattened(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each name and value. The values of an inner dict get names such as "val.loss"."""
    for name, value in values.items():
        if isinstance(value, dict) and depth < _MOST_NESTING:
            yield from flattened(value, f"{prefix}{name}.", depth + 1)
        else:
            yield f"{prefix}{name}", value


def scalar(value: Any) -> float | str | None:
    """Return a value as a plain number, truth value or text, or None if it is not a single one."""
    if isinstance(value, (str, os.PathLike)):
        return str(value)[:MOST_CHARACTERS]
    if value is None or isinstance(value, (int, float)):
        return value
    try:
        plain = value.item() if hasattr(value, "item") else value
        return plain if isinstance(plain, (int, float)) else float(plain)
    except (TypeError, ValueError, RuntimeError):  # torch raises the last for a tensor of several elements.
        return None
