"""Calls the C library, for the system calls that Python's own library lacks."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | bytes | os.PathLike[str] | str | None) -> int:
    """Call a function of the C library, and return its result. Raise OSError if it fails."""
    values = (
        ctypes.c_long(each) if isinstance(each, int) else None if each is None else os.fsencode(each)
        for each in arguments
    )
    result: int = getattr(_LIBC, function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result
