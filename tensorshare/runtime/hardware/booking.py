"""Keeps two labs of one user off each other's devices."""

import os
from pathlib import Path

from tensorshare.core.errors import DeviceError

FOLDER_VARIABLE = "TENSORSHARE_BOOKINGS"


def folder() -> Path:
    """Return the folder that holds this user's bookings, and create it if need be.

    Raises:
        DeviceError: If the folder cannot be created, or belongs to another user.
    """
    # TMPDIR and XDG_RUNTIME_DIR differ between a user's logins, and nodes may share a home folder.
    path = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/tensorshare-{os.getuid()}")
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        if path.lstat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
    except OSError as error:
        raise DeviceError(
            f"Cannot book devices in {path}: {error.strerror}. Set {FOLDER_VARIABLE}."
        ) from error
    return path


class Booking:
    """A lock on a device. Each job's keeper inherits it, so it outlives a supervisor but not the jobs."""

    def __init__(self, address: str) -> None:
        self._name = f"{address.replace('/', '-')}.lock"
        self.descriptor: int | None = None

    def hold(self, already_ours: bool) -> bool:
        """Book the device without waiting, unless another lab has it, and tell whether it is now ours.

        Args:
            already_ours: Whether this lab's jobs are on the device already, as under an earlier supervisor's
                booking. The lock is then shared with their keepers.

        Raises:
            DeviceError: If the lock file cannot be opened or locked.
        """
        import fcntl

        if self.descriptor is None:
            try:
                self.descriptor = os.open(folder() / self._name, os.O_RDWR | os.O_CREAT, 0o600)
                for kind in (fcntl.LOCK_SH,) if already_ours else (fcntl.LOCK_EX, fcntl.LOCK_SH):
                    fcntl.flock(self.descriptor, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                self.release()
            except OSError as error:
                self.release()
                raise DeviceError(f"Cannot book the device: {error}. Set {FOLDER_VARIABLE}.") from error
        return self.descriptor is not None

    def release(self) -> None:
        """Give up this process's share of the lock. Keepers that have inherited it still hold theirs."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
