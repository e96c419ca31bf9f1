"""The job of the fault campaign, as a script and as a function. It keeps its own account in a file."""

import fcntl
import os
import sys
import threading
import time

import tensorshare as ts

STEPS = 30
METRIC = "a_name_that_is_long_" * 10  # The lines then outgrow the first block of their file.


def work(account: str, gated: bool = False) -> str:
    """Take `STEPS` steps. A gated job can be suspended, and goes on until the file `<account>.go` exists."""
    file = os.open(account, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.write(file, b"overlap 0\n")
    os.write(file, f"start {os.getpid()}\n".encode())
    longest_s, stepped_at = 0.0, time.monotonic()
    for step in ts.Checkpoint().loop(range(10**9)) if gated else range(STEPS):
        if step >= STEPS and os.access(f"{account}.go", os.F_OK):
            break
        until = time.process_time() + 0.0003
        while time.process_time() < until:
            pass
        time.sleep(0.019)
        ts.log({METRIC: step}, step=step)
        ts.step()
        before, stepped_at = stepped_at, time.monotonic()
        longest_s = max(longest_s, stepped_at - before)
    os.write(file, f"end {longest_s}\n".encode())
    if __name__ != "__main__":  # A fault may now find a function that has returned, in a process that lives.
        threading.Timer(0.2, int).start()
    return account


if __name__ == "__main__":
    work(sys.argv[1], gated="gated" in sys.argv)
