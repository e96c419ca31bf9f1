"""The tables that `Lab.history` and `Lab.clean` return."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from tensorshare.api.results.entries import stays_of
from tensorshare.core.records import Status
from tensorshare.core.table import Table
from tensorshare.hook._tensorshare_files import OUT_MARK
from tensorshare.runtime.finisher import outcome, summary
from tensorshare.runtime.store import RunRow
from tensorshare.runtime.store.past import Attempt, EndedRun

_HISTORY_COLUMNS = {
    "run": "int64",
    "name": "str",
    "date": "datetime64[ns]",
    "outcome": "str",
    "jobs": "str",
    "gpu_hours": "float64",
    "gpu_hours_saved": "float64",
    "command": "str",
    "commands": "object",
    "policy": "str",
}
_CLEANUP_COLUMNS = {"run": "int64", "ended": "datetime64[ns]", "job_folders": "int64", "size_mib": "float64"}
_COMMAND_WIDTH = 60


class PastRuns(Table):
    """A table with a row for each run of a lab, the latest first.

    `gpu_hours` is the time for which the run held devices. While a device is shared, each job has an even
    part of it. `gpu_hours_saved` is the time that its jobs would have held them alone, by their measured
    slowdowns, less that. It is negative where sharing did not pay.

    Example:
        >>> lab.history().to_frame()[["run", "date", "outcome", "gpu_hours_saved"]]
    """

    def __init__(self, runs: Sequence[RunRow], attempts: Sequence[Attempt]) -> None:
        by_run: dict[int, list[tuple[Attempt, float]]] = defaultdict(list)
        for attempt, held_s in zip(attempts, _held_s(attempts), strict=True):
            by_run[attempt.run].append((attempt, held_s))
        rows = [_row(run, by_run[run.id]) for run in reversed(runs)]
        kinds = " and ".join(dict.fromkeys(device.kind for run in runs for device in run.devices))
        saved = sum(row["gpu_hours_saved"] or 0.0 for row in rows)
        heading = f"{_counted(len(rows), 'run')}. Sharing saved {saved:,.2f} GPU-hours, measured on {kinds}"
        untimed = sum(_alone_s(attempt.status, 0.0) is None for run in runs for attempt, _ in by_run[run.id])
        notes = [f"No saving is counted for {_counted(untimed, 'job')} whose slowdown is unknown."]
        shown = [
            name for name in list(_HISTORY_COLUMNS)[:8] if name != "name" or any(run.name for run in runs)
        ]
        super().__init__(heading if rows else "No runs", _HISTORY_COLUMNS, rows, shown, notes[:untimed])


def _row(run: RunRow, attempts: Sequence[tuple[Attempt, float]]) -> dict[str, Any]:
    latest = [attempt for attempt, _ in attempts if not attempt.retried]
    states = Counter(attempt.status.state for attempt in latest)
    commands = list(dict.fromkeys(each.command.replace(OUT_MARK, "{out}") for each in latest))
    alone = [(_alone_s(attempt.status, held_s), held_s) for attempt, held_s in attempts]
    saved = [alone_s - held_s for alone_s, held_s in alone if alone_s is not None]
    unknown = len(saved) < len(alone) and not any(saved)
    return {
        "run": run.id,
        "name": run.name,
        "date": _date(run.submitted_at),
        "outcome": outcome(states),
        "jobs": summary(states),
        "gpu_hours": sum(held_s for _, held_s in attempts) / 3600,
        "gpu_hours_saved": None if unknown else sum(saved) / 3600,
        "command": _abridged(commands),
        "commands": commands,
        "policy": run.policy,
    }


def _abridged(commands: Sequence[str]) -> str:
    """Return the first command on one short line, with the number of the others."""
    line = " ".join(commands[0].split()) if commands else ""
    if len(line) > _COMMAND_WIDTH:
        line = f"{line[: _COMMAND_WIDTH // 3]}...{line[-2 * _COMMAND_WIDTH // 3 :]}"
    return line + (f" (and {len(commands) - 1:,} more)" if len(commands) > 1 else "")


def _alone_s(status: Status, held_s: float) -> float | None:
    """Return the device time that an attempt would have taken alone, or None if that is unknown.

    Its start-up is taken to have been slowed as its steps were.
    """
    if not status.partners:
        return held_s
    return (status.run_s or 0.0) / status.slowdown * len(status.addresses) if status.slowdown else None


def _held_s(attempts: Sequence[Attempt]) -> list[float]:
    """Return each attempt's seconds of device time, with every moment split evenly among a device's jobs."""
    changes: dict[str, list[tuple[float, int, int]]] = defaultdict(list)
    for index, attempt in enumerate(attempts):
        at = attempt.submitted_at
        for address, start_s, end_s in stays_of(attempt.status):
            if end_s > start_s:
                changes[address] += [(at + start_s, 1, index), (at + end_s, -1, index)]
    held_s = [0.0] * len(attempts)
    for moments in changes.values():
        # `share_s` is what a job would have been charged by now, had it been on the device all along.
        jobs, share_s, last = 0, 0.0, 0.0
        for at, change, index in sorted(moments):
            share_s += (at - last) / jobs if jobs else 0.0
            held_s[index] -= change * share_s
            jobs, last = jobs + change, at
    return held_s


class Cleanup(Table):
    """A table with a row for each run that `Lab.clean` has deleted, or would delete.

    Attributes:
        deleted: True if the runs have been deleted.
        size_mib: The size of their files, with those of old dry runs, which have no row.

    Example:
        >>> lab.clean(older_than_days=30).size_mib
    """

    def __init__(
        self,
        runs: Sequence[EndedRun],
        sizes: Mapping[int, int],
        days: float,
        deleted: bool,
        notes: Sequence[str],
    ) -> None:
        self.deleted, self.size_mib = deleted, sum(sizes[run.id] for run in runs) / 2**20
        rows = [
            {
                "run": r.id,
                "ended": _date(r.ended_at),
                "job_folders": len(r.jobs),
                "size_mib": sizes[r.id] / 2**20,
            }
            for r in runs
            if not r.is_dry
        ]
        age, dry = f"ended over {_counted(days, 'day')} ago", len(runs) - len(rows)
        what = _counted(len(rows), "run") + (f" and {_counted(dry, 'dry run')}" if dry else "")
        heading = f"{'Deleted' if deleted else 'Would delete'} {what} that {age}: {self.size_mib:,.1f} MiB"
        said = [
            "That includes their jobs' output folders (TENSORSHARE_OUT), results, logs and checkpoints.",
            "What the lab has learned is kept, and so is everything outside its folder.",
            *["Nothing has been deleted. To go ahead, give delete=True or --delete."] * (not deleted),
        ]
        heading = heading if runs else f"Nothing to delete: no run {age}"
        super().__init__(heading, _CLEANUP_COLUMNS, rows, notes=[*said * bool(runs), *notes])


def _date(at: float) -> datetime:
    return datetime.fromtimestamp(int(at))


def _counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"
