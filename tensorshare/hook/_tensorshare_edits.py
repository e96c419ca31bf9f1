"""Notices the user's own modules that were edited while the job was queued."""

from __future__ import annotations

import os
import time

from . import _tensorshare_remarks as remarks
from ._tensorshare_files import SOURCES_VARIABLE

_MOST_EDITS = 8

_queued_at, *_checked = os.environ.get(SOURCES_VARIABLE, "").split(os.pathsep)
_began_at = time.time()
_edited: set[str] = set()


def check(path: str) -> None:
    """Remark on a file if it changed between the job's queueing and the start of this process."""
    if _queued_at and len(_edited) < _MOST_EDITS:
        changed_at = os.stat(path).st_ctime
        if float(_queued_at) < changed_at <= _began_at and os.path.realpath(path) not in _checked:
            _edited.add(path)
            remarks.remark(remarks.EDITED, f"{changed_at} {os.path.realpath(path)}")
