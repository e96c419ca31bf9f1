"""A job that keeps its core busy for a given share of each step, and waits for input for the rest.

It burns a set amount of CPU time, so that the drift of a machine's speed does not change its length. It has
no progress bar. Its last line is its own account of its run, from its first step to its last.
"""

import argparse
import random
import time
from pathlib import Path

from account import Account

import tensorshare as ts

STEP_S, JITTER = 0.05, 0.3  # The work and the wait of each step vary by up to this share, either way.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--busy", type=float, required=True)
parser.add_argument("--seconds", type=float, required=True, help="of steps")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--rest", type=float, default=0, help="wait this long after each as many seconds of steps"
)
parser.add_argument("--heavy-every", type=int, default=0, help="make each such seed five times as busy")
parser.add_argument(
    "--save", type=Path, help="save a model of 1 MB here each second, and read it back at the end"
)
args = parser.parse_args()
draw, account = random.Random(f"{args.busy} {args.seed}").uniform, Account()
busy = args.busy * (5 if args.heavy_every and (args.seed + 1) % args.heavy_every == 0 else 1)
model = args.seed.to_bytes(4) * 2**18 if args.save else b""

for step in range(round(args.seconds / STEP_S) + 1):
    resting = args.rest and step > 1 and step % round(args.rest / STEP_S) == 1
    time.sleep(wait_s := STEP_S * (1 - busy) * draw(1 - JITTER, 1 + JITTER) + args.rest * resting)
    until = time.process_time() + STEP_S * busy * draw(1 - JITTER, 1 + JITTER)
    while time.process_time() < until:
        sum(range(500))
    if args.save and step % round(1 / STEP_S) == 1:
        args.save.write_bytes(model)
    ts.step()
    account.step(wait_s)
assert not args.save or args.save.read_bytes() == model, "This is another job's model."
account.print()
