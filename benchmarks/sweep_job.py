"""A job that keeps its core busy for a given share of each step, and waits for input for the rest.

It burns a set amount of CPU time, so that the drift of a machine's speed does not change its length. It has
no progress bar. Its last line is its own account of its run, from its first step to its last.
"""

import argparse
import json
import random
import time

import tensorshare as ts

STEP_S, JITTER = 0.05, 0.3  # The work and the wait of each step vary by up to this share, either way.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--busy", type=float, required=True)
parser.add_argument("--seconds", type=float, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
draw = random.Random(f"{args.busy} {args.seed}").uniform

for step in range(round(args.seconds / STEP_S) + 1):
    time.sleep(wait_s := STEP_S * (1 - args.busy) * draw(1 - JITTER, 1 + JITTER))
    until = time.process_time() + STEP_S * args.busy * draw(1 - JITTER, 1 + JITTER)
    while time.process_time() < until:
        sum(range(500))
    ts.step()
    if step == 0:
        began, cpu_began, waited_s = time.monotonic(), time.process_time(), 0.0
    else:
        waited_s += wait_s
wall_s, cpu_s = time.monotonic() - began, time.process_time() - cpu_began
print(json.dumps({"wall_s": wall_s, "cpu_s": cpu_s, "input_wait_s": waited_s}))
