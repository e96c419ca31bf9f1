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
    """An import finder that asks those after it, and asks again if the module goes missing meanwhile."""

    def __init__(self, package: str) -> None:
        self._package, self._left_s = package, _PATIENCE_S

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module of tensorshare, once it is there."""
        first, *rest = name.split(".")
        if first != "tensorshare":
            return None
        module, later = os.path.join(self._package, *rest), sys.meta_path[sys.meta_path.index(self) + 1 :]
        self._waited_for(module)
        while True:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
            if not self._waited_for(module):
                break
        if spec and (get_code := getattr(spec.loader, "get_code", None)):
            vars(spec.loader)["get_code"] = lambda name: self._read(get_code, name, module)
        return spec

    def _read(self, get_code: Any, name: str, module: str) -> Any:
        """Return the code of a module, which may have gone missing since it was found."""
        while True:
            try:
                return get_code(name)
            except OSError:
                if not self._waited_for(module):
                    raise

    def _waited_for(self, module: str) -> bool:
        """Wait while a module is missing and may be on its way. Tell whether there was any wait."""
        left_s = self._left_s
        while self._left_s > 0 and self._is_awaited(module):
            time.sleep(0.1)
            self._left_s -= 0.1
            sys.modules["importlib"].invalidate_caches()
        return self._left_s != left_s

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
