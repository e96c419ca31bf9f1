"""Ends a job on a cluster's machine once the cluster may have given that machine up.

Such a job is started again elsewhere, so it must not run on here. It depends on two things: the raylet's
process, and a lease in its folder, which its actor renews for as long as Ray counts the machine as alive.
"""

import contextlib
import os
import struct
import time

from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process_tree import Process

CUT_OFF = "was interrupted: its machine lost touch with the cluster"
_LEASE = "lease"
_UNTIL = struct.Struct("<d")


def lease_clock() -> float:
    """Return seconds on the clock for leases. Unlike the monotonic one, it runs while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def renew(folder: JobFolder, until: float) -> None:
    """Extend a job's lease until a time on `lease_clock`. It is written in place, to need no disk space."""
    with os.fdopen(os.open(folder.path / _LEASE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lease:
        lease.write(_UNTIL.pack(until))


class Lifeline:
    """A keeper's view of the two things on which its job depends: the lease and the raylet's process."""

    def __init__(self, folder: JobFolder, raylet: int) -> None:
        self._lease, self._raylet = folder.path / _LEASE, Process.of(raylet)

    def is_cut(self) -> bool:
        """Tell whether the lease has run out or the raylet has died, so that the job must end."""
        with contextlib.suppress(OSError, struct.error):  # An actor of an earlier release grants no lease.
            if _UNTIL.unpack(self._lease.read_bytes())[0] < lease_clock():
                return True
        return not self._raylet.is_alive()
