"""A limit of one thread for the numerical libraries.

The matrices here are small. More threads gain nothing, and beside running jobs they are ten times slower.
threadpoolctl's own decorator does not serve: in version 3.1 it misses libraries that are loaded after it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit the numerical libraries that are already loaded to one thread, in a block or as a decorator."""
    with threadpool_limits(1):
        yield
