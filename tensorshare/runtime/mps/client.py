"""A keeper's part in MPS. The first keeper on a GPU starts the daemon, and the last to leave stops it."""

import contextlib
import os
import time
from collections.abc import Iterator

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process_tree import own_descendants
from tensorshare.runtime.mps.daemon import Mps, private_folder

# Each check runs the control program, and dozens of jobs may be starting at once. The second interval is for
# a job that has been slow to attach.
CHECK_EVERY_S = (2.0, 5.0)
_SLOW_S = 60.0


class MpsClient:
    """One keeper's share in the private MPS daemon of a GPU, which a shared file lock keeps running."""

    def __init__(self, folder: JobFolder, address: str) -> None:
        """Join the GPU's daemon, and start it if need be. Raise DeviceError if there can be none."""
        import fcntl

        self.daemon, self._folder = Mps(private_folder(address)), folder
        self._began_at, self._stepping = time.monotonic(), False
        self._check_at = self._began_at
        self._share = _open_lock(self.daemon, "lock")
        fcntl.flock(self._share, fcntl.LOCK_SH)
        # Keepers take turns here, since a second daemon for the same folder would refuse to start.
        with _locked(self.daemon, "start", fcntl.LOCK_EX):
            self.daemon.start(address)

    def check(self) -> None:
        """Leave word for the supervisor once one of the job's processes has attached.

        The daemon is asked at intervals, and also at the job's first step, when the supervisor needs to know.
        """
        if self._folder.mps_server.exists():
            return
        with contextlib.suppress(DeviceError, OSError):
            now, was_stepping = time.monotonic(), self._stepping
            self._stepping = was_stepping or any(self._folder.steps.iterdir())
            if now >= self._check_at or self._stepping != was_stepping:
                self._check_at, ours = now + CHECK_EVERY_S[now > self._began_at + _SLOW_S], _descendants()
                for server in {server for pid, server in self.daemon.clients().items() if pid in ours}:
                    self._folder.mps_server.write_text(str(server))

    def leave(self) -> None:
        """Give up this keeper's share, and stop the daemon if nobody else needs it."""
        os.close(self._share)
        stop_if_unused(self.daemon, unless_clients=True)


def stop_if_unused(daemon: Mps, unless_clients: bool = False) -> None:
    """Stop a private daemon if no keeper has a share in it. A failure is passed over.

    Args:
        unless_clients: Also leave it running if it has a client, as a job is whose keeper has been killed.
    """
    import fcntl

    with contextlib.suppress(DeviceError, OSError), _locked(daemon, "lock", fcntl.LOCK_EX | fcntl.LOCK_NB):
        if not (unless_clients and daemon.clients()):
            daemon.stop()


def _open_lock(daemon: Mps, suffix: str) -> int:
    return os.open(f"{daemon.folder}.{suffix}", os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def _locked(daemon: Mps, suffix: str, operation: int) -> Iterator[None]:
    import fcntl

    lock = _open_lock(daemon, suffix)
    try:
        fcntl.flock(lock, operation)
        yield
    finally:
        os.close(lock)


def _descendants() -> set[int]:
    return {process.pid for process in own_descendants()}
