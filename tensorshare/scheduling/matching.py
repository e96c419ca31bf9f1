"""Implements `ts.match`, which chooses the disjoint pairs of jobs with the largest total gain."""

from collections.abc import Iterator

import numpy as np
import rustworkx
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import linear_sum_assignment

from tensorshare.core.errors import InputError

EXACT_UP_TO = 200
MOST_JOBS = 10_000
_RESOLUTION = 2.0**50  # Gains are scaled up to this, since the exact solver takes only whole numbers.

Gains = NDArray[np.float64]


def match(gain: ArrayLike) -> list[tuple[int, int]]:
    """Choose the pairs of jobs with the largest total gain, with no job in two pairs.

    The result is exact for up to 200 jobs, and close to the best for more.

    Args:
        gain: A symmetric matrix of what each pair is worth. NaN, 0 or less forbids a pair. The diagonal is
            ignored.

    Returns:
        A sorted list of index pairs `(i, j)` with `i < j`. A job without a partner is left out.

    Raises:
        InputError: If `gain` is not a square, symmetric matrix of numbers, has an infinite gain, or has more
            than 10,000 rows.

    Example:
        >>> ts.match([[0, 5, 1, 0], [5, 0, 6, 1], [1, 6, 0, 4], [0, 1, 4, 0]])
        [(0, 1), (2, 3)]
    """
    gains = _checked(gain)
    return sorted((min(pair), max(pair)) for pair in _best(gains)) if gains.any() else []


def _checked(gain: ArrayLike) -> Gains:
    try:
        gains = np.asarray(gain, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"gain must be a square matrix of numbers: {error}") from error
    if gains.shape == (0,):
        return np.zeros((0, 0))
    if gains.ndim != 2 or gains.shape[0] != gains.shape[1]:
        raise InputError(f"gain must be a square matrix, not one of shape {gains.shape}.")
    if len(gains) > MOST_JOBS:
        raise InputError(f"gain has {len(gains):,} rows; the limit is {MOST_JOBS:,}.")
    gains = np.where(gains > 0, gains, 0.0)
    np.fill_diagonal(gains, 0)
    if np.isinf(gains).any():
        raise InputError("gain cannot be infinite. Use a large number.")
    if len(uneven := np.argwhere(np.abs(gains - gains.T) > 1e-6 * gains)):
        i, j = uneven[0]
        raise InputError(f"gain must be symmetric, but [{i}, {j}] and [{j}, {i}] differ.")
    return gains


def _best(gains: Gains) -> list[tuple[int, int]]:
    jobs = np.flatnonzero(gains.any(0))
    within = gains[np.ix_(jobs, jobs)]
    pairs = _exact(within) if len(jobs) <= EXACT_UP_TO else _by_assignment(within)
    return [(int(jobs[i]), int(jobs[j])) for i, j in pairs]


def _exact(gains: Gains) -> list[tuple[int, int]]:
    rows, columns = np.nonzero(np.triu(gains))
    weights = np.ceil(gains[rows, columns] / gains.max(initial=0.0) * _RESOLUTION).astype(np.int64)
    graph: rustworkx.PyGraph[None, int] = rustworkx.PyGraph()
    graph.extend_from_weighted_edge_list(
        list(zip(rows.tolist(), columns.tolist(), weights.tolist(), strict=True))
    )
    return list(rustworkx.max_weight_matching(graph, weight_fn=int))


def _by_assignment(gains: Gains) -> list[tuple[int, int]]:
    """Return a nearly optimal matching, found by solving an assignment problem.

    The best assignment of jobs to jobs is a set of cycles, and is worth at least twice any matching. An even
    cycle splits into pairs at no loss. An odd cycle leaves one job over. The leftover jobs are matched again,
    together with a few of the pairs that they would gain most by breaking.
    """
    pairs, unmatched = list[tuple[int, int]](), list[int]()
    for cycle in _cycles(linear_sum_assignment(gains, maximize=True)[1].tolist()):
        ways = [cycle[at:] + cycle[:at] for at in range(len(cycle) if len(cycle) % 2 else 2)]
        way = max(ways, key=lambda way: gains[way[:-1:2], way[1::2]].sum())
        for pair in [*zip(way[::2], way[1::2], strict=False), *([(way[-1],) * 2] if len(way) % 2 else [])]:
            if gains[pair] > 0:
                pairs.append(pair)
            else:
                unmatched += set(pair)
    if len(unmatched) > EXACT_UP_TO:
        more = (
            [(unmatched[i], unmatched[j]) for i, j in _best(gains[np.ix_(unmatched, unmatched)])]
            if pairs
            else []
        )
        return pairs + more
    if len(unmatched) < 2:
        return pairs
    ends, wanted = np.array(pairs).reshape(-1, 2), gains[unmatched].max(0)
    order = np.argsort(gains[ends[:, 0], ends[:, 1]] - wanted[ends].sum(1))
    reopened = (EXACT_UP_TO - len(unmatched)) // 2
    pool = [*unmatched, *ends[order[:reopened]].ravel().tolist()]
    return [pairs[at] for at in order[reopened:]] + [
        (pool[i], pool[j]) for i, j in _exact(gains[np.ix_(pool, pool)])
    ]


def _cycles(successor: list[int]) -> Iterator[list[int]]:
    unseen = dict(enumerate(successor))
    for job in range(len(successor)):
        cycle = []
        while job in unseen:
            cycle.append(job)
            job = unseen.pop(job)
        if cycle:
            yield cycle
