"""A user's rules for which jobs are to share a device, and which must not."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorshare.core.errors import InputError
from tensorshare.core.job import Job

NamedPairs = Iterable[tuple[Job | str, Job | str]]


@dataclass(frozen=True)
class Pairing:
    """The pinned and the forbidden pairs of a batch, by job name. Each pair is stored both ways round.

    Attributes:
        pinned: For each pinned job, the partner that it is to start beside.
        apart: For each job, the jobs with which it must not share a device.
    """

    pinned: Mapping[str, str] = field(default_factory=dict)
    apart: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Sequence[Job], pin: NamedPairs, forbid: NamedPairs) -> "Pairing":
        """Build the rules from a user's pairs. Raise `InputError` if they conflict or name an unknown job."""
        names = {job.name for job in batch}
        pinned, apart = dict[str, str](), dict[str, frozenset[str]]()
        for a, b in _both_ways("forbid", forbid, names):
            apart[a] = apart.get(a, frozenset()) | {b}
        for a, b in _both_ways("pin", pin, names):
            if b in apart.get(a, ()):
                raise InputError(f"{a!r} and {b!r} are both pinned and forbidden.")
            if pinned.setdefault(a, b) != b:
                raise InputError(f"{a!r} is pinned to both {pinned[a]!r} and {b!r}. It can have one partner.")
        return cls(pinned, apart)

    def __bool__(self) -> bool:
        return bool(self.pinned or self.apart)


NO_RULES = Pairing()


def _both_ways(argument: str, pairs: object, known: set[str]) -> list[tuple[str, str]]:
    found = []
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"{argument} takes pairs of jobs or names, such as [('a', 'b')], not {pairs!r}.")
        a, b = names = [job.name if isinstance(job, Job) else job for job in pair]
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise InputError(f"{argument} names {name!r}, which is not one of the jobs.")
        if a == b:
            raise InputError(f"{argument} pairs {a!r} with itself.")
        found += [(a, b), (b, a)]
    return found
