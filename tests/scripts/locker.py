"""A job that is nearly idle, but holds a file's lock through each step, as jobs that share one disk do.

No profile shows that. The job logs its own slowdown: its time from first step to last, less its waits.
"""

import argparse
import fcntl
import json
import os
import time

import tensorshare as ts

parser = argparse.ArgumentParser()
parser.add_argument("lock")
parser.add_argument("--steps", type=int)
parser.add_argument("--hold-s", type=float)
args = parser.parse_args()
lock, began, worked_s = os.open(args.lock, os.O_RDWR | os.O_CREAT), None, 0.0
for _ in range(args.steps):
    fcntl.flock(lock, fcntl.LOCK_EX)
    got_at = time.monotonic()
    time.sleep(args.hold_s)
    fcntl.flock(lock, fcntl.LOCK_UN)
    time.sleep(0.01)  # Meanwhile, a partner can take the lock.
    worked_s += 0.0 if began is None else time.monotonic() - got_at
    began = began or time.monotonic()
    ts.step()
print(json.dumps({"slowdown": (time.monotonic() - began) / worked_s}))
