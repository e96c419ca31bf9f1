"""What the commands print, and how they exit."""

import math
import re
import sys
from argparse import Namespace
from typing import Any, NamedTuple

from tensorshare.api.results.report import Report
from tensorshare.core.progress import Progress
from tensorshare.core.records import ENDED_EARLY
from tensorshare.core.table import Table

OK, FAILED, BAD_INPUT, OVER_LIMIT, NOT_ENDED, INTERRUPTED = 0, 1, 2, 3, 4, 130
_INFINITE = (math.inf, -math.inf)


class Answer(NamedTuple):
    """What a command has to say: `data` under `--json` and otherwise `text`, and its exit code."""

    data: object
    text: object
    code: int = OK


def rows(table: Table) -> list[dict[str, Any]]:
    """Return a table's rows as dicts that are fit for JSON.

    JSON has no NaN and no infinity, so an unknown figure and "no limit" both become None.
    """
    header, cells = table.cells()
    return [
        dict(zip(header, [None if v != v or v in _INFINITE else v for v in row], strict=True))
        for row in cells
    ]


def described(table: Table, key: str, **more: object) -> dict[str, Any]:
    """Return a table as a JSON object, with its heading, its notes, and its rows under `key`."""
    return {**more, "heading": table.heading, key: rows(table), "notes": list(table.notes)}


def shown(table: Table, key: str, **more: object) -> Answer:
    """Return the answer of a command that shows one table."""
    return Answer(described(table, key, **more), table)


def printable(text: object) -> str:
    """Drop colour codes and mask control characters, so that a name or a log cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", re.sub(r"\x1b\[[\d;]*m", "", str(text)))


def progress(args: Namespace) -> Progress:
    """Tell whether to show a progress bar, which needs a terminal and no `--json`."""
    return not args.json and sys.stderr.isatty()


def verdict(report: Report) -> int:
    """Return the exit code for a run. A job that ended unfinished outranks one that has yet to end.

    OVER_LIMIT is returned only if every job is done.
    """
    jobs = rows(report)
    if any(job["state"] in ENDED_EARLY for job in jobs):
        return FAILED
    if any(job["state"] != "done" for job in jobs):
        return NOT_ENDED
    is_over = any((job["slowdown"] or 0) > (job["max_slowdown"] or math.inf) for job in jobs)
    return OVER_LIMIT if is_over else OK
