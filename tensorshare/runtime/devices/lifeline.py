"""Ends a job on a cluster's machine once the cluster may have given that machine up.

Such a job is started again elsewhere, so it must not run on here. It depends on two things: the raylet's
process, and a lease in its folder, which its actor renews for as long as Ray counts the machine as alive.
"""

import contextlib
import os
import struct
import time

import psutil

from tensorshare.runtime.devices.folder import JobFolder
from tensorshare.runtime.devices.suspending import alive

CUT_OFF = "was interrupted: its machine lost touch with the cluster"
_LEASE = "lease"
_UNTIL = struct.Struct("<d")


def lease_clock() -> float:
    """Unlike the monotonic clock, this one runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def renew(folder: JobFolder, until: float) -> None:
    """Write in place, so that a renewal needs no room on the disk."""
    with os.fdopen(os.open(folder.path / _LEASE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lease:
        lease.write(_UNTIL.pack(until))


class Lifeline:
    """The keeper's end of the lifeline."""

    def __init__(self, folder: JobFolder, raylet: int) -> None:
        self._lease, self._raylet = folder.path / _LEASE, psutil.Process(raylet)

    def is_cut(self) -> bool:
        with contextlib.suppress(OSError, struct.error):  # An actor of an earlier release grants no lease.
            if _UNTIL.unpack(self._lease.read_bytes())[0] < lease_clock():
                return True
        return not alive(self._raylet)
