"""Keeps two labs of one user off each other's devices."""

import os
from pathlib import Path

from tensorshare.core.errors import DeviceError

FOLDER_VARIABLE = "TENSORSHARE_BOOKINGS"


def folder() -> Path:
    # Not TMPDIR or XDG_RUNTIME_DIR, which differ between a user's logins, and not a home that nodes share.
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
        """`already_ours`: this lab's jobs are on the device, under an earlier supervisor's booking."""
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
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
