"""The jobs being prepared, which the panels of a dashboard share."""

from collections.abc import Iterable
from dataclasses import replace

import traitlets

from tensorshare.core.job import Job, as_batch

NO_JOBS = "There are no jobs yet. Add some in the Jobs panel, or pass them as jobs=."


class Batch(traitlets.HasTraits):
    jobs: tuple[Job, ...] = traitlets.Tuple()  # type: ignore[assignment]
    # Pairs of names.
    pin: tuple[tuple[str, str], ...] = traitlets.Tuple()  # type: ignore[assignment]
    forbid: tuple[tuple[str, str], ...] = traitlets.Tuple()  # type: ignore[assignment]
    picked: tuple[str, ...] = traitlets.Tuple()  # type: ignore[assignment]
    learned: int = traitlets.Int()  # type: ignore[assignment]
    profiled = traitlets.Int(-1)  # what `learned` was when every job was last seen to have a profile

    @classmethod
    def of(cls, jobs: "Job | Iterable[Job] | Batch") -> "Batch":
        return jobs if isinstance(jobs, Batch) else cls(jobs=tuple(as_batch(jobs)))

    def named(self, name: str) -> Job:
        return next(job for job in self.jobs if job.name == name)

    def change(self, name: str, new: Job | None) -> None:
        """Replace a job, or remove it. Its pins and bans follow."""
        jobs = as_batch(filter(None, (new if job.name == name else job for job in self.jobs)))

        def renamed(pairs: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
            now = new.name if new else name
            kept = (pair for pair in pairs if new or name not in pair)
            return tuple((now if a == name else a, now if b == name else b) for a, b in kept)

        with self.hold_trait_notifications():
            self.jobs, self.pin, self.forbid = tuple(jobs), renamed(self.pin), renamed(self.forbid)
            self.picked = () if name in self.picked else self.picked

    def clear(self) -> None:
        with self.hold_trait_notifications():
            self.jobs = self.pin = self.forbid = self.picked = ()

    def set_limits(self, limit: float) -> None:
        self.jobs = tuple(replace(job, max_slowdown=limit) for job in self.jobs)

    def note_measurements(self) -> None:
        self.learned += 1
