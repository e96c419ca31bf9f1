"""Lets the panels' threads finish their work before Python exits.

They are daemon threads, since a live panel never ends by itself. A daemon thread that is inside a native
library, such as Pillow's or pandas', can crash the process while the interpreter shuts down.
"""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager

exiting = threading.Event()
_changed = threading.Condition()
_working: set[int] = set()


@contextmanager
def holding_exit() -> Iterator[None]:
    """Wrap a piece of a thread's work, for which Python's exit waits. After that, no piece begins."""
    with _changed:
        _changed.wait_for(lambda: not exiting.is_set())
        _working.add(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _working.remove(threading.get_ident())
            _changed.notify_all()


@atexit.register
def _wait_for_work() -> None:
    with _changed:
        exiting.set()
        _changed.wait_for(lambda: not _working)
