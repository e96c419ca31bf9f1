"""The rule for whether a group of jobs fits in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorshare.core.records import Profile

HEADROOM = 0.1  # This share of each job's peak is kept free, since a profile may have missed a higher one.
_KINDS = ("memory", "host memory", "shared memory (/dev/shm)")


class Memory(NamedTuple):
    """An amount of device memory, of host memory and of /dev/shm, each None if it is unknown.

    Where a CPU core is the device, or a GPU uses the host's memory, `host_mib` does not count.
    """

    device_mib: float | None
    host_mib: float | None = None
    shm_mib: float | None = None

    @classmethod
    def needed_by(cls, profile: Profile | None, seen_mib: float | None = None) -> "Memory":
        """Return a job's peak by its profile, or `seen_mib` if it is running and has used more."""
        if profile is None or profile.peak_memory_mib is None:
            return cls(None)
        return cls(max(profile.peak_memory_mib, seen_mib or 0.0), profile.host_memory_mib, profile.shm_mib)

    def plus(self, other: "Memory") -> "Memory":
        """Return this much and another amount together. What is unknown here stays unknown."""
        return Memory(*(a if a is None else a + (b or 0.0) for a, b in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Memory":
        """Return this many times as much of each kind of memory."""
        return Memory(*(mib and factor * mib for mib in self))


class Fit(NamedTuple):
    """The verdict on whether a group fits in memory.

    Attributes:
        fits: Whether the group fits, or None if a figure is missing.
        reason: Why the group does not fit, or which figure is missing.
    """

    fits: bool | None
    reason: str = ""


def check_memory(needs: Sequence[Memory], free: Memory) -> Fit:
    """Tell whether jobs with these peaks fit together, with headroom, in what other programs leave free."""
    for kind, free_mib, *peaks in zip(_KINDS, free, *needs, strict=True):
        if free_mib is not None and (needed_mib := sum(filter(None, peaks)) * (1 + HEADROOM)) > free_mib:
            return Fit(False, f"{kind}: {needed_mib:,.0f} MiB with headroom, {free_mib:,.0f} MiB free")
    if free.device_mib is None:
        return Fit(None, "the device's free memory is unknown")
    if any(need.device_mib is None for need in needs):
        return Fit(None, "a job's peak memory is unknown")
    return Fit(True)
