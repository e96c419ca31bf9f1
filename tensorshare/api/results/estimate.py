"""The table that `Lab.estimate` returns."""

from collections.abc import Mapping, Sequence

from tensorshare.core.job import Job
from tensorshare.core.lengths import Pace
from tensorshare.core.table import Table, roughly

_COLUMNS = {"name": "str", "command": "str", "steps": "Int64", "alone_s": "float64"}


class TimeEstimate(Table):
    """A table with each job's command and its time alone, under a heading that says how long all will take.

    Attributes:
        shared_s, in_turn_s: The seconds until the jobs of known length have ended, if they share and if each
            has a device to itself. Both are None if no length is known.

    Example:
        >>> lab.estimate(jobs).shared_s
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        paces: Mapping[str, Pace],
        times: Sequence[float],
        kind: str,
        notes: Sequence[str],
    ) -> None:
        self.shared_s: float | None = times[0] if times else None
        self.in_turn_s: float | None = times[1] if times else None
        rows = [
            {"name": job.name, "command": job.line, "steps": job.steps, "alone_s": alone_s(job, paces)}
            for job in jobs
        ]
        heading = f"{len(jobs):,} job{'s' * (len(jobs) != 1)}"
        if times:
            heading += (
                f": about {roughly(times[0])} shared, and {roughly(times[1])} in turn, simulated for {kind}"
            )
        if unknown := [row["name"] for row in rows if row["alone_s"] is None]:
            which = str(unknown[0]) + f" and {len(unknown) - 1:,} more" * (len(unknown) > 1)
            notes = [
                f"The time of {which} is unknown, and is left out. That takes steps, and a total such as a "
                "progress bar's, an earlier run, or steps= (--steps).",
                *notes,
            ]
        super().__init__(heading, _COLUMNS, rows, ["command", "steps", "alone_s"], notes)


def alone_s(job: Job, paces: Mapping[str, Pace]) -> float | None:
    """Return how long a job takes alone, or None if that is unknown."""
    pace = paces.get(job.profile_key)
    return pace.startup_s + job.steps * pace.step_s + (pace.tail_s or 0.0) if pace and job.steps else None
