"""The lease that keeps a job from running on two machines at once.

An actor renews its jobs' lease each time Ray's head confirms that the machine is alive. The supervisor has no
part in that, so jobs outlive it. Once the head has declared the machine dead there is no further renewal, and
the supervisor need only wait for one lease before it starts the restartable jobs elsewhere.
"""

import contextlib
import math
import os
import threading
import time

from tensorshare.core.errors import InputError
from tensorshare.runtime.cluster import connection
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.node_lease import lease_clock, renew

LEASE_VARIABLE = "TENSORSHARE_NODE_LEASE_S"
LEASE_S = 60.0
ENDING_SHARE = 0.25  # A keeper has this share of a lease to end its job.
_RENEWALS = 10  # The actor tries this many in one lease.


def lease_s() -> float:
    """Return the length of a lease in seconds. Raise InputError if `LEASE_VARIABLE` has a bad value."""
    try:
        seconds = float(os.environ.get(LEASE_VARIABLE) or LEASE_S)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f"{LEASE_VARIABLE} must be a positive number of seconds.")
    return seconds


class Renewer:
    """The actor's thread that renews the lease."""

    def __init__(self, machine: str, seconds: float) -> None:
        self._machine, self._seconds, self._until = machine, seconds, 0.0
        self._folders: dict[int, JobFolder] = {}
        self._lock = threading.Lock()
        self._confirm()
        threading.Thread(target=self._keep_confirming, daemon=True).start()

    @property
    def is_fresh(self) -> bool:
        """Whether enough of the lease is left to start a job."""
        return self._until > lease_clock() + self._seconds / 2

    def add(self, job: int, folder: JobFolder) -> None:
        """Write a job's lease now, and renew it from now on. Raise OSError if it cannot be written."""
        with self._lock:
            self._folders[job] = folder
            renew(folder, self._until)

    def remove(self, job: int) -> None:
        """Stop renewing a job's lease."""
        with self._lock:
            self._folders.pop(job, None)

    def _keep_confirming(self) -> None:
        while True:
            time.sleep(self._seconds / _RENEWALS)
            self._confirm()

    def _confirm(self) -> None:
        asked_at = lease_clock()  # The lease counts from before the answer, which may be slow.
        try:
            if self._machine not in connection.machines():
                return
        except Exception:  # Whatever the error, this thread must live to try again.
            return
        with self._lock:
            self._until = asked_at + self._seconds
            for folder in self._folders.values():
                with contextlib.suppress(OSError):
                    renew(folder, self._until)
