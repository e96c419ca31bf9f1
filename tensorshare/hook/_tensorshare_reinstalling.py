"""Has a job's import of tensorshare wait while the package is being replaced, as by `pip install -U`.

The hook itself is not affected, since jobs load a copy of it. See runtime/keeper/hook_copy.py.
"""

from __future__ import annotations

import os
import sys
import time

from ._tensorshare_files import PACKAGE_LINK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATIENCE_S = 60.0
_QUIET_S = 3.0  # A folder that has not changed for so long is not about to get the missing module.


class _Waiter:
    """An import finder that finds nothing. It only holds up the finders after it."""

    def __init__(self, package: str) -> None:
        self._package, self._left_s = package, _PATIENCE_S

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Wait while a module of tensorshare is missing, and may be on its way."""
        first, *rest = name.split(".")
        module = os.path.join(self._package, *rest)
        while first == "tensorshare" and self._left_s > 0 and self._is_awaited(module):
            time.sleep(0.1)
            self._left_s -= 0.1
            sys.modules["importlib"].invalidate_caches()

    def _is_awaited(self, module: str) -> bool:
        # An installer makes a file before it fills it, and no module of the package is empty.
        if _size_of(f"{module}.py") or _size_of(f"{module}/__init__.py"):
            return False
        try:
            if not _size_of(f"{self._package}/__init__.py"):
                return True
            return 0 <= time.time() - os.stat(os.path.dirname(module)).st_ctime < _QUIET_S
        except OSError:
            return True


def install() -> None:
    """Make imports wait, if the hook's copy says where the package is."""
    link = os.path.join(os.path.dirname(__file__), PACKAGE_LINK)
    if os.path.islink(link):
        sys.meta_path.insert(0, _Waiter(os.readlink(link)))


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
