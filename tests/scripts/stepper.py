"""A training loop without torch, so that tests start in milliseconds."""

import argparse
import json
import os
import sys
import time

import tensorshare as ts

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--busy", type=float, default=0.001, help="CPU seconds in each step")
parser.add_argument("--wait", type=float, default=0.02, help="seconds asleep in each step")
parser.add_argument("--warm-up", type=float, default=0.0, help="added to each of the first three steps")
parser.add_argument("--start-up", type=float, default=0.0, help="CPU seconds before the first step")
parser.add_argument("--real-busy", type=float, help="replaces --busy except while being profiled")
parser.add_argument("--crash-at", type=int, help="except while being profiled")
parser.add_argument("--mib", type=int, default=0)
parser.add_argument("--tally", help="a file to add a line to at every launch")
parser.add_argument("--checkpoint", type=float, metavar="EVERY_S", help="use ts.Checkpoint")
parser.add_argument("--until", help="go on past --steps until this file exists")
args = parser.parse_args()
profiling = "TENSORSHARE_PROFILING" in os.environ


def spin(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass


print("pid", os.getpid())
if args.tally:
    os.write(os.open(args.tally, os.O_WRONLY | os.O_APPEND | os.O_CREAT), b"launched\n")
ballast = b"x" * (args.mib << 20)
spin(args.start_up)
began = time.monotonic()
steps = range(10**9 if args.until else args.steps)
for step in ts.Checkpoint(every_s=args.checkpoint).loop(steps) if args.checkpoint else steps:
    if step >= args.steps and os.access(args.until, os.F_OK):
        break
    spin(args.busy if profiling or args.real_busy is None else args.real_busy)
    time.sleep(args.wait + (args.warm_up if step < 3 else 0))
    if step == args.crash_at and not profiling:
        sys.exit("loss is <NaN>")
    ts.step()
print(json.dumps({"began": began, "ended": time.monotonic()}))
