"""`python -m tensorshare.runtime.supervisor LAB LOCK_FD`, as started by `control.ensure_running`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if os.fork() == 0:  # leave the notebook's process tree, which Jupyter ends with its kernel
        from tensorshare.runtime.supervisor.loop import serve

        serve(Path(sys.argv[1]), int(sys.argv[2]))
