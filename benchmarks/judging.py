"""Judges a job's slowdown from its own log, never from the scheduler's accounts."""

import json
import math
from typing import Any

from tensorshare.api.run import Run


def accounts_of(run: Run, name: str) -> list[dict[str, Any]]:
    """Return the account that each of a job's processes has logged, with its time put back left out.

    That time is left out of `wall_s` only as far as the job itself logged a stall in its first 10 s of work.
    """
    events, began = run.events().query("name == @name"), run._store.run(run.id).submitted_at
    since, until = (list(began + events.time_s[events.event == kind]) for kind in ("put back", "went on"))
    spans = list(zip(since, [*until, math.inf], strict=False))
    found = [json.loads(line) for line in run.logs(name).splitlines() if line.startswith("{")]
    for account in found:
        overlaps = (min(end, b) - max(start, a) for start, end in account["stalls"] for a, b in spans)
        account["put_back_s"] = sum(seconds for seconds in overlaps if seconds > 0)
        account["wall_s"] -= account["put_back_s"]
    return found
