"""The table that `Lab.drain` returns."""

from collections.abc import Sequence

from tensorshare.core.table import Table
from tensorshare.runtime.store import JobRow

_COLUMNS = {"run": "Int64", "name": "str", "leaves": "str", "remaining_s": "float64"}


class Drain(Table):
    """A table with a row for each of the lab's jobs that is still on a drained device.

    `remaining_s` is the work that a job has left, in seconds alone. A dry run's job has no `run`.

    Attributes:
        free: True if none of the lab's jobs is on the device.

    Example:
        >>> lab.drain("cuda:1").free
    """

    def __init__(self, device: str, jobs: Sequence[JobRow], suspend: bool, stall: str) -> None:
        self.free = not jobs
        rows = [
            {
                "run": job.run if job.run > 0 else None,
                "name": job.name,
                "leaves": "once it has saved" if suspend and job.status.suspends_by else "when it ends",
                "remaining_s": job.status.remaining_s,
            }
            for job in jobs
        ]
        state = "free" if self.free else "will be free once these jobs have left"
        notes = [stall] if stall else []
        notes.append(
            f"No job of this lab starts there until lab.undrain() or `tensorshare undrain {device}`."
        )
        super().__init__(f"{device} is drained, and {state}", _COLUMNS, rows, notes=notes)

    def __repr__(self) -> str:
        return "\n".join([f"{self.heading}.", *self.notes]) if self.free else super().__repr__()
