"""The matrices here are small. More threads gain nothing, and beside running jobs they lose tenfold."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[None]:
    """For the numerical libraries that are loaded by now. It also serves as a decorator."""
    with threadpool_limits(1):
        yield
