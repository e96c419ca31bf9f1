"""The hook, which watches an unmodified script from inside.

This folder goes on the job's `PYTHONPATH`, so its modules have names that no script uses. They run in the
job's own Python, which may be 3.7. They use the standard library alone. Every Python process of a job pays
for their imports, so they leave slow modules such as `typing`, `re` and `weakref` unloaded at start-up.

`sitecustomize.py` starts the hook, `_tensorshare_patches.py` lists all that it changes, and
`_tensorshare_hook.py` counts the steps.
"""

import sys
from importlib import import_module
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
    """Return the copy of `_tensorshare_hook` that counts this process's steps.

    Python has loaded none at start-up outside a job, or under `python -I`, which ignores PYTHONPATH.
    """
    return sys.modules.get("_tensorshare._tensorshare_hook") or import_module("._tensorshare_hook", __name__)
