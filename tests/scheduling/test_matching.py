import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorshare as ts
from tensorshare.scheduling import matching


def symmetric(seed, size, allowed=0.7, scale=1.0):
    random = np.random.default_rng(seed)
    gain = np.where(
        random.random((size, size)) < allowed, random.uniform(-0.2, 1, (size, size)) * scale, np.nan
    )
    return np.triu(gain) + np.triu(gain, 1).T


def worth(gain, pairs):
    jobs = [job for pair in pairs for job in pair]
    assert len(jobs) == len(set(jobs))
    assert all(i < j and gain[i, j] > 0 for i, j in pairs)
    return sum(gain[pair] for pair in pairs)


def brute_force(gain, jobs):
    if len(jobs) < 2:
        return 0
    first, *rest = jobs
    with_one = (
        gain[first, j] + brute_force(gain, [k for k in rest if k != j]) for j in rest if gain[first, j] > 0
    )
    return max([brute_force(gain, rest), *with_one])


@given(st.integers(0, 999), st.integers(0, 8), st.sampled_from([1e-12, 1, 1e15]))
def test_small_cases_are_exact_at_any_scale(seed, size, scale):
    gain = symmetric(seed, size, scale=scale)
    assert worth(gain, ts.match(gain)) == pytest.approx(brute_force(gain, list(range(size))), rel=1e-9, abs=0)


def triangles(count):
    return np.kron(np.eye(count), np.ones((3, 3)))


def star(size):
    return np.pad(np.zeros((size, size)), (2, 0), constant_values=1)


@pytest.mark.parametrize(
    "gain", [symmetric(0, 301), symmetric(1, 400, 0.005), triangles(230), triangles(80) + 0.5, star(300)]
)
def test_large_cases_come_within_one_percent(gain):
    exact = [tuple(sorted(pair)) for pair in matching._exact(matching._checked(gain))]
    assert worth(gain, ts.match(gain)) >= 0.99 * worth(gain, exact) > 0


@pytest.mark.parametrize(
    ("gain", "message"),
    [
        ([[0, 1], [2, 0]], "symmetric"),
        ([[0, 1], [math.nan, 0]], "symmetric"),
        ([[0, 1, 2]], "square"),
        ([[0, math.inf], [math.inf, 0]], "infinite"),
        ([["a"]], "numbers"),
    ],
)
def test_bad_matrices_are_refused(gain, message):
    with pytest.raises(ts.InputError, match=message):
        ts.match(gain)
