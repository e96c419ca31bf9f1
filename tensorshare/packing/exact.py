"""The "exact" packing method, an integer program that finds the fewest devices that can meet the bound."""

from collections.abc import Iterator

import numpy as np

from tensorshare.core.errors import InputError
from tensorshare.packing.demand import ROUNDING, Floats, overloaded

MOST_JOBS, MOST_SAMPLES = 14, 20_000


def exact(utilisation: Floats, peaks_mib: Floats, memory_mib: float, allowed: int) -> list[int]:
    """Return each job's device, by listing the groups that may share one and picking the fewest.

    The arguments are those of `bounded`.

    Raises:
        InputError: There are more than `MOST_JOBS` jobs or `MOST_SAMPLES` samples.
    """
    count, samples = utilisation.shape
    if count > MOST_JOBS or samples > MOST_SAMPLES:
        raise InputError(
            f'"exact" takes up to {MOST_JOBS} jobs of {MOST_SAMPLES:,} samples, not {count:,} of '
            f"{samples:,}. The default method keeps the same bound for more."
        )
    from scipy.optimize import Bounds, LinearConstraint, milp

    def grown(group: int, load: Floats, used_mib: float) -> Iterator[int]:
        """Yield this group, and each valid group that adds later jobs to it. A group has a bit per job.

        No added job makes a group better, so a group that fails is not grown further.
        """
        yield group
        for job in range(group.bit_length(), count):
            more, more_mib = load + utilisation[job], used_mib + peaks_mib[job]
            if more_mib <= memory_mib + ROUNDING and np.count_nonzero(overloaded(more)) <= allowed:
                yield from grown(group | 1 << job, more, more_mib)

    groups, bits = set(grown(0, np.zeros(samples), 0.0)), [1 << job for job in range(count)]
    full = sorted(g for g in groups if not any(g | bit in groups for bit in bits if not g & bit))
    holds = (np.array(bits)[:, None] & np.array(full) > 0).astype(float)
    solved = milp(
        np.ones(len(full)),
        integrality=np.ones(len(full), int),
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(holds, lb=1),
        options={"presolve": False},  # With thousands of groups, presolving takes far longer than solving.
    )
    assert solved.x is not None  # Each job fits alone, so there is always a solution.
    return [int(place) for place in holds[:, solved.x > 0.5].argmax(axis=1)]
