"""Merges the samples of a multi-worker job's devices, and pauses all of its ranks at the same step."""

from collections.abc import Mapping, Sequence

from tensorshare.core.device import Exit, JobSample

PATIENCE_S = 1.0  # Ranks count as stuck after this long without change, or after two steps if that is longer.


class Ranks:
    """What must be remembered between the polls of a job whose ranks are on several devices."""

    def __init__(self) -> None:
        # One machine's processes may end before another's, so this has the last sample from each such device.
        self._ended: dict[str, JobSample] = {}
        self._seen: object = None  # This is how far the ranks of a paused job have been since `_since`.
        self._since = 0.0

    def has_ended(self, address: str) -> bool:
        """Tell whether the job's processes on this device have ended."""
        return address in self._ended

    @property
    def failure(self) -> Exit | None:
        """The failure that caused any others: that of a lost machine, or else the first to be seen."""
        ends = (part.exit for part in self._ended.values() if part.exit)
        failed = [end for end in ends if end.code != 0 and not end.suspended]
        # A rank fails as soon as its peer's machine is gone, and that is noticed later.
        return next((end for end in failed if end.lost), failed[0] if failed else None)

    def merged(self, addresses: Sequence[str], fresh: Mapping[str, JobSample]) -> JobSample:
        """Return one sample for the whole job, which has an exit only once all of its parts have ended."""
        parts = [fresh.get(address) or self._ended.get(address) for address in addresses]
        for address, part in fresh.items():
            if part.exit:
                self._ended[address] = part._replace(usage=None, step_ends=(), energy_j=None, ranks=())
        known = [part for part in parts if part is not None]
        if len(known) == 1:  # One simulated device reports for all of the job's devices.
            return known[0]
        lead, ranks = known[0], tuple(rank for part in known for rank in part.ranks)
        ends = [part.exit for part in known if part.exit]
        energies_j = [part.energy_j for part in known if part.energy_j is not None]
        return lead._replace(
            workers=sum(part.workers for part in known),
            ranks=ranks,
            doubt=next((part.doubt for part in known if part.doubt), None),
            usages=tuple(part.usage for part in known),
            exit=(self.failure or ends[0]) if len(ends) == len(known) else None,
            energy_j=sum(energies_j) if energies_j else None,
        )

    def hold_from(self, sample: JobSample, now: float) -> int:
        """Return the step at whose end each rank of a paused job is to sleep.

        A rank that stands still while another has begun the next step would leave that one in a collective,
        which has a timeout. So ranks sleep only once they have caught up with the furthest.
        """
        ranks = sample.ranks
        if self._seen != (state := [(rank.steps, rank.asleep) for rank in ranks]):
            self._seen, self._since = state, now
        step_s = max(rank.stepping_s / max(1, rank.steps - 1) for rank in ranks)
        # Ranks that count differently, or not at all, may never meet. They creep on, so that none waits long.
        stuck = not all_asleep(sample) and now > self._since + max(PATIENCE_S, 2 * step_s)
        return max(rank.steps + (stuck or not rank.asleep) for rank in ranks)


def all_asleep(sample: JobSample) -> bool:
    """Tell whether every rank sleeps at the same step. Only then does no rank wait for another."""
    ranks = sample.ranks
    return len(ranks) >= ranks[0].of and all(r.asleep and r.steps == ranks[0].steps for r in ranks)
