"""What the engine keeps of a job's samples, apart from its steps."""

from dataclasses import dataclass

from tensorshare.core.device import JobSample
from tensorshare.core.records import Edit

MOST_NOTES = 8


@dataclass
class Readings:
    """What a job's devices have reported of it so far.

    Attributes:
        memory_mib: The most memory that the job has been seen to use.
        busy_share: Its busy share when that was last read while it ran.
        stolen_s: The time that a hypervisor has taken from it since the first step of this segment.
        notes: The latest things that its user should know of how it ran.
        edits: The files that it ran in a later version than it was queued with, under version 0.2.0.
    """

    memory_mib: float | None = None
    busy_share: float | None = None
    energy_j: float | None = None
    stolen_s: float = 0.0
    notes: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()

    def add(self, sample: JobSample) -> None:
        """Take in the job's latest sample."""
        if sample.notes:
            self.notes = tuple(dict.fromkeys((*self.notes, *sample.notes)))[-MOST_NOTES:]
        if sample.energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + sample.energy_j
        for usage in sample.usages or (sample.usage,):
            if usage and usage.memory_mib is not None:
                self.memory_mib = max(self.memory_mib or 0.0, usage.memory_mib)
        if usage := sample.usage:
            if usage.busy_share is not None and not sample.standing_still:
                self.busy_share = usage.busy_share
            if sample.first_step_at is not None and usage.since >= sample.first_step_at:
                self.stolen_s += usage.stolen_s
