"""A simulated service's latency beside another job, and what GPUColo's inner loop does about it.

Latency is given as a multiple of the service's latency alone. It rises linearly with the share of the time
for which the other job runs, up to the table's slowdown. The loop is the one that runs live, and it sees only
latencies.
"""

import math
import statistics
from collections import deque
from random import Random
from typing import NamedTuple

from tensorshare.core.latencies import Latencies, Part
from tensorshare.core.objective import Objective
from tensorshare.scheduling.budget import latency_laws as laws

WINDOW_S = 4.0
# The loop is played for so many windows, and is then taken to go on as in the last half of them.
WINDOWS = 64
RESOLUTION = 1.005  # The loop aims at the objective itself, so a window this near it counts as met.


class Colocation(NamedTuple):
    """What one partner does to a service once it takes steps.

    Attributes:
        awake_share: The share of the time for which the partner runs.
        missed: Whether the service misses its objective, in each of their first windows together.
    """

    awake_share: float
    missed: tuple[bool, ...]

    def missed_s(self, together_s: float) -> float:
        """Return for how long the objective is missed in this much time together."""
        played_s = sum(
            max(0.0, min(WINDOW_S, together_s - at * WINDOW_S)) for at, late in enumerate(self.missed) if late
        )
        later_s = max(0.0, together_s - WINDOW_S * len(self.missed))
        return played_s + later_s * statistics.fmean(self.missed[len(self.missed) // 2 :])


def uncontrolled(slowdown: float, limit: float) -> Colocation:
    """Return what happens to a service beside a partner that never gives way."""
    return Colocation(1.0, (slowdown > limit,))


def under_gpucolo(slowdown: float, limit: float, step_s: float, noise: float, random: Random) -> Colocation:
    """Play GPUColo's loop beside a partner whose steps take `step_s`. `noise` is a window's error."""
    if limit == math.inf:
        return uncontrolled(slowdown, limit)
    objective = Objective(limit, window_s=WINDOW_S)
    law, window = laws.GpuColo(objective), deque[Part](maxlen=laws.PARTS)
    awake, missed = [], []
    for part in range(1, WINDOWS * laws.PARTS + 1):
        awake.append(step_s / (step_s + law.throttle.sleep_s))
        latency = (1 + (slowdown - 1) * awake[-1]) * random.lognormvariate(0, noise * math.sqrt(laws.PARTS))
        window.append(Part(Latencies.of([latency]), step_s=step_s))
        law.update(list(window))
        if part % laws.PARTS == 0:
            missed.append((laws.figure_s(window, objective) or 0.0) > RESOLUTION * limit)
    return Colocation(statistics.fmean(awake[len(awake) // 2 :]), tuple(missed))
