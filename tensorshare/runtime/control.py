"""Makes sure that a lab has a supervisor."""

import os
import subprocess
import sys
from pathlib import Path

from tensorshare.core.files import try_lock
from tensorshare.runtime.environment import helper_environment

LOCK = "supervisor.lock"  # held by the supervisor, and holds its process id
LOG = "supervisor.log"


def ensure_running(lab: Path) -> bool:
    """Start a supervisor unless there is one. True if that was needed."""
    lock = try_lock(lab / LOCK)
    if lock is None:
        return False
    try:
        (lab / LOG).touch(0o600)
        with (lab / LOG).open("ab") as log:
            # It inherits the lock, so there is no moment in which a second one could start.
            subprocess.run(
                [sys.executable, "-m", "tensorshare.runtime.supervisor", lab, str(lock)],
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
