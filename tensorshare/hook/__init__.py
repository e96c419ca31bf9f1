"""Watches an unmodified script from inside. This folder goes on the job's `PYTHONPATH`."""

import sys
from typing import Any


def step() -> None:
    """Mark the end of one training step, in a script that has no torch optimizer to do so.

    The job may be paused here. Outside a tensorshare run this does nothing.
    """
    installed().explicit_step()


def installed() -> Any:
    """The copy of the hook that counts this process's steps."""
    hook = sys.modules.get("_tensorshare_hook")
    if hook is None:  # not under tensorshare, or under `python -I`, which ignores PYTHONPATH
        from tensorshare.hook import _tensorshare_hook

        hook = sys.modules["_tensorshare_hook"] = _tensorshare_hook
    return hook
