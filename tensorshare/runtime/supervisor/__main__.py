"""The supervisor's entry point, which `control.ensure_running` starts with the arguments LAB and LOCK_FD."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if os.fork() == 0:  # The fork leaves the notebook's process tree, which Jupyter ends with its kernel.
        from tensorshare.runtime.heartbeat import Heartbeat

        heartbeat = Heartbeat(Path(sys.argv[1]))  # It begins first, since even an import can hang.
        from tensorshare.runtime.supervisor.loop import serve

        serve(Path(sys.argv[1]), int(sys.argv[2]), heartbeat)
