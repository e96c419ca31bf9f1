"""Keeps jobs that name their output by the second from choosing the same name.

Started by hand, they would be seconds apart. So the first time that a script formats the present time as a
name, its job claims that second. If another job has it, the script waits for a free one, and gets that.
"""

from __future__ import annotations

import os
import time

from . import _tensorshare_remarks as remarks
from ._tensorshare_files import this_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SECONDS = "seconds"  # This folder of the lab has a link for each claim, which names the job.
_FURTHEST_S = 300  # No claim lies further ahead than this, and those that are this old are deleted.
_MOST_FORMATS = 8

_localtime, _gmtime, _time = time.localtime, time.gmtime, time.time


def claim(folder: str, kind: str, second: int, span: int = 1) -> int:
    """Claim the first `span` seconds from this one that no other job has for this kind, and return the first.

    All of a job's processes get the same answer. If nothing can be claimed, the answer is `second`.
    """
    jobs, job = os.path.split(folder)
    claims = os.path.join(os.path.dirname(jobs), SECONDS)

    def is_ours(at: int) -> bool:
        link = os.path.join(claims, f"{at}-{kind}")
        try:
            os.symlink(job, link)
        except FileExistsError:
            return os.readlink(link) == job
        return True

    try:
        if not os.path.isdir(claims):
            os.mkdir(claims, 0o700)
    except OSError:  # Another job has just made it, or the next step fails too.
        pass
    try:
        free = (at for at in range(second, second + _FURTHEST_S) if all(map(is_ours, range(at, at + span))))
        second = next(free, second)
        for name in os.listdir(claims):
            if int(name.partition("-")[0]) < _time() - _FURTHEST_S:
                os.unlink(os.path.join(claims, name))
    except (OSError, ValueError):
        pass
    return second


class Stamper:
    """Stands in for `time.strftime`, which `datetime` calls too."""

    def __init__(self, strftime: Callable[..., str]) -> None:
        self._strftime, self._folder = strftime, this_job().path
        self._formats: set[str] = set()
        # By a time that was asked for, this has the later one that is given in its place.
        self._moved: dict[tuple[int, ...], time.struct_time] = {}

    def __call__(self, pattern: Any, *moment: Any) -> str:
        text = self._strftime(pattern, *moment)
        later = self._later(pattern, *moment) if _is_name(pattern) else None
        return self._strftime(pattern, later) if later else text

    def __reduce__(self) -> str:
        return "strftime"

    @remarks.harmless
    def _later(self, pattern: str, moment: Any = None) -> time.struct_time | None:
        asked, now = tuple(moment or _localtime())[:6], int(_time())
        if asked in self._moved or pattern in self._formats or len(self._formats) >= _MOST_FORMATS:
            return self._moved.get(asked)
        clocks: tuple[Callable[[int], time.struct_time], ...] = (_localtime, _gmtime)
        for second, clock in ((at, clock) for at in (now, now - 1, now - 2) for clock in clocks):
            if clock(second)[:6] == asked:
                self._formats.add(pattern)
                given = claim(self._folder, pattern.encode(errors="replace").hex()[-200:], second)
                if given > second:
                    time.sleep(max(0.0, given - _time()))
                    self._moved[asked] = clock(given)
                break
        return self._moved.get(asked)


def _is_name(pattern: str) -> bool:
    """Tell whether a format gives seconds and could name a file, unlike those of logs and of protocols."""
    if not ("%S" in pattern or "%s" in pattern or "%T" in pattern) or pattern.endswith("Z"):
        return False
    if sum(map(str.isdigit, pattern)) >= 6:  # `datetime` has filled in microseconds.
        return False
    return not (":" in pattern or "%T" in pattern) or (
        " " not in pattern and "%d" in pattern.replace("F", "d")
    )
