"""A keeper's part in MPS. The first keeper on a GPU starts the daemon, and the last to leave stops it."""

import contextlib
import os
import time

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.devices.folder import JobFolder
from tensorshare.runtime.devices.mps import Mps, private_folder
from tensorshare.runtime.devices.process_tree import own_descendants

CHECK_EVERY_S = (0.5, 5.0)  # The second interval is for a job that has been slow to attach.
_SLOW_S = 60.0


class MpsClient:
    """One keeper's share in the private MPS daemon of a GPU, which a shared file lock keeps running."""

    def __init__(self, folder: JobFolder, address: str) -> None:
        """Join the GPU's daemon, and start it if need be. Raise DeviceError if there can be none."""
        import fcntl

        self.daemon, self._folder = Mps(private_folder(address)), folder
        self._began_at = self._check_at = time.monotonic()
        self._lock = os.open(f"{self.daemon.folder}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.daemon.start(address)

    def check(self) -> None:
        """Leave word for the supervisor once one of the job's processes has attached."""
        now = time.monotonic()
        if now >= self._check_at and not self._folder.mps_server.exists():
            self._check_at, ours = now + CHECK_EVERY_S[now > self._began_at + _SLOW_S], _descendants()
            with contextlib.suppress(DeviceError, OSError):
                for server in {server for pid, server in self.daemon.clients().items() if pid in ours}:
                    self._folder.mps_server.write_text(str(server))

    def leave(self) -> None:
        """Give up this keeper's share, and stop the daemon if no other keeper has one."""
        import fcntl

        with contextlib.suppress(DeviceError, OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.daemon.stop()
        os.close(self._lock)


def _descendants() -> set[int]:
    return {process.pid for process in own_descendants()}
