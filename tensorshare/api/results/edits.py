"""Says which jobs ran which version of a file that was edited while they were queued."""

import time
from collections import defaultdict
from collections.abc import Sequence

from tensorshare.runtime.store import JobRow

MOST_NAMED = 10


def label(path: str, at: float) -> str:
    """Name a version of a file by the local time at which it was saved."""
    return f"{path} of {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))}"


def notes(rows: Sequence[JobRow]) -> list[str]:
    """Return a note for each file of which some job ran a later version than it was queued with."""
    versions: dict[str, dict[float, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for path, at in row.status.edits:
            versions[path][at].append(row.name)
    found = []
    for path, jobs in versions.items():
        first = min(jobs)
        started = (row for row in rows if row.status.queued_s is not None)
        before = [row.name for row in started if row.submitted_at + (row.status.queued_s or 0.0) < first]
        before = [name for name in before if name not in jobs[first]]
        parts = [f"{_listed(before)} started before that"] * bool(before)
        parts += [f"{_listed(jobs[at])} ran the {label('version', at)}" for at in sorted(jobs)]
        found.append(f"{path} was edited while jobs were queued: {'; '.join(parts)}.")
    return found


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + f" and {more:,} more" * (more > 0)
