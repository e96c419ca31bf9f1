"""The supervisor's entry point, which `control.ensure_running` starts with the arguments LAB and LOCK_FD."""

import os
import sys
from pathlib import Path

from tensorshare.runtime import news
from tensorshare.runtime.heartbeat import Heartbeat

if __name__ == "__main__":
    if os.fork() == 0:  # The fork leaves the notebook's process tree, which Jupyter ends with its kernel.
        lab = Path(sys.argv[1])
        try:
            heartbeat = Heartbeat(lab)  # It begins first, since even an import can hang.
            from tensorshare.runtime.supervisor.loop import serve

            serve(lab, int(sys.argv[2]), heartbeat)
        except (Exception, SystemExit):
            news.post(lab, news.CRASHED)
            raise
