"""What the commands print, and how they exit."""

import json
import math
import re
import sys
from argparse import Namespace
from typing import Any

from tensorshare.api.results.report import Report
from tensorshare.core.progress import Progress
from tensorshare.core.records import UNFINISHED
from tensorshare.core.table import Table

OK, FAILED, BAD_INPUT, OVER_LIMIT, NOT_ENDED, INTERRUPTED = 0, 1, 2, 3, 4, 130


def rows(table: Table) -> list[dict[str, Any]]:
    """JSON has no NaN and no infinity, so an unknown figure and "no limit" are both null."""
    header, cells = table.cells()
    return [
        dict(zip(header, [None if v != v or v == math.inf else v for v in row], strict=True)) for row in cells
    ]


def described(table: Table, key: str, **more: object) -> dict[str, Any]:
    return {**more, "heading": table.heading, key: rows(table), "notes": list(table.notes)}


def emit(args: Namespace, data: object, text: object) -> None:
    plain = printable(text).replace("rows are in .to_frame()", "rows are in --json")
    print(json.dumps(data) if args.json else plain)


def printable(text: object) -> str:
    """A job's name or log must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", re.sub(r"\x1b\[[\d;]*m", "", str(text)))


def progress(args: Namespace) -> Progress:
    return not args.json and sys.stderr.isatty()


def verdict(report: Report) -> int:
    jobs = rows(report)
    if any(job["state"] in UNFINISHED for job in jobs):
        return FAILED
    if any(job["state"] != "done" for job in jobs):
        return NOT_ENDED
    return (
        OVER_LIMIT if any((job["slowdown"] or 0) > (job["max_slowdown"] or math.inf) for job in jobs) else OK
    )
