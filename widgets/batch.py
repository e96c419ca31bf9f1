"""The jobs being prepared, which the panels of a dashboard share."""

from collections.abc import Iterable
from dataclasses import replace

import traitlets

from tensorshare.core.job import Job, as_batch

NO_JOBS = "There are no jobs yet. Add some in the Jobs panel, or pass them as jobs=."


class Batch(traitlets.HasTraits):
    """The jobs being prepared and the rules for pairing them. Panels observe its traits to stay in step.

    Attributes:
        pin: The pairs of jobs, by name, that must start together.
        forbid: The pairs of jobs, by name, that must never share a device.
        picked: The job and the partner of the heatmap cell that was last clicked, or an empty tuple.
        learned: A counter that rises whenever a panel may have measured something new.
        profiled: The value that `learned` had when every job was last seen to have a profile.
    """

    jobs: tuple[Job, ...] = traitlets.Tuple()  # type: ignore[assignment]
    pin: tuple[tuple[str, str], ...] = traitlets.Tuple()  # type: ignore[assignment]
    forbid: tuple[tuple[str, str], ...] = traitlets.Tuple()  # type: ignore[assignment]
    picked: tuple[str, ...] = traitlets.Tuple()  # type: ignore[assignment]
    learned: int = traitlets.Int()  # type: ignore[assignment]
    profiled = traitlets.Int(-1)

    @classmethod
    def of(cls, jobs: "Job | Iterable[Job] | Batch") -> "Batch":
        """Return a new batch of these jobs, or the argument itself if it is a batch already."""
        return jobs if isinstance(jobs, Batch) else cls(jobs=tuple(as_batch(jobs)))

    def named(self, name: str) -> Job:
        """Return the job of that name, which must be in the batch."""
        return next(job for job in self.jobs if job.name == name)

    def change(self, name: str, new: Job | None) -> None:
        """Replace the named job, or remove it if `new` is None. All that names it is updated to match."""
        instead = (new.name,) if new else self.named(name).after

        def changed(job: Job) -> Job | None:
            if name in job.after:
                return replace(job, after=(*(other for other in job.after if other != name), *instead))
            return new if job.name == name else job

        jobs = as_batch(filter(None, map(changed, self.jobs)))

        def renamed(pairs: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
            now = new.name if new else name
            kept = (pair for pair in pairs if new or name not in pair)
            return tuple((now if a == name else a, now if b == name else b) for a, b in kept)

        with self.hold_trait_notifications():
            self.jobs, self.pin, self.forbid = tuple(jobs), renamed(self.pin), renamed(self.forbid)
            self.picked = () if name in self.picked else self.picked

    def clear(self) -> None:
        """Remove every job, along with the pins, the bans and the picked pair."""
        with self.hold_trait_notifications():
            self.jobs = self.pin = self.forbid = self.picked = ()

    def set_limits(self, limit: float) -> None:
        """Give every job this slowdown limit."""
        self.jobs = tuple(replace(job, max_slowdown=limit) for job in self.jobs)

    def note_measurements(self) -> None:
        """Tell the observing panels that the lab may have new measurements, so that they refresh."""
        self.learned += 1
