"""The sentences in which a report says why a job waits, and what else its user should know of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tensorshare.api.results.entries import Entry
from tensorshare.core.records import ENDED, Status

_LEAST_PAUSE_S = 1.0  # A shorter pause is unlikely to run out a script's own timeout.


def reasons(entries: Sequence[Entry], hold: str) -> Iterator[str]:
    """Yield why each job waits, or "". The scheduler judges only the first of a line of like jobs.

    Args:
        hold: Why the run's devices take no job, if none of them does.
    """
    ahead: dict[str, str] = {}
    for entry in entries:
        if entry.status.state != "queued":
            yield ""
        elif entry.reason:
            ahead.setdefault(entry.workload, f"it is in line behind {entry.name}")
            yield entry.reason
        else:
            yield hold or ahead.get(entry.workload, "it waits its turn for a device")


def of_remarks(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield what the jobs' hooks and keepers have remarked. A remark that many share is given once."""
    names = defaultdict[str, list[str]](list)
    for entry in entries:
        for note in entry.status.notes:
            names[note].append(entry.name)
    for note, (first, *others) in names.items():
        more = f" and {len(others) - 1:,} more" * (len(others) > 1)
        yield f"{first} (like {others[0]}{more}) {note}." if others else f"{first} {note}."


def of_job(entry: Entry) -> Iterator[str]:
    """Yield the notes on one job."""
    name, status = entry.name, entry.status
    yield from (f"{name} {note}." for note in (status.note, status.doubt) if note)
    if status.state == "failed" and not status.stopped and (held_s := _held_s(status)) >= _LEAST_PAUSE_S:
        yield (
            f"{name} had been paused for {held_s:.0f} s. If it failed by a timeout of its own, give it "
            "alone=True, so that no built-in policy pauses it."
        )
    if status.error:
        yield f"{name} {status.error}"
    elif status.state == "done" and status.slowdown is None and not (entry.objective or status.doubt):
        yield f"{name}'s slowdown is unknown: its steps were never timed alone."
    elif status.state in ENDED and (status.slowdown or 0) > entry.max_slowdown:
        yield f"{name} ended at {status.slowdown:.3f}x, over its limit."


def of_energy(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield a note on the energy that the jobs took, if their devices count it."""
    if metered := [entry.status.energy_j for entry in entries if entry.status.energy_j is not None]:
        yield f"The GPUs drew {sum(metered) / 3600:,.2f} Wh while these jobs were on them, by NVML."


def _held_s(status: Status) -> float:
    """Return for how long a job has been paused, whether before its first step or after."""
    return status.paused_s + (status.wait_s or 0.0) - (status.queued_s or status.wait_s or 0.0)
