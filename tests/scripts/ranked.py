"""An ordinary DDP script. Each rank ends by printing who it was, and its weights."""

import argparse
import json
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import tensorshare as ts

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--until", help="wait at each step, for as long as this file is missing")
parser.add_argument("--crash-on", help="rank 1 fails once this file exists")
parser.add_argument("--scheduled", action="store_true", help="use schedule_gradients in place of DDP")
parser.add_argument("--timeout-s", type=float, default=60.0, help="of a collective")
parser.add_argument("--checkpoint", action="store_true")
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
dist.barrier()
group = dist.new_group(timeout=timedelta(seconds=args.timeout_s))
if args.scheduled:
    model = ts.schedule_gradients(net, optimizer)
else:
    model = torch.nn.parallel.DistributedDataParallel(net, process_group=group)
steps, taken = range(args.steps), 0
for _ in ts.Checkpoint(net, optimizer).loop(steps) if args.checkpoint else steps:
    if args.until and not os.access(args.until, os.F_OK):
        time.sleep(0.03 * (1 + 2 * rank))  # so rank 0 waits for rank 1
    if rank == 1 and args.crash_on and os.access(args.crash_on, os.F_OK):
        sys.exit("rank 1 has a bad batch")
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    taken += 1
found = {
    "rank": rank,
    "cores": sorted(os.sched_getaffinity(0)),
    "taken": taken,
    "weights": net.weight.tolist(),
}
print(json.dumps(found) + "\n", end="")
dist.destroy_process_group()
