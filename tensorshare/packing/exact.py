"""The "exact" packing method, which tries every way to split the jobs into groups that meet the bound."""

from collections.abc import Iterator

import numpy as np

from tensorshare.core.errors import InputError
from tensorshare.packing.demand import ROUNDING, Floats, overloaded
from tensorshare.packing.risk import risk, with_shifts

MOST_JOBS, MOST_SAMPLES = 14, 20_000


def exact(utilisation: Floats, peaks_mib: Floats, memory_mib: float, allowed: int) -> list[int]:
    """Return each job's device, in the least overloaded of the packings with the fewest devices.

    Of those that are equal in both, the one with the least risk wins. The arguments are those of `bounded`.

    Raises:
        InputError: There are more than `MOST_JOBS` jobs or `MOST_SAMPLES` samples.
    """
    count, samples = utilisation.shape
    if count > MOST_JOBS or samples > MOST_SAMPLES:
        raise InputError(
            f'"exact" takes up to {MOST_JOBS} jobs of {MOST_SAMPLES:,} samples, not {count:,} of '
            f"{samples:,}. The default method keeps the same bound for more."
        )
    rows = np.hstack([utilisation, with_shifts(utilisation, np.random.default_rng(0))])

    def grown(group: int, load: Floats, used_mib: float) -> Iterator[tuple[int, float]]:
        """Yield each valid group that adds later jobs to this one, with its cost. A group has a bit per job.

        No added job makes a group better, so a group that fails is not grown further.
        """
        for job in range(group.bit_length(), count):
            more, more_mib = load + rows[job], used_mib + peaks_mib[job]
            over = np.count_nonzero(overloaded(more[:samples]))
            if more_mib <= memory_mib + ROUNDING and over <= allowed:
                # A device outweighs all overloaded samples, and one of those outweighs all risk.
                yield (
                    group | 1 << job,
                    count * (samples + 1) + over + float(risk(more[samples:])) / (count + 1),
                )
                yield from grown(group | 1 << job, more, more_mib)

    groups, costs = map(np.array, zip(*grown(0, np.zeros(rows.shape[1]), 0.0), strict=True))
    # The best split of a set of jobs is a group that holds its last job, and the best split of the others.
    least, chosen = np.zeros(1 << count), np.zeros(1 << count, int)
    for last in range(count):
        mine, prices = groups[groups >> last == 1], costs[groups >> last == 1]
        for jobs in range(1 << last, 2 << last):
            within = np.flatnonzero(mine & ~jobs == 0)
            totals = prices[within] + least[jobs ^ mine[within]]
            least[jobs], chosen[jobs] = totals.min(), mine[within[totals.argmin()]]
    places, left = np.zeros(count, int), (1 << count) - 1
    while left:
        places[chosen[left] >> np.arange(count) & 1 == 1] = left
        left ^= int(chosen[left])
    return [int(place) for place in np.unique(places, return_inverse=True)[1]]
