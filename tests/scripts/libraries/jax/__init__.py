"""Stands in for JAX 0.10, in which `grad` goes through `ad.linearize`, and `jit` traces a function once."""

import functools

from jax._src.interpreters import ad


def grad(function):
    return lambda *primals: ad.linearize(function, primals, is_vjp=True)


jit = functools.cache
