"""Starting a lab's supervisor when none is running."""

import os
import subprocess
import sys
from pathlib import Path

from tensorshare.core.files import try_lock
from tensorshare.runtime.allocation import may_run
from tensorshare.runtime.environment import helper_environment

LOCK = "supervisor.lock"  # The supervisor locks this file, and writes its process id in it.
LOG = "supervisor.log"
# A process that an upgrade has overtaken starts the new supervisor, so this name and its arguments must stay.
SUPERVISOR = "tensorshare.runtime.supervisor"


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
        (lab / LOG).touch(0o600)
        with (lab / LOG).open("ab") as log:
            # The supervisor inherits the lock, so there is no moment in which a second one could start.
            subprocess.run(
                [sys.executable, "-m", SUPERVISOR, lab, str(lock)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=helper_environment(),
                pass_fds=[lock],
                start_new_session=True,
                check=False,
            )
    finally:
        os.close(lock)
    return True


if __name__ == "__main__":
    ensure_running(Path(sys.argv[1]))
