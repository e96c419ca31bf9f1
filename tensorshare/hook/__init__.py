"""The hook, which watches an unmodified script from inside. This folder goes on the job's `PYTHONPATH`."""

import sys
from typing import Any


def step() -> None:
    """Mark the end of one training step, in a script whose steps are not seen, or are seen wrongly.

    The job may be paused here. Outside a tensorshare run this does nothing.

    Example:
        >>> for batch in range(100):
        ...     loss = batch**2  # The script's own training goes here.
        ...     ts.step()
    """
    installed().explicit_step()


def installed() -> Any:
    """Return the copy of the hook's module that counts this process's steps."""
    hook = sys.modules.get("_tensorshare_hook")
    if hook is None:  # The script runs outside tensorshare, or under `python -I`, which ignores PYTHONPATH.
        from tensorshare.hook import _tensorshare_hook

        hook = sys.modules["_tensorshare_hook"] = _tensorshare_hook
    return hook
