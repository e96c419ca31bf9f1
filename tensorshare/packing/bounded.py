"""The default packing method. It seeks few devices, each overloaded in at most an allowed number of samples.

A few jobs are packed exactly. For more, a search lowers the risk of overload while it empties one device
after another. It then lowers the overload itself, on the devices that are left.
"""

import numpy as np
from numpy.typing import NDArray

from tensorshare.packing.demand import ROUNDING, Floats, overloaded
from tensorshare.packing.exact import MOST_JOBS, MOST_SAMPLES, exact
from tensorshare.packing.risk import risk, with_shifts

_EXCESS_WEIGHT = 10.0
_SWAPS = 128  # At most so many swaps are tried for each job in a round.
_ROUNDS = 20
# The search may add up so many readings. The limit is not a time, so that every machine gives one answer.
_MOST_WORK = 4e9
_LEAST_GAIN = 1e-6


def bounded(utilisation: Floats, peaks_mib: Floats, memory_mib: float, allowed: int) -> list[int]:
    """Return each job's device. Start from first-fit, and empty devices while the bound can be kept.

    Args:
        utilisation: A row of percentages for each job.
        peaks_mib: Each job's peak memory.
        memory_mib: The memory of one device.
        allowed: The bound, which is the number of samples in which a device may be overloaded.
    """
    if len(utilisation) <= MOST_JOBS and utilisation.shape[1] <= MOST_SAMPLES:
        return exact(utilisation, peaks_mib, memory_mib, allowed)
    order = np.argsort(-np.square(utilisation).mean(axis=1), kind="stable")
    jobs, shares = utilisation[order], peaks_mib[order] / (memory_mib + ROUNDING)
    best = _first_fit(jobs, shares, allowed)
    search = _Search(jobs, shares, allowed, best)
    while best.any():
        search.settle()
        if not search.within_bounds():
            break
        best = search.places.copy()
        if not best.any() or not search.empty_a_device():
            break
    relief = _Relief(jobs, shares, allowed, best)
    relief.settle()
    return [int(place) for place in relief.places[np.argsort(order)]]


def _first_fit(jobs: Floats, shares: Floats, allowed: int) -> NDArray[np.intp]:
    loads, memory_used = np.zeros_like(jobs), np.zeros(len(jobs))
    places, used = np.zeros(len(jobs), np.intp), 0
    for at, (job, share) in enumerate(zip(jobs, shares, strict=True)):
        fits = (overloaded(loads[:used] + job).sum(axis=1) <= allowed) & (memory_used[:used] + share <= 1)
        places[at] = place = int(fits.argmax()) if fits.any() else used
        loads[place] += job
        memory_used[place] += share
        used = max(used, place + 1)
    return places


class _Search:
    """A local search that moves and swaps jobs between devices to lower the risk of overload.

    Each job is one row, which holds its series, its shifted copies and its share of a device's memory.
    A device's row is the sum of its jobs' rows.

    Attributes:
        places: Each job's device at present.
    """

    most_work = _MOST_WORK

    def __init__(self, jobs: Floats, shares: Floats, allowed: int, places: NDArray[np.intp]) -> None:
        self._random = np.random.default_rng(0)
        self._samples, self._allowed, self._work = jobs.shape[1], allowed, 0
        self._jobs = np.hstack([jobs, with_shifts(jobs, self._random), shares[:, None]])
        self.places = places.copy()
        self._loads = np.array([self._jobs[places == at].sum(axis=0) for at in range(places.max() + 1)])
        self._costs = self._cost(self._loads)

    def within_bounds(self) -> bool:
        """Tell whether every device keeps the bound on overload and has the memory for its jobs."""
        return not self._excess(self._loads).any()

    def empty_a_device(self) -> bool:
        """Move the quietest device's jobs to where they cost least, or return False if that is futile.

        It is futile once the search has used up its work, or if fewer devices would lack the memory.
        """
        if self._work > self.most_work or self._jobs[:, -1].sum() > len(self._loads) - 1:
            return False
        emptied = int(self._loads[:, : self._samples].sum(axis=1).argmin())
        displaced = np.flatnonzero(self.places == emptied)
        self._loads, self._costs = np.delete(self._loads, emptied, axis=0), np.delete(self._costs, emptied)
        self.places[self.places > emptied] -= 1
        self.places[displaced] = -1
        for job in displaced:
            self.places[job] = (self._cost(self._loads + self._jobs[job]) - self._costs).argmin()
            self._recount(self.places[job])
        return True

    def settle(self) -> None:
        """Move and swap jobs until neither helps, or until the rounds or the work run out."""
        for _ in range(_ROUNDS):
            if not sum(self._improve(job) for job in range(len(self._jobs)) if self._work <= self.most_work):
                return

    def _improve(self, job: int) -> bool:
        home, mine = self.places[job], self._jobs[job]
        others = self._random.permutation(np.flatnonzero(self.places != home))[:_SWAPS]
        if not len(others) or self._costs[home] < _LEAST_GAIN:
            return False
        rest, theirs, away = self._loads[home] - mine, self._jobs[others], self.places[others]
        moves = self._cost(self._loads + mine) - self._costs + self._cost(rest[None])
        moves[home] = np.inf
        swaps = self._cost(self._loads[away] - theirs + mine) - self._costs[away] + self._cost(rest + theirs)
        if min(moves.min(), swaps.min()) > self._costs[home] - _LEAST_GAIN:
            return False
        if moves.min() <= swaps.min():
            self.places[job] = moves.argmin()
        else:
            self.places[job], self.places[others[swaps.argmin()]] = away[swaps.argmin()], home
        self._recount(home)
        self._recount(self.places[job])
        return True

    def _recount(self, device: int) -> None:
        self._loads[device] = self._jobs[self.places == device].sum(axis=0)
        self._costs[device] = self._cost(self._loads[[device]])[0]

    def _cost(self, loads: Floats) -> Floats:
        self._work += loads.size
        return np.asarray(risk(loads[:, self._samples : -1]) + _EXCESS_WEIGHT * self._excess(loads))

    def _excess(self, loads: Floats) -> Floats:
        """Return how far each device is past the bound, plus how far it is past its memory, as shares."""
        samples = overloaded(loads[:, : self._samples]).sum(axis=1)
        return np.asarray(np.maximum(samples - self._allowed, 0) / self._samples + (loads[:, -1] - 1).clip(0))


class _Relief(_Search):
    """The last search, which keeps the bounds and lowers the number of overloaded samples before the risk."""

    most_work = _MOST_WORK / 4

    def _cost(self, loads: Floats) -> Floats:
        self._work += loads.size
        samples = overloaded(loads[:, : self._samples]).sum(axis=1)
        # A step changes two devices, so a third of their risk never outweighs one sample.
        cost = samples + risk(loads[:, self._samples : -1]) / 3
        cost[(samples > self._allowed) | (loads[:, -1] > 1)] = 2 * self._samples + 1
        return np.asarray(cost)
