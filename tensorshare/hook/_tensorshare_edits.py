"""Notices the user's own modules that were edited while the job was queued. Standard library only."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    from . import _tensorshare_remarks as remarks
else:
    import _tensorshare_remarks as remarks

# This holds when the job was queued, and then the files that its keeper has checked already.
SOURCES_VARIABLE = "TENSORSHARE_SOURCES"
_MOST_EDITS = 8

_began_at = time.time()


def is_library(path: str) -> bool:
    """Tell whether a file belongs to an installed package or to Python."""
    return "-packages" in path or path.startswith(os.path.dirname(os.__file__) + os.sep)


def own_modules() -> list[str]:
    """Return the files of the user's own modules that have been imported."""
    paths = []
    for name, module in sys.modules.copy().items():
        try:  # Asking a lazy module for an attribute would load it.
            path = object.__getattribute__(module, "__dict__")["__file__"]
            if not (is_library(path) or "tensorshare" in name.partition(".")[0]):
                paths.append(path)
        except (AttributeError, KeyError, TypeError):
            continue
    return paths


@remarks.harmless
def check() -> None:
    """Remark on each imported module whose file changed between the job's queueing and this process."""
    queued_at, *checked = os.environ.get(SOURCES_VARIABLE, "").split(os.pathsep)
    if not queued_at:
        return
    edits = set()
    for path in own_modules():
        try:
            changed_at = os.stat(path).st_ctime
        except OSError:
            continue
        if float(queued_at) < changed_at <= _began_at and os.path.realpath(path) not in checked:
            edits.add(f"{changed_at} {os.path.realpath(path)}")
    for edit in sorted(edits)[:_MOST_EDITS]:
        remarks.remark(remarks.EDITED, edit)
