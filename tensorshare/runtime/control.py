"""Starting a lab's supervisor when none is running."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tensorshare.core.files import try_lock
from tensorshare.runtime import news, protocol
from tensorshare.runtime.allocation import may_run
from tensorshare.runtime.environment import helper_environment
from tensorshare.runtime.heartbeat import STALLED_AFTER_S

LOCK = "supervisor.lock"  # The supervisor locks this file, and writes its process id in it.
LOG = "supervisor.log"
# A process that an upgrade has overtaken starts the new supervisor, so this name and its arguments must stay.
SUPERVISOR = "tensorshare.runtime.supervisor"
MOST_CRASHES = 5  # A supervisor that has crashed so often in a row will not get better by itself.
_POLL_S, _REINSTALL_S = 0.02, 600.0


def is_held(path: Path) -> bool:
    """Tell whether a process holds this file's lock, which a supervisor or a keeper does while it lives."""
    if not path.exists():
        return False
    if (lock := try_lock(path)) is not None:
        os.close(lock)
    return lock is None


def ensure_running(lab: Path) -> bool:
    """Start a supervisor unless the lab has one or is another allocation's. Tell whether one was started."""
    lock = try_lock(lab / LOCK) if may_run(lab) else None
    if lock is None:
        return False
    try:
        news.post(lab, news.read(lab)._replace(starting_at=time.monotonic(), has_crashed=False, statuses={}))
        (lab / LOG).touch(0o600)
        with (lab / LOG).open("ab") as log:
            # The supervisor inherits the lock, so there is no moment in which a second one could start.
            starter = subprocess.Popen(
                [sys.executable, "-m", SUPERVISOR, lab, str(lock)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=helper_environment(),
                pass_fds=[lock],
                start_new_session=True,
            )
    finally:
        os.close(lock)  # If this process were stopped with the lock, no later supervisor could start.
    if starter.wait() > 0 and (lock := try_lock(lab / LOCK)) is not None:
        news.post(lab, news.CRASHED)
        os.close(lock)
    return True


def await_start(lab: Path) -> news.News:
    """Wait until a supervisor that is starting has caught up, died or stalled, and return the news."""
    while (found := news.read(lab)).starting_at is not None and is_held(lab / LOCK):
        if not 0 <= time.monotonic() - found.starting_at < STALLED_AFTER_S:
            break
        time.sleep(_POLL_S)
    return found


def revive(lab: Path) -> None:
    """Start a supervisor where no client may ever do so. Keep trying while the package is replaced."""
    give_up_at, crashes = time.monotonic() + _REINSTALL_S, 0
    while crashes < MOST_CRASHES and time.monotonic() < give_up_at:
        if protocol.installed() is None and not is_held(lab / LOCK):
            crashes = 0
        elif ensure_running(lab) and await_start(lab).has_crashed:
            crashes += 1
        else:
            return
        time.sleep(0.5)


if __name__ == "__main__":
    revive(Path(sys.argv[1]))
