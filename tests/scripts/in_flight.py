"""A training loop that keeps a file named `in-flight` for as long as a step's work would be on the GPU."""

import os
import signal
import sys
import time
from pathlib import Path

import tensorshare as ts

step_s, work = float(sys.argv[1]), Path("in-flight")
signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
print("pid", os.getpid())
while Path("starting").exists():
    time.sleep(0.02)
ts.step()
while True:
    work.touch()
    time.sleep(step_s)
    work.unlink()
    ts.step()
