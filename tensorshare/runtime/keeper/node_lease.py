"""Ends a job on a cluster's machine once the cluster may have given that machine up.

Such a job is started again elsewhere, so it must not run on here. It depends on two things: the raylet's
process, and a lease in its folder, which its actor renews for as long as Ray counts the machine as alive.
"""

import contextlib
import struct
import time

from tensorshare.runtime.keeper.folder import Ending, JobFolder, overwrite
from tensorshare.runtime.keeper.process_tree import Process

CUT_OFF = Ending(None, "was interrupted: its machine lost touch with the cluster", lost=True)
_UNTIL = struct.Struct("<d")


def lease_clock() -> float:
    """Return seconds on the clock for leases. Unlike the monotonic one, it runs while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def renew(folder: JobFolder, until: float) -> None:
    """Extend a job's lease until a time on `lease_clock`."""
    overwrite(folder.lease, _UNTIL.pack(until))


class NodeLease:
    """A keeper's view of its job's lease. `lapsed` is the latest answer of `has_lapsed`."""

    def __init__(self, folder: JobFolder, raylet: int) -> None:
        self._lease, self._raylet, self.lapsed = folder.lease, Process.of(raylet), False

    def has_lapsed(self) -> bool:
        """Tell whether the lease has run out or the raylet has died, so that the job must end."""
        until = 0.0  # A lease that cannot be read is not being renewed either.
        with contextlib.suppress(OSError, struct.error):
            [until] = _UNTIL.unpack(self._lease.read_bytes())
        self.lapsed = until < lease_clock() or not self._raylet.is_alive()
        return self.lapsed
