"""A keeper's part in MPS. The first keeper on a GPU starts the daemon, and the last to leave stops it."""

import contextlib
import time
from typing import BinaryIO

from tensorshare.core.errors import DeviceError
from tensorshare.runtime.keeper.folder import JobFolder
from tensorshare.runtime.keeper.process_tree import own_descendants
from tensorshare.runtime.mps.daemon import MpsDaemon, private_folder

# Each check runs the control program, and dozens of jobs may be starting at once. The second interval is for
# a job that has been slow to attach.
CHECK_EVERY_S = (2.0, 5.0)
_SLOW_S = 60.0


class MpsClient:
    """One keeper's share in the private MPS daemon of a GPU, which a shared file lock keeps running."""

    def __init__(self, folder: JobFolder, address: str) -> None:
        """Join the GPU's daemon, and start it if need be. Raise DeviceError if there can be none."""
        self._daemon, self._folder = MpsDaemon(private_folder(address)), folder
        self._began_at, self._stepping = time.monotonic(), False
        self._check_at = self._began_at
        self._share = _lock(self._daemon, "lock", shared=True)
        # Keepers take turns here, since a second daemon for the same folder would refuse to start.
        with _lock(self._daemon, "start"):
            self._daemon.start(address)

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
                self._check_at = now + CHECK_EVERY_S[now > self._began_at + _SLOW_S]
                ours = {process.pid for process in own_descendants()}
                for server in {server for pid, server in self._daemon.clients().items() if pid in ours}:
                    self._folder.mps_server.write_text(str(server))

    def leave(self) -> None:
        """Give up this keeper's share, and stop the daemon if nobody else needs it."""
        self._share.close()
        stop_if_unused(self._daemon, unless_clients=True)


def stop_if_unused(daemon: MpsDaemon, unless_clients: bool = False) -> None:
    """Stop a private daemon if no keeper has a share in it. A failure is passed over.

    Args:
        unless_clients: Also leave it running if it has a client, as a job is whose keeper has been killed.
    """
    with contextlib.suppress(DeviceError, OSError), _lock(daemon, "lock", wait=False):
        if not (unless_clients and daemon.clients()):
            daemon.stop()


def _lock(daemon: MpsDaemon, suffix: str, shared: bool = False, wait: bool = True) -> BinaryIO:
    """Return a file beside the daemon's folder, which stays locked until it is closed."""
    import fcntl

    with contextlib.ExitStack() as unless_locked:
        file = unless_locked.enter_context(daemon.folder.with_suffix(f".{suffix}").open("ab+"))
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        unless_locked.pop_all()
    return file
