"""Keeps a script that is only being profiled away from its checkpoints.

`torch.save` to a path is skipped. Anything else that would touch a checkpoint ends the dry run just
before. Until the first step, new files are let through: they are caches, not checkpoints.
All that is made is remarked on, since the real run may trip over it.
"""

from __future__ import annotations

import os
import re
import sys

from . import _tensorshare_remarks as remarks
from ._tensorshare_files import FOLDER_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ENDED = "tensorshare: the dry run ends here, before it touches the checkpoint"
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|keras)(\.\w+)?$|(^|/)checkpoint[-_]\d+/?$")
_CHANGES = ("os.mkdir", "os.remove", "os.rename", "os.truncate", "shutil.rmtree", "shutil.move")
_MOST_MADE = 16


class Shield:
    """Protects checkpoints from the script during a dry run.

    Args:
        stepping: A function that tells whether the script has taken its first step.
        leave: A function that ends the dry run.
    """

    def __init__(self, stepping: Callable[[], bool], leave: Callable[[], None]) -> None:
        self._stepping, self._leave = stepping, leave
        self._unsaved: set[str] = set()
        self._made: list[str] = []

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """End the dry run if an event would change a checkpoint, or use a file whose save was skipped."""
        if event != "open" and event not in _CHANGES:
            return
        writes = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        for path in filter(None, map(_path, arguments[: 1 if event == "open" else 2])):
            if path in self._unsaved or (writes and _CHECKPOINT.search(path) and self._guards(path)):
                print(_ENDED, path, file=sys.stderr, flush=True)
                self._leave()
        if writes and event in ("open", "os.mkdir", "os.rename"):
            self._note_if_new(_path(arguments[event == "os.rename"]))

    def _note_if_new(self, path: str) -> None:
        """Remark on a path that is about to be made, unless it is inside one that has been."""
        if not path or "__pycache__" in path or path.startswith(os.environ.get(FOLDER_VARIABLE, "/")):
            return
        inside = any((path + os.sep).startswith(made + os.sep) for made in self._made)
        new = not inside and not os.path.lexists(path) and os.path.isdir(os.path.dirname(path))
        if new and len(self._made) < _MOST_MADE:
            self._made.append(path)
            remarks.remark(remarks.MADE, path)

    def skipping_saves(self, save: Callable[..., None]) -> Callable[..., None]:
        """Make `torch.save` skip a path that exists, and any path once the script has taken a step."""

        def save_unless_guarded(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            path = _path(f)
            if path and self._guards(path):
                self._unsaved.add(path)
            else:
                save(obj, f, *args, **kwargs)

        return save_unless_guarded

    def _guards(self, path: str) -> bool:
        return self._stepping() or os.path.exists(path)


def _path(value: Any) -> str:
    return os.path.abspath(os.fsdecode(value)) if isinstance(value, (str, bytes, os.PathLike)) else ""
