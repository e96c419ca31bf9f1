"""The jobs being prepared, which the panels of a dashboard share."""

import threading
from collections.abc import Iterable, Sequence

import traitlets

from tensorshare.api.commands import unused
from tensorshare.api.run import Run
from tensorshare.api.tuning.searching import NewSearch
from tensorshare.core.job import MAX_SLOWDOWN, Job, as_batch, changed

NO_JOBS = "There are no jobs yet. Type a command under Jobs."


class Batch(traitlets.HasTraits):
    """The jobs being prepared and the rules for pairing them. Panels observe its traits to stay in step.

    Attributes:
        listed: The jobs in the list, which can be edited one by one.
        typed: The jobs that the form above the list describes. If it describes a `search`, they stand for
            its trials. If it cannot be read, `mistake` says why.
        jobs: The listed and the typed jobs together, which Run starts.
        limit: The slowdown limit for typed jobs.
        name: The name for the run, or "".
        run: The run that has the jobs since Run was last pressed.
        pin: The pairs of jobs, by name, that must start together.
        forbid: The pairs of jobs, by name, that must never share a device.
        picked: The job and the partner of the heatmap cell that was last clicked, or an empty tuple.
        learned: A counter that rises whenever a panel may have measured something new.
        profiled: The value that `learned` had when every job was last seen to have a profile.
    """

    jobs: tuple[Job, ...] = traitlets.Tuple()  # type: ignore[assignment]
    listed: tuple[Job, ...] = traitlets.Tuple()  # type: ignore[assignment]
    typed: tuple[Job, ...] = traitlets.Tuple()  # type: ignore[assignment]
    search: NewSearch | None = None
    mistake = ""
    limit = traitlets.Float(MAX_SLOWDOWN)
    name = traitlets.Unicode()
    run = traitlets.Instance(Run, allow_none=True)
    pin: tuple[tuple[str, str], ...] = traitlets.Tuple()  # type: ignore[assignment]
    forbid: tuple[tuple[str, str], ...] = traitlets.Tuple()  # type: ignore[assignment]
    picked: tuple[str, ...] = traitlets.Tuple()  # type: ignore[assignment]
    learned: int = traitlets.Int()  # type: ignore[assignment]
    profiled = traitlets.Int(-1)

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__()
        self.starting = threading.Lock()
        self.observe(self._join, ["listed", "typed"])
        self.listed = tuple(jobs)

    def _join(self, _: object) -> None:
        jobs = self.with_added(self.typed)
        names = {job.name for job in jobs}
        self.picked = self.picked if names.issuperset(self.picked) else ()
        self.pin, self.forbid = (tuple(filter(names.issuperset, pairs)) for pairs in (self.pin, self.forbid))
        self.jobs = jobs

    def with_added(self, jobs: Sequence[Job]) -> tuple[Job, ...]:
        """Return the listed jobs followed by these, which get other names if theirs are taken."""
        if not (taken := {job.name for job in self.listed}):
            return tuple(jobs)
        names = {job.name: unused(job.name, taken) for job in jobs}
        return self.listed + tuple(
            changed(job, name=names[job.name], after=tuple(names.get(name, name) for name in job.after))
            for job in jobs
        )

    @classmethod
    def of(cls, jobs: "Job | Iterable[Job] | Batch") -> "Batch":
        """Return a new batch of these jobs, or the argument itself if it is a batch already."""
        return jobs if isinstance(jobs, Batch) else cls(as_batch(jobs))

    def named(self, name: str) -> Job:
        """Return the job of that name, which must be in the batch."""
        return next(job for job in self.jobs if job.name == name)

    def change(self, name: str, new: Job | None) -> None:
        """Replace a listed job, or remove it if `new` is None. All that names it is updated to match."""
        instead = (new.name,) if new else self.named(name).after

        def updated(job: Job) -> Job | None:
            if name in job.after:
                return changed(job, after=(*(other for other in job.after if other != name), *instead))
            return new if job.name == name else job

        jobs = as_batch(filter(None, map(updated, self.listed)))

        def renamed(pairs: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
            now = new.name if new else name
            kept = (pair for pair in pairs if new or name not in pair)
            return tuple((now if a == name else a, now if b == name else b) for a, b in kept)

        with self.hold_trait_notifications():
            self.listed, self.pin, self.forbid = tuple(jobs), renamed(self.pin), renamed(self.forbid)

    def set_limits(self, limit: float) -> None:
        """Give every job this slowdown limit."""
        self.listed = tuple(changed(job, max_slowdown=limit) for job in self.listed)
        self.limit = limit

    def note_measurements(self) -> None:
        """Tell the observing panels that the lab may have new measurements, so that they refresh."""
        self.learned += 1
